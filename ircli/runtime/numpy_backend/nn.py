"""Dropout, with a mask that any rank can compute for its own shard."""

from __future__ import annotations

from math import prod

import numpy as np

from ircli.ir import Shape
from ircli.ops import nn as ops
from ircli.runtime.arrays import FLOATS, Array, upcast_array
from ircli.runtime.kernels import kernel


def _hash(key: Array, counter: Array) -> Array:
    """Output number `counter` of the SplitMix64 generator (Steele, Lea and Flood, 2014) that starts at `key`."""
    bits = key + (counter.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31))


def _flat_indices(shape: Shape, offset: Shape, within: Shape) -> Array:
    coordinates = enumerate(np.indices(shape, sparse=True))
    return np.asarray(sum((along + offset[dim]) * prod(within[dim + 1 :]) for dim, along in coordinates))


@kernel(ops.dropout, dtypes=FLOATS)
def dropout(x: Array, *step: Array, rate: float, seed: int, offset: Shape | None, within: Shape | None) -> Array:
    key = np.zeros((), np.uint64)
    for counter in (np.array(seed % 2**64, np.uint64), step[0] if step else np.array(0)):
        key = _hash(key, counter)
    bits = _hash(key, _flat_indices(x.shape, offset or (0,) * x.ndim, within or x.shape))
    kept = (bits >> 11) >= np.uint64(rate * 2**53)
    return np.where(kept, upcast_array(x) / (1 - rate), 0)
