"""Evaluates small tensors at read time, without numpy: Paddle passes shapes, axes and factors as operands."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from ircli.ir import Builder, Literal, Number, Op, Shape, Sym, Value, dtypes
from ircli.ops.creation import constant, full

Numbers = tuple[Number, ...]  # a tensor's elements, in row-major order

LARGEST = 32

_POINTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "maximum": max,
    "minimum": min,
    "negative": operator.neg,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "where": lambda condition, x, y: x if condition else y,
    **dict.fromkeys(["identity", "stop_gradient", "cast", "broadcast_to"], lambda x: x),
}
_REDUCTIONS: dict[str, Callable[[Numbers], Any]] = {"sum": sum, "prod": math.prod, "max": max, "min": min}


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


def single(number: float) -> float:
    """The nearest f32."""
    return float(struct.unpack("f", struct.pack("f", number))[0])


def fold(ops: Iterable[Op], known: dict[Value, Numbers]) -> None:
    """Adds to `known` what follows from it. What cannot be told exactly is left for run time."""
    for op in ops:
        if len(op.results) == 1 and op.results[0].tensor.size <= LARGEST:
            given = [(x.number,) if isinstance(x, Literal) else known.get(x) for x in op.operands]
            operands = [numbers for numbers in given if numbers is not None]
            try:
                numbers = _evaluate(op, operands) if len(operands) == len(given) else None
            except (ArithmeticError, IndexError, ValueError):
                numbers = None
            if numbers is not None:
                known[op.results[0]] = tuple(numbers)


def _evaluate(op: Op, operands: Sequence[Numbers]) -> Sequence[Number] | None:
    name, attrs, result = op.kind.name, op.attrs, op.results[0].tensor
    if name == "full":
        return [attrs["value"]] * result.size
    if name == "constant":
        return list(attrs["values"])
    if name == "reshape":
        return operands[0]
    if name == "concat" and math.prod(result.shape[: attrs["axis"]]) == 1:
        return list(chain(*operands))
    if name == "slice" and op.operands[0].tensor.ndim == 1:
        return operands[0][attrs["start"] : attrs["stop"] : attrs["step"]]
    if name == "embedding" and op.operands[0].tensor.ndim == 1 and min(operands[1]) >= 0:
        return [operands[0][int(index)] for index in operands[1]]
    if any(map(math.isnan, chain(*operands))) or any(x.dtype in ("f16", "bf16") for x in (*op.results, *op.operands)):
        return None
    if name in _REDUCTIONS and result.size == 1 and dtypes.is_integer(result.dtype):
        return [_stored(_REDUCTIONS[name](operands[0]), result.dtype)]
    if name in _POINTWISE and all(len(numbers) in (1, result.size) for numbers in operands):
        common = dtypes.promote(*(value.dtype for value in op.operands))
        columns = (
            [_stored(x, common if isinstance(value, Literal) else value.dtype) for x in numbers]
            * (result.size if len(numbers) == 1 else 1)
            for value, numbers in zip(op.operands, operands)
        )
        return [_stored(_POINTWISE[name](*row), result.dtype) for row in zip(*columns)]
    return None


def _stored(number: Number, dtype: str) -> Number:
    """The number as a tensor of `dtype` holds it."""
    if dtypes.is_integer(dtype) and dtypes.convert(number, dtype) != int(number):
        raise OverflowError
    return dtypes.convert(number, dtype)
