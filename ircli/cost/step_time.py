"""The time of a step on a cluster, and how much of the cluster's flops the model gets out of it. Both are estimates."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ircli.cost.cluster import Cluster
from ircli.cost.durations import Durations, holds_up
from ircli.cost.flops import flops_of, model_flops_of, product_dtype
from ircli.cost.op_counts import Tally
from ircli.cost.timeline import Lane, StandIn, Step, Timeline
from ircli.ir import Program
from ircli.ops.scheduling import call

ASSUMPTIONS = (
    "matrix products, attention, memory and links reach the shares of their peak rates that the cluster states",
    "each run of elementwise ops is one kernel, and attention skips what a causal mask hides",
    "a collective holds up its rank unless it is asynchronous; a transfer runs beside it",
    "ranks fill the nodes in order, and none is slower than the others",
)


class Spending(NamedTuple):
    """The seconds of one rank's step. `waiting` is for other ranks, for the host, and for what runs beside it."""

    products: float
    other_ops: float
    collectives: float
    waiting: float


class Estimate(NamedTuple):
    """`spending` is that of `busiest`, the rank that is occupied for longest."""

    step_time: float
    mfu: float
    lanes: dict[int, Lane]
    busiest: int
    spending: Spending


def estimate_step(
    programs: Sequence[Program], stand_in: StandIn, cluster: Cluster, lowered: Program | None
) -> Estimate | None:
    """None if the ranks wait for each other. Without their `lowered` source, repeated products count as the model's."""
    calls: dict[Hashable, float] = {}
    durations = [Durations(program, cluster, calls) for program in programs]
    if (step := simulate_step(programs, durations, stand_in)) is None:
        return None
    if lowered:
        ideal = _ideal_time(lowered, cluster) / lowered.world
    else:
        ideal = sum(_ideal_time(program, cluster) for program in programs) / len(programs)
    busiest, own = max(zip(programs, durations), key=lambda pair: step.lanes[pair[1].rank].busy)
    spending = _spending(busiest, own, step.length)
    mfu = ideal / step.length if step.length else 0
    return Estimate(step.length, mfu, step.lanes, busiest.rank or 0, spending)


def simulate_step(programs: Sequence[Program], durations: Sequence[Durations], stand_in: StandIn) -> Step | None:
    timeline = Timeline(stand_in)
    for program, own in zip(programs, durations):
        timeline.add(own.rank, program.ops, own.along(program.ops), own.functions)
    return timeline.run()


def _ideal_time(program: Program, cluster: Cluster) -> float:
    """What one device needs for the model's own products, at its full rate."""
    charges = Tally(program, lambda op: model_flops_of(op) or None).charges
    return sum(float(each * times) / cluster.flops_in(product_dtype(op)) for op, each, times, _ in charges)


def _spending(program: Program, durations: Durations, step_time: float) -> Spending:
    products = other_ops = collectives = 0.0
    for op in program.ops:
        if op.kind is call:
            durations.enter(op)
    for op, each, times, _ in Tally(program, lambda op: durations.of(op) if holds_up(op) else None).charges:
        if op.kind.communicates:
            collectives += each * times
        elif flops_of(op):
            products += each * times
        else:
            other_ops += each * times
    waiting = step_time - products - other_ops - collectives
    return Spending(products, other_ops, collectives, waiting if waiting > 1e-9 * step_time else 0.0)  # not rounding
