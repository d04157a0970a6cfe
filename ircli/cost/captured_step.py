"""One steady step of a captured script, with its ops in the order in which the device can run them."""

from collections.abc import Sequence
from typing import NamedTuple

from ircli.ir import Op, Program, Value
from ircli.ops.collectives import connect
from ircli.ops.device import MARKS, on_stream
from ircli.ops.opaque import is_uninitialised

_STEADY = 3  # an optimizer makes its state in step 1, and DDP its final buckets in step 2


class CapturedStep(NamedTuple):
    """`number` is 0 if no optimizer has stepped."""

    number: int
    recorded: int

    @property
    def note(self) -> str:
        if not self.number:
            return "no optimizer has stepped, so the time is of all that follows the script's set-up"
        which = f"traffic and flops are of all {self.recorded} recorded steps, and the time is of step {self.number}"
        first = ", which also makes the optimizer's state; record two for a steady one" if self.number == 1 else ""
        return which + first


def choose_step(programs: Sequence[Program]) -> CapturedStep | None:
    """The same for all ranks. None if the programs have no steps."""
    if not any(op.origin.step for program in programs for op in program.ops):
        return None
    stepped = [{op.origin.step for op in program.ops if _is_optimizers(op)} for program in programs]
    common = sorted(set.intersection(*list(filter(None, stepped)) or [set()]))
    return CapturedStep(common[:_STEADY][-1], common[-1]) if common else CapturedStep(0, 0)


def cut_step(program: Program, step: CapturedStep | None) -> Program:
    """Without marks. A step runs from the end of one optimizer step to that of the next, so no tear-down is in it."""
    if step is None and program.kinds().isdisjoint(MARKS):
        return program
    ops = [op for op in program.ops if op.kind not in MARKS]
    start, end = _find_bounds(ops, step) if step else (0, len(ops))
    side = {op: max(earliest - start, 0) for op, earliest in find_side_ops(program).items()}
    ordered = _overlap_streams(ops[start:end], side)
    return program.replace(ops=tuple(op for op in ordered if not is_uninitialised(op)))


def find_side_ops(program: Program) -> dict[Op, int]:
    """The ops on side streams, each with the number of ops that it waits for. Marks are not counted."""
    found: dict[Op, int] = {}
    count = left = earliest = 0
    for op in program.ops:
        if op.kind is on_stream:
            left, earliest = op.attrs["ops"], count - op.attrs["ahead"]
        elif op.kind not in MARKS:
            count, left = count + 1, left - 1
            found |= {op: earliest} if left >= 0 else {}
    return found


def _is_optimizers(op: Op) -> bool:
    return op.origin.phase == "optimizer" and op.origin.step > 0 and op.kind not in MARKS


def _find_bounds(ops: Sequence[Op], step: CapturedStep) -> tuple[int, int]:
    ends = {op.origin.step: index + 1 for index, op in enumerate(ops) if _is_optimizers(op)}
    if step.number in ends and step.number - 1 in ends:
        return ends[step.number - 1], ends[step.number]
    own = [index for index, op in enumerate(ops) if op.origin.step == (step.number or 1)]
    return (own[0], own[-1] + 1) if own else (0, 0)


def _overlap_streams(ops: Sequence[Op], side: dict[Op, int]) -> list[Op]:
    """A collective on a side stream starts as early as that stream can, and runs beside the rank.

    What the stream computes from its results is put off until it is needed, or the rank would wait for them there.
    """
    places: dict[Op, tuple[float, int]] = {}
    made: dict[Value, float] = {}
    arriving: set[Value] = set()
    put_off: list[Op] = []
    latest: dict[object, float] = {}  # the collectives of a group keep their order
    for index, op in enumerate(ops):
        place: float = index
        if op in side and (op.kind.is_collective or not op.kind.communicates):
            group = op.attrs["group"] if op.kind.is_collective else None
            place = max(side[op] - 0.5, latest.get(group, -1), *(made.get(value, -1) for value in op.operands))
            if op.kind.is_collective or not arriving.isdisjoint(op.operands):
                arriving.update(op.results)
                put_off += [] if op.kind.is_collective else [op]
        if op.kind.is_collective:
            latest[op.attrs["group"]] = place
        places[op] = place, index
        made |= dict.fromkeys(op.results, place)
    late, needed = set(put_off), dict[Value, tuple[float, int]]()
    for op in reversed(ops):
        if op in late:
            readers = (needed[value] for value in op.results if value in needed)
            places[op] = min(readers, default=(len(ops), 0))[0], places[op][1]
        for value in op.operands:
            needed[value] = min(places[op], needed.get(value, places[op]))
    return [_make_asynchronous(op) if op in side else op for op in sorted(ops, key=places.__getitem__)]


def _make_asynchronous(op: Op) -> Op:
    can_be = op.kind.is_collective and op.kind is not connect and "use_calc_stream" in op.attrs
    return op.replace(attrs=op.attrs | {"use_calc_stream": False}) if can_be else op
