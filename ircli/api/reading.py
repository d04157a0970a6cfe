"""Reads programs and tensors."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ircli import formats
from ircli.api.ignored import refuse_idle_mesh, refuse_idle_settings, refuse_idle_sizes, refuse_on_ranks
from ircli.formats.options import ReadOptions
from ircli.formats.plan.apply import add_plan_options, apply_plan, read_on_mesh
from ircli.formats.plan.overrides import Overrides, PlanFiles, load_plan
from ircli.ir import Program
from ircli.support.errors import InputError, Location, suggest
from ircli.support.files import STANDARD_STREAM
from ircli.support.plugins import load_installed
from ircli.support.progress import report_progress

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ircli.report.inspect.inspection import Inspection


class Reading(TypedDict, total=False):
    """How a program is read: `--plan`, `--set`, `--mesh`, `--dim` and `--shape`. Several plans merge in order."""

    plan: PlanFiles
    settings: Sequence[str]
    mesh: Mapping[str, int] | None
    dims: Mapping[str, int] | None
    shapes: Mapping[str, Sequence[int]] | None


def load_all(
    path: str | Path, *, inputs: Sequence[str | Path] = (), whole: Program | None = None, **reading: Unpack[Reading]
) -> list[Program]:
    """One whole program with its plan, or the rank programs of a folder or a stream. "-" is standard input.

    The tensor files in `inputs` supply the sizes that are still dynamic. `whole` supplies the sizes of uneven shards,
    which Paddle's rank dumps lose.
    """
    return load_together([path], inputs=inputs, whole=whole, **reading)[0]


def load_together(
    paths: Sequence[str | Path],
    *,
    inputs: Sequence[str | Path] = (),
    whole: Program | None = None,
    **reading: Unpack[Reading],
) -> list[list[Program]]:
    """As `load_all`, for each of the paths. An option is refused only if it can take no effect on any of them."""
    at_hand = {}
    if inputs:
        from ircli.formats.tensors import tensor_shapes

        at_hand = tensor_shapes(inputs)
    with report_progress("read"):
        overrides, options = how_to_read(**reading)
        options = options._replace(fallback_shapes=at_hand, whole=whole)
        read = [read_on_mesh(path, overrides, options) for path in paths]
        if whole_programs := _whole_programs(read):
            refuse_idle_sizes(whole_programs, add_plan_options(options, overrides))
            refuse_idle_settings(whole_programs, overrides)
        else:
            refuse_on_ranks([program for programs in read for program in programs], overrides, options)
        planned = [[apply_plan(program, overrides) for program in programs] for programs in read]
        if whole_programs:
            refuse_idle_mesh(_whole_programs(planned), overrides, options)
        return planned


def load_classes(path: str | Path) -> list[Program] | None:
    """The classes of ranks in a folder that has a file for every rank, if they can be read as that."""
    if str(path) == STANDARD_STREAM or not os.path.isdir(path):
        return None
    from ircli.formats.class_folders import read_classes

    with report_progress("read"):
        classes = read_classes(Path(path))
        return classes and list(map(apply_plan, classes))


def _whole_programs(read: Iterable[Sequence[Program]]) -> list[Program]:
    return [program for programs in read for program in programs if program.rank is None]


def how_to_read(
    plan: PlanFiles = None,
    settings: Sequence[str] = (),
    mesh: Mapping[str, int] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> tuple[Overrides, ReadOptions]:
    fixed = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    flags = [settings] if isinstance(settings, str) else settings
    return load_plan(plan, flags), ReadOptions(mesh or {}, dims or {}, fixed)


def load(path: str | Path, *, inputs: Sequence[str | Path] = (), **reading: Unpack[Reading]) -> Program:
    """The one program in a file of any readable form."""
    programs = load_all(path, inputs=inputs, **reading)
    if len(programs) != 1:
        message = f"this holds {len(programs)} rank programs, where one program is needed"
        raise InputError(message, Location(str(path)), "give the whole program, or one rank's file")
    return programs[0]


def parse(text: str, name: str = "<string>") -> Program:
    """The program in `text`, in any textual form."""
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
    from ircli.api.starters import plan_for, starter_text

    if path is not None and name != "plan":
        raise InputError(f"the starter {name!r} is the same for every program", hint="leave out --for, or name `plan`")
    return starter_text(name) if path is None else plan_for(inspect(path))


def inspect(path: str | Path, *, rank: int | None = None, **reading: Unpack[Reading]) -> Inspection:
    """The names and sizes in a file, and what a plan's patterns match. `rank` picks one of several rank programs.

    Unsupported ops, dynamic sizes and a plan that does not fit raise nothing: the result holds them.
    """
    from ircli.api.partitioning import optimize
    from ircli.formats.lenient import read_leniently
    from ircli.ir.rewriting.vectors import unpack_vectors
    from ircli.report.inspect.inspection import Inspection
    from ircli.sharding.roles import assign_roles

    overrides, options = how_to_read(**reading)
    found = read_leniently(path, overrides, options, rank)
    if found.program.rank is not None:
        refuse_on_ranks([found.program], overrides, options)
        return Inspection(found)
    refuse_idle_sizes([found.program], add_plan_options(options, overrides))
    try:
        if not found.error:
            refuse_idle_settings([found.unplanned], overrides)
            refuse_idle_mesh([found.program], overrides, options)
            if "parallel" in found.program.plan.given and not found.omissions.unsupported:
                return Inspection(found, assign_roles(unpack_vectors(optimize(found.program, ["functionalize"])))[1])
    except InputError as error:
        found = found._replace(error=error)
    return Inspection(found)


def listing(topic: str) -> list[dict[str, Any]]:
    """The rows of `ircli list TOPIC --json`."""
    from ircli.api.catalog import TOPICS

    if topic not in TOPICS:
        raise InputError(f"cannot list {topic!r}", hint=suggest(topic, TOPICS))
    load_installed()
    return TOPICS[topic]()
