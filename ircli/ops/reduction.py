"""Ops that reduce or scan along dimensions."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ircli.ir import Factors, IllFormed, Number, OpDef, Shape, Sym, TensorType, dtypes
from ircli.ir.attrs import AXES, AXIS, BOOL
from ircli.ir.factors import Dim, every_dim
from ircli.ir.rewriting.folding import Numbers
from ircli.ops.elementwise import equal, floating, where
from ircli.ops.shape import flip, unsharded_factors

_ATTRS = {"axis": AXES("all"), "keepdims": BOOL(False)}


def reduced_shape(shape: Shape, axis: Shape, keepdims: bool = True) -> Shape:
    return tuple(1 if dim in axis else size for dim, size in enumerate(shape) if keepdims or dim not in axis)


def _kept_dims(ndim: int, axis: Shape, keepdims: bool) -> list[Dim]:
    return [None if dim in axis else dim for dim in range(ndim) if keepdims or dim not in axis]


def _reduction(name: str, doc: str, dtype: Callable[[str], str], partial: str | None, linear: bool = False) -> OpDef:
    """Declares a reduction. It can work on shards of the reduced dimensions if `partial` completes it."""
    op = OpDef(name, "x", doc, _ATTRS)
    op.types(lambda x, axis, keepdims: TensorType(reduced_shape(x.shape, axis, keepdims), dtype(x.dtype)))

    @op.factors
    def _(y: TensorType, x: TensorType, axis: Shape, keepdims: bool) -> Factors:
        dims = every_dim(x.ndim, but=() if partial else axis)
        return Factors([dims], [_kept_dims(x.ndim, axis, keepdims)], [[0]] if linear else (), partial or "sum")

    return op


def _fold_integers(reduce: Callable[[Numbers], Number]) -> Callable[..., list[Number] | None]:
    """The fold rule of a reduction to one integer. A sum of floats would depend on the kernel's order."""
    return lambda y, x, **attrs: [reduce(x.numbers)] if y.size == 1 and dtypes.is_integer(y.dtype) else None


def _counting(dtype: str) -> str:
    return "i64" if dtype == "bool" else dtype


def _keep_dims(reduced: Sym, x: Sym, axis: Shape) -> Sym:
    """A result of reducing x, in a shape that broadcasts against x."""
    return reduced.reshape(reduced_shape(x.shape, axis)) if reduced.ndim else reduced


sum_ = _reduction("sum", "The sum over `axis`. Truth values are counted.", _counting, "sum", linear=True)
sum_.gradient(lambda g, y, x, axis, keepdims: _keep_dims(g, x, axis).broadcast_to(x.shape))
sum_.fold(_fold_integers(sum))

mean = _reduction("mean", "The average over `axis`.", floating, None, linear=True)


@mean.decomposition
def _(x: Sym, axis: Shape, keepdims: bool) -> Sym:
    # Dividing by the global count is what makes uneven and empty shards come out right.
    dtype = floating(x.dtype)
    total = sum_(x.astype(dtypes.promote(dtype, "f32")), axis=axis, keepdims=keepdims)
    return (total / float(prod(x.shape[dim] for dim in axis))).astype(dtype)


@mean.gradient
def _(g: Sym, y: Sym, x: Sym, axis: Shape, keepdims: bool) -> Sym:
    return _keep_dims(g / float(prod(x.shape[dim] for dim in axis)), x, axis).broadcast_to(x.shape)


def _extreme_gradient(g: Sym, y: Sym, x: Sym, axis: Shape, keepdims: bool) -> Sym:
    chosen = equal(x, _keep_dims(y, x, axis)).astype(g.dtype)
    return _keep_dims(g, x, axis) / chosen.sum(axis, keepdims=True) * chosen


max_ = _reduction("max", "The largest element over `axis`; of none, the dtype's lowest value.", str, "max")
min_ = _reduction("min", "The smallest element over `axis`; of none, the dtype's highest value.", str, "min")
max_.gradient(_extreme_gradient)
min_.gradient(_extreme_gradient)
max_.fold(_fold_integers(max))
min_.fold(_fold_integers(min))

prod_ = _reduction("prod", "The product over `axis`.", _counting, "prod")
prod_.fold(_fold_integers(prod))


@prod_.gradient
def _(g: Sym, y: Sym, x: Sym, axis: Shape, keepdims: bool) -> Sym:
    # The product of the other elements, found without dividing by zero.
    zero = equal(x, 0)
    nonzero = where(zero, 1.0, x)
    no_other_zero = equal(zero.sum(axis, keepdims=True), zero.astype("i64"))
    return _keep_dims(g, x, axis) * where(no_other_zero, prod_(nonzero, axis=axis, keepdims=True) / nonzero, 0.0)


def _position(name: str, extreme: str) -> OpDef:
    doc = f"The index of the first {extreme} element along `axis`; over several, in their flattened order."
    op = _reduction(name, doc, lambda dtype: "i64", None)

    @op.types
    def _(x: TensorType, axis: Shape, keepdims: bool) -> TensorType:
        if any(x.shape[dim] == 0 for dim in axis):
            raise IllFormed("there is no element to choose")
        return TensorType(reduced_shape(x.shape, axis, keepdims), "i64")

    return op


argmax = _position("argmax", "largest")
argmin = _position("argmin", "smallest")

cumsum = OpDef("cumsum", "x", "Running sums along `axis`; without it, over x flattened.", {"axis": AXIS(None)})


@cumsum.types
def _(x: TensorType, axis: int | None) -> TensorType:
    return TensorType((x.size,) if axis is None else x.shape, _counting(x.dtype))


@cumsum.factors
def _(y: TensorType, x: TensorType, axis: int | None) -> Factors:
    return Factors([[None] * x.ndim], [[None]], [[0]]) if axis is None else unsharded_factors(x, [axis])


@cumsum.gradient
def _(g: Sym, y: Sym, x: Sym, axis: int | None) -> Sym:
    along = axis or 0
    return flip(cumsum(flip(g, axis=along), axis=along), axis=along).reshape(x.shape)
