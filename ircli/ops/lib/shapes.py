"""Rearranging, slicing and repeating elements. Each function emits nothing when there is nothing to do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from ircli.ir import Shape, Sym
from ircli.ir.rewriting.folding import RecordingBuilder
from ircli.ops.shape import concat, reshape, resize_dim, slice_

Ints = Sequence[int]


def reshape_once(x: Sym, shape: Iterable[int]) -> Sym:
    """Reshapes in a row become one, since a layout may pass that one where it cannot pass each step."""
    shape = tuple(shape)
    if shape != x.shape and isinstance(x.builder, RecordingBuilder):
        x = x.builder.sym(x.builder.look_through(x.value, reshape))
    return x.reshape(shape)


def infer_sizes(sizes: Ints, count: int) -> Shape:
    """A size of -1 becomes the one that makes `count` elements."""
    return tuple(count // prod(n for n in sizes if n != -1) if size == -1 else size for size in sizes)


def insert_axis(x: Sym, axis: int) -> Sym:
    return reshape_once(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def drop_axes(x: Sym, axes: Ints) -> Sym:
    return reshape_once(x, (size for dim, size in enumerate(x.shape) if dim not in axes))


def split_axis(x: Sym, axis: int, sizes: Ints) -> Sym:
    return reshape_once(x, (*x.shape[:axis], *infer_sizes(sizes, x.shape[axis]), *x.shape[axis + 1 :]))


def merge_axes(x: Sym, start: int, stop: int) -> Sym:
    return reshape_once(x, (*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:]))


def align_vector(vector: Sym, axis: int, ndim: int) -> Sym:
    """The vector in a shape that broadcasts along `axis` of a tensor of `ndim` dimensions."""
    return reshape_once(vector, (vector.type.size, *(1,) * (ndim - axis - 1)))


def move_axes(x: Sym, source: Ints, destination: Ints) -> Sym:
    order = [dim for dim in range(x.ndim) if dim not in source]
    for place, dim in sorted(zip(destination, source)):
        order.insert(place, dim)
    return x.transpose(order)


def slice_axis(x: Sym, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Sym:
    taken = range(x.shape[axis])[start:stop:step]
    if len(taken) == x.shape[axis]:
        return x
    return slice_(x, axis=axis, start=taken.start, stop=taken.stop, step=step)


def crop_to(x: Sym, shape: Shape, but: int | None = None) -> Sym:
    """The first elements along each axis."""
    for axis, size in enumerate(shape):
        x = x if axis == but else slice_axis(x, axis, stop=size)
    return x


def concat_nonempty(xs: Sequence[Sym], axis: int) -> Sym:
    first, *others = [x for x in xs if x.shape[axis]] or xs[:1]
    return concat(first, *others, axis=axis) if others else first


def tile(x: Sym, counts: Ints) -> Sym:
    """Copies of x, side by side. The counts are those of the last axes, and x gains leading axes if it has fewer."""
    x = reshape_once(x, (1,) * (len(counts) - x.ndim) + x.shape)
    small: list[int] = []
    large: list[int] = []
    pairs = list(zip((*(1,) * (x.ndim - len(counts)), *counts), x.shape))
    for count, size in pairs:
        small += [size] if count == 1 else [1, size]
        large += [size] if count == 1 else [count, size]
    return reshape_once(reshape_once(x, small).broadcast_to(large), (count * size for count, size in pairs))


def repeat_elements(x: Sym, count: int, axis: int) -> Sym:
    """Each element `count` times in a row."""
    if count == 1:
        return x
    single = insert_axis(x, axis + 1)
    return merge_axes(single.broadcast_to(resize_dim(single.shape, axis + 1, count)), axis, axis + 2)
