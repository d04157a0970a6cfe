"""Scattering with a reduction other than the sum."""

from __future__ import annotations

import numpy as np

from ircli.ops import indexing as ops
from ircli.ops.shape import resize_dim
from ircli.runtime.arrays import Array, upcast_array
from ircli.runtime.kernels import kernel
from ircli.runtime.numpy_backend.indexing import local_ids
from ircli.runtime.numpy_backend.reduction import limits_of


@kernel(ops.reduce_along_axis)
def reduce_along_axis(x: Array, ids: Array, reduce: str, axis: int, size: int, offset: int | None) -> Array:
    x = upcast_array(x)
    lowest, highest = limits_of(x)
    y = np.full(resize_dim(x.shape, axis, size + 1), {"max": lowest, "min": highest, "prod": 1}[reduce], x.dtype)
    coordinates: list[Array] = list(np.indices(x.shape, sparse=True))
    coordinates[axis] = local_ids(ids, size, offset)
    combine: np.ufunc = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}[reduce]
    combine.at(y, tuple(coordinates), x)
    return y[(slice(None),) * axis + (slice(size),)]
