"""Partial reductions: splitting a tensor into terms, and combining terms again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ircli.runtime.arrays import Array, is_float, upcast_array

COMBINERS = {"sum": np.add, "avg": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
_EXACT_FACTORS: dict[str, list[float]] = {"f": [-2, -1, -0.5, 0.5, 1, 2], "i": [-1, 1], "u": [1]}


def reduce_partials(reduction: str, terms: Sequence[Array]) -> Array:
    """The reduction of the terms, in their dtype. Halves accumulate in f32."""
    if reduction == "avg" and not is_float(terms[0]):
        return np.asarray(np.sum(terms, axis=0) // len(terms)).astype(terms[0].dtype)
    total = reduce(COMBINERS[reduction], map(upcast_array, terms))
    return np.asarray(total / len(terms) if reduction == "avg" else total).astype(terms[0].dtype, copy=False)


def split_into_partials(x: Array, reduction: str, count: int, rng: np.random.Generator) -> list[Array]:
    """Unequal terms that combine to x. Their signs are mixed, so that an op which is not linear shows."""
    dtype, x = x.dtype, upcast_array(x)
    shape = (count, *x.shape)
    # Each element has one term that carries it; the others are neutral but for noise that cancels.
    carries = np.arange(count).reshape(count, *[1] * x.ndim) == rng.integers(count, size=x.shape)
    if x.dtype.kind == "b":
        terms = np.where(carries | (reduction == "avg"), x, reduction in ("min", "prod"))
    elif reduction in ("max", "min"):
        gap = np.abs(_noise(x, shape, rng)).astype(x.dtype)
        beaten = np.minimum(x, x - gap) if reduction == "max" else np.maximum(x, x + gap)  # integers may wrap
        terms = np.where(carries, x, beaten)
    elif reduction == "prod":
        factors = rng.choice(_EXACT_FACTORS[x.dtype.kind], shape)
        terms = np.where(carries, x, 1) * (factors / np.roll(factors, 1, axis=0)).astype(x.dtype)
    else:
        noise = _noise(x, shape, rng) * (x.dtype.kind != "u")  # an unsigned term cannot be negative
        terms = np.where(carries | (reduction == "avg"), x, 0) + (noise - np.roll(noise, 1, axis=0)).astype(x.dtype)
    return [np.asarray(term).astype(dtype) for term in terms]


def _noise(x: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Of each element's own size, so that cancelling it costs no more than a rounding."""
    if not is_float(x):
        return rng.integers(-3, 4, shape)
    return rng.uniform(-1, 1, shape) * np.where(np.isfinite(x), x, 0)
