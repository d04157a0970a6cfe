"""Starts each collective of a rank program as early as it can, and waits for it as late as it can.

Communication ops keep their order, so the ranks still agree on it, whichever of them this pass has seen. A
collective moves up to its operands, but into no earlier phase, and past no place where an op with effects or regions
stood: ZeRO-3 then fetches one weight ahead, not all. Its `wait` stands before its first user, or before the next
op that writes in place or has regions. Barriers, `connect`, and collectives with nothing to run beside, still block.

Before:
    program p rank(0) world(2) {
      input x : f32[4]
      a = exp(x)
      s = all_reduce(x, group=[0, 1])
      b = tanh(a)
      y = add(s, b)
      output y
    }
After:
    program p rank(0) world(2) {
      input x : f32[4]
      s = all_reduce(x, group=[0, 1], reduce=sum, use_calc_stream=false) : f32[4]
      a = exp(x) : f32[4]
      b = tanh(a) : f32[4]
      wait(s)
      y = add(s, b) : f32[4]
      output y
    }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ircli.ir import Attrs, Op, Program, Value
from ircli.ops.collectives import barrier, is_asynchronous, wait
from ircli.pipeline import Pass
from ircli.support.errors import InputError, Location


class OverlapComm(Pass):
    name = "overlap-comm"

    def run(self, program: Program) -> Program:
        if program.rank is None or program.layouts():
            raise InputError("this is no finished rank program", Location(program.source), "run `to-local` first")
        return program.replace(ops=_overlap_ops(program.ops))


def _overlap_ops(ops: Sequence[Op]) -> tuple[Op, ...]:
    ops = [
        op.replace(regions=tuple(r._replace(ops=_overlap_ops(r.ops)) for r in op.regions)) if op.regions else op
        for op in ops
    ]
    return tuple(_wait_late(_start_early(ops)))


def _can_overlap(op: Op) -> bool:
    """A collective without results is there only to be waited for."""
    return op.kind.is_collective and bool(op.results) and op.kind is not barrier and not is_asynchronous(op)


def _start_early(ops: Sequence[Op]) -> list[Op]:
    """Slot i holds the collective, if any, that comes to stand before op i, and then that op unless it has moved."""
    slots: list[list[Op]] = [[] for _ in ops]
    ready: dict[Value, int] = {}
    floor = 0
    for index, op in enumerate(ops):
        if index and op.origin.phase != ops[index - 1].origin.phase:
            floor = index
        earliest = max([floor, *(ready.get(value, 0) for value in op.operands)])
        slots[earliest if _can_overlap(op) else index].insert(0, op)
        ready.update(dict.fromkeys(op.results, index + 1))
        if op.kind.effects or op.regions:
            floor = index + 1
    return [op for slot in slots for op in slot]


def _wait_late(ops: Sequence[Op]) -> list[Op]:
    first_read: dict[Value, int] = {}
    due: dict[int, int] = {}
    fence = len(ops)
    for index, op in reversed(list(enumerate(ops))):
        if _can_overlap(op):
            due[index] = min(fence, *(first_read.get(value, fence) for value in op.results))
        if op.regions or op.kind.writes is not None:
            fence = index
        first_read.update(dict.fromkeys(op.operands, index))
    waits: defaultdict[int, list[Op]] = defaultdict(list)
    result = []
    for index, op in enumerate(ops):
        result += waits.pop(index, [])
        if due.get(index, 0) > index + 1:
            op = op.replace(attrs=Attrs(op.attrs | {"use_calc_stream": False}))
            origin = op.origin.because(f"the {op.kind.name} ran beside other ops until here")
            waits[due[index]].append(Op(wait, op.results, (), wait.bind({}, 0), origin))
        result.append(op)
    return result + waits[len(ops)]
