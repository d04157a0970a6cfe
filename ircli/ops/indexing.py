"""Ops that look elements up by index, their transposes, and ops that find or write places.

A rank that holds a shard of the indexed dimension gets an `offset`, the first index that it holds. Indices
outside its shard then count as zero, so the ranks' results are partial sums. Without `offset` such an index is
an error.
"""

from __future__ import annotations

from typing import Any

from ircli.ir import Factors, IllFormed, Number, OpDef, Seam, Site, Strip, Sym, TensorType, dtypes
from ircli.ir.attrs import AXIS, BOOL, COUNT, one_of
from ircli.ir.boxes import Span
from ircli.ir.factors import Dim, broadcast_dims, every_dim
from ircli.ir.rewriting.folding import Elements
from ircli.ops.creation import arange
from ircli.ops.elementwise import broadcast, clip, equal, maximum, where
from ircli.ops.lib.shapes import concat_nonempty, slice_axis
from ircli.ops.shape import resize_dim, unsharded_factors

_OFFSET = {"offset": COUNT(None)}


def _check_indices(ids: TensorType) -> None:
    if not dtypes.is_integer(ids.dtype):
        raise IllFormed(
            f"indices must be integers, not {ids.dtype}",
            hint="they are the second operand; declare them as i64",
        )


def local_offset(held: Span, size: int, offset: int | None) -> dict[str, Any]:
    return {} if held == (0, size) else {"offset": (offset or 0) + held[0]}


def _relabel_dim(dims: list[Dim], axis: int, label: str) -> list[Dim]:
    return [*dims[:axis], label, *dims[axis + 1 :]]


embedding = OpDef(
    "embedding", "table, ids", "The rows of `table` that `ids` name.", _OFFSET, may_trap=True, looks_up=True
)
embedding.local(lambda site, offset: local_offset(site.operands[0][0], site.shapes[0][0], offset))
embedding.gradient(lambda g, y, table, ids, offset: (segment_sum(g, ids, size=table.shape[0], offset=offset), None))


@embedding.types
def _(table: TensorType, ids: TensorType, offset: int | None) -> TensorType:
    if not table.ndim:
        raise IllFormed("the table needs a dimension to index")
    _check_indices(ids)
    return table.reshaped(ids.shape + table.shape[1:])


@embedding.factors
def _(y: TensorType, table: TensorType, ids: TensorType, offset: int | None) -> Factors:
    dims = every_dim(y.ndim)
    row = None if table.dtype == "bool" else "row"  # truth values cannot be summed
    return Factors([[row, *dims[ids.ndim :]], dims[: ids.ndim]], [dims], [[0]])


@embedding.fold
def _(y: TensorType, table: Elements, ids: Elements, offset: int | None) -> list[Number] | None:
    if table.type.ndim != 1 or offset is not None or min(ids.numbers, default=0) < 0:
        return None
    return [table.numbers[int(index)] for index in ids.numbers]


segment_sum: OpDef = OpDef(
    "segment_sum",
    "x, ids",
    "A table of `size` rows, each the sum of the rows of x that `ids` send there: the transpose of embedding.",
    {"size": COUNT, **_OFFSET},
    may_trap=True,
    takes_indices=True,
)
segment_sum.gradient(lambda g, y, x, ids, size, offset: (embedding(g, ids, offset=offset), None))


@segment_sum.types
def _(x: TensorType, ids: TensorType, size: int, offset: int | None) -> TensorType:
    _check_indices(ids)
    if x.shape[: ids.ndim] != ids.shape or x.dtype == "bool":
        raise IllFormed("x must be numbers in a shape that begins with that of ids")
    return x.reshaped((size, *x.shape[ids.ndim :]))


@segment_sum.factors
def _(y: TensorType, x: TensorType, ids: TensorType, **attrs: Any) -> Factors:
    dims = every_dim(x.ndim)
    return Factors([dims, dims[: ids.ndim]], [["row", *dims[ids.ndim :]]], [[0]])


take_along_axis = OpDef(
    "take_along_axis",
    "x, ids",
    "For each position of `ids`, the element of x at that index along `axis`. Other dimensions broadcast.",
    {"axis": AXIS(-1), **_OFFSET},
    may_trap=True,
    looks_up=True,
)
take_along_axis.local(lambda site, axis, offset: local_offset(site.operands[0][axis], site.shapes[0][axis], offset))


@take_along_axis.types
def _(x: TensorType, ids: TensorType, axis: int, offset: int | None) -> TensorType:
    _check_indices(ids)
    if ids.ndim != x.ndim:
        raise IllFormed("x and ids need equally many dimensions")
    return x.reshaped(broadcast(resize_dim(x.shape, axis, 1), ids.shape))


@take_along_axis.factors
def _(y: TensorType, x: TensorType, ids: TensorType, axis: int, offset: int | None) -> Factors:
    source = _relabel_dim(broadcast_dims(x.shape, y.shape), axis, "source")
    unsharded = ["source"] if x.dtype == "bool" else []
    return Factors([source, broadcast_dims(ids.shape, y.shape)], [every_dim(y.ndim)], [[0]], whole=unsharded)


@take_along_axis.gradient
def _(g: Sym, y: Sym, x: Sym, ids: Sym, axis: int, offset: int | None) -> tuple[Sym, None]:
    return sum_along_axis(g, ids, axis=axis, size=x.shape[axis], offset=offset), None


sum_along_axis = OpDef(
    "sum_along_axis",
    "x, ids",
    "Zeros of `size` along `axis`, with each element of x added at its index: the transpose of take_along_axis.",
    {"axis": AXIS(-1), "size": COUNT, **_OFFSET},
    may_trap=True,
    takes_indices=True,
)
sum_along_axis.gradient(
    lambda g, y, x, ids, axis, size, offset: (take_along_axis(g, ids, axis=axis, offset=offset), None)
)

reduce_along_axis: OpDef = OpDef(
    "reduce_along_axis",
    "x, ids",
    "As sum_along_axis, but combining by `reduce`. A place that gets no element holds that reduction of none.",
    {"reduce": one_of("max", "min", "prod"), **sum_along_axis.attrs},
    may_trap=True,
    takes_indices=True,
)


@sum_along_axis.types
@reduce_along_axis.types
def _(x: TensorType, ids: TensorType, axis: int, size: int, **attrs: Any) -> TensorType:
    _check_indices(ids)
    fits = ids.ndim == x.ndim and ids.shape[axis] == x.shape[axis] and broadcast(x.shape, ids.shape) == x.shape
    if not fits or x.dtype == "bool":
        raise IllFormed(f"x must be numbers, and ids must have its size along axis {axis} and broadcast to it")
    return x.reshaped(resize_dim(x.shape, axis, size))


@sum_along_axis.factors
@reduce_along_axis.factors
def _(y: TensorType, x: TensorType, ids: TensorType, axis: int, reduce: str = "sum", **attrs: Any) -> Factors:
    dims, linear = every_dim(x.ndim), [[0]] if reduce == "sum" else []
    return Factors([dims, broadcast_dims(ids.shape, x.shape)], [_relabel_dim(dims, axis, "target")], linear, reduce)


@segment_sum.local
@sum_along_axis.local
@reduce_along_axis.local
def _(site: Site, size: int, offset: int | None, axis: int = 0, **attrs: Any) -> dict[str, Any]:
    start, stop = site.results[0][axis]
    return {"size": stop - start, **local_offset((start, stop), size, offset)}


argsort = OpDef(
    "argsort",
    "x",
    "The indices that sort x along `axis`. Equal elements keep their order, and NaN is the largest.",
    {"axis": AXIS(-1), "descending": BOOL(False)},
)
argsort.types(lambda x, axis, descending: TensorType(x.shape, "i64"))
argsort.factors(lambda y, x, axis, descending: unsharded_factors(x, [axis], linear=False))


@reduce_along_axis.gradient
def _(g: Sym, y: Sym, x: Sym, ids: Sym, reduce: str, size: int, **place: Any) -> tuple[Sym, None]:
    def at_its_index(table: Sym) -> Sym:
        return take_along_axis(table, ids, **place)

    def count_beside(chosen: Sym) -> Sym:
        return at_its_index(sum_along_axis(chosen, ids, size=size, **place))

    if reduce != "prod":
        chosen = equal(x, at_its_index(y)).astype(g.dtype)
        return at_its_index(g) * chosen / maximum(count_beside(chosen), 1.0), None
    # The product of the other elements, found without dividing by zero.
    zero = equal(x, 0).astype("i64")
    nonzero = where(equal(x, 0), 1.0, x)
    others = at_its_index(reduce_along_axis(nonzero, ids, reduce=reduce, size=size, **place)) / nonzero
    return at_its_index(g) * where(equal(count_beside(zero), zero), others, 0.0), None


top_k = OpDef(
    "top_k",
    "x",
    "The `k` largest or smallest elements along `axis`, sorted, and their indices. Ties and NaN are as in argsort.",
    {"k": COUNT, "axis": AXIS(-1), "largest": BOOL(True)},
    gives_way=True,
)
top_k.gradient(lambda gs, ys, x, k, axis, largest: sum_along_axis(gs[0], ys[1], axis=axis, size=x.shape[axis]))


@top_k.decomposition
def _(x: Sym, k: int, axis: int, largest: bool) -> list[Sym]:
    if k > x.shape[axis]:
        raise IllFormed(f"k is {k}, but axis {axis} has {x.shape[axis]} elements")
    ids = slice_axis(argsort(x, axis=axis, descending=largest), axis, stop=k)
    return [take_along_axis(x, ids, axis=axis), ids]


@top_k.factors
def _(ys: list[TensorType], x: TensorType, k: int, axis: int, largest: bool) -> Factors:
    dims = every_dim(x.ndim, but=[axis])
    return Factors([dims], [dims, dims])


update_slice: OpDef = OpDef(
    "update_slice",
    "x, update, start?",
    "x with `update` in place of its slice from `start` on along `axis`. `start` is an attribute or an integer scalar. "
    "A negative one is an error, and so is an update that passes the end of x, unless `clamp` moves it until it fits. "
    "The result takes the memory of x if nothing reads x later.",
    {"axis": AXIS(0), "start": COUNT(None), "clamp": BOOL(False)},
    gives_way=True,
)


def _fixed_start(room: int, start: int | None, clamp: bool) -> int:
    """`room` is the last start at which the update fits."""
    if start is None:
        raise IllFormed("needs a start, as an attribute or as the third operand")
    if start > room and not clamp:
        raise IllFormed(f"the update passes the end of x: it can start at {room} at most, not at {start}")
    return min(start, room)


def _computed_start(start: Sym, length: int, size: int, clamp: bool) -> Sym:
    """A look-up is what stops a run, so the last place and then the first pass through one."""
    start = start.astype(dtypes.promote(dtypes.concrete(start.dtype), "i32"))
    if clamp:
        return clip(start, 0, length - size)
    places = start.builder.call(arange, size=length, dtype=start.dtype)
    if size > 1:
        start = embedding(places, start + (size - 1)) - (size - 1)
    return embedding(places, start)


def spread_window(update: Sym, axis: int, start: Sym, length: int) -> tuple[Sym, Sym]:
    """Which of `length` places along `axis` an update covers from `start` on, and its element for each of them."""
    size = update.shape[axis]
    places = start.builder.call(arange, size=length, dtype=start.dtype)
    places = places.reshape((length, *(1,) * (update.ndim - axis - 1)))
    if size == 1:
        return equal(places, start), update
    nearest = clip(within := places - start, 0, size - 1)
    return equal(within, nearest), take_along_axis(update, nearest.reshape((1,) * axis + nearest.shape), axis=axis)


@update_slice.decomposition
def _(x: Sym, update: Sym, at: Sym | None = None, *, axis: int, start: int | None, clamp: bool) -> Sym:
    if update.ndim != x.ndim or resize_dim(update.shape, axis, x.shape[axis]) != x.shape:
        raise IllFormed(f"the update must have the shape of x, except along axis {axis}")
    length, size = x.shape[axis], update.shape[axis]
    if size > length:
        raise IllFormed(f"the update is longer than x along axis {axis}")
    if update.dtype != x.dtype:
        raise IllFormed("the update must have the dtype of x", hint="cast it first")
    if not at:
        start = _fixed_start(length - size, start, clamp)
        return concat_nonempty([slice_axis(x, axis, stop=start), update, slice_axis(x, axis, start + size)], axis)
    if start is not None or at.ndim or not dtypes.is_integer(at.dtype):
        raise IllFormed("start must be either an attribute or an integer scalar")
    if not size:
        return x
    # With a mask, each shard along the axis finds its own part of the update.
    return where(*spread_window(update, axis, _computed_start(at, length, size, clamp), length), x)


@update_slice.factors
def _(
    y: TensorType, x: TensorType, update: TensorType, *at: TensorType, axis: int, start: int | None, clamp: bool
) -> Factors:
    dims, length, size = every_dim(x.ndim, but=[axis]), x.shape[axis], update.shape[axis]
    if at:
        return Factors([dims, dims, []], [dims], [[0, 1]])
    start = _fixed_start(length - size, start, clamp)
    strips = Strip(0, 0, start), Strip(1, 0, size), Strip(0, start + size, length)
    return Factors([dims, dims], [dims], [[0, 1]], seam=Seam(axis, (strips,)))


@update_slice.gradient
def _(g: Sym, y: Sym, x: Sym, update: Sym, *at: Sym, axis: int, start: int | None, clamp: bool) -> list[Sym | None]:
    length, size = x.shape[axis], update.shape[axis]
    if at:
        ids = _computed_start(at[0], length, size, clamp) + g.builder.call(arange, size=size)
        of_update = take_along_axis(g, ids.reshape(resize_dim((1,) * x.ndim, axis, size)), axis=axis)
    else:
        first = _fixed_start(length - size, start, clamp)
        of_update = slice_axis(g, axis, first, first + size)
    of_x = update_slice(g, update.full_like(0), *at, axis=axis, start=start, clamp=clamp)
    return [of_x, of_update if size else None, *(None for _ in at)]
