"""Kernels on the bits of numbers."""

from __future__ import annotations

import numpy as np

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ops import bitwise as ops
from ircli.runtime.arrays import convert_array, promote_arrays
from ircli.runtime.kernels import kernel

kernel(ops.left_shift)(lambda x, count: np.left_shift(*promote_arrays(x, count)))
kernel(ops.right_shift)(lambda x, count: np.right_shift(*promote_arrays(x, count)))
kernel(ops.bitcast)(lambda x, source, target: convert_array(x, source).view(numpy_dtype(target)))
