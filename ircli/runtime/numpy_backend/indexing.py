"""Look-ups by index, and scatters."""

from __future__ import annotations

from math import prod

import numpy as np

from ircli.ops import indexing as ops
from ircli.ops.shape import resize_dim
from ircli.runtime.arrays import Array, limits_of, upcast_array
from ircli.runtime.kernels import kernel
from ircli.support.errors import InputError


def _local_ids(ids: Array, size: int, offset: int | None) -> Array:
    """The indices counted from `offset`. Those that another rank holds become `size`: one past the end."""
    local = ids.astype(np.int64) - (offset or 0)
    outside = (local < 0) | (local >= size)
    if offset is None and outside.any():
        raise InputError(f"index {ids[outside].flat[0]} is outside a dimension of {size}", hint="indices count from 0")
    return np.where(outside, size, local)


def _with_zeros(x: Array, axis: int, offset: int | None) -> Array:
    """x with zeros one past the end of `axis`, if indices can point there."""
    return x if offset is None else np.concatenate([x, np.zeros(resize_dim(x.shape, axis, 1), x.dtype)], axis)


@kernel(ops.embedding)
def embedding(table: Array, ids: Array, offset: int | None) -> Array:
    return _with_zeros(table, 0, offset).take(_local_ids(ids, len(table), offset), axis=0)


@kernel(ops.take_along_axis)
def take_along_axis(x: Array, ids: Array, axis: int, offset: int | None) -> Array:
    return np.take_along_axis(_with_zeros(x, axis, offset), _local_ids(ids, x.shape[axis], offset), axis)


@kernel(ops.segment_sum)
def segment_sum(x: Array, ids: Array, size: int, offset: int | None) -> Array:
    row = x.shape[ids.ndim :]
    rows = x.reshape(ids.size, prod(row))
    return sum_along_axis(rows, ids.reshape(ids.size, 1), 0, size, offset).reshape(size, *row)


@kernel(ops.sum_along_axis)
def sum_along_axis(x: Array, ids: Array, axis: int, size: int, offset: int | None) -> Array:
    x = upcast_array(x)
    y = np.zeros(resize_dim(x.shape, axis, size + 1), x.dtype)
    coordinates: list[Array] = list(np.indices(x.shape, sparse=True))
    coordinates[axis] = _local_ids(ids, size, offset)
    flat = sum(coordinate * prod(y.shape[dim + 1 :]) for dim, coordinate in enumerate(coordinates))
    np.add.at(y.reshape(-1), np.ravel(flat), x.ravel())  # only the one-dimensional form of `at` is quick
    return y[(slice(None),) * axis + (slice(size),)]


@kernel(ops.reduce_along_axis)
def reduce_along_axis(x: Array, ids: Array, reduce: str, axis: int, size: int, offset: int | None) -> Array:
    x = upcast_array(x)
    lowest, highest = limits_of(x)
    y = np.full(resize_dim(x.shape, axis, size + 1), {"max": lowest, "min": highest, "prod": 1}[reduce], x.dtype)
    coordinates: list[Array] = list(np.indices(x.shape, sparse=True))
    coordinates[axis] = _local_ids(ids, size, offset)
    combine: np.ufunc = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}[reduce]
    combine.at(y, tuple(coordinates), x)
    return y[(slice(None),) * axis + (slice(size),)]


@kernel(ops.argsort)
def argsort(x: Array, axis: int, descending: bool) -> Array:
    x = upcast_array(x)
    if not descending:
        return np.argsort(x, axis, kind="stable")
    from_the_end = np.argsort(np.flip(x, axis), axis, kind="stable")
    return np.asarray(x.shape[axis] - 1 - np.flip(from_the_end, axis))
