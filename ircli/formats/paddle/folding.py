"""What is folded as a dump is read: Paddle passes shapes, axes and factors as small constant operands."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ircli.ir import Builder, Number, Op, Shape, Sym, Value, dtypes
from ircli.ir.rewriting.folding import Numbers, fold_op
from ircli.ops.creation import constant, full

_FOLDED_UP_TO = 32  # elements


class Constant(Sym):
    """A tensor whose elements are known."""

    __slots__ = ("numbers",)

    def __init__(self, builder: Builder, value: Value, numbers: Numbers) -> None:
        super().__init__(builder, value)
        self.numbers = numbers


def tensor_of(builder: Builder, numbers: Iterable[Number], shape: Shape, dtype: str) -> Constant:
    numbers = tuple(as_dtype(number, dtype) for number in numbers)
    if len(set(numbers)) == 1 and len(numbers) == math.prod(shape):
        made = builder.call(full, shape=shape, value=numbers[0], dtype=dtype)
    else:
        made = builder.call(constant, values=numbers, shape=shape, dtype=dtype)
    return Constant(builder, made.value, numbers)


def as_dtype(number: Number, dtype: str) -> Number:
    """Integers wrap round and halves are rounded, since a literal would keep the digits that their tensors lose."""
    return float(number) if dtype in ("f32", "f64") else dtypes.convert(number, dtype)


def within_limits(number: Number, dtype: str) -> Number:
    """As `as_dtype`, for a bound or a mask's fill: a float beyond an integer's range stands for the limit."""
    lowest, highest = dtypes.limits(dtype)
    return as_dtype(min(max(number, lowest), highest) if dtypes.is_integer(dtype) else number, dtype)


def fold_constants(ops: Iterable[Op], known: dict[Value, Numbers]) -> None:
    """Adds to `known` the small results that follow from it. Arithmetic on halves is left for run time."""
    for op in ops:
        if op.kind.fold_rule is None or op.results[0].tensor.size > _FOLDED_UP_TO:
            continue
        if op.kind.is_pointwise and any(value.dtype in dtypes.HALVES for value in (*op.results, *op.operands)):
            continue
        if result := fold_op(op, known.get):
            known[op.results[0]] = result.expand().numbers
