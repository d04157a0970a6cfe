"""Small constructions that many lowerings share. Each emits nothing when there is nothing to do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ircli.formats.pytorch.aten.history import before, detached
from ircli.formats.pytorch.aten.promotion import held
from ircli.ir import Builder, Number, Shape, Sym, dtypes
from ircli.ops.creation import arange, full
from ircli.ops.elementwise import abs_, logical_and, where
from ircli.ops.indexing import take_along_axis
from ircli.ops.shape import concat, pad, reshape, resize_dim, slice_

Ints = Sequence[int]
Dims = int | Ints | None


def axis_of(x: Sym, dim: int) -> int:
    return range(max(x.ndim, 1))[dim]


def axes_of(x: Sym, dim: Dims) -> Shape:
    """The axes that a reduction's `dim` names. None and the empty list mean all."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(axis_of(x, each) for each in dims)) if x.ndim else ()


def filled(builder: Builder, shape: Iterable[int], value: Number, dtype: str) -> Sym:
    exact = float(value) if dtypes.is_float(dtype) else held(value, dtype)
    return builder.call(full, shape=tuple(shape), value=exact, dtype=dtype)


def iota(builder: Builder, shape: Shape, axis: int) -> Sym:
    """Each element's index along `axis`, in a shape that broadcasts to `shape`."""
    return builder.call(arange, size=shape[axis]).reshape(resize_dim((1,) * len(shape), axis, shape[axis]))


def reshaped(x: Sym, shape: Iterable[int]) -> Sym:
    """Reshapes in a row become one, since a layout may pass the whole where it cannot pass each step."""
    shape = tuple(shape)
    return x if shape == x.shape else before(x, reshape).reshape(shape)


def with_axis(x: Sym, axis: int) -> Sym:
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def without_axes(x: Sym, axes: Ints) -> Sym:
    return reshaped(x, (size for dim, size in enumerate(x.shape) if dim not in axes))


def moved(x: Sym, source: Ints, destination: Ints) -> Sym:
    order = [dim for dim in range(x.ndim) if dim not in source]
    for place, dim in sorted(zip(destination, source)):
        order.insert(place, dim)
    return x.transpose(order)


def sliced(x: Sym, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Sym:
    taken = range(x.shape[axis])[start:stop:step]
    if len(taken) == x.shape[axis]:
        return x
    return slice_(x, axis=axis, start=taken.start, stop=taken.stop, step=step)


def joined(xs: Sequence[Sym], axis: int) -> Sym:
    first, *others = [x for x in xs if x.shape[axis]] or xs[:1]
    return concat(first, *others, axis=axis) if others else first


def with_slice(x: Sym, new: Sym, axis: int, start: int | None, stop: int | None, step: int = 1) -> Sym:
    """x with `new` in place of a slice."""
    taken = range(x.shape[axis])[start:stop:step]
    if not taken:
        return x
    if step == 1:
        return joined([sliced(x, axis, stop=taken.start), new, sliced(x, axis, taken.stop)], axis)
    widths = [(taken[0], size - taken[-1] - 1) if dim == axis else (0, 0) for dim, size in enumerate(x.shape)]
    interior = resize_dim((0,) * x.ndim, axis, step - 1)
    chosen = filled(x.builder, resize_dim((1,) * x.ndim, axis, len(taken)), True, "bool")
    return where(pad(chosen, widths=widths, interior=interior), pad(new, widths=widths, interior=interior), x)


def taken(x: Sym, ids: Sym, axis: int) -> Sym:
    """The slices of x along `axis` that a list of indices names."""
    return take_along_axis(x, reshaped(ids, resize_dim((1,) * x.ndim, axis, ids.type.size)), axis=axis)


def slope_only(x: Sym, chosen: Sym) -> Sym:
    """Zeros, which pass their gradient on to the chosen elements of x."""
    return where(logical_and(chosen, abs_(x) < math.inf), x - detached(x), 0.0)


def scaled(x: Sym, factor: Number) -> Sym:
    factor = held(factor, x.dtype) if dtypes.is_integer(x.dtype) else factor
    return x if factor == 1 else x * factor
