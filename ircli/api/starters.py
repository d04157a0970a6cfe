"""The files that `ircli init` writes: those of `specs/starters`, or a plan that names a given program's tensors."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from typing import TYPE_CHECKING

from ircli.ir import dtypes
from ircli.support.errors import InputError, suggest

if TYPE_CHECKING:
    from ircli.report.inspect.inspection import Inspection, Port

_FOLDER = files("ircli.specs") / "starters"
_EXAMPLE_PATTERNS = re.compile(r"# shard:\n(?:#  .*\n)+")


def starter_names() -> list[str]:
    names = sorted(file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml"))
    return list(dict.fromkeys(["program", "plan", *names]))


def starter_text(name: str) -> str:
    if name not in starter_names():
        raise InputError(f"there is no starter {name!r}", hint=suggest(name, starter_names()))
    return (_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")


def plan_for(found: Inspection) -> str:
    """The starter plan with the program's own names. As it stands it is data parallel."""
    text = _EXAMPLE_PATTERNS.sub(lambda _: "\n".join(_patterns(found)) + "\n", starter_text("plan"))
    losses = [port.name for port in found.outputs if not port.type.shape]
    return text.replace("loss: out0", f"loss: {json.dumps(losses[0])}") if losses else text


def _patterns(found: Inspection) -> Iterator[str]:
    from ircli.report.layer_names import star_indices

    batched = [port for port in found.inputs if port.type.shape][:1]  # the other inputs follow the first
    yield "shard:" if batched else "# shard:"
    for port in batched:
        yield "  " + _entry(port.name, ["dp"], port)
    matrices = [port for port in found.params if port.type.ndim > 1 and dtypes.is_float(port.type.dtype)]
    kinds = [(star_indices(port.name), port.type.ndim) for port in matrices]
    counts, examples = Counter(kinds), dict(zip(kinds, matrices))
    if matrices:
        yield "  # To shard a weight, uncomment its line and put tp for one null. Of two products in a row,"
        yield "  # shard the first by its outputs and the second by its inputs. PyTorch's Linear is [outputs, inputs]."
    for kind, port in examples.items():
        if counts[kind] > 1:
            yield f"  # {_entry(kind[0], [], port)}, {counts[kind]} of them"
        else:
            yield f"  # {_entry(port.name, [], port)}"


def _entry(pattern: str, axes: list[str], port: Port) -> str:
    shard = ", ".join(axes + ["null"] * (port.type.ndim - len(axes)))
    return f"{json.dumps(pattern)}: [{shard}]   # {port.type.bare}"
