"""What the first steps make of each element. It tells apart elements that start equal, such as zeros."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ircli.check.locating import Haystack, join_keys
from ircli.check.model import Holder, Model
from ircli.runtime.arrays import Array, magnitude

_STEPS = 3  # behind layers that start at zero, the first gradients are zero too
_NOISE = 1e-9  # of the largest gradient or change
_SINGLE = 1e-6
_DIGITS = {"gradient": 12, "change": 30}  # Adam's first changes differ only in their last digits


class Source(NamedTuple):
    """The gradient of a step, or the change from the start to the end of that step."""

    kind: Literal["gradient", "change"]
    step: int


_SOURCES = [Source(kind, step) for step in range(1, _STEPS + 1) for kind in ("gradient", "change")]


class Evidence:
    def __init__(self, model: Model, world: int) -> None:
        self._model = model
        # A gradient that is off by the commonest factors still tells its place.
        self._factors = (1, 1 / world, world) if world > 1 else (1,)
        self._on_one_rank: dict[Source, Array] = {}
        self._haystacks: dict[Source, Haystack] = {}

    @cached_property
    def _knows_gradients(self) -> bool:
        """Not without an optimizer, nor while the one-rank run's own master copies are being located."""
        updated = [each for each in self._model.holders if each.is_updated]
        return bool(updated) and all(each.indices is not None for each in updated)

    def on_one_rank(self, source: Source) -> Array:
        if source not in self._on_one_rank:
            model = self._model
            flat = (
                model.gradient(source.step) if source.kind == "gradient" else model.after(source.step) - model.initial
            )
            self._on_one_rank[source] = _without_noise(flat, magnitude(flat))
        return self._on_one_rank[source]

    def list_for(self, holder: Holder) -> Iterator[tuple[Source, Array]]:
        """What a rank has seen of a tensor, flattened, where the one-rank run has something to hold it against."""
        for source in _SOURCES:
            if (seen := self._load(holder, source)) is not None and (scale := magnitude(self.on_one_rank(source))):
                for factor in self._factors if source.kind == "gradient" else (1,):
                    yield source, _without_noise(factor * seen.ravel(), scale)

    def _load(self, holder: Holder, source: Source) -> Array | None:
        """A change says less than its gradient, unless the optimizer has yet to reduce that."""
        load, gradient = self._model.arrays.load, holder.gradient(source.step)
        if source.kind == "gradient":
            return load(gradient) if gradient and gradient.shape == holder.first.shape else None
        after = holder.after(source.step)
        if not after or after.shape != holder.first.shape:
            return None
        is_reduced = gradient and not holder.parameter.updates[source.step].communicates
        return None if is_reduced and self._knows_gradients else load(after) - load(holder.first)

    def find_runs(self, holder: Holder, local: Array, found: Array) -> None:
        """Adds to `found` the stretches of a flat buffer that start as, and fare as, a stretch on one rank."""
        for source, seen in self.list_for(holder):
            is_open = found < 0
            if seen[is_open].any():
                self._haystack(source).find_runs(join_keys(local, seen, _DIGITS[source.kind]), found, seen != 0)
                # A single element may have its key by chance, so it must agree in more digits.
                goes_on = (np.diff(found) == 1) & (found[:-1] >= 0)
                is_single = is_open & ~np.r_[False, goes_on] & ~np.r_[goes_on, False]
                found[is_single & ~np.isclose(seen, self.on_one_rank(source)[found], _SINGLE, 0)] = -1

    def _haystack(self, source: Source) -> Haystack:
        if source not in self._haystacks:
            keys = join_keys(self._model.initial, self.on_one_rank(source), _DIGITS[source.kind])
            self._haystacks[source] = Haystack(keys, self._model.edges)
        return self._haystacks[source]


def _without_noise(flat: Array, scale: float) -> Array:
    return np.where(np.isfinite(flat) & (np.abs(flat) > _NOISE * scale), flat, 0)
