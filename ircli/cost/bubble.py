"""The tasks of a pipelined step, and its bubble: the fraction of the step for which a rank is idle.

For one chunk, forward, input gradient and weight gradient take one unit each, and nothing else takes any time.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircli.analysis.functions import Functions
from ircli.cost.flops import flops_of
from ircli.cost.timeline import StandIn, Timeline, peers
from ircli.ir import Op, Program, walk
from ircli.ops.scheduling import call, function


def _task_units(program: Program) -> list[int]:
    """For each top-level op, the length of the task that starts there, if one does."""
    calls = {index: op.attrs["task"] for index, op in enumerate(program.ops) if op.kind is call and op.attrs["task"]}
    units = [0] * len(program.ops)
    for start, kind in (calls or _infer_tasks(program.ops)).items():
        units[start] = 2 if kind == "backward" else 1
    return units


def _infer_tasks(ops: Sequence[Op]) -> dict[int, str]:
    """The start and the kind of each task that an unscheduled program amounts to.

    A task is a stretch of matrix products. It ends with its phase, or when the rank sends and then receives.
    """
    tasks: dict[int, str] = {}
    current = None
    has_sent = False
    for index, op in enumerate(ops):
        receivers, senders = peers(op) if op.kind.communicates else ((), ())
        if has_sent and senders and not receivers:
            current = None
        if receivers and not senders:
            has_sent = True
        if op.origin.phase == "optimizer" or op.kind is function or not any(map(flops_of, walk([op]))):
            continue
        kind = "forward" if op.origin.phase == "forward" else "backward"
        if kind != current:
            tasks[index] = current = kind
        has_sent = False
    return tasks


def bubble_of(programs: Sequence[Program], stand_in: StandIn) -> float | None:
    """The largest over the ranks that have tasks, or None if they wait for each other."""
    timeline = Timeline(stand_in)
    for program in programs:
        timeline.add(program.rank or 0, program.ops, _task_units(program), Functions(program))
    if (step := timeline.run()) is None:
        return None
    length, lanes = step
    return max(((length - lane.busy) / length for lane in lanes.values() if lane.busy), default=0.0)
