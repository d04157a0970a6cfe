"""Writing elements by index.

As on PyTorch's CPU backend, the last of several writes to one element stays, and yet each gets its gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ircli.formats.pytorch.aten.history import detach_if_tracked, find_producer, is_tracked, look_through
from ircli.formats.pytorch.aten.parts import axis_of, fill_tensor, find_true, replace_slice, scale_in_dtype
from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.pytorch.aten.rules.arithmetic import masked_fill
from ircli.formats.pytorch.aten.rules.gathers import flat_index, index_place, is_mask
from ircli.formats.pytorch.aten.rules.views import flatten
from ircli.formats.pytorch.aten.sorted_runs import find_indices
from ircli.formats.unsupported import Unsupported
from ircli.ir import Number, Operand, Shape, Sym, dtypes
from ircli.ops.creation import arange
from ircli.ops.elementwise import broadcast, equal, floor_divide, logical_and, logical_or, maximum, where
from ircli.ops.indexing import (
    argsort,
    embedding,
    reduce_along_axis,
    segment_sum,
    sum_along_axis,
    take_along_axis,
    update_slice,
)
from ircli.ops.lib.creation import iota
from ircli.ops.lib.elementwise import pass_gradient_only
from ircli.ops.lib.indexing import align_indices, find_last_writers
from ircli.ops.lib.shapes import crop_to, merge_axes, move_axes, reshape_once, slice_axis
from ircli.ops.reduction import cumsum
from ircli.ops.shape import concat, pad, reshape, resize_dim

_MOST_EXACT_BINS = 2048  # up to here, f32 puts each index into the bin of its own number


def _pad_to(x: Sym, shape: Shape, axis: int, value: int = 0) -> Sym:
    """x with `value` after it, up to `shape` in all dimensions but `axis`."""
    widths = [(0, 0 if dim == axis else size - x.shape[dim]) for dim, size in enumerate(shape)]
    return pad(x, widths=widths, value=value) if any(map(any, widths)) else x


def _count_writes(ids: Sym, axis: int, size: int) -> Sym:
    return sum_along_axis(fill_tensor(ids.builder, ids.shape, 1, "i64"), ids, axis=axis, size=size)


def _put(x: Sym, ids: Sym, new: Sym, axis: int, accumulate: bool = False) -> Sym:
    """x with `new` at `ids` along `axis`. In the other dimensions `ids` broadcasts, and `new` may be shorter than x."""
    size = x.shape[axis]
    if not new.type.size:
        return x
    if accumulate:
        counted = new.astype("i64") if x.dtype == "bool" else new
        return x + _pad_to(sum_along_axis(counted, ids, axis=axis, size=size), x.shape, axis).astype(x.dtype)
    if new.shape == resize_dim(x.shape, axis, ids.type.size) and ids.shape[axis] == ids.type.size:
        if ids.type.size == 1:  # as a decode step writes its cache
            return update_slice(x, new, reshape_once(ids, ()), axis=axis)
        run = find_producer(look_through(ids, reshape), arange)
        if run and 0 <= run.attrs["offset"] <= size - ids.type.size:
            return replace_slice(x, new, axis, run.attrs["offset"], run.attrs["offset"] + ids.type.size)
        order = look_through(ids, reshape)
        if not axis and x.dtype != "bool" and order.shape == (size,) and find_producer(order, argsort):
            return segment_sum(new, order, size=size)  # each row is written once
    writers = find_last_writers(ids, axis, size)
    hit, written = writers >= 0, take_along_axis(new, maximum(writers, 0), axis=axis)
    if is_tracked(new) and ids.shape[axis] > 1:
        overwritten = iota(x.builder, ids.shape, axis) < take_along_axis(writers, ids, axis=axis)
        written = written + sum_along_axis(pass_gradient_only(new, overwritten), ids, axis=axis, size=size)
    if resize_dim(written.shape, axis, 0) != resize_dim(x.shape, axis, 0):
        hit, written = _pad_to(hit.broadcast_to(written.shape), x.shape, axis), _pad_to(written, x.shape, axis)
    return where(hit, written, x)


@lowering("scatter.src", "scatter.value")
def scatter(x: Sym, dim: int, index: Sym, src: Sym | None = None, value: Number = 0) -> Sym:
    axis = axis_of(x, dim)
    if src:
        return _put(x, index, crop_to(src, index.shape), axis)
    return masked_fill(x, _pad_to(_count_writes(index, axis, x.shape[axis]), x.shape, axis) > 0, value)


@lowering("scatter_add")
def scatter_add(x: Sym, dim: int, index: Sym, src: Sym) -> Sym:
    return _put(x, index, crop_to(src, index.shape), axis_of(x, dim), accumulate=True)


@lowering("scatter_reduce")
def scatter_reduce(x: Sym, dim: int, index: Sym, src: Sym, reduce: str, include_self: bool = True) -> Sym:
    axis, src = axis_of(x, dim), crop_to(src, index.shape)
    counts = _pad_to(_count_writes(index, axis, x.shape[axis]), x.shape, axis)
    stays = logical_or(equal(counts, 0), include_self)
    if reduce in ("sum", "mean"):
        total = scatter_add(where(stays, x, 0), axis, index, src)
        if reduce == "sum":
            return total
        divisor = counts + stays
        return total / divisor if dtypes.is_float(x.dtype) else floor_divide(total, divisor).astype(x.dtype)
    how = reduce.removeprefix("a")

    def reduce_with(old: Sym, takes_part: Sym) -> Sym:
        """The old elements are candidates too, so that they count in a tie. The rest go to a spare place."""
        spare = x.shape[axis]
        own = where(takes_part, iota(x.builder, x.shape, axis), spare)
        ids = concat(own, _pad_to(index, x.shape, axis, spare), axis=axis)
        candidates = concat(old, _pad_to(src, x.shape, axis), axis=axis)
        return slice_axis(reduce_along_axis(candidates, ids, reduce=how, axis=axis, size=spare + 1), axis, stop=spare)

    y = reduce_with(x, stays)
    if include_self or how == "prod" or not is_tracked(src):
        return y
    # PyTorch counts an old element in a tie even if it takes no part, and drops its gradient.
    return reduce_with(where(stays, x, detach_if_tracked(x)), logical_or(stays, equal(x, y)))


@lowering("index_add")
def index_add(x: Sym, dim: int, index: Sym, source: Sym, alpha: Number = 1) -> Sym:
    axis = axis_of(x, dim)
    return _put(x, align_indices(index, axis, x.ndim), scale_in_dtype(source, alpha), axis, accumulate=True)


@lowering("index_copy")
def index_copy(x: Sym, dim: int, index: Sym, source: Sym) -> Sym:
    axis = axis_of(x, dim)
    return _put(x, align_indices(index, axis, x.ndim), source, axis)


@lowering("index_fill")
def index_fill(x: Sym, dim: int, index: Sym, value: Operand) -> Sym:
    axis = axis_of(x, dim)
    ids = align_indices(flat_index([index], [x.shape[dim]]), axis, x.ndim)
    return masked_fill(x, _count_writes(ids, axis, x.shape[axis]) > 0, value)


@lowering("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Sym, indices: Sequence[Sym | None], values: Sym, accumulate: bool = False, unsafe: bool = False
) -> Sym:
    given = {axis: ids for axis, ids in enumerate(indices) if ids}
    values = values.astype(x.dtype)
    if any(map(is_mask, given.values())):
        (axis, mask), *more = given.items()
        trailing = x.ndim - axis - mask.ndim
        leading = values.shape[: max(values.ndim - trailing, 0)]
        if more or (prod(leading) != 1 and leading[-1] == 1):
            raise Unsupported("with a mask beside other indices, or with values that differ ahead of it alone")
        if prod(leading) != 1:  # a value for each true element, which tells how many there are
            places = [*[None] * axis, find_true(mask, leading[-1])]
            return reshape_once(index_put(merge_axes(x, axis, axis + mask.ndim), places, values, accumulate), x.shape)
        values = reshape_once(values, values.shape[max(values.ndim - trailing, 0) :])
        return where(reshape_once(mask, mask.shape + (1,) * trailing), x + values if accumulate else values, x)
    axes, shape = list(given), broadcast(*(ids.shape for ids in given.values()))
    sizes, place = [x.shape[axis] for axis in axes], index_place(axes)
    rest = [size for axis, size in enumerate(x.shape) if axis not in given]
    selected = (*rest[:place], *shape, *rest[place:])
    values = reshape_once(values, values.shape[max(values.ndim - len(selected), 0) :]).broadcast_to(selected)
    values = reshape_once(move_axes(values, range(place, place + len(shape)), range(len(shape))), (prod(shape), *rest))
    ids = reshape_once(flat_index(list(given.values()), sizes), (prod(shape), *[1] * len(rest)))
    rows = _put(reshape_once(move_axes(x, axes, range(len(axes))), (prod(sizes), *rest)), ids, values, 0, accumulate)
    return move_axes(reshape_once(rows, (*sizes, *rest)), range(len(axes)), axes)


@lowering("masked_scatter")
def masked_scatter(x: Sym, mask: Sym, source: Sym) -> Sym:
    if not source.type.size:
        return x
    mask = mask.broadcast_to(broadcast(x.shape, mask.shape))
    turn = reshape_once(maximum(cumsum(flatten(mask), axis=0) - 1, 0), mask.shape)
    return where(mask, embedding(flatten(source), turn), x)


@lowering("histc")
def histc(x: Sym, bins: int = 100, min: Number = 0, max: Number = 0) -> Sym:
    if min == max:
        raise Unsupported("without a range")
    x = flatten(x)
    if (min, max) == (0, bins - 1) and bins <= _MOST_EXACT_BINS and (indices := find_indices(x, bins)):
        return segment_sum(fill_tensor(x.builder, x.shape, 1, "i64"), indices, size=bins).astype(x.dtype)
    inside = logical_and(x >= min, x <= max)
    ids = where(x < max, (where(inside, x, min) - min) * bins / (max - min), bins - 1).astype("i64")
    return sum_along_axis(inside.astype(x.dtype), where(ids < bins, ids, bins - 1), axis=0, size=bins)
