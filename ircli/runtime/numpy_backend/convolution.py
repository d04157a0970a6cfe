"""Sliding windows."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ircli.ir import Shape
from ircli.ops import convolution as ops
from ircli.runtime.arrays import Array, upcast_array
from ircli.runtime.kernels import kernel


@kernel(ops.unfold)
def unfold(x: Array, size: Shape, stride: Shape, dilation: Shape) -> Array:
    size, stride, dilation = (ops.per_dim(values, x.ndim - 2) for values in (size, stride, dilation))
    reach = tuple((k - 1) * d + 1 for k, d in zip(size, dilation))
    windows = sliding_window_view(x, reach, axis=tuple(range(2, x.ndim)))
    return windows[tuple(slice(None, None, step) for step in (1, 1, *stride, *dilation))]


@kernel(ops.fold)
def fold(x: Array, space: Shape, stride: Shape, dilation: Shape) -> Array:
    count = len(space)
    x = upcast_array(x)
    positions, size = x.shape[2:-count], x.shape[-count:]
    stride, dilation = ops.per_dim(stride, count), ops.per_dim(dilation, count)
    y = np.zeros(x.shape[:2] + space, x.dtype)
    for tap in np.ndindex(size):
        reached = (slice(k * d, k * d + n * s, s) for k, d, n, s in zip(tap, dilation, positions, stride))
        y[(slice(None), slice(None), *reached)] += x[(..., *tap)]
    return y
