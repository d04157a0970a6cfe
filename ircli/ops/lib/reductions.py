"""Statistics, the parts of norms, and sorting. Each computes in the dtype that it is given."""

from __future__ import annotations

import math

from ircli.ir import Number, OpDef, Shape, Sym
from ircli.ops.creation import full
from ircli.ops.elementwise import abs_, equal, exp, log, sqrt, square, stop_gradient, where
from ircli.ops.indexing import argsort, take_along_axis, top_k
from ircli.ops.lib.elementwise import pass_gradient_only
from ircli.ops.lib.shapes import reshape_once
from ircli.ops.reduction import max_, mean, sum_


def var_mean(x: Sym, axes: Shape, keepdims: bool, correction: Number) -> tuple[Sym, Sym]:
    centre = mean(x, axis=axes, keepdims=True)
    freedom = math.prod(x.shape[axis] for axis in axes) - correction
    variance = sum_(square(x - centre), axis=axes, keepdims=keepdims) / float(max(freedom, 0))
    return variance, reshape_once(centre, variance.shape)


def logsumexp(x: Sym, axes: Shape, keepdims: bool) -> Sym:
    peak = stop_gradient(max_(x, axis=axes, keepdims=True))
    peak = where(equal(abs_(peak), math.inf), 0.0, peak)
    total = sum_(exp(x - peak), axis=axes, keepdims=keepdims)
    return log(total) + reshape_once(peak, total.shape)


def take_root(x: Sym, degree: Number, at_zero: float = 0.0) -> Sym:
    """At 0 the gradient is 0, as the frameworks define it for norms."""
    zero = equal(x, 0)
    safe = where(zero, 1.0, x)
    return where(zero, at_zero, sqrt(safe) if degree == 2 else safe ** (1 / degree))


def find_extreme(op: OpDef, x: Sym, axes: Shape, keepdims: bool) -> Sym:
    """The `max` or the `min`, but each of several extremes gets the full gradient."""
    extreme = stop_gradient(op(x, axis=axes, keepdims=True))
    zeros = sum_(pass_gradient_only(x, equal(x, extreme)), axis=axes, keepdims=keepdims)
    return reshape_once(extreme, zeros.shape) + zeros


def sort(x: Sym, axis: int, descending: bool, k: int | None = None) -> tuple[Sym, ...]:
    """Sorted values and their indices, or the first `k` of them. Equal elements keep their order."""
    if not x.ndim:
        return x, x.builder.call(full, shape=(), value=0, dtype="i64")
    if k is not None:
        return tuple(top_k.call([x], k=k, axis=axis, largest=descending))
    ids = argsort(x, axis=axis, descending=descending)
    return take_along_axis(x, ids, axis=axis), ids
