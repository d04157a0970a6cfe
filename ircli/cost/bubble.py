"""The tasks of a pipelined step, and its bubble: the share of the step for which a rank is idle.

For one chunk, forward, input gradient and weight gradient take one unit each, and nothing else takes any time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ircli.analysis.functions import Functions
from ircli.cost.flops import flops_of
from ircli.cost.timeline import StandIn, Timeline, peers
from ircli.ir import Op, Program, walk
from ircli.ops.scheduling import call, function


class Task(NamedTuple):
    """`ops` are its places among the program's top-level ops."""

    kind: str
    micro_batch: int
    chunk: int
    ops: range

    @property
    def units(self) -> int:
        return 2 if self.kind == "backward" else 1


def tasks_of(program: Program) -> list[Task]:
    """The calls of a scheduled program, or the tasks that an unscheduled one amounts to."""
    calls = [(index, op.attrs) for index, op in enumerate(program.ops) if op.kind is call and op.attrs["task"]]
    tasks = [Task(a["task"], a["micro_batch"] or 0, a["chunk"] or 0, range(index, index + 1)) for index, a in calls]
    return tasks or _stretches(program.ops)


def _stretches(ops: Sequence[Op]) -> list[Task]:
    """A task is a stretch of matrix products. It ends with its phase, or when the rank hands on and takes over."""
    tasks: list[Task] = []
    handed_on = took_over = False
    for index, op in enumerate(ops):
        receivers, senders = peers(op) if op.kind.communicates else ((), ())
        took_over |= handed_on and bool(senders) and not receivers
        handed_on |= bool(receivers) and not senders
        if op.origin.phase == "optimizer" or op.kind is function or not any(map(flops_of, walk([op]))):
            continue
        kind = "forward" if op.origin.phase == "forward" else "backward"
        if tasks and tasks[-1].kind == kind and not took_over:
            tasks[-1] = tasks[-1]._replace(ops=range(tasks[-1].ops.start, index + 1))
        else:
            tasks.append(Task(kind, 0, 0, range(index, index + 1)))
        handed_on = took_over = False
    return tasks


def bubble_of(programs: Sequence[Program], stand_in: StandIn) -> float | None:
    """The largest over the ranks that have tasks, or None if they wait for each other."""
    timeline = Timeline(stand_in)
    for program in programs:
        durations = [0] * len(program.ops)
        for task in tasks_of(program):
            durations[task.ops.start] = task.units
        timeline.add(program.rank or 0, program.ops, durations, Functions(program))
    if (step := timeline.run()) is None:
        return None
    length, lanes = step
    return max(((length - lane.busy) / length for lane in lanes.values() if lane.busy), default=0.0)
