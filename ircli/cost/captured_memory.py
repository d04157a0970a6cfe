"""The memory of a captured script, from the marks of its allocations."""

from __future__ import annotations

from ircli.analysis.aliasing import nbytes
from ircli.cost.captured_step import find_side_ops
from ircli.cost.ledger import Split, Tensor
from ircli.cost.memory import Level, Memory, memory_of
from ircli.cost.memory_roles import ROLES
from ircli.ir import Op, Program, TensorType, Value
from ircli.ops.device import MARKS, allocate, free


def has_allocations(program: Program) -> bool:
    return any(op.kind is allocate for op in program.ops)


def captured_memory(program: Program, step: Program) -> Memory:
    """The peak is that of the whole recording, since all of it has to fit. The levels are those of its `step`."""
    memory = _follow_marks(program) if has_allocations(program) else memory_of(program)
    moved = find_side_ops(program)
    indices = {op: index for index, op in enumerate(program.ops) if op not in moved}
    start = next((indices[op] for op in step.ops if op in indices), 0)
    first = last = memory.levels[start - 1].after if start else memory.inputs
    levels = []
    for op in step.ops:
        levels.append(memory.levels[indices[op]] if op in indices else Level(last, 0, last))
        last = levels[-1].after
    return memory._replace(inputs=first, levels=levels)


def _follow_marks(program: Program) -> Memory:
    held: dict[int, Tensor] = {}
    live = dict.fromkeys(ROLES, 0)
    nothing: Split = tuple(live.values())
    peak, highest, tensors = nothing, nothing, list[Tensor]()
    levels, is_at_peak = [], False
    producers = _find_producers(program)
    for op in program.ops:
        if op.kind is free and is_at_peak:
            tensors, is_at_peak = list(held.values()), False
        for number in _list_storages(op):
            if old := held.pop(number, None):
                live[old.role] -= nbytes(old.value)
        if op.kind is allocate:
            producer = producers.get(op, op)
            name = producer.results[0].name if producer.results else "storage"
            value = Value(name, _type_of(op))
            held[op.attrs["storage"]] = Tensor(value, op.attrs["role"], producer)
            live[op.attrs["role"]] += nbytes(value)
        now = tuple(live.values())
        highest = max(highest, now, key=sum)
        if sum(now) > sum(peak):
            peak, is_at_peak = now, True
        levels.append(Level(highest, 1, now))
        highest = highest if op.kind in MARKS else nothing
    at_peak = list(held.values()) if is_at_peak else tensors
    return Memory(peak, at_peak.copy, nothing, levels, [])


def _list_storages(op: Op) -> tuple[int, ...]:
    """A number that is allocated again is that of a later worker, whose predecessor has ended."""
    return op.attrs["storages"] if op.kind is free else (op.attrs["storage"],) if op.kind is allocate else ()


def _find_producers(program: Program) -> dict[Op, Op]:
    """For each `allocate`, an op of the call that follows it: the first that makes a tensor of that size."""
    found: dict[Op, Op] = {}
    waiting: list[Op] = []
    for previous, op in zip([None, *program.ops], program.ops):
        if op.kind is allocate:
            waiting = [*waiting, op] if previous and previous.kind in MARKS else [op]
        elif op.results and not op.kind.is_view:
            sizes = set(map(nbytes, op.results))
            found |= {mark: op for mark in waiting if mark not in found and _type_of(mark).nbytes in sizes}
    return found


def _type_of(mark: Op) -> TensorType:
    return TensorType(mark.attrs["shape"], mark.attrs["dtype"])
