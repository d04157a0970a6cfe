"""Kernels that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist

import numpy as np

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ops import bitwise
from ircli.ops import elementwise as ops
from ircli.runtime.arrays import FLOATS, Array, convert_array, promote_arrays, upcast_array
from ircli.runtime.kernels import Kernel, kernel


def _in_common_dtype(function: Kernel) -> Kernel:
    return lambda *xs: function(*promote_arrays(*xs))


def _on_floats(function: Kernel) -> Kernel:
    # Left to itself, numpy would take the exp of an i8 in f16.
    return lambda *xs: function(*(x if x.dtype.kind == "f" else x.astype(np.float64) for x in promote_arrays(*xs)))


def _rounding(function: Kernel) -> Kernel:
    return lambda x: x if x.dtype.kind in "iu" else function(upcast_array(x))


for _name in (
    *("add", "subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum"),
    *("greater", "greater_equal", "less", "less_equal", "equal", "not_equal"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
    *("left_shift", "right_shift", "negative", "abs", "sign", "square"),
):
    kernel(_name)(_in_common_dtype(getattr(np, _name)))
for _name in ("divide", "arctan2", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"):
    kernel(_name, dtypes=FLOATS)(_on_floats(getattr(np, _name)))
for _name in ("floor", "ceil", "round"):
    kernel(_name)(_rounding(getattr(np, _name)))

kernel(ops.rsqrt, dtypes=FLOATS)(_on_floats(lambda x: 1 / np.sqrt(x)))
kernel(ops.sigmoid, dtypes=FLOATS)(_on_floats(lambda x: 1 / (1 + np.exp(-x))))
kernel(ops.identity)(lambda x: x)
kernel(ops.stop_gradient)(lambda x: x)
kernel(ops.where)(lambda condition, x, y: np.where(convert_array(condition, "bool"), *promote_arrays(x, y)))
kernel(ops.cast)(lambda x, dtype: convert_array(upcast_array(x), dtype))
kernel(bitwise.bitcast)(lambda x, source, target: convert_array(x, source).view(numpy_dtype(target)))


@kernel(ops.power)
@_in_common_dtype
def power(x: Array, y: Array) -> Array:
    if x.dtype.kind != "i":
        return np.asarray(x**y)
    # A negative power of an integer is rounded towards zero, as in PyTorch.
    return np.where(y < 0, np.where(np.abs(x) == 1, x ** (y & 1), 0), x ** np.maximum(y, 0))


_ERF_NODES_PER_UNIT = 256
_ERF_DEGREE = 5
_ERF_IS_ONE_FROM = 6


@cache
def _erf_coefficients() -> list[Array]:
    """Taylor coefficients at each node. Derivative n + 1 of erf is its first times (-1)^n Hermite polynomial n."""
    nodes = np.arange(_ERF_IS_ONE_FROM * _ERF_NODES_PER_UNIT + 1) / _ERF_NODES_PER_UNIT
    coefficients = [np.array([math.erf(node) for node in nodes])]
    previous, derivative = np.zeros_like(nodes), 2 / math.sqrt(math.pi) * np.exp(-nodes * nodes)
    for n in range(_ERF_DEGREE):
        coefficients.append(derivative / math.factorial(n + 1))
        previous, derivative = derivative, -2 * (nodes * derivative + n * previous)
    return coefficients


@kernel(ops.erf, dtypes=FLOATS)
@_on_floats
def erf(x: Array) -> Array:
    """A short Taylor series about the nearest node, whose remainder is below an f64's rounding."""
    distance = np.minimum(np.abs(x), _ERF_IS_ONE_FROM)
    node = np.rint(distance * _ERF_NODES_PER_UNIT)
    step = distance - node / _ERF_NODES_PER_UNIT
    row = node.astype(np.intp)  # any row serves for NaN, since its step is NaN
    total = np.zeros_like(x)
    for coefficient in reversed(_erf_coefficients()):
        total *= step
        total += coefficient.astype(x.dtype, copy=False).take(row, mode="clip")
    return np.asarray(np.copysign(total, x))


def _on_each(function: Callable[[float], float]) -> Kernel:
    return lambda x: np.fromiter(map(function, x.astype(np.float64).ravel().tolist()), np.float64).reshape(x.shape)


def _erfinv(x: float) -> float:
    size = abs(x)
    if not size < 1:
        return math.copysign(math.inf, x) if size == 1 else math.nan
    y = -NormalDist().inv_cdf((1 - size) / 2) / math.sqrt(2)
    if size < 0.5:  # 1 - size has lost the last digits of a small size; a step of Newton's brings them back
        y -= (math.erf(y) - size) * math.exp(y * y) * math.sqrt(math.pi) / 2
    return math.copysign(y, x)


kernel(ops.erfc, dtypes=FLOATS)(_on_each(math.erfc))
kernel(ops.erfinv, dtypes=FLOATS)(_on_each(_erfinv))
