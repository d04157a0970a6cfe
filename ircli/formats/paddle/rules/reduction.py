"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable

from ircli.formats.paddle.registry import DType, Ints, dim_of, lowers, require
from ircli.ir import OpDef, Sym
from ircli.ops import elementwise as ew
from ircli.ops import reduction
from ircli.ops.indexing import sum_along_axis
from ircli.ops.lib import reductions as lib
from ircli.ops.reduction import cumsum, max_, mean, sum_
from ircli.ops.shape import flip, pad, slice_


def _dims(x: Sym, axis: Ints, reduce_all: bool = False) -> Ints:
    """No axis means all of them."""
    return tuple(range(x.ndim)) if reduce_all or not axis or not x.ndim else tuple(dim_of(a, x.ndim) for a in axis)


def _reduction_rule(kind: OpDef) -> Callable[..., Sym]:
    def reduce(x: Sym, axis: Ints = (), *, keepdim: bool = False, reduce_all: bool = False) -> Sym:
        return kind(x, axis=_dims(x, axis, reduce_all), keepdims=keepdim)

    return reduce


lowers("mean", "x, g, axis")(_reduction_rule(mean))
lowers("mean_all", "x, g")(_reduction_rule(mean))
lowers("prod", "x, out, g, axis")(_reduction_rule(reduction.prod_))
lowers("max", "x, out, g, axis")(_reduction_rule(max_))
lowers("min", "x, out, g, axis")(_reduction_rule(reduction.min_))
lowers("amax", "x, out, g")(_reduction_rule(max_))
lowers("amin", "x, out, g")(_reduction_rule(reduction.min_))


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
    return lib.logsumexp(x, _dims(x, axis, reduce_all), keepdim)


@lowers("squared_l2_norm", "x, g")
def _squared_l2_norm(x: Sym) -> Sym:
    return sum_(ew.square(x)).reshape([1])


def _norm(x: Sym, order: float, dims: Ints, keepdim: bool) -> Sym:
    if order == 0 or not x.type.size:
        return ew.not_equal(x, 0).astype(x.dtype).sum(dims, keepdim)
    if math.isinf(order):
        return lib.find_extreme(max_ if order > 0 else reduction.min_, ew.abs_(x), dims, keepdim)
    if order == 1:
        return ew.abs_(x).sum(dims, keepdim)
    return lib.take_root((ew.square(x) if order == 2 else ew.abs_(x) ** order).sum(dims, keepdim), order)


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
    return lib.var_mean(x, _dims(x, axis), keepdim, correction if unbiased else 0)[0]


@lowers("std", "x, _, g")
def _std(x: Sym, *, axis: Ints, keepdim: bool, unbiased: bool, correction: float) -> Sym:
    return ew.sqrt(_var(x, axis=axis, keepdim=keepdim, unbiased=unbiased, correction=correction))


def _position_rule(kind: OpDef) -> Callable[..., Sym]:
    def find(x: Sym, axis: int, *, keepdims: bool, flatten: bool, dtype: DType) -> Sym:
        return kind(x, axis=_dims(x, (axis,), flatten), keepdims=keepdims).astype(dtype or "i64")

    return find


lowers("argmax")(_position_rule(reduction.argmax))
lowers("argmin")(_position_rule(reduction.argmin))


@lowers("cumsum", "x, g, axis")
def _cumsum(x: Sym, axis: int, *, flatten: bool, exclusive: bool, reverse: bool) -> Sym:
    if not (x.ndim or flatten):
        return x.full_like(0) if exclusive else x
    x = x.reshape([x.type.size]) if flatten else x
    dim = 0 if flatten else dim_of(axis, x.ndim)
    x = flip(x, axis=dim) if reverse else x
    if exclusive:
        x = slice_(pad(x, widths=[(1 if other == dim else 0, 0) for other in range(x.ndim)]), axis=dim, stop=-1)
    sums = cumsum(x, axis=dim)
    return flip(sums, axis=dim) if reverse else sums


@lowers("argsort", ignores="stable")
def _argsort(x: Sym, *, axis: int, descending: bool) -> tuple[Sym, ...]:
    return lib.sort(x, axis, descending)


@lowers("topk", ignores="sorted")
def _topk(x: Sym, k: int, *, axis: int, largest: bool) -> tuple[Sym, ...]:
    if x.ndim:
        require(0 <= k <= x.shape[axis], f"k = {k} of {x.shape[axis]} elements")
    return lib.sort(x, axis, largest, k)


@lowers("topk_grad", ignores="largest sorted")
def _topk_grad(x: Sym, order: Sym, g: Sym, _k: None, *, axis: int) -> Sym:
    return sum_along_axis(g, order, axis=axis, size=x.shape[axis]) if x.ndim else g


@lowers("argsort_grad", ignores="descending stable")
def _argsort_grad(order: Sym, x: Sym, g: Sym, *, axis: int) -> Sym:
    return _topk_grad(x, order, g, None, axis=axis)
