"""Reading and replacing the elements that an index map names. It must fit the tensor, and its strides must fall."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import IndexMap, Sym
from ircli.ops.elementwise import where
from ircli.ops.lib.shapes import concat_nonempty, reshape_once, slice_axis
from ircli.ops.shape import pad


def _resize(x: Sym, size: int, before: int = 0) -> Sym:
    """Pads or cuts the last dimension."""
    if before or size > x.shape[-1]:
        x = pad(x, widths=[(0, 0)] * (x.ndim - 1) + [(before, max(size - before - x.shape[-1], 0))])
    return slice_axis(x, x.ndim - 1, 0, size)


def take_elements(x: Sym, elements: IndexMap) -> Sym:
    """They come in any shape."""
    if (slices := elements.to_slices(x.shape)) is not None:
        for axis, taken in enumerate(slices):
            x = slice_axis(x, axis, taken.start, taken.stop, taken.step)
        return x
    x = slice_axis(reshape_once(x, [x.type.size]), 0, elements.offset)
    for size, stride in elements.dims:
        x = reshape_once(_resize(x, size * stride), (*x.shape[:-1], size, stride))
    return _resize(x, 1)


def put_elements(x: Sym, elements: IndexMap, update: Sym) -> Sym:
    slices = elements.to_slices(x.shape)
    if slices is not None and all(taken.step == 1 for taken in slices):
        return _put_box(x, slices, reshape_once(update, map(len, slices)), 0)

    def spread(y: Sym) -> Sym:
        y = reshape_once(y, (*(size for size, _ in elements.dims), 1))
        for size, stride in reversed(elements.dims):
            y = reshape_once(_resize(y, stride), (*y.shape[:-2], size * stride))
        return reshape_once(_resize(y, x.type.size, elements.offset), x.shape)

    return where(spread(update.full_like(1).astype("bool")), spread(update), x)


def _put_box(x: Sym, slices: Sequence[range], update: Sym, axis: int) -> Sym:
    if x.shape == update.shape:
        return update
    start, stop = slices[axis].start, slices[axis].stop
    is_last = x.shape[axis + 1 :] == update.shape[axis + 1 :]
    parts = [update if is_last else _put_box(slice_axis(x, axis, start, stop), slices, update, axis + 1)]
    before = [slice_axis(x, axis, 0, start)] if start else []
    after = [slice_axis(x, axis, stop)] if stop < x.shape[axis] else []
    return concat_nonempty([*before, *parts, *after], axis)
