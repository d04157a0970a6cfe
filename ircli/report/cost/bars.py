"""The estimated step as the terminal and the page both show it: rows of bars, and where the time goes."""

from collections.abc import Hashable
from math import isclose
from typing import NamedTuple

from ircli.cost.cluster import Cluster
from ircli.cost.step_time import Estimate
from ircli.cost.timeline import Lane
from ircli.ir import Op, Program
from ircli.ops.scheduling import call
from ircli.report.cost.summary import CostSummary, RankCost
from ircli.support.text import format_count
from ircli.support.units import format_seconds

# The letter of each kind of bar.
KINDS = {
    "forward": "F",
    "backward": "B",
    "input_gradient": "I",
    "weight_gradient": "W",
    "recompute": "R",
    "optimizer": "O",
    "collective": "c",
}


class Bar(NamedTuple):
    """A call, which has a micro-batch and a chunk, or a stretch of other ops of one kind."""

    kind: str
    start: float
    end: float
    micro_batch: int | None = None
    chunk: int | None = None


class BarRow(NamedTuple):
    """Ranks whose steps look the same. `cost` and `lane` are those of the first."""

    ranks: list[int]
    bars: tuple[Bar, ...]
    cost: RankCost
    lane: Lane


def bar_rows(report: CostSummary) -> list[BarRow]:
    if report.estimate is None:
        return []
    rows: dict[Hashable, BarRow] = {}
    for rank, lane in report.estimate.lanes.items():
        cost = report.costs[rank]
        bars = _bars(cost.step, lane)
        rows.setdefault((bars, cost.figures), BarRow([], bars, cost, lane)).ranks.extend(report.chosen.stages[rank])
    return list(rows.values())


def _bars(program: Program, lane: Lane) -> tuple[Bar, ...]:
    bars: list[Bar] = []
    for op, (start, end) in zip(program.ops, lane.spans):
        if op.kind is call and op.attrs["task"]:
            bars.append(Bar(op.attrs["task"], start, end, op.attrs["micro_batch"], op.attrs["chunk"]))
        elif start < end:
            if bars and bars[-1].micro_batch is None and bars[-1].kind == _kind(op) and isclose(bars[-1].end, start):
                start = bars.pop().start
            bars.append(Bar(_kind(op), start, end))
    return tuple(bars)


def describe_busiest(estimate: Estimate) -> str:
    spent = (f"{name.replace('_', ' ')} {format_seconds(time)}" for name, time in estimate.spending._asdict().items())
    return f"Rank {estimate.busiest} is the busiest: {', '.join(spent)}."


def describe_error(cluster: Cluster) -> str:
    if cluster.measured is None:
        return f"No run on {cluster.name} was measured, so the error of this estimate is not known."
    name, runs, time, memory = cluster.measured
    errors = f"{time:.0%} in time" + ("" if memory is None else f" and {memory:.0%} in memory")
    return f"On {format_count(runs, 'published run')} on {name}, this estimate was off by a mean of {errors}."


def _kind(op: Op) -> str:
    return "collective" if op.kind.communicates else op.origin.phase
