"""Reading and replacing the elements that an index map names. Its strides must fall. None says that slices cannot."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ircli.ir import IndexMap, Sym
from ircli.ops.elementwise import where
from ircli.ops.lib.shapes import concat_nonempty, reshape_once, slice_axis
from ircli.ops.shape import pad


def _as_slices(x: Sym, elements: IndexMap) -> tuple[Sym, tuple[range, ...]] | None:
    """x in a shape in which the elements are a slice of each dimension: its own, if that serves."""
    edges = [x.type.size, *(stride for _, stride in elements.dims[:-1]), 1]
    nested = [tuple(outer // inner for outer, inner in pairwise(edges))]
    for shape in (x.shape, *(nested if all(outer % inner == 0 for outer, inner in pairwise(edges)) else ())):
        if (slices := elements.to_slices(shape)) is not None:
            return reshape_once(x, shape), slices
    return None


def take_elements(x: Sym, elements: IndexMap) -> Sym | None:
    if (found := _as_slices(x, elements)) is None:
        return None
    x, slices = found
    for axis, taken in enumerate(slices):
        x = slice_axis(x, axis, taken.start, taken.stop, taken.step)
    return x


def put_elements(x: Sym, elements: IndexMap, update: Sym) -> Sym | None:
    if (found := _as_slices(x, elements)) is None:
        return None
    old, slices = found
    update = reshape_once(update, map(len, slices))
    if all(taken.step == 1 for taken in slices):
        return reshape_once(_put_box(old, slices, update, 0), x.shape)
    widths = [(taken.start, size - taken.stop) for taken, size in zip(slices, old.shape)]
    spread = {"widths": widths, "interior": [taken.step - 1 for taken in slices]}
    is_new = pad(update.full_like(1).astype("bool"), **spread)
    return reshape_once(where(is_new, pad(update, **spread), old), x.shape)


def _put_box(x: Sym, slices: Sequence[range], update: Sym, axis: int) -> Sym:
    if x.shape == update.shape:
        return update
    start, stop = slices[axis].start, slices[axis].stop
    is_last = x.shape[axis + 1 :] == update.shape[axis + 1 :]
    parts = [update if is_last else _put_box(slice_axis(x, axis, start, stop), slices, update, axis + 1)]
    before = [slice_axis(x, axis, 0, start)] if start else []
    after = [slice_axis(x, axis, stop)] if stop < x.shape[axis] else []
    return concat_nonempty([*before, *parts, *after], axis)
