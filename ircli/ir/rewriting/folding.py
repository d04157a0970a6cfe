"""Constant folding by the ops' fold rules, without numpy. The caller decides what to fold, and up to what size."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ircli.ir import dtypes
from ircli.ir.attrs import Number
from ircli.ir.builder import Builder
from ircli.ir.graph import Literal, Op, Value
from ircli.ir.opdef import OpDef
from ircli.ir.types import TensorType

Numbers = tuple[Number, ...]


class Elements(NamedTuple):
    """A constant: its elements in row-major order, or the one number that fills it.

    A float may have more digits than its dtype. It stays as the program wrote it until an op computes with it.
    """

    type: TensorType
    numbers: Numbers

    def expand(self) -> Elements:
        """The same constant with every element listed."""
        return self._replace(numbers=self.numbers * self.type.size) if len(self.numbers) == 1 else self


def fold(kind: OpDef, operands: Sequence[Elements], attrs: Mapping[str, Any], result: TensorType) -> Elements | None:
    """The one result of an op, as its kernel computes it: integers wrap round. None leaves the op to the kernel.

    Only a pointwise op keeps a filled operand as one number, so its cost does not grow with that operand's size.
    """
    if kind.fold_rule is None:
        return None
    try:
        numbers = kind.fold_rule(result, *(x if kind.is_pointwise else x.expand() for x in operands), **attrs)
        if numbers is None:
            return None
        if not dtypes.is_float(result.dtype):
            numbers = [dtypes.convert(number, result.dtype) for number in numbers]
        return Elements(result, tuple(numbers))
    except (ArithmeticError, IndexError, ValueError):  # where Python raises, a kernel may trap or give NaN
        return None


def fold_op(op: Op, numbers_of: Callable[[Value], Numbers | None]) -> Elements | None:
    """As `fold`, for an op of a program. `numbers_of` is asked for each operand that is no literal."""
    if op.kind.fold_rule is None:
        return None
    operands = []
    for value in op.operands:
        numbers = (value.number,) if isinstance(value, Literal) else numbers_of(value)
        if numbers is None or not isinstance(value.type, TensorType):
            return None
        operands.append(Elements(value.type, numbers))
    return fold(op.kind, operands, op.attrs, op.results[0].tensor)


def fold_pointwise(
    function: Callable[..., Number], result: TensorType, operands: Sequence[Elements], literal_dtype: str
) -> list[Number] | None:
    """Applies `function` to each element. A float literal takes on `literal_dtype`.

    It rounds where a kernel does: each operand to its dtype, all to a common one of f32 at least, and the result.
    Python computes in f64, which rounds correctly for the narrower floats too.
    """
    count = 1 if all(len(x.numbers) == 1 for x in operands) else result.size
    if any(len(x.numbers) not in (1, count) for x in operands):
        return None
    own = [literal_dtype if x.type.dtype == "float" else dtypes.concrete(x.type.dtype) for x in operands]
    common = _widen_half(dtypes.promote(*own))
    columns = [[_convert_twice(number, dtype, common) for number in x.numbers] for x, dtype in zip(operands, own)]
    rows = zip(*(column * count if len(column) == 1 else column for column in columns))
    numbers = [function(*row) for row in rows]
    if dtypes.is_integer(result.dtype) and dtypes.is_float(common):
        # Only a cast is exact here, and only within the integer's range: beyond it kernels differ.
        fits = len(operands) == 1 and all(dtypes.in_normal_range(int(number), result.dtype) for number in numbers)
        return numbers if fits else None
    return [_convert_twice(number, _widen_half(result.dtype), result.dtype) for number in numbers]


def _widen_half(dtype: str) -> str:
    return "f32" if dtype in dtypes.HALVES else dtype


def _convert_twice(number: Number, first: str, second: str) -> Number:
    return dtypes.convert(dtypes.convert(number, first), second)


class RecordingBuilder(Builder):
    """Remembers the producer of each value, so that an op can be simplified as it is built.

    `found` has each producer that was asked for and found.
    """

    def __init__(self, rank: int | None = None) -> None:
        super().__init__(rank=rank)
        self.producers: dict[Value, Op] = {}
        self.found: list[Op] = []

    def append(self, op: Op) -> None:
        self.ops.append(op)
        for value in op.results:
            self.producers[value] = op

    def find_producer(self, value: Value, kind: OpDef | None = None) -> Op | None:
        """The op that produced the value, if it is of the given kind."""
        op = self.producers.get(value)
        if op is None or (kind and op.kind is not kind):
            return None
        self.found.append(op)
        return op

    def look_through(self, value: Value, kind: OpDef) -> Value:
        """The first operand of the value's producer if that is of this kind, and otherwise the value itself."""
        op = self.find_producer(value, kind)
        return value if op is None else op.operands[0]
