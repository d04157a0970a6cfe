"""Reductions. The usual reducers become one op, and any other is applied pairwise, as a tree."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.arranging import slice_checked
from ircli.formats.stablehlo.rules.formulas import combiner, formulas
from ircli.formats.stablehlo.syntax import Region
from ircli.ir import Shape, Sym, dtypes, lookup
from ircli.ops.reduction import argmax, argmin, max_, min_, reduced_shape
from ircli.ops.shape import concat

_ON_NUMBERS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_ON_TRUTH_VALUES = {"add": "max", "or": "max", "maximum": "max", "multiply": "min", "and": "min", "minimum": "min"}


def reduction_of(op: Use, reducer: Region, dtype: str) -> str | None:
    """`sum`, `prod`, `max` or `min`, if the reducer is one of them."""
    return (_ON_TRUTH_VALUES if dtype == "bool" else _ON_NUMBERS).get(combiner(op, reducer) or "")


@lowering("stablehlo.reduce")
def _(op: Use, *operands: Sym) -> list[Sym]:
    xs, inits = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    return reduce_axes(op, op.regions[0], xs, inits, op.dims("dimensions", xs[0].ndim))


def reduce_axes(op: Use, reducer: Region, xs: Sequence[Sym], inits: Sequence[Sym], axes: Shape) -> list[Sym]:
    x, shape = xs[0], reduced_shape(xs[0].shape, axes, keepdims=False)
    inits = [init.broadcast_to(shape) for init in inits]
    if any(x.shape[axis] == 0 for axis in axes):
        return inits
    if len(xs) == 2 and len(axes) == 1 and (found := _extreme_and_position(op, reducer, xs, inits, axes[0])):
        return found
    name = reduction_of(op, reducer, x.dtype)
    if name and any(x.shape[axis] > 1 for axis in axes):
        xs = [lookup(name)(x, axis=axes)]
    else:
        for axis in axes:
            xs = _reduce_pairwise(op, reducer, xs, axis)
    return op.converter.map_region(reducer, [*inits, *(x.reshape(shape) for x in xs)])


def _reduce_pairwise(op: Use, reducer: Region, xs: Sequence[Sym], axis: int) -> Sequence[Sym]:
    """Combines neighbours until one element is left, so the reducer need not be commutative."""
    while (size := xs[0].shape[axis]) > 1:
        paired = size - size % 2
        halves = op.converter.map_region(
            reducer, [slice_checked(x, axis, first, paired, 2) for first in (0, 1) for x in xs]
        )
        xs = [concat(y, slice_checked(x, axis, paired, size), axis=axis) if size % 2 else y for x, y in zip(xs, halves)]
    return xs


def _extreme_and_position(
    op: Use, reducer: Region, xs: Sequence[Sym], inits: Sequence[Sym], axis: int
) -> list[Sym] | None:
    """JAX's argmax and argmin: NaN wins, and so does the first of equals."""
    (x, positions), texts = xs, formulas(op, reducer)
    for direction, extreme, position, end in (("GT", max_, argmax, 0), ("LT", min_, argmin, 1)):
        wins = f"or({direction}($0,$2),NE($0,$0))"
        if (
            texts == [f"select({wins},$0,$2)", f"select(or({wins},and(EQ($0,$2),LT($1,$3))),$1,$3)"]
            and [init.number for init in inits] == [dtypes.limits(x.dtype)[end], 0]
            and op.builder.is_iota(positions, axis)
        ):
            return [extreme(x, axis=axis), position(x, axis=axis).astype(positions.dtype)]
    return None
