"""Looking elements up by index, and writing them there."""

from __future__ import annotations

from functools import reduce
from math import prod

from ircli.formats.paddle.folding import Constant, as_dtype
from ircli.formats.paddle.registry import dim_of, lowers, require
from ircli.formats.paddle.rules.shape import unstack
from ircli.ir import Sym
from ircli.ops import elementwise as ew
from ircli.ops.creation import full
from ircli.ops.indexing import embedding, segment_sum, sum_along_axis, take_along_axis
from ircli.ops.lib.elementwise import scale_by
from ircli.ops.lib.indexing import find_last_writers
from ircli.ops.lib.shapes import align_vector, crop_to, merge_axes, move_axes


def _wrap_negative(ids: Sym, size: int) -> Sym:
    """Negative indices count from the end."""
    return ids if isinstance(ids, Constant) and min(ids.numbers, default=0) >= 0 else ew.where(ids < 0, ids + size, ids)


def _take(x: Sym, ids: Sym, dim: int) -> Sym:
    rows = embedding(move_axes(x, [dim], [0]), ids)
    count = ids.ndim
    return rows.transpose((*range(count, count + dim), *range(count), *range(count + dim, rows.ndim)))


@lowers("embedding", "ids, weight, g -> weight", ignores="sparse")
def _embedding(ids: Sym, weight: Sym, *, padding_idx: int = -1) -> Sym:
    rows = embedding(weight, ids)
    return rows if padding_idx == -1 else ew.where(ew.equal(ids, padding_idx).reshape((*ids.shape, 1)), 0.0, rows)


@lowers("index_select", "x, ids, g")
def _index_select(x: Sym, ids: Sym, *, axis: int = 0) -> Sym:
    dim = dim_of(axis, x.ndim)
    return _take(x, _wrap_negative(ids, x.shape[dim]), dim)


@lowers("gather", "x, ids, g, axis")
def _gather(x: Sym, ids: Sym, axis: int = 0) -> Sym:
    return _index_select(x, ids.reshape(ids.shape[:1]), axis=axis)


def _merge_indexed_dims(x: Sym, ids: Sym) -> tuple[Sym, Sym]:
    """x with the dimensions that each row of `ids` indexes made one, and the indices into that."""
    count = ids.shape[-1]
    if not count:
        return x.reshape((1, *x.shape)), x.builder.call(full, shape=ids.shape[:-1], value=0, dtype=ids.dtype)
    terms = (
        scale_by(_wrap_negative(part, x.shape[dim]), prod(x.shape[dim + 1 : count]))
        for dim, part in enumerate(unstack(ids, axis=-1))
    )
    return merge_axes(x, 0, count), reduce(ew.add, terms)


@lowers("gather_nd", "x, ids, g")
def _gather_nd(x: Sym, ids: Sym) -> Sym:
    return embedding(*_merge_indexed_dims(x, ids))


@lowers("take_along_axis index_sample", "x, ids, g")
def _take_along_axis(x: Sym, ids: Sym, *, axis: int = 1) -> Sym:
    """Along the other dimensions, fewer indices take the first elements."""
    x = crop_to(x, ids.shape, but=dim_of(axis, x.ndim))
    return take_along_axis(x, _wrap_negative(ids, x.shape[axis]), axis=axis)


@lowers("scatter_nd_add", "ids, updates, g -> x, updates")
def _scatter_nd_add(x: Sym, ids: Sym, updates: Sym) -> Sym:
    table, rows = _merge_indexed_dims(x, ids)
    return x + segment_sum(updates, rows, size=table.shape[0]).reshape(x.shape)


@lowers("index_add", "ids, updates, g -> x, updates")
def _index_add(x: Sym, ids: Sym, updates: Sym, *, axis: int = 0) -> Sym:
    dim = dim_of(axis, x.ndim)
    return x + move_axes(
        segment_sum(move_axes(updates, [dim], [0]), _wrap_negative(ids, x.shape[dim]), size=x.shape[dim]), [0], [dim]
    )


@lowers("scatter")
def _scatter(x: Sym, ids: Sym, updates: Sym, *, overwrite: bool = True) -> Sym:
    if not ids.type.size:
        return x
    ids = _wrap_negative(ids.reshape([ids.type.size]), x.shape[0])
    updates = updates.reshape((ids.shape[0], *x.shape[1:]))
    last = find_last_writers(ids, 0, x.shape[0])
    new = embedding(updates, ew.maximum(last, 0)) if overwrite else segment_sum(updates, ids, size=x.shape[0])
    return ew.where(align_vector(last >= 0, 0, x.ndim), new, x)


@lowers("scatter_grad", ignores="overwrite")
def _scatter_grad(ids: Sym, updates: Sym, g: Sym) -> tuple[Sym, Sym]:
    """Paddle gives every update its row's gradient, even one that a later update replaced."""
    return _scatter(g, ids, updates.full_like(0)), _index_select(g, ids.reshape([ids.type.size])).reshape(updates.shape)


@lowers("put_along_axis", "x, ids, updates, _, g -> x, updates")
def _put_along_axis(x: Sym, ids: Sym, updates: Sym, *, axis: int, reduce: str, include_self: bool = True) -> Sym:
    require(reduce in ("assign", "add"), f"reduce {reduce!r}")
    if not ids.type.size:
        return x
    dim = dim_of(axis, x.ndim)
    others_agree = all(ids.shape[other] == size for other, size in enumerate(x.shape) if other != dim)
    require(others_agree and updates.shape == ids.shape, "indices that cover only a part of the tensor")
    ids = _wrap_negative(ids, x.shape[dim])
    last = find_last_writers(ids, dim, x.shape[dim])
    if reduce == "assign":
        return ew.where(last >= 0, take_along_axis(updates, ew.maximum(last, 0), axis=dim), x)
    kept = x if include_self else ew.where(last >= 0, as_dtype(0, x.dtype), x)
    return kept + sum_along_axis(updates, ids, axis=dim, size=x.shape[dim])
