"""PyTorch's conventions for axes and numbers, which many lowerings share."""

from __future__ import annotations

from collections.abc import Iterable

from ircli.formats.pytorch.aten.promotion import convert_number
from ircli.ir import Builder, Number, Operand, Shape, Sym, dtypes
from ircli.ops.creation import full
from ircli.ops.elementwise import where
from ircli.ops.indexing import argsort, update_slice
from ircli.ops.lib.elementwise import scale_by
from ircli.ops.lib.shapes import Ints, reshape_once, slice_axis
from ircli.ops.shape import pad, resize_dim

Dims = int | Ints | None


def axis_of(x: Sym, dim: int) -> int:
    return range(max(x.ndim, 1))[dim]


def axes_of(x: Sym, dim: Dims) -> Shape:
    """The axes that a reduction's `dim` names. None and the empty list mean all."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(axis_of(x, each) for each in dims)) if x.ndim else ()


def fill_tensor(builder: Builder, shape: Iterable[int], value: Number, dtype: str) -> Sym:
    exact = float(value) if dtypes.is_float(dtype) else convert_number(value, dtype)
    return builder.call(full, shape=tuple(shape), value=exact, dtype=dtype)


def replace_slice(x: Sym, new: Sym, axis: int, start: int | None, stop: int | None, step: int = 1) -> Sym:
    """x with `new` in place of a slice."""
    taken = range(x.shape[axis])[start:stop:step]
    if not taken:
        return x
    if step == 1:
        return new if new.shape == x.shape else update_slice(x, new, axis=axis, start=taken.start)
    widths = [(taken[0], size - taken[-1] - 1) if dim == axis else (0, 0) for dim, size in enumerate(x.shape)]
    interior = resize_dim((0,) * x.ndim, axis, step - 1)
    chosen = fill_tensor(x.builder, resize_dim((1,) * x.ndim, axis, len(taken)), True, "bool")
    return where(pad(chosen, widths=widths, interior=interior), pad(new, widths=widths, interior=interior), x)


def scale_in_dtype(x: Sym, factor: Operand) -> Sym:
    if isinstance(factor, Sym):
        return x * factor.astype(x.dtype)
    return scale_by(x, factor if dtypes.is_float(x.dtype) else convert_number(factor, x.dtype))


def find_true(mask: Sym, count: int) -> Sym:
    """The places of the first `count` true elements in the flattened mask."""
    truths = reshape_once(mask, (mask.type.size,)).astype("bool").astype("i32")
    return slice_axis(argsort(truths, descending=True), 0, stop=count)
