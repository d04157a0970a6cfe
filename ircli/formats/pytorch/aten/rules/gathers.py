"""Reading elements by index. A dimension that is indexed by its own positions stays a dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from ircli.formats.pytorch.aten.history import detach_if_tracked, find_producer, is_tracked, look_through
from ircli.formats.pytorch.aten.parts import axis_of, find_true
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.pytorch.aten.rules.views import flatten
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ops import indexing as ops
from ircli.ops.creation import arange
from ircli.ops.elementwise import broadcast, equal, maximum, not_equal, where
from ircli.ops.lib.creation import iota
from ircli.ops.lib.indexing import take_slices
from ircli.ops.lib.shapes import crop_to, insert_axis, merge_axes, move_axes, reshape_once, slice_axis
from ircli.ops.shape import reshape


@lowering("embedding")
def embedding(
    weight: Sym, indices: Sym, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Sym:
    if scale_grad_by_freq or sparse:
        raise Unsupported("with scale_grad_by_freq or a sparse gradient")
    rows = ops.embedding(weight, indices)
    if padding_idx < 0 or not is_tracked(rows):
        return rows
    return where(insert_axis(equal(indices, padding_idx), indices.ndim), detach_if_tracked(rows), rows)


@lowering("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Sym,
    indices: Sym,
    offsets: Sym,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Sym | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Sym:
    how = ("sum", "mean", "max")[mode]
    if how == "max":
        raise Unsupported("in max mode")
    rows = embedding(weight, indices, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
    rows = rows * insert_axis(per_sample_weights, 1) if per_sample_weights else rows
    counted = insert_axis(not_equal(indices, padding_idx), 1)
    bag = (iota(weight.builder, counted.shape, 0) >= offsets).sum([1]) - 1
    total = ops.segment_sum(where(counted, rows, 0.0), bag, size=offsets.shape[0])
    if how == "mean":
        total = total / maximum(ops.segment_sum(counted.astype("i64"), bag, size=offsets.shape[0]), 1)
    return slice_axis(total, 0, stop=-1) if include_last_offset else total


@lowering("embedding_bag.padding_idx")
def padded_embedding_bag(
    weight: Sym,
    indices: Sym,
    offsets: Sym,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Sym | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Sym:
    """Here -1 is the last row, where the other overloads take it for no row."""
    settings = (scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset)
    row = -1 if padding_idx is None else padding_idx % weight.shape[0]
    return embedding_bag(weight, indices, offsets, *settings, row)


@lowering("gather")
def gather(x: Sym, dim: int, index: Sym, sparse_grad: bool = False) -> Sym:
    if sparse_grad:
        raise Unsupported("with a sparse gradient")
    axis, ids = axis_of(x, dim), reshape_once(index, index.shape or (1,))
    x = crop_to(reshape_once(x, x.shape or (1,)), ids.shape, but=axis)
    return reshape_once(ops.take_along_axis(x, ids, axis=axis), index.shape)


@lowering("take_along_dim")
def take_along_dim(x: Sym, indices: Sym, dim: int | None = None) -> Sym:
    if dim is None:
        x, indices, dim = flatten(x), flatten(indices), 0
    return ops.take_along_axis(x, _wrap_negative(indices, x.shape[dim]), axis=dim)


@lowering("index_select")
def index_select(x: Sym, dim: int, index: Sym) -> Sym:
    axis = axis_of(x, dim)
    return take_slices(x, index, axis) if axis else ops.embedding(x, flatten(index))


def _wrap_negative(ids: Sym, size: int) -> Sym:
    """Negative indices count from the end."""
    counting = find_producer(look_through(ids, reshape), arange)
    return ids if counting and counting.attrs["offset"] >= 0 else where(ids < 0, ids + size, ids)


def flat_index(indices: Sequence[Sym], sizes: Sequence[int]) -> Sym:
    """One index into the dimensions of `sizes`, merged."""
    flat = _wrap_negative(indices[0], sizes[0])
    for ids, size in zip(indices[1:], sizes[1:]):
        flat = flat.astype("i64") * size + _wrap_negative(ids, size)
    return flat


def index_place(axes: Sequence[int]) -> int:
    """Where the dimensions of the indices stand in a result: in place of the indexed ones, if those are together."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _find_kept_axes(x: Sym, given: Mapping[int, Sym], ndim: int) -> dict[int, int]:
    """The axes of x that are indexed by just 0 to size - 1, by the dimension, of `ndim`, along which those run."""
    kept: dict[int, int] = {}
    for axis, ids in given.items():
        size, counting = x.shape[axis], find_producer(look_through(ids, reshape), arange)
        if counting and (counting.attrs["offset"], counting.attrs["size"]) == (0, size) and size in ids.shape:
            kept.setdefault(ndim - ids.ndim + ids.shape.index(size), axis)
    return kept


def is_mask(ids: Sym) -> bool:
    return ids.dtype in ("bool", "u8")


@lowering("index", "_unsafe_index")
def index(x: Sym, indices: Sequence[Sym | None], *, call: Call) -> Sym:
    given = {axis: ids for axis, ids in enumerate(indices) if ids}
    if any(map(is_mask, given.values())):
        (axis, mask), *more = given.items()
        if more:
            raise Unsupported("with a mask beside other indices")
        places = find_true(mask, call.result.type.shape[axis])  # right for a mask with the recorded count
        return index_select(merge_axes(x, axis, axis + mask.ndim), axis, places)
    shape = broadcast(*(ids.shape for ids in given.values()))
    kept = _find_kept_axes(x, given, len(shape))
    looked_up = [axis for axis in given if axis not in kept.values()]
    others = [axis for axis in range(x.ndim) if axis not in given]
    batch = [x.shape[kept[dim]] if dim in kept else 1 for dim in range(len(shape))]
    sizes, rest = [x.shape[axis] for axis in looked_up], [x.shape[axis] for axis in others]

    y = x.transpose([*(kept[dim] for dim in sorted(kept)), *looked_up, *others])
    if looked_up:
        ids = flat_index([given[axis] for axis in looked_up], sizes)
        if kept:
            ids = reshape_once(ids, (*[1] * (len(shape) - ids.ndim), *ids.shape, 1, *[1] * len(rest)))
            y = ops.take_along_axis(reshape_once(y, (*batch, prod(sizes), *rest)), ids, axis=len(shape))
        else:
            y = ops.embedding(reshape_once(y, (prod(sizes), *rest)), ids)
    place = index_place(list(given))
    return move_axes(reshape_once(y, (*shape, *rest)), range(len(shape)), range(place, place + len(shape)))
