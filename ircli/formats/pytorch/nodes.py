"""What a node of an exported graph states beside its call: its values, its module, the user's line, its history."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache

from ircli.formats.pytorch.archive import Json
from ircli.formats.pytorch.aten.translator import Gradient
from ircli.formats.source_paths import portable_path
from ircli.ir import Origin
from ircli.support.errors import Location

SYMBOLIC = {"as_sym_int": "sym_int_values", "as_sym_float": "sym_float_values", "as_sym_bool": "sym_bool_values"}
LISTS = {"as_tensors": "as_tensor", "as_floats": "as_float", **{f"{kind}s": kind for kind in SYMBOLIC}}

_ERASED_MODE = "run_decompositions() erased a `no_grad` or `enable_grad` here; export the model without that step"
_LOST_BACKWARD = "the export lacks the backward of this autograd.Function; write it with ordinary ops and `detach`"
_FRAME = re.compile(r'^\s*File "(.*)", line (\d{1,9})\b', re.MULTILINE)
_INSIDE_TORCH = re.compile(r"^<|(?:^|(?:pytorch|-packages)[/\\])torch[/\\]")
_NO_MODULE = ("G[", "L[", "_empty_nn_module_stack")  # a strict export also lists global objects and locals
_SLICE = re.compile(r"slice\((\w+), [\w-]+, (\w+)\)\.(?:_modules\.)?(\d+)")


def list_values(arguments: Sequence[Json]) -> list[tuple[str, str | None]]:
    """The kind and the name of each value that the arguments define, with lists flattened."""
    found: list[tuple[str, str | None]] = []
    for argument in arguments:
        ((kind, content),) = argument.items()
        entries = content if kind in LISTS else [content]
        for entry in entries:
            name = entry.get("name", entry.get("as_name")) if isinstance(entry, dict) else None
            found.append((LISTS.get(kind, kind), name))
    return found


def stem_of(node: Json) -> str:
    return str(node.get("name") or "v")


def gradient_of(metadata: Json) -> Gradient | None:
    """What a node's history says of its gradient, where the export has made an ordinary op of something else."""
    function = metadata.get("torch_fn", "")
    if function.endswith((".detach", ".detach_")) or '"aten.detach.default"' in metadata.get("from_node", ""):
        return False
    if function.endswith(".wrap_with_set_grad_enabled"):
        return _ERASED_MODE  # which of the two it was is not recorded
    return _LOST_BACKWARD if "autograd_function.py" in metadata.get("stack_trace", "") else None


def origin_of(metadata: Mapping[str, str], fallback: Location) -> Origin:
    return Origin(_line(metadata.get("stack_trace", "")) or fallback, module_of(metadata))


def module_of(metadata: Mapping[str, str]) -> str:
    return _module(metadata.get("nn_module_stack", ""))


@cache
def _line(stack_trace: str) -> Location | None:
    for file, line in reversed(_FRAME.findall(stack_trace)):
        if not _INSIDE_TORCH.search(file):
            return Location(portable_path(file), int(line))
    return None


@cache
def _module(stack: str) -> str:
    """The stack is `key,path,class;...`, outermost first. A slice of a ModuleList counts its members from 0."""

    def index(found: re.Match[str]) -> str:
        start, step = (int(part) if part.isdigit() else default for part, default in ((found[1], 0), (found[2], 1)))
        return str(start + int(found[3]) * step)

    for entry in reversed(stack.split(";")):
        fields = _SLICE.sub(index, entry).split(",")
        if len(fields) > 2 and not fields[-2].startswith(_NO_MODULE):
            return fields[-2]
    return ""
