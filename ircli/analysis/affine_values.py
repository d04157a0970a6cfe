"""Finds the tensors that are affine functions of their own indices, such as positions, at any size.

Every element is an integer that its dtype holds exactly, so nothing here rounds or wraps round.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ircli.ir import Literal, Number, Op, Shape, TensorType, Value, dtypes
from ircli.ops import elementwise as ew
from ircli.ops.creation import arange, full
from ircli.ops.reduction import cumsum
from ircli.ops.shape import broadcast_to, concat, reshape, slice_, transpose

# x > y is 1 * (x - y) - 1 >= 0.
_ORDERINGS = {ew.greater_equal: (1, 0), ew.greater: (1, -1), ew.less_equal: (-1, 0), ew.less: (-1, -1)}


class Affine(NamedTuple):
    """`base` plus a slope times the index along each dimension. A dimension of one element has the slope 0."""

    base: int
    slopes: tuple[int, ...]

    def bounds(self, shape: Shape) -> tuple[int, int]:
        reaches = [slope * (size - 1) for slope, size in zip(self.slopes, shape)]
        return self.base + sum(min(x, 0) for x in reaches), self.base + sum(max(x, 0) for x in reaches)

    def broadcast(self, ndim: int) -> Affine:
        return self._replace(slopes=(0,) * (ndim - len(self.slopes)) + self.slopes)

    def plus(self, other: Affine, times: int = 1) -> Affine:
        return Affine(self.base + times * other.base, tuple(a + times * b for a, b in zip(self.slopes, other.slopes)))

    def times(self, factor: int) -> Affine:
        return Affine(self.base * factor, tuple(slope * factor for slope in self.slopes))


class AffineValues:
    """A tensor of truth values may have `conditions`: it is true just where none of those is negative."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.numbers: dict[Value, Affine] = {}
        self.conditions: dict[Value, list[Affine]] = {}
        for op in ops:
            if len(op.results) == 1 and type(y := op.results[0].type) is TensorType and y.size and not op.regions:
                self._visit(op, op.results[0])

    def _visit(self, op: Op, y: Value) -> None:
        if y.dtype != "bool":
            if (found := self._find_number(op, y.shape)) and _holds(y.dtype, found := _fit(found, y.shape), y.shape):
                self.numbers[y] = found
        elif (conditions := self._find_conditions(op, y.shape)) is not None:
            fitted = (_fit(each, y.shape) for each in conditions)
            self.conditions[y] = [each for each in fitted if each.bounds(y.shape)[0] < 0]

    def _number(self, x: Value) -> Affine | None:
        if isinstance(x, Literal):
            return _constant(x.number, 0)
        if x not in self.conditions:
            return self.numbers.get(x)
        if any(each.bounds(x.shape)[1] < 0 for each in self.conditions[x]):
            return _constant(0, len(x.shape))
        return None if self.conditions[x] else _constant(1, len(x.shape))

    def _operands(self, op: Op, shape: Shape) -> list[Affine]:
        """Those of a pointwise op, if all are known, and the dtype in which they meet holds them."""
        known = [each.broadcast(len(shape)) for x in op.operands if (each := self._number(x))]
        if len(known) < len(op.operands):
            return []
        dtype = dtypes.promote(*(x.dtype for x in op.operands))
        return known if all(_holds(dtype, each, shape) for each in known) else []

    def _find_number(self, op: Op, shape: Shape) -> Affine | None:
        kind = op.kind
        if kind is full:
            return _constant(op.attrs["value"], len(shape))
        if kind is arange:
            return Affine(op.attrs["offset"], (1,))
        if kind in (ew.add, ew.subtract, ew.multiply) and (pair := self._operands(op, shape)):
            x, y = pair
            if kind is not ew.multiply:
                return x.plus(y, 1 if kind is ew.add else -1)
            return x.times(y.base) if not any(y.slopes) else y.times(x.base) if not any(x.slopes) else None
        known = [each for x in op.operands if (each := self._number(x))]
        if not known or len(known) < len(op.operands):
            return None
        if kind is concat:
            return _join(known, [x.shape for x in op.operands], op.attrs["axis"])
        if kind is cumsum and op.attrs["axis"] is not None and not any(known[0].slopes):
            return Affine(known[0].base, tuple(known[0].base * (dim == op.attrs["axis"]) for dim in range(len(shape))))
        return known[0] if kind is ew.cast else _view(op, known[0])

    def _find_conditions(self, op: Op, shape: Shape) -> list[Affine] | None:
        kind, never = op.kind, [Affine(-1, (0,) * len(shape))]
        if kind in (*_ORDERINGS, ew.equal, ew.not_equal):
            if not (pair := self._operands(op, shape)):
                return None
            difference = pair[0].plus(pair[1], -1)
            if kind in _ORDERINGS:
                sign, margin = _ORDERINGS[kind]
                return [difference.times(sign)._replace(base=difference.base * sign + margin)]
            if kind is ew.equal:
                return [difference, difference.times(-1)]
            return None if any(difference.slopes) else [] if difference.base else never
        if kind is full:
            return [] if op.attrs["value"] else never
        if kind is ew.cast and (number := self.numbers.get(op.operands[0])):
            return None if any(number.slopes) else [] if number.base else never
        if parts := conjuncts(op):
            known = [self.conditions[x] for x in parts if x in self.conditions]
            return [x.broadcast(len(shape)) for each in known for x in each] if len(known) == len(parts) else None
        if len(op.operands) != 1 or (held := self.conditions.get(op.operands[0])) is None:
            return None
        if kind in (ew.logical_not, ew.invert):
            return [held[0].times(-1)._replace(base=-held[0].base - 1)] if len(held) == 1 else None if held else never
        viewed = [each for x in [*held, Affine(0, (0,) * len(op.operands[0].shape))] if (each := _view(op, x))]
        return viewed if len(viewed) > len(held) else None


def conjuncts(op: Op) -> Sequence[Value]:
    """The truth values, if there are such, that are all true just where the op's result is."""
    if any(x.dtype != "bool" for x in op.operands + op.results):
        return ()
    if op.kind is ew.where and isinstance(otherwise := op.operands[2], Literal) and not otherwise.number:
        return op.operands[:2]
    return op.operands if op.kind in (ew.logical_and, ew.bitwise_and, broadcast_to) else ()


def _constant(number: Number, ndim: int) -> Affine | None:
    return Affine(int(number), (0,) * ndim) if isinstance(number, int) or number.is_integer() else None


def _fit(affine: Affine, shape: Shape) -> Affine:
    return affine._replace(slopes=tuple(slope if size > 1 else 0 for slope, size in zip(affine.slopes, shape)))


def _holds(dtype: str, affine: Affine, shape: Shape) -> bool:
    (low, high), (lowest, highest) = affine.bounds(shape), dtypes.exact_integers(dtype)
    return lowest <= low and high <= highest


def _view(op: Op, x: Affine) -> Affine | None:
    """None unless the op is a view that keeps each dimension apart."""
    before, shape, attrs = op.operands[0].shape, op.results[0].shape, op.attrs
    if op.kind is broadcast_to:
        return x.broadcast(len(shape))
    if op.kind is transpose:
        return x._replace(slopes=tuple(x.slopes[dim] for dim in attrs["axes"] or range(len(shape))[::-1]))
    if op.kind is reshape and [size for size in before if size > 1] == [size for size in shape if size > 1]:
        slopes = (slope for slope, size in zip(x.slopes, before) if size > 1)
        return x._replace(slopes=tuple(next(slopes) if size > 1 else 0 for size in shape))
    if op.kind is slice_:
        axis = attrs["axis"]
        taken = range(before[axis])[attrs["start"] : attrs["stop"] : attrs["step"]]
        steps = tuple(slope * taken.step if dim == axis else slope for dim, slope in enumerate(x.slopes))
        return Affine(x.base + x.slopes[axis] * taken.start, steps)
    return None


def _join(parts: Sequence[Affine], shapes: Sequence[Shape], axis: int) -> Affine | None:
    """The function of the longest part, if the others go on from it."""
    starts = [0, *accumulate(shape[axis] for shape in shapes)]
    longest, start, _ = max(zip(parts, starts, shapes), key=lambda each: each[2][axis])
    slope = longest.slopes[axis]
    joined = longest._replace(base=longest.base - start * slope)
    wanted = (_fit(joined._replace(base=joined.base + at * slope), shape) for at, shape in zip(starts, shapes))
    return joined if list(wanted) == list(parts) else None
