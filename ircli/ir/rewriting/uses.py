"""Who reads each value, first and last. A value does not point at its users, so whoever needs them asks here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

from ircli.ir.graph import Block, Op, Value


def users_of(ops: Iterable[Op]) -> defaultdict[Value, list[Op]]:
    """The ops that read each value, in order. One that reads it twice is there twice."""
    users = defaultdict(list)
    for op in ops:
        for value in op.reads() if op.regions else op.operands:
            users[value].append(op)
    return users


def first_reads(ops: Sequence[Op]) -> dict[Value, int]:
    """The index of the first op that reads each value."""
    return {value: index for index in reversed(range(len(ops))) for value in ops[index].reads()}


def last_reads(ops: Sequence[Op]) -> dict[Value, int]:
    return {value: index for index, op in enumerate(ops) for value in op.reads()}


def last_uses(
    block: Block, reads: Callable[[Op], Iterable[Value]] = Op.reads, owned: Container[Value] | None = None
) -> list[list[Value]]:
    """For each op, the `owned` values that nothing needs after it. By default a block owns what it defines."""
    if owned is None:
        owned = {*block.args, *(value for op in block.ops for value in op.results)}
    last: dict[Value, int] = {}
    for index, op in enumerate(block.ops):
        for value in reads(op):
            last[value] = index
        for value in op.results:
            last[value] = index
    yielded = set(block.yields)
    dying: list[list[Value]] = [[] for _ in block.ops]
    for value, index in last.items():
        if value in owned and value not in yielded:
            dying[index].append(value)
    return dying
