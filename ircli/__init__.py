"""ircli: partition a tensor program over a mesh of devices, and verify the rank programs.

These functions do all that the commands do. Bad input raises `InputError`, and rank programs that cannot run
raise `CheckFailed`. numpy is imported only by the functions that compute.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from ircli import formats
from ircli.formats import write
from ircli.formats.options import ReadOptions
from ircli.ir import CheckFailed, IllFormed, InputError, InternalError, IrcliError, Location, Mesh, Program, suggest
from ircli.ir.activity import activity
from ircli.ir.calls import inlined
from ircli.ir.classes import SMALL_WORLD, expanded, rewritten
from ircli.ir.plugins import load_installed
from ircli.ops.storage import files_as_ports
from ircli.pipeline import Observer, Pass, Pipeline, RankPass, Stage, load_plugin, parse_passes, read_pipeline

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ircli.capture import Capture
    from ircli.report.cost import CostReport
    from ircli.report.diff import Difference
    from ircli.report.inspection import Inspection
    from ircli.report.partition import PartitionReport
    from ircli.verify import Verdict

if not Path(__path__[0], "passes").is_dir():  # in a checkout, `passes` and `specs` lie beside this folder
    __path__.append(str(Path(__path__[0]).parent))

__version__ = "0.1.0"
__all__ = [
    "CheckFailed", "IllFormed", "InputError", "InternalError", "IrcliError", "Pass", "Program", "RankPass", "Stage",
    "capture_script", "complete_ranks", "diff", "inspect", "listing", "load", "load_all", "load_plugin", "load_tensors",
    "meaning", "optimize", "parse", "partition", "partition_stages", "report_cost", "report_partition", "run",
    "save_tensors", "starter", "verify_program", "verify_ranks", "write",
]  # fmt: skip

Passes = str | Path | Sequence[str | Pass]
"""A pipeline's name or file, or passes one by one, spelled as for `-p`."""


class Reading(TypedDict, total=False):
    """How a program is read: `--plan`, `--set`, `--mesh`, `--dim` and `--shape`."""

    plan: str | Path | None
    settings: Sequence[str]
    mesh: Mapping[str, int] | None
    dims: Mapping[str, int] | None
    shapes: Mapping[str, Sequence[int]] | None


class Checking(TypedDict, total=False):
    """`verify_each` checks the IR after every pass, and `observer` is called with the `Stage` that each one leaves."""

    verify_each: bool
    observer: Observer | None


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


def _pipeline(passes: Passes, verify_each: bool = False, observer: Observer | None = None) -> Pipeline:
    if isinstance(passes, str | Path):
        return Pipeline(read_pipeline(passes)[1], verify_each, observer)
    steps = [step for entry in passes for step in (parse_passes(entry) if isinstance(entry, str) else [entry])]
    return Pipeline(steps, verify_each, observer)


def optimize(program: Program, passes: Passes, *, rank: int | None = None, **checking: Unpack[Checking]) -> Program:
    """The program after the passes. `rank` is for those that need one."""
    return _pipeline(passes, **checking).run(program, rank)


def meaning(program: Program) -> Program:
    """The one-device program that a program and its plan stand for."""
    return optimize(program, "meaning")


def partition(
    program: Program,
    ranks: Iterable[int] | None = None,
    *,
    distinct: bool = False,
    passes: Passes = "default",
    **checking: Unpack[Checking],
) -> list[Program]:
    """The programs of the given ranks, by default of all.

    With `distinct`, those of the first rank of each class; each says which ranks it `stands_for`.
    """
    runs = partition_stages(program, ranks, distinct=distinct, passes=passes, **checking)
    return [stages[-1].program for stages in runs]


def partition_stages(
    program: Program,
    ranks: Iterable[int] | None = None,
    *,
    distinct: bool = False,
    passes: Passes = "default",
    **checking: Unpack[Checking],
) -> Iterator[list[Stage]]:
    """As `partition`, but for each rank in turn the program as every pass left it."""
    pipeline = _pipeline(passes, **checking)
    if distinct and ranks is not None:
        raise InputError("`distinct` chooses the ranks itself", hint="leave out `ranks`")
    return iter(_stages_of_classes(program, pipeline)) if distinct else pipeline.run_for_ranks(_whole(program), ranks)


def _listed(program: Program | Sequence[Program]) -> list[Program]:
    programs = [program] if isinstance(program, Program) else list(program)
    if not programs:
        raise InputError("the list of rank programs is empty")
    return programs


def _is_whole(programs: Sequence[Program]) -> bool:
    return len(programs) == 1 and programs[0].rank is None


def _stages_of_classes(program: Program, pipeline: Pipeline) -> list[list[Stage]]:
    from ircli.sharding.symmetry import classes_of

    shared = pipeline.run_shared(_whole(program))
    stages = cache(lambda rank: pipeline.run_rest(shared, rank))
    with activity("classes"):
        classes = classes_of(shared[-1].program, lambda rank: stages(rank)[-1].program, pipeline.treats_ranks_alike)
    return [[*stages(rank)[:-1], stages(rank)[-1]._replace(program=each)] for rank, each in classes.items()]


def _whole(program: Program) -> Program:
    if program.rank is not None:
        hint = "give the whole program that it was made from"
        raise InputError(f"this is already the program of rank {program.rank}", Location(program.source), hint)
    return program


def complete_ranks(ranks: Sequence[Program], program: Program | None = None) -> list[Program]:
    """Rank programs, whoever made them, with calls inlined, writes resolved, and files as inputs and outputs.

    An input or output that names no piece takes the one that the whole `program` gives it. Raises CheckFailed if a
    write races with communication.
    """
    from ircli.runtime.races import early_writes

    for fault in early_writes(ranks):
        raise fault
    return _completed([*map(inlined, expanded(ranks))], program, program and meaning(program))


def _completed(ranks: Sequence[Program], program: Program | None, its_meaning: Program | None) -> list[Program]:
    resolve = _pipeline(["functionalize"])
    completed = rewritten(ranks, lambda each: resolve.run(files_as_ports(each)))
    if program is None or its_meaning is None:
        return completed
    from ircli.verify.foreign import leaves_open, with_pieces

    completed = with_pieces(completed, its_meaning)
    if leaves_open(completed, its_meaning):  # the passes' choice is then only a claim, which the checks examine
        shared = takewhile(lambda step: not isinstance(step, RankPass), read_pipeline("default")[1])
        completed = with_pieces(completed, optimize(program, list(shared)))
    return completed


def run(
    program: Program | Sequence[Program],
    inputs: Mapping[str, NDArray[Any]],
    *,
    seed: int | None = None,
    backend: str = "numpy",
    fallback: bool = True,
    timeout: float = 600.0,
    files: str | Path | None = None,
    resume: str | Path | None = None,
    save: str | Path | None = None,
) -> dict[str, NDArray[Any]]:
    """The outputs and updates, by name: of a whole program on one device, or of rank programs together.

    With a `seed`, inputs that are neither given nor have an initial value are drawn at random. The other keywords
    are the options of `ircli run`. Under torchrun, rank 0 gets the results and the others get none.
    """
    from ircli.runtime.backends import find_backend
    from ircli.runtime.execution import Folders, execute

    programs = _listed(program)
    whole, device = programs[0].rank is None, find_backend(backend)
    programs = [meaning(programs[0])] if whole else complete_ranks(programs)
    if not whole and not device.simulated:
        from ircli.verify.comm import require_matched

        require_matched(programs)
    return execute(programs, inputs, device, Folders(files, resume, save), seed, fallback, timeout)


def verify_program(
    program: Program,
    *,
    checks: Sequence[str] | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
    passes: Passes = "default",
    **checking: Unpack[Checking],
) -> Verdict:
    """Partitions a whole program, and checks the result. A large world costs no more than its classes of ranks."""
    ranks = partition(program, distinct=program.count_ranks() > SMALL_WORLD, passes=passes, **checking)
    return verify_ranks(ranks, program, checks=checks, inputs=inputs)


def verify_ranks(
    ranks: Sequence[Program],
    program: Program | None = None,
    *,
    checks: Sequence[str] | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
) -> Verdict:
    """Checks that rank programs cannot hang and, given the whole `program`, that they compute what it does."""
    from ircli.runtime.races import early_writes
    from ircli.verify import verify

    its_meaning = program and meaning(program)
    return verify(its_meaning, _completed(ranks, program, its_meaning), checks, inputs, races=early_writes(ranks))


def report_partition(
    program: Program, ranks: Iterable[int] | None = None, *, passes: Passes = "default", **checking: Unpack[Checking]
) -> PartitionReport:
    """What each pass does on the way to the rank programs. The arguments are those of `partition`."""
    from ircli.report.partition import PartitionReport

    report, chosen = PartitionReport(), None if ranks is None else list(ranks)
    for index, stages in enumerate(partition_stages(program, chosen, passes=passes, **checking)):
        report.add(index if chosen is None else chosen[index], stages)
    return report


def report_cost(
    program: Program | Sequence[Program],
    *,
    cluster: str | Path | None = None,
    passes: Passes = "default",
    **checking: Unpack[Checking],
) -> CostReport:
    """What rank programs cost on a `cluster`, given by name or as a file.

    A whole program is partitioned first; in a large world, only for one rank of each class.
    """
    from ircli.report.cluster import read_cluster
    from ircli.report.cost import CostReport, Origins
    from ircli.report.representatives import representatives

    programs, machines = _listed(program), read_cluster(cluster)
    if not _is_whole(programs):
        return CostReport(expanded(programs), machines)
    pipeline = _pipeline(passes, **checking)
    shared = pipeline.run_shared(programs[0])
    chosen = representatives(shared[-1].program, pipeline.treats_ranks_alike)
    ranks = [pipeline.run_rest(shared, rank)[-1].program for rank in chosen.classes]
    return CostReport(ranks, machines, Origins(shared[0].program, shared[-1].program, chosen))


def diff(
    old: Program | Sequence[Program], new: Program | Sequence[Program], *, only: Literal["comm"] | None = None
) -> Difference:
    """How two programs, or two sets of rank programs, differ. For `only="comm"` whole ones are partitioned first."""
    from ircli.report.diff import diff_communication, diff_programs
    from ircli.report.traffic import meshes_of

    def ranks_and_meshes(programs: list[Program]) -> tuple[list[Program], list[Mesh]]:
        return (partition(programs[0]), meshes_of(programs[0])) if _is_whole(programs) else (programs, [])

    old, new = expanded(_listed(old)), expanded(_listed(new))
    if only is None:
        return diff_programs(old, new)
    if only != "comm":
        raise InputError(f"cannot compare only {only!r}", hint=suggest(only, ["comm"]))
    (old_ranks, old_meshes), (new_ranks, new_meshes) = ranks_and_meshes(old), ranks_and_meshes(new)
    return diff_communication(old_ranks, new_ranks, old_meshes, new_meshes)


def capture_script(
    script: str | Path,
    arguments: Sequence[str] = (),
    *,
    world: int,
    fake: bool = False,
    ranks: Iterable[int] | None = None,
    framework: str | None = None,
    timeout: float = 600.0,
    quiet: bool = False,
) -> Capture:
    """Runs a training script once per rank, and records what each does. The keywords are `ircli capture`'s options.

    A script that hangs raises nothing: the result says where its ranks are `stuck`.
    """
    from ircli.capture import record

    return record(
        str(script), arguments, world, ranks=ranks, fake=fake, framework=framework, timeout=timeout, quiet=quiet
    )


def listing(topic: str) -> list[dict[str, Any]]:
    """The rows of `ircli list TOPIC --json`."""
    from ircli.catalog import TOPICS

    if topic not in TOPICS:
        raise InputError(f"cannot list {topic!r}", hint=suggest(topic, TOPICS))
    load_installed()
    return TOPICS[topic]()
