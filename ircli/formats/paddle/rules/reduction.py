"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable

from ircli.formats.paddle.registry import DType, Ints, dim_of, lowers, require
from ircli.ir import OpDef, Sym
from ircli.ops import elementwise as ew
from ircli.ops import reduction
from ircli.ops.indexing import argsort, sum_along_axis, take_along_axis
from ircli.ops.reduction import cumsum, max_, mean, reduced_shape, sum_
from ircli.ops.shape import flip, pad, slice_


def _dims(x: Sym, axis: Ints, reduce_all: bool = False) -> Ints:
    """No axis means all of them."""
    return tuple(range(x.ndim)) if reduce_all or not axis or not x.ndim else tuple(dim_of(a, x.ndim) for a in axis)


def _plain(kind: OpDef) -> Callable[..., Sym]:
    def reduce(x: Sym, axis: Ints = (), *, keepdim: bool = False, reduce_all: bool = False) -> Sym:
        return kind(x, axis=_dims(x, axis, reduce_all), keepdims=keepdim)

    return reduce


lowers("mean", "x, g, axis")(_plain(mean))
lowers("mean_all", "x, g")(_plain(mean))
lowers("prod", "x, out, g, axis")(_plain(reduction.prod_))
lowers("max", "x, out, g, axis")(_plain(max_))
lowers("min", "x, out, g, axis")(_plain(reduction.min_))
lowers("amax", "x, out, g")(_plain(max_))
lowers("amin", "x, out, g")(_plain(reduction.min_))


@lowers("sum", "x, g, axis")
def _sum(x: Sym, axis: Ints = (), *, dtype: DType = None, keepdim: bool = False, reduce_all: bool = False) -> Sym:
    dtype = dtype or ("i64" if x.dtype in ("bool", "i32") else x.dtype)
    return sum_(x.astype(dtype), axis=_dims(x, axis, reduce_all), keepdims=keepdim).astype(dtype)


@lowers("any")
def _any(x: Sym, *, axis: Ints = (), keepdim: bool = False) -> Sym:
    return sum_(x.astype("bool"), axis=_dims(x, axis), keepdims=keepdim) > 0


@lowers("all")
def _all(x: Sym, *, axis: Ints = (), keepdim: bool = False) -> Sym:
    return ew.equal(sum_(ew.logical_not(x), axis=_dims(x, axis), keepdims=keepdim), 0)


@lowers("logsumexp", "x, _, g")
def _logsumexp(x: Sym, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Sym:
    dims = _dims(x, axis, reduce_all)
    top = max_(x, axis=dims, keepdims=True)
    shift = ew.stop_gradient(ew.where(ew.abs_(top) < math.inf, top, 0.0))
    return (ew.log(ew.exp(x - shift).sum(dims, keepdims=True)) + shift).reshape(reduced_shape(x.shape, dims, keepdim))


@lowers("squared_l2_norm", "x, g")
def _squared_l2_norm(x: Sym) -> Sym:
    return sum_(ew.square(x)).reshape([1])


def _norm(x: Sym, order: float, dims: Ints, keepdim: bool) -> Sym:
    if order == 0 or not x.type.size:
        return ew.not_equal(x, 0).astype(x.dtype).sum(dims, keepdim)
    if math.isinf(order):
        # Each of several extremes gets the whole gradient, through a term that is zero.
        size = ew.abs_(x)
        fixed = ew.stop_gradient(size)
        extreme = (max_ if order > 0 else reduction.min_)(fixed, axis=dims, keepdims=True)
        ties = ew.where(ew.logical_and(ew.equal(fixed, extreme), fixed < math.inf), size - fixed, 0.0)
        return (extreme + ties.sum(dims, True)).reshape(reduced_shape(x.shape, dims, keepdim))
    if order == 1:
        return ew.abs_(x).sum(dims, keepdim)
    total = (ew.square(x) if order == 2 else ew.abs_(x) ** order).sum(dims, keepdim)
    empty = ew.equal(total, 0)  # the root has no gradient at 0, where Paddle's is 0
    safe = ew.where(empty, 1.0, total)
    return ew.where(empty, 0.0, ew.sqrt(safe) if order == 2 else safe ** (1 / order))


@lowers("p_norm", "x, _, g", ignores="epsilon")
def _p_norm(x: Sym, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Sym:
    return _norm(x, porder, _dims(x, (axis,), asvector), keepdim)


@lowers("frobenius_norm", "x, _, g, axis")
def _frobenius_norm(x: Sym, axis: Ints, *, keep_dim: bool, reduce_all: bool) -> Sym:
    return _norm(x, 2, _dims(x, axis, reduce_all), keep_dim)


@lowers("dist", "x, y, _, g")
def _dist(x: Sym, y: Sym, *, p: float) -> Sym:
    difference = x - y
    return _norm(difference, p, _dims(difference, ()), False)


@lowers("var", "x, g")
def _var(x: Sym, *, axis: Ints, keepdim: bool, unbiased: bool, correction: float) -> Sym:
    dims = _dims(x, axis)
    count = math.prod(x.shape[dim] for dim in dims) - (correction if unbiased else 0)
    return ew.square(x - mean(x, axis=dims, keepdims=True)).sum(dims, keepdim) / float(max(count, 0))


@lowers("std", "x, _, g")
def _std(x: Sym, *, axis: Ints, keepdim: bool, unbiased: bool, correction: float) -> Sym:
    return ew.sqrt(_var(x, axis=axis, keepdim=keepdim, unbiased=unbiased, correction=correction))


def _position(kind: OpDef) -> Callable[..., Sym]:
    def find(x: Sym, axis: int, *, keepdims: bool, flatten: bool, dtype: DType) -> Sym:
        return kind(x, axis=_dims(x, (axis,), flatten), keepdims=keepdims).astype(dtype or "i64")

    return find


lowers("argmax")(_position(reduction.argmax))
lowers("argmin")(_position(reduction.argmin))


@lowers("cumsum", "x, g, axis")
def _cumsum(x: Sym, axis: int, *, flatten: bool, exclusive: bool, reverse: bool) -> Sym:
    if not (x.ndim or flatten):
        return x.full_like(0) if exclusive else x
    x = x.reshape([x.type.size]) if flatten else x
    dim = 0 if flatten else dim_of(axis, x.ndim)
    x = flip(x, axis=dim) if reverse else x
    if exclusive:
        x = slice_(pad(x, widths=[(int(other == dim), 0) for other in range(x.ndim)]), axis=dim, stop=-1)
    sums = cumsum(x, axis=dim)
    return flip(sums, axis=dim) if reverse else sums


@lowers("argsort", ignores="stable")
def _argsort(x: Sym, *, axis: int, descending: bool) -> tuple[Sym, Sym]:
    if not x.ndim:
        return x, x.full_like(0).astype("i64")
    order = argsort(x, axis=axis, descending=descending)
    return take_along_axis(x, order, axis=axis), order


@lowers("topk", ignores="sorted")
def _topk(x: Sym, k: int, *, axis: int, largest: bool) -> tuple[Sym, Sym]:
    if not x.ndim:
        return _argsort(x, axis=axis, descending=largest)
    require(0 <= k <= x.shape[axis], f"k = {k} of {x.shape[axis]} elements")
    order = slice_(argsort(x, axis=axis, descending=largest), axis=axis, stop=k)
    return take_along_axis(x, order, axis=axis), order


@lowers("topk_grad", ignores="largest sorted")
def _topk_grad(x: Sym, order: Sym, g: Sym, _k: None, *, axis: int) -> Sym:
    return sum_along_axis(g, order, axis=axis, size=x.shape[axis]) if x.ndim else g


@lowers("argsort_grad", ignores="descending stable")
def _argsort_grad(order: Sym, x: Sym, g: Sym, *, axis: int) -> Sym:
    return _topk_grad(x, order, g, None, axis=axis)
