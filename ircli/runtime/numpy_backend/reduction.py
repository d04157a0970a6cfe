"""Reductions and scans."""

from __future__ import annotations

from math import prod

import numpy as np

from ircli.ir import Shape
from ircli.ops import reduction as ops
from ircli.runtime.arrays import Array, limits_of, upcast_array
from ircli.runtime.kernels import Kernel, kernel


def _position(choose: Kernel) -> Kernel:
    def position(x: Array, axis: Shape, keepdims: bool) -> Array:
        last = np.moveaxis(upcast_array(x), axis, range(x.ndim - len(axis), x.ndim))
        flat = last.reshape(*last.shape[: x.ndim - len(axis)], prod(x.shape[dim] for dim in axis))
        return np.reshape(choose(flat, axis=-1), ops.reduced_shape(x.shape, axis, keepdims))

    return position


@kernel(ops.sum_)
def sum_(x: Array, axis: Shape, keepdims: bool) -> Array:
    # Across rows numpy adds one by one, which in f32 loses digits over a long dimension.
    x = upcast_array(x)
    return np.asarray(x.sum(axis, np.float64 if x.dtype.kind == "f" else None, keepdims=keepdims))


kernel(ops.prod_)(lambda x, axis, keepdims: upcast_array(x).prod(axis, keepdims=keepdims))
kernel(ops.max_)(lambda x, axis, keepdims: np.max(upcast_array(x), axis, keepdims=keepdims, initial=limits_of(x)[0]))
kernel(ops.min_)(lambda x, axis, keepdims: np.min(upcast_array(x), axis, keepdims=keepdims, initial=limits_of(x)[1]))
kernel(ops.argmax)(_position(np.argmax))
kernel(ops.argmin)(_position(np.argmin))
kernel(ops.cumsum)(lambda x, axis: upcast_array(x).cumsum(axis))
