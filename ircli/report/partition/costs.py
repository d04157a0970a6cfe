"""The memory and the time of a partition: those of `ircli report`, from the programs that `partition` has at hand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from ircli.analysis.trip_counts import TripCounts
from ircli.cost.cluster import read_cluster
from ircli.cost.step_time import Estimate
from ircli.cost.timeline import StandIn
from ircli.ir import Op, Program, StackType
from ircli.ir.rank_classes import SMALL_WORLD, expand_classes
from ircli.ops.scheduling import call, function
from ircli.pipeline.base import PASSES
from ircli.report.cost.summary import CostSummary, Origins
from ircli.sharding.rank_classes import Classes
from ircli.sharding.representatives import Representatives, choose_representatives
from ircli.support.plugins import is_built_in
from ircli.support.progress import report_progress
from ircli.support.units import format_bytes

_MOST_FOLLOWED_OPS = 1_000_000  # a few seconds


class PartitionCost(CostSummary):
    """Memory is followed once per class of ranks, given as a program and the ranks that it stands for.

    `timed` has the programs and the `stages` by which `ircli report` times a step, if all ranks are at hand.
    """

    @report_progress("cost")
    def __init__(
        self,
        source: Program,
        lowered: Program,
        classes: Sequence[tuple[Program, Sequence[int]]],
        timed: tuple[Sequence[Program], Classes] | None,
    ) -> None:
        self._timed, stages = timed or ((), {})
        chosen = Representatives({program.rank or 0: ranks for program, ranks in classes}, stages)
        super().__init__([program for program, _ in classes], read_cluster(), Origins(source, lowered, chosen))

    def simulated(self) -> tuple[list[Program], StandIn]:
        stages = self.chosen.stages
        at_hand = expand_classes(self._timed) if self.source.world <= SMALL_WORLD else self._timed
        programs = {program.rank: program for program in at_hand}
        firsts = {rank: first for first, ranks in stages.items() for rank in ranks}
        return [programs[first] for first in stages], firsts.__getitem__ if len(stages) < len(firsts) else None

    @property
    def step(self) -> Estimate | None:
        """None without all ranks, or if they wait for each other."""
        return self.estimate if self._timed else None

    @property
    def notes(self) -> list[str]:
        notes = [*(self._doubts["recv_bytes"] | self._doubts["peak_memory_bytes"])]
        if self._timed and not self.step:
            notes.append("the ranks wait for each other, so there is no time; `ircli verify` says where")
        if self.peak_memory_bytes > self.cluster.memory:
            device = f"{self.cluster.name}, {format_bytes(self.cluster.memory)}"
            notes.append(f"the peak of memory does not fit a device of {device}")
        return notes


def representatives_of(lowered: Program, rank_passes: Iterable[str]) -> Representatives:
    """As `ircli report` chooses them. A pass that is not built in may single out any rank."""
    return choose_representatives(lowered, all(name in PASSES and is_built_in(PASSES[name]) for name in rank_passes))


def is_quick_to_cost(programs: Iterable[Program]) -> bool:
    """Memory is followed op by op through every call, which can take far longer than partitioning does."""
    return sum(map(_count_followed_ops, programs)) <= _MOST_FOLLOWED_OPS


def _count_followed_ops(program: Program) -> int:
    """A region is followed about twice, and a loop that fills a stack through all of its iterations."""
    functions: dict[str, int] = {}
    trip_counts = cache(lambda: TripCounts(program))

    def count(ops: Sequence[Op]) -> int:
        total = len(ops)
        for op in ops:
            if op.kind is function:
                functions[op.attrs["name"]] = count(op.regions[0].ops)
            elif op.kind is call:
                total += functions[op.attrs["function"]]
            elif op.regions:
                fills_stack = op.loops and any(isinstance(value.type, StackType) for value in op.results)
                times = (trip_counts().of(op) or 1) if fills_stack else 2
                total += times * sum(count(region.ops) for region in op.regions)
        return total

    return count(program.ops)
