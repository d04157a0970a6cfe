"""Where a node of an exported graph comes from: its module and the user's line."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache

from ircli.formats.source_paths import portable_path
from ircli.ir import Origin
from ircli.support.errors import Location

_FRAME = re.compile(r'^\s*File "(.*)", line (\d{1,9})\b', re.MULTILINE)
_INSIDE_TORCH = re.compile(r"^<|(?:^|(?:pytorch|-packages)[/\\])torch[/\\]")
_NO_MODULE = ("G[", "L[", "_empty_nn_module_stack")  # a strict export also lists global objects and locals
_SLICE = re.compile(r"slice\((\w+), [\w-]+, (\w+)\)\.(?:_modules\.)?(\d+)")


def origin_of(metadata: Mapping[str, str], fallback: Location) -> Origin:
    return Origin(_line(metadata.get("stack_trace", "")) or fallback, _module(metadata.get("nn_module_stack", "")))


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
