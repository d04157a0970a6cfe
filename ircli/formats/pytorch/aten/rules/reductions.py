"""Reductions, scans and sorting."""

from __future__ import annotations

import math

from ircli.formats.pytorch.aten.history import detached
from ircli.formats.pytorch.aten.parts import (
    Dims,
    axes_of,
    axis_of,
    filled,
    reshaped,
    sliced,
    slope_only,
    taken,
    with_axis,
    without_axes,
)
from ircli.formats.pytorch.aten.promotion import widened
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.ir import Number, OpDef, Sym
from ircli.ops import reduction as ops
from ircli.ops.creation import constant
from ircli.ops.elementwise import abs_, ceil, equal, exp, log, minimum, not_equal, sqrt, square, where
from ircli.ops.indexing import argsort, take_along_axis
from ircli.support.limits import check_table_length


def reduced(op: OpDef, x: Sym, dim: Dims, keepdim: bool = False) -> Sym:
    return op(x, axis=axes_of(x, dim), keepdims=keepdim)


def _accumulating(name: str, op: OpDef) -> None:
    @lowering(name)
    def _(x: Sym, dim: Dims = None, keepdim: bool = False, dtype: str | None = None, *, call: Call) -> Sym:
        return reduced(op, x.astype(dtype or call.dtype), dim, keepdim)


def _extreme(name: str, op: OpDef, position: OpDef, of_truths: str) -> None:
    lowering(f"a{name}", f"{name}.default")(lambda x, dim=(), keepdim=False: reduced(op, x, dim, keepdim))
    lowering(f"arg{name}")(lambda x, dim=None, keepdim=False: reduced(position, x, dim, keepdim))

    @lowering(f"{name}.dim")
    def _(x: Sym, dim: int, keepdim: bool = False) -> tuple[Sym, Sym]:
        """Unlike `amax`, this gives the whole gradient to the element that it names."""
        ids = reduced(position, x, dim, keepdim=True)
        values = take_along_axis(x, ids, axis=dim) if x.ndim else x
        dropped = () if keepdim else axes_of(x, dim)
        return without_axes(values, dropped), without_axes(ids, dropped)

    @lowering(of_truths)
    def _(x: Sym, dim: Dims = None, keepdim: bool = False, *, call: Call) -> Sym:
        truths = x.astype("bool")
        return (truths if dim == [] else reduced(op, truths, dim, keepdim)).astype(call.dtype)


_accumulating("sum", ops.sum_)
_accumulating("mean", ops.mean)
_accumulating("prod", ops.prod_)
_extreme("max", ops.max_, ops.argmax, "any")
_extreme("min", ops.min_, ops.argmin, "all")
lowering("count_nonzero")(lambda x, dim=None: reduced(ops.sum_, not_equal(x, 0), dim))


@lowering("cumsum")
def cumsum(x: Sym, dim: int, dtype: str | None = None, *, call: Call) -> Sym:
    x = x.astype(dtype or call.dtype)
    return ops.cumsum(x, axis=dim) if x.ndim else x


@lowering("var_mean")
def var_mean(
    x: Sym, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Number | None = None
) -> tuple[Sym, Sym]:
    axes, wide = axes_of(x, dim), widened(x)
    mean = ops.mean(wide, axis=axes, keepdims=True)
    freedom = math.prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
    variance = ops.sum_(square(wide - mean), axis=axes, keepdims=keepdim) / float(max(freedom, 0))
    return variance.astype(x.dtype), reshaped(mean, variance.shape).astype(x.dtype)


@lowering("var")
def var(
    x: Sym, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Number | None = None
) -> Sym:
    return var_mean(x, dim, unbiased, keepdim, correction)[0]


@lowering("std")
def std(
    x: Sym, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Number | None = None
) -> Sym:
    return _root(var(widened(x), dim, unbiased, keepdim, correction), 2).astype(x.dtype)


def _root(x: Sym, degree: Number) -> Sym:
    """At 0 the gradient is 0, as PyTorch defines it for norms."""
    zero = equal(x, 0)
    safe = where(zero, 1.0, x)
    return where(zero, 0.0 if degree > 0 else math.inf, sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _power(x: Sym, degree: Number) -> Sym:
    """Of the absolute value. Below the degree 1 its slope at 0 has no bound, and PyTorch takes it for 0."""
    if degree < 1:
        zero = equal(x, 0)
        return where(zero, 0.0 if degree > 0 else math.inf, where(zero, 1.0, abs_(x)) ** degree)
    return square(x) if degree == 2 else abs_(x) ** degree


@lowering("linalg_vector_norm")
def vector_norm(x: Sym, ord: Number = 2, dim: Dims = None, keepdim: bool = False, dtype: str | None = None) -> Sym:
    wide = widened(x.astype(dtype or x.dtype))
    if math.isinf(ord):
        norm = reduced(ops.max_ if ord > 0 else ops.min_, abs_(wide), dim, keepdim)
    elif ord in (0, 1):
        norm = reduced(ops.sum_, abs_(wide) if ord else not_equal(x, 0), dim, keepdim)
    else:
        norm = _root(reduced(ops.sum_, _power(wide, ord), dim, keepdim), ord)
    return norm.astype(dtype or x.dtype)


@lowering("norm")
def norm(x: Sym, p: Number | None = 2, dim: Dims = None, keepdim: bool = False, dtype: str | None = None) -> Sym:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype)


def _distances(x1: Sym, x2: Sym, p: float, skips_nan: bool = False) -> Sym:
    """Unlike a norm, p = 0 does not count NaN as 1, and p = inf gives each largest element the whole gradient."""
    differences = with_axis(x1, x1.ndim - 1) - with_axis(x2, x2.ndim - 2)
    if p == 0:
        return ops.sum_(minimum(ceil(abs_(differences)), 1.0), axis=-1)
    if p != math.inf:
        return vector_norm(differences, p, -1)
    sizes = abs_(where(not_equal(differences, differences), 0.0, differences) if skips_nan else differences)
    largest = detached(ops.max_(sizes, axis=-1, keepdims=True))
    return without_axes(largest, [sizes.ndim - 1]) + ops.sum_(slope_only(sizes, equal(sizes, largest)), axis=-1)


@lowering("cdist", "_cdist_forward")
def cdist(x1: Sym, x2: Sym, p: float = 2, compute_mode: int | None = None) -> Sym:
    """`compute_mode` chooses an algorithm, not a result."""
    return _distances(x1, x2, p, skips_nan=True)


@lowering("pdist", "_pdist_forward")
def pdist(x: Sym, p: float = 2) -> Sym:
    rows = x.shape[0]
    check_table_length(rows * rows // 2)
    above = [i * rows + j for i in range(rows) for j in range(i + 1, rows)]
    return taken(
        reshaped(_distances(x, x, p), (rows * rows,)),
        x.builder.call(constant, values=above, shape=[len(above)], dtype="i64"),
        0,
    )


@lowering("logsumexp")
def logsumexp(x: Sym, dim: Dims, keepdim: bool = False, *, call: Call) -> Sym:
    wide = widened(x)
    peak = detached(reduced(ops.max_, wide, dim, keepdim=True))
    peak = where(equal(abs_(peak), math.inf), 0.0, peak)
    total = reduced(ops.sum_, exp(wide - peak), dim, keepdim)
    return (log(total) + reshaped(peak, total.shape)).astype(call.dtype)


@lowering("topk")
def topk(x: Sym, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Sym, Sym]:
    """Always sorted, and equal elements keep their order. PyTorch leaves both open."""
    if not x.ndim:
        return x, filled(x.builder, (), 0, "i64")
    ids = sliced(argsort(x, axis=dim, descending=largest), axis_of(x, dim), stop=k)
    return take_along_axis(x, ids, axis=dim), ids


@lowering("sort")
def sort(x: Sym, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Sym, Sym]:
    return topk(x, x.shape[dim] if x.ndim else 1, dim, descending)


lowering("argsort")(lambda x, dim=-1, descending=False, stable=None: sort(x, dim, descending)[1])
