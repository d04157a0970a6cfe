"""Tensors made from attributes."""

from __future__ import annotations

import numpy as np

from ircli.ops import creation as ops
from ircli.runtime.arrays import convert_array, make_scalar
from ircli.runtime.kernels import kernel

kernel(ops.full)(lambda shape, value, dtype: np.broadcast_to(make_scalar(value, dtype), shape))
kernel(ops.arange)(lambda size, offset, dtype: convert_array(np.arange(offset, offset + size), dtype))
kernel(ops.constant)(lambda values, shape, dtype: convert_array(np.array(values), dtype).reshape(shape))
