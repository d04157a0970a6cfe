"""Seeded inputs that a program accepts, made to expose faults."""

from __future__ import annotations

from collections.abc import Mapping
from math import sqrt
from zlib import crc32

import numpy as np

from ircli.analysis.input_domains import Demand, demands_of
from ircli.ir import Input, Program, Shape, dtypes
from ircli.ir.ports import global_type, tied_names
from ircli.runtime.arrays import Array, convert_array
from ircli.runtime.inputs.bindings import supplied_inputs

# With branches, successive seeds move the inputs about, so that conditions come out both ways.
_SHIFTS = (0, 1, -1, 0, 4, -4)
_SCALES = (1, 1, 1, 0.03, 1, 1, 10)
_IGNORED_FRACTION = 0.25


def random_inputs(program: Program, seed: int = 0, given: Mapping[str, Array] | None = None) -> dict[str, Array]:
    """A global tensor for every input of a program: the one that is `given`, or else a seeded one.

    Indices are in range, some labels are ignored, and what a root or a logarithm reads is positive. State that
    has an initial value is drawn too, since zeros would hide a wrong update.
    """
    tensors = supplied_inputs([program], given or {})
    demands, tied = demands_of(program), tied_names([program])
    branches = any(op.regions for op in program.walk())
    shift, scale = (_SHIFTS[seed % len(_SHIFTS)], _SCALES[seed % len(_SCALES)]) if branches else (0, 1)
    marks_weights = any(entry.param for entry in program.inputs)
    for entry in program.inputs:
        if entry.name in tensors:
            continue
        name, shape, dtype = tied[entry.name][0], global_type(entry).shape, entry.value.dtype
        rng, demand = np.random.default_rng([seed, crc32(name.encode())]), demands[name]
        drawn: Array
        if dtype == "bool":
            drawn = rng.random(shape) < (0.75 if global_type(entry).size > 1 else 0.5)
        elif dtypes.is_integer(dtype):
            drawn = _draw_integers(rng, entry, demand)
        elif demand.positive or (global_type(entry).size == 1 and not shift):
            drawn = rng.uniform(0.1, 0.9, shape)  # also serves as a learning rate, or the power of a beta
        else:
            spread = _weight_scale(shape) if entry.param or not marks_weights else 1
            drawn = (rng.standard_normal(shape) + shift) * spread * scale
        tensors[entry.name] = convert_array(np.asarray(drawn), dtype)
    return tensors


def _weight_scale(shape: Shape) -> float:
    """About 1 / sqrt(fan-in), whichever end holds the outputs, so that activations keep their size."""
    return 1 / sqrt(max(np.prod(shape) / max(shape[0], shape[-1], 1), 1)) if len(shape) > 1 else 0.5


def _draw_integers(rng: np.random.Generator, entry: Input, demand: Demand) -> Array:
    type_ = global_type(entry)
    limits = np.iinfo(dtypes.LONG_NAMES[type_.dtype])
    if demand.below is None:  # counts, steps and masks
        return rng.integers(1 if demand.positive or type_.size == 1 else 0, 5, type_.shape)
    bound = max(min(demand.below, limits.max + 1), 1)
    # Evenly spread, so that every shard of a table is reached, and then some repeated, so that gradients add up.
    ids = rng.permutation(((np.arange(type_.size) + rng.random()) * bound / max(type_.size, 1)).astype(np.int64))
    ids = np.where(rng.random(ids.size) < 0.2, rng.permutation(ids), ids)
    markers = [n for n in demand.markers if limits.min <= n and (0 <= n < bound or not demand.unguarded)]
    if markers and ids.size > 1:
        count = max(int(ids.size * _IGNORED_FRACTION), 1)
        # They crowd the front, so that ranks which share a batch count different numbers of labels.
        ids[rng.permutation(max(ids.size // 2, 1))[:count]] = rng.choice(sorted(markers), count)
    return ids.reshape(type_.shape)
