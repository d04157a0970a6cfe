"""Functions of one element that take more than one op: formulas and activations."""

from __future__ import annotations

import math
from collections.abc import Callable

from ircli.ir import Number, Operand, Sym, dtypes
from ircli.ops import elementwise as ew
from ircli.ops.nn import upcast_half

LINEAR_SOFTPLUS = 40  # beyond this, log(1 + exp(x)) rounds to x even in f64


def scale_by(x: Sym, factor: Operand) -> Sym:
    if factor == -1:
        return -x
    return x if factor == 1 else x * factor


def _cosine_of_arcsine(x: Sym) -> Sym:
    return ew.sqrt((1.0 - x) * (1.0 + x))


def _cosh(x: Sym) -> Sym:
    """By half the argument, as is sinh: exp(x) would overflow a little before the result does."""
    return ew.square(ew.exp(x * 0.5) * 0.5) * 2.0 + ew.square(ew.exp(x * -0.5) * 0.5) * 2.0


# Functions of a float, computed in its dtype, under the names that the frameworks agree on.
FORMULAS: dict[str, Callable[[Sym], Sym]] = {
    "reciprocal": lambda x: 1.0 / x,
    "log2": lambda x: ew.log(x) / math.log(2),
    "log10": lambda x: ew.log(x) / math.log(10),
    "tan": lambda x: ew.sin(x) / ew.cos(x),
    "atan": lambda x: ew.arctan2(x, 1.0),
    "asin": lambda x: ew.arctan2(x, _cosine_of_arcsine(x)),
    "acos": lambda x: ew.arctan2(_cosine_of_arcsine(x), x),
    "sinh": lambda x: (ew.expm1(x * 0.5) - ew.expm1(x * -0.5)) * _cosh(x * 0.5),
    "cosh": _cosh,
}
PREDICATES: dict[str, Callable[[Sym], Sym]] = {
    "isnan": lambda x: ew.not_equal(x, x),
    "isinf": lambda x: ew.logical_or(ew.equal(x, math.inf), ew.equal(x, -math.inf)),
    "isfinite": lambda x: ew.logical_and(x > -math.inf, x < math.inf),
}


def trunc(x: Sym) -> Sym:
    return ew.where(x < 0, ew.ceil(x), ew.floor(x)) if dtypes.is_float(x.dtype) else x


def hardtanh(x: Sym, low: Number, high: Number, compared: Sym | None = None) -> Sym:
    """An element that lies on a bound gets no gradient. `compared` is x in the dtype that it meets the bounds in."""
    compared = compared or x
    return ew.where(compared >= high, high, ew.where(compared <= low, low, x))


def leaky_relu(x: Sym, slope: Operand, *, zero_is_positive: bool = False) -> Sym:
    """The gradient at 0 is that of the side on which 0 lies."""
    return ew.where(x >= 0 if zero_is_positive else x > 0, x, x * slope)


def elu(x: Sym, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Sym:
    # The side that is not chosen must stay finite, or its zero gradient would turn into NaN.
    negative = ew.expm1(scale_by(ew.where(x > 0, 0.0, x), input_scale))
    return ew.where(x > 0, scale_by(x, scale), scale_by(negative, alpha * scale))


def softplus(x: Sym, beta: Number = 1, threshold: Number = LINEAR_SOFTPLUS) -> Sym:
    inner = scale_by(upcast_half(x), beta)
    linear = inner > threshold
    return ew.where(linear, x, scale_by(ew.log1p(ew.exp(ew.where(linear, 0.0, inner))), 1 / beta).astype(x.dtype))


def pass_gradient_only(x: Sym, chosen: Sym) -> Sym:
    """Zeros, which pass their gradient on to the chosen elements of x."""
    return ew.where(ew.logical_and(chosen, ew.abs_(x) < math.inf), x - ew.stop_gradient(x), 0.0)
