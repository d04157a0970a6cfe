"""Special functions, by way of the standard library."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from ircli.ops import elementwise as ops
from ircli.runtime.kernels import Kernel, kernel
from ircli.runtime.numpy_backend.elementwise import FLOATS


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
