"""Reading elements by index, and finding which write to an element stays."""

from __future__ import annotations

from ircli.ir import Sym
from ircli.ops.creation import constant
from ircli.ops.indexing import reduce_along_axis, take_along_axis
from ircli.ops.lib.creation import iota
from ircli.ops.lib.shapes import Ints, reshape_once
from ircli.ops.shape import resize_dim


def align_indices(ids: Sym, axis: int, ndim: int) -> Sym:
    """A list of indices, in the shape in which the `*_along_axis` ops apply it to all other dimensions alike."""
    return reshape_once(ids, resize_dim((1,) * ndim, axis, ids.type.size))


def take_slices(x: Sym, ids: Sym, axis: int) -> Sym:
    return take_along_axis(x, align_indices(ids, axis, x.ndim), axis=axis)


def take_positions(x: Sym, positions: Ints, axis: int) -> Sym:
    if len(positions) == x.shape[axis] and list(positions) == list(range(len(positions))):
        return x
    return take_slices(x, x.builder.call(constant, values=positions, shape=[len(positions)], dtype="i64"), axis)


def find_last_writers(ids: Sym, axis: int, size: int) -> Sym:
    """For each of `size` places, the position of the last index that names it; a negative number if none does."""
    positions = iota(ids.builder, ids.shape, axis).broadcast_to(ids.shape)
    return reduce_along_axis(positions, ids, reduce="max", axis=axis, size=size)
