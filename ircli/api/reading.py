"""Reads programs and tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ircli import formats
from ircli.formats.options import ReadOptions
from ircli.ir import InputError, Location, Program, suggest
from ircli.ir.activity import activity
from ircli.ir.plugins import load_installed

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ircli.report.inspection import Inspection


class Reading(TypedDict, total=False):
    """How a program is read: `--plan`, `--set`, `--mesh`, `--dim` and `--shape`."""

    plan: str | Path | None
    settings: Sequence[str]
    mesh: Mapping[str, int] | None
    dims: Mapping[str, int] | None
    shapes: Mapping[str, Sequence[int]] | None


def load_all(
    path: str | Path, *, inputs: Sequence[str | Path] = (), whole: Program | None = None, **reading: Unpack[Reading]
) -> list[Program]:
    """One whole program with its plan, or the rank programs of a folder or a stream. "-" is standard input.

    The tensor files in `inputs` supply the sizes that are still dynamic. `whole` supplies the sizes of uneven pieces,
    which Paddle's rank dumps lose.
    """
    at_hand = {}
    if inputs:
        from ircli.formats.tensors import tensor_shapes

        at_hand = tensor_shapes(inputs)
    with activity("read"):
        plan, settings, options = _how_to_read(**reading)
        return formats.load(path, plan, settings, options._replace(fallback_shapes=at_hand, whole=whole))


def _how_to_read(
    plan: str | Path | None = None,
    settings: Sequence[str] = (),
    mesh: Mapping[str, int] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> tuple[str | Path | None, Sequence[str], ReadOptions]:
    fixed = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    return plan, [settings] if isinstance(settings, str) else settings, ReadOptions(mesh or {}, dims or {}, fixed)


def load(path: str | Path, *, inputs: Sequence[str | Path] = (), **reading: Unpack[Reading]) -> Program:
    """The one program in a file of any readable form."""
    programs = load_all(path, inputs=inputs, **reading)
    if len(programs) != 1:
        message = f"this holds {len(programs)} rank programs, where one program is needed"
        raise InputError(message, Location(str(path)), "give the whole program, or one rank's file")
    return programs[0]


def parse(text: str, name: str = "<string>") -> Program:
    """The program that `text` spells, in any textual form."""
    return formats.parse_program(text, name)


def load_tensors(paths: str | Path | Iterable[str | Path]) -> Mapping[str, NDArray[Any]]:
    """The tensors of the files that `--inputs` takes, by name. Each is read when first used, and later files win."""
    from ircli.formats import tensors

    return tensors.load_tensors([paths] if isinstance(paths, str | Path) else paths)


def save_tensors(path: str | Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    """Writes `.safetensors` if the name ends so, and `.npz` otherwise."""
    from ircli.formats.tensors import save_tensors

    save_tensors(path, tensors)


def starter(name: str = "program", path: str | Path | None = None) -> str:
    """The text that `ircli init NAME` writes. A plan may take its names from the program at `path`."""
    from ircli.starters import plan_for, starter_text

    if path is not None and name != "plan":
        raise InputError(f"the starter {name!r} is the same for every program", hint="leave out --for, or name `plan`")
    return starter_text(name) if path is None else plan_for(inspect(path))


def inspect(path: str | Path, *, rank: int | None = None, **reading: Unpack[Reading]) -> Inspection:
    """The names and sizes in a file, and what a plan's patterns match. `rank` picks one of several rank programs.

    Unsupported ops, dynamic sizes and a plan that does not fit raise nothing: the result holds them.
    """
    from ircli.formats.settings import load_plan
    from ircli.formats.survey import survey
    from ircli.report.inspection import Inspection

    plan, settings, options = _how_to_read(**reading)
    return Inspection(survey(path, load_plan(plan, settings), options, rank))


def listing(topic: str) -> list[dict[str, Any]]:
    """The rows of `ircli list TOPIC --json`."""
    from ircli.catalog import TOPICS

    if topic not in TOPICS:
        raise InputError(f"cannot list {topic!r}", hint=suggest(topic, TOPICS))
    load_installed()
    return TOPICS[topic]()
