"""Holds one tensor of the rank programs against the whole program's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ircli.runtime.arrays import Array, is_float, magnitude, scale_of

_ROUNDING = 1e-14  # some dozens of roundings of an f64


class Comparison(NamedTuple):
    """`before` is the old value of an updated tensor where that is finite, and otherwise 0."""

    expected: Array
    got: Array
    before: Array | float

    @property
    def evidence(self) -> int:
        """How many elements the comparison says anything about."""
        return int(np.isfinite(self.expected).sum())

    def excess(self, tolerance: float) -> Array:
        """By how much each element is further off than `tolerance` of the tensor's scale, or of its change's."""
        expected, got = self.expected, self.got
        if not is_float(expected):
            return np.where(expected != got, np.maximum(np.abs(expected.astype(np.float64) - got), 1), 0)
        expected = expected.astype(np.float64, copy=False)
        change = np.abs(expected - self.before)
        scale = scale_of(change)
        rounding = _ROUNDING * np.maximum(np.abs(expected), scale or scale_of(expected) or 1)
        excess = np.abs(got - expected) - tolerance * np.maximum(change, scale) - rounding
        # Where one device has no number, only a number or the other infinity in place of an infinity is wrong.
        lost = np.isinf(expected) & (got != expected) & ~np.isnan(got)
        return np.where(np.isfinite(expected), np.where(np.isnan(excess), np.inf, excess), np.where(lost, np.inf, 0))

    @property
    def gap(self) -> float:
        """The largest difference, as a share of the tensor's size or of 1."""
        difference = np.abs(self.got.astype(np.float64) - self.expected)[np.isfinite(self.expected)]
        return float(np.nan_to_num(difference, nan=np.inf).max(initial=0)) / max(magnitude(self.expected), 1)

    def pattern(self, what: str) -> str | None:
        """The simple way, if any, in which the ranks' tensor or its change is off. `what` says which of the two."""
        expected, got = (np.ravel(x.astype(np.float64) - self.before) for x in (self.expected, self.got))
        factor, close = float(got @ expected / (expected @ expected)), 1e-6 * magnitude(got)
        if expected.size > 1 and abs(factor - 1) > 1e-4 and np.allclose(got, factor * expected, rtol=0, atol=close):
            return f"all of the {what} is {factor:.6g} times what it should be"
        if magnitude(np.sort(got) - np.sort(expected)) < 1e-6 * magnitude(got - expected):
            return f"the {what} has the right numbers in the wrong places: check the order of groups and of shards"
        return None
