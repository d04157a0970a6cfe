"""Reductions, scans and sorting."""

from __future__ import annotations

import math

from ircli.formats.pytorch.aten.history import is_tracked
from ircli.formats.pytorch.aten.parts import Dims, axes_of
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.ir import Number, OpDef, Sym
from ircli.ops import reduction as ops
from ircli.ops.elementwise import abs_, ceil, equal, minimum, not_equal, sqrt, square, where
from ircli.ops.indexing import take_along_axis
from ircli.ops.lib import reductions as lib
from ircli.ops.lib.indexing import take_positions
from ircli.ops.lib.shapes import drop_axes, insert_axis, reshape_once
from ircli.ops.nn import upcast_half
from ircli.support.limits import check_table_length


def _reduce(op: OpDef, x: Sym, dim: Dims, keepdim: bool = False) -> Sym:
    return op(x, axis=axes_of(x, dim), keepdims=keepdim)


def _register_accumulation(name: str, op: OpDef) -> None:
    @lowering(name)
    def _(x: Sym, dim: Dims = None, keepdim: bool = False, dtype: str | None = None, *, call: Call) -> Sym:
        return _reduce(op, x.astype(dtype or call.dtype), dim, keepdim)


def _register_extreme(name: str, op: OpDef, position: OpDef, of_truths: str) -> None:
    lowering(f"a{name}", f"{name}.default")(lambda x, dim=(), keepdim=False: _reduce(op, x, dim, keepdim))
    lowering(f"arg{name}")(lambda x, dim=None, keepdim=False: _reduce(position, x, dim, keepdim))

    @lowering(f"{name}.dim")
    def _(x: Sym, dim: int, keepdim: bool = False) -> tuple[Sym, Sym]:
        """Unlike `amax`, this gives the full gradient to the element that it names."""
        ids = _reduce(position, x, dim, keepdim=True)
        values = take_along_axis(x, ids, axis=dim) if x.ndim else x
        dropped = () if keepdim else axes_of(x, dim)
        return drop_axes(values, dropped), drop_axes(ids, dropped)

    @lowering(of_truths)
    def _(x: Sym, dim: Dims = None, keepdim: bool = False, *, call: Call) -> Sym:
        truths = x.astype("bool")
        return (truths if dim == [] else _reduce(op, truths, dim, keepdim)).astype(call.dtype)


_register_accumulation("sum", ops.sum_)
_register_accumulation("mean", ops.mean)
_register_accumulation("prod", ops.prod_)
_register_extreme("max", ops.max_, ops.argmax, "any")
_register_extreme("min", ops.min_, ops.argmin, "all")
lowering("count_nonzero")(lambda x, dim=None: _reduce(ops.sum_, not_equal(x, 0), dim))


@lowering("cumsum")
def cumsum(x: Sym, dim: int, dtype: str | None = None, *, call: Call) -> Sym:
    x = x.astype(dtype or call.dtype)
    return ops.cumsum(x, axis=dim) if x.ndim else x


@lowering("var_mean", "var")
def var_mean(
    x: Sym, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Number | None = None
) -> tuple[Sym, Sym]:
    if correction is None:
        correction = 1 if unbiased else 0
    variance, mean = lib.var_mean(upcast_half(x), axes_of(x, dim), keepdim, correction)
    return variance.astype(x.dtype), mean.astype(x.dtype)


@lowering("std")
def std(
    x: Sym, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Number | None = None
) -> Sym:
    return lib.take_root(var_mean(upcast_half(x), dim, unbiased, keepdim, correction)[0], 2).astype(x.dtype)


def _power(x: Sym, degree: Number) -> Sym:
    """Of the absolute value. Below the degree 1 its slope at 0 has no bound, and PyTorch takes it for 0."""
    if degree < 1:
        zero = equal(x, 0)
        return where(zero, 0.0 if degree > 0 else math.inf, where(zero, 1.0, abs_(x)) ** degree)
    return square(x) if degree == 2 else abs_(x) ** degree


@lowering("linalg__powsum")
def sum_powers(x: Sym, ord: Number = 2, dim: Dims = None, keepdim: bool = False, dtype: str | None = None) -> Sym:
    """A norm before its root."""
    x = x.astype(dtype or x.dtype)
    return _reduce(ops.sum_, _power(upcast_half(x), ord), dim, keepdim).astype(x.dtype)


@lowering("linalg_vector_norm")
def vector_norm(x: Sym, ord: Number = 2, dim: Dims = None, keepdim: bool = False, dtype: str | None = None) -> Sym:
    wide = upcast_half(x.astype(dtype or x.dtype))
    if math.isinf(ord):
        norm = _reduce(ops.max_ if ord > 0 else ops.min_, abs_(wide), dim, keepdim)
    elif ord in (0, 1):
        norm = _reduce(ops.sum_, abs_(wide) if ord else not_equal(x, 0), dim, keepdim)
    elif ord == 2 and not is_tracked(x):  # no gradient needs a guard at 0
        norm = sqrt(_reduce(ops.sum_, square(wide), dim, keepdim))
    else:
        norm = lib.take_root(_reduce(ops.sum_, _power(wide, ord), dim, keepdim), ord, 0.0 if ord > 0 else math.inf)
    return norm.astype(dtype or x.dtype)


@lowering("norm")
def norm(x: Sym, p: Number | None = 2, dim: Dims = None, keepdim: bool = False, dtype: str | None = None) -> Sym:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype)


def _distances(x1: Sym, x2: Sym, p: float, skips_nan: bool = False) -> Sym:
    """Unlike a norm, p = 0 does not count NaN as 1, and p = inf gives each largest element the full gradient."""
    differences = insert_axis(x1, x1.ndim - 1) - insert_axis(x2, x2.ndim - 2)
    if p == 0:
        return ops.sum_(minimum(ceil(abs_(differences)), 1.0), axis=-1)
    if p != math.inf:
        return vector_norm(differences, p, -1)
    sizes = abs_(where(not_equal(differences, differences), 0.0, differences) if skips_nan else differences)
    return lib.find_extreme(ops.max_, sizes, (sizes.ndim - 1,), keepdims=False)


@lowering("cdist", "_cdist_forward")
def cdist(x1: Sym, x2: Sym, p: float = 2, compute_mode: int | None = None) -> Sym:
    """`compute_mode` chooses an algorithm, not a result."""
    return _distances(x1, x2, p, skips_nan=True)


@lowering("pdist", "_pdist_forward")
def pdist(x: Sym, p: float = 2) -> Sym:
    rows = x.shape[0]
    check_table_length(rows * rows // 2)
    above = [i * rows + j for i in range(rows) for j in range(i + 1, rows)]
    return take_positions(reshape_once(_distances(x, x, p), (rows * rows,)), above, 0)


@lowering("logsumexp")
def logsumexp(x: Sym, dim: Dims, keepdim: bool = False, *, call: Call) -> Sym:
    return lib.logsumexp(upcast_half(x), axes_of(x, dim), keepdim).astype(call.dtype)


@lowering("topk")
def topk(x: Sym, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Sym, ...]:
    """Always sorted, and equal elements keep their order. PyTorch leaves both open."""
    return lib.sort(x, dim, largest, k)


@lowering("sort")
def sort(x: Sym, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Sym, ...]:
    return lib.sort(x, dim, descending)


lowering("argsort")(lambda x, dim=-1, descending=False, stable=None: sort(x, dim, descending)[1])
