"""Reports on passes and costs, and compares programs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

from ircli.api.partitioning import (
    Checking,
    Passes,
    build_pipeline,
    is_whole_program,
    list_programs,
    partition,
    partition_stages,
)
from ircli.ir import Mesh, Program
from ircli.ir.rank_classes import expand_classes
from ircli.pipeline import Pass
from ircli.support.errors import InputError, suggest

if TYPE_CHECKING:
    from ircli.report.cost.report import CostReport
    from ircli.report.diff.programs import Difference
    from ircli.report.partition.report import PartitionReport


def report_partition(
    program: Program, ranks: Iterable[int] | None = None, *, passes: Passes = "default", **checking: Unpack[Checking]
) -> PartitionReport:
    """What each pass does on the way to the rank programs. The arguments are those of `partition`."""
    from ircli.report.partition.report import PartitionReport

    report, chosen = PartitionReport(), None if ranks is None else list(ranks)
    for index, stages in enumerate(partition_stages(program, chosen, passes=passes, **checking)):
        report.add(index if chosen is None else chosen[index], stages)
    return report


def report_cost(
    program: Program | Sequence[Program],
    *,
    cluster: str | Path | None = None,
    passes: Passes | None = None,
    **checking: Unpack[Checking],
) -> CostReport:
    """What rank programs cost on a `cluster`, given by name or as a file.

    A whole program is partitioned first, by the pipeline `default` unless `passes` are given; in a large world, only
    for one rank of each class.
    """
    from ircli import __version__
    from ircli.cost.cluster import read_cluster
    from ircli.report.cost.report import CostReport
    from ircli.report.cost.summary import Origins
    from ircli.sharding.representatives import choose_representatives

    programs, machines = list_programs(program), read_cluster(cluster)
    if not is_whole_program(programs):
        if passes is not None or any(checking.values()):
            hint = "leave out `passes`, `verify_each` and `observer`, or give the whole program"
            raise InputError("no pass runs on rank programs: they are costed as they are", hint=hint)
        return CostReport(expand_classes(programs), machines)
    pipeline = build_pipeline("default" if passes is None else passes, **checking)
    shared = pipeline.run_shared(programs[0])
    chosen = choose_representatives(shared[-1].program, pipeline.treats_ranks_alike)
    ranks = [pipeline.run_rest(shared, rank)[-1].program for rank in chosen.classes]
    spelled = list(map(_spell_pass, pipeline.passes))
    return CostReport(ranks, machines, Origins(shared[0].program, shared[-1].program, chosen, spelled, __version__))


def _spell_pass(step: Pass) -> str:
    """As `-p` takes it, with the options that are not at their defaults."""
    values = {name: getattr(step, name) for name in step.options()}
    given = [f"{name}={value}" for name, value in values.items() if value != getattr(type(step), name, None)]
    return f"{step.name}:{','.join(given)}" if given else step.name


def diff(
    old: Program | Sequence[Program], new: Program | Sequence[Program], *, only: Literal["comm"] | None = None
) -> Difference:
    """How two programs, or two sets of rank programs, differ. For `only="comm"` partitions whole programs first."""
    from ircli.cost.traffic import meshes_of
    from ircli.report.diff.communication import diff_communication
    from ircli.report.diff.programs import diff_programs

    def ranks_and_meshes(programs: list[Program]) -> tuple[list[Program], list[Mesh]]:
        return (partition(programs[0]), meshes_of(programs[0])) if is_whole_program(programs) else (programs, [])

    old, new = expand_classes(list_programs(old)), expand_classes(list_programs(new))
    if only is None:
        return diff_programs(old, new)
    if only != "comm":
        raise InputError(f"cannot compare only {only!r}", hint=suggest(only, ["comm"]))
    (old_ranks, old_meshes), (new_ranks, new_meshes) = ranks_and_meshes(old), ranks_and_meshes(new)
    return diff_communication(old_ranks, new_ranks, old_meshes, new_meshes)
