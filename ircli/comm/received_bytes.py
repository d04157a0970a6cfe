"""Counts the bytes that a communication op brings to one rank, for the simulator and the cost model alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ircli.ir import Op, Value
from ircli.ir.movement import Movement
from ircli.ir.op_rules import types_of
from ircli.ops.collectives import wait
from ircli.support.plugin_faults import wrong_result

if TYPE_CHECKING:
    from fractions import Fraction


def received_bytes(op: Op, rank: int) -> int | Fraction | None:
    """The bytes that come from other ranks, or None for an op that does not communicate."""
    kind = op.kind
    if not kind.communicates or kind is wait:
        return None
    if kind.received_rule:
        count = kind.received_rule(types_of(op.results), *types_of(op.operands), rank=rank, **op.attrs)
        if not isinstance(count, int) or count < 0:
            raise wrong_result(kind.received_rule, f"the received rule of {kind} gives {count!r}, not a byte count")
        return count
    return _moved_bytes(op, kind.movement, rank) if kind.movement else _nbytes(op.results)


def _moved_bytes(op: Op, movement: Movement, rank: int) -> int | Fraction:
    results, members = _nbytes(op.results), len(op.attrs["group"])
    if movement.reduces and not (movement.senders or movement.split):  # a reduce-scatter, then an all-gather
        return _divide_exactly(2 * (members - 1) * results, members)
    senders = movement.senders_to(rank, op.attrs)
    if not senders:
        return 0
    if not movement.concat:
        return (len(senders) - senders.count(rank)) * results
    own = results // len(senders) if movement.split else _nbytes(op.operands)
    return results - senders.count(rank) * own


def is_costed(op: Op) -> bool:
    """Of a plug-in's op with no movement and no received rule, only the results are known."""
    return bool(op.kind.movement or op.kind.received_rule)


def _divide_exactly(numerator: int, denominator: int) -> int | Fraction:
    """Only a total is rounded. `fractions` is slow to import, and seldom needed."""
    if numerator % denominator == 0:
        return numerator // denominator
    from fractions import Fraction

    return Fraction(numerator, denominator)


def _nbytes(values: tuple[Value, ...]) -> int:
    return sum([tensor.nbytes for value in values for tensor in value.type.tensors])
