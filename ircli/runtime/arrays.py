"""How the IR's dtypes and boxes apply to numpy arrays."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import Box, IndexMap, Number, Shape, Shard, dtypes

Array = NDArray[Any]
FLOATS = tuple(filter(dtypes.is_float, dtypes.LONG_NAMES))
MASK_FILL = 1e4  # from here on, a number may stand for infinity


@cache
def _short_name(dtype: np.dtype[Any]) -> str:
    return dtypes.parse(dtype.name)


def dtype_of(x: Array) -> str:
    return _short_name(x.dtype)


def is_float(x: Array) -> bool:
    return dtypes.is_float(dtype_of(x))


def limits_of(x: Array) -> tuple[Number, Number]:
    return dtypes.limits(dtype_of(x))


def storage_dtype(dtype: str, widen: bool) -> str:
    """The dtype of the array that holds a value. With `widen`, all floats are f64."""
    return "f64" if widen and dtypes.is_float(dtype) else dtypes.concrete(dtype)


def convert_array(x: Array, dtype: str) -> Array:
    return x.astype(numpy_dtype(dtype), copy=False)


def make_scalar(number: Number, dtype: str) -> Array:
    """A number as a cast would convert it: one that does not fit wraps round or overflows."""
    return convert_array(number_to_array(number), dtype)


def number_to_array(number: Number) -> Array:
    """A number as a bool, an i64 or an f64."""
    return np.asarray(number if -(2**63) <= number < 2**63 else float(number))


def promote_arrays(*xs: Array) -> list[Array]:
    """The arrays in the dtype that arithmetic on them uses: their common one, but f32 for the halves."""
    dtype = _arithmetic_dtype(*[x.dtype for x in xs])
    return [x.astype(dtype, copy=False) for x in xs]


@cache
def _arithmetic_dtype(*given: np.dtype[Any]) -> np.dtype[Any]:
    dtype = dtypes.promote(*map(_short_name, given))
    return numpy_dtype("f32" if dtype in dtypes.HALVES else dtype)


def upcast_array(x: Array) -> Array:
    return promote_arrays(x)[0]


def box_slices(box: Box) -> tuple[Any, ...]:
    """Indexes a box. The ellipsis keeps a 0-d array an array."""
    return (*(slice(start, stop) for start, stop in box), ...)


def flat_indices(elements: IndexMap) -> Array:
    indices = np.array([elements.offset])
    for size, stride in elements.dims:
        indices = (indices[:, None] + np.arange(size) * stride).ravel()
    return indices


def shard_index(shard: Shard, local: Shape) -> tuple[Any, ...]:
    """Indexes a shard of that shape in the global tensor."""
    if shard.elements is None or not shard.shape:
        return box_slices(shard.box)
    return tuple(np.unravel_index(flat_indices(shard.elements).reshape(local), shard.shape))


def magnitude(x: Array) -> float:
    """The largest finite absolute value."""
    x = x.astype(np.float64, copy=False)
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def scale_of(x: Array) -> float:
    """The `magnitude`, without elements as large as the fill of a mask, which say nothing of the others."""
    return magnitude(x[np.abs(x) < MASK_FILL])
