"""Computes small ops on known numbers. The sizes of a program with dynamic shapes are worked out this way."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ircli.ir import Number, OpDef, dtypes
from ircli.ops import elementwise as ops


def _extreme(choose: Callable[[Number, Number], Number]) -> Callable[[Number, Number], Number]:
    return lambda x, y: y if y != y else choose(x, y)  # either NaN wins


# Python's doubles round each of these correctly for the narrower floats too.
_FOLDS: dict[OpDef, Callable[..., Number]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: operator.truediv,
    ops.floor_divide: operator.floordiv,
    ops.remainder: operator.mod,
    ops.maximum: _extreme(max),
    ops.minimum: _extreme(min),
    ops.negative: operator.neg,
    ops.abs_: abs,
    ops.sign: lambda x: x if x != x else (x > 0) - (x < 0),
    ops.greater: operator.gt,
    ops.greater_equal: operator.ge,
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.equal: operator.eq,
    ops.not_equal: operator.ne,
    ops.logical_and: operator.and_,
    ops.logical_or: operator.or_,
    ops.logical_xor: operator.xor,
    ops.logical_not: operator.not_,
    ops.where: lambda condition, x, y: x if condition else y,
    ops.cast: lambda x: x,
}
_NEUTRAL: dict[OpDef, Number] = {ops.add: 0, ops.multiply: 1, ops.logical_and: True, ops.logical_or: False}


def folded(kind: OpDef, operands: Sequence[Sequence[Number]], dtype: str) -> list[Number] | None:
    """The elements of the result, or None to leave the op to its kernel. One number stands for all elements."""
    if kind not in _FOLDS or not all(operands):
        return None
    count = max(map(len, operands))
    try:
        rows = zip(*(numbers if len(numbers) == count else list(numbers) * count for numbers in operands))
        return [dtypes.convert(_FOLDS[kind](*row), dtype) for row in rows]
    except (ArithmeticError, ValueError):
        return None


def neutral(kind: OpDef, dtype: str) -> Number | None:
    """The operand with which a commutative op yields its other operand."""
    if kind is ops.maximum or kind is ops.minimum:
        return dtypes.limits(dtypes.concrete(dtype))[kind is ops.minimum]
    return _NEUTRAL.get(kind)
