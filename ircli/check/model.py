"""The one-rank run's parameters as one flat vector, and the tensors of a rank that hold parts of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from ircli.capture.observations import Parameter, Snapshot
from ircli.check.runs import Arrays, Rank
from ircli.ir import Shape
from ircli.runtime.arrays import Array


class Entry(NamedTuple):
    """A parameter of the one-rank run. It lies in the flat vector from `start` on."""

    names: tuple[str, ...]
    first: Snapshot
    start: int

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> Shape:
        return self.first.shape

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + prod(self.shape))


@dataclass(eq=False)
class Holder:
    """A tensor that a rank's forward pass reads, or that its optimizer updates.

    `indices` says for each of its elements which of the flat vector it is, or has -1. With `is_guess`, they are only
    the likeliest. For a DTensor that stands for a whole parameter, `entry` is that.
    """

    rank: int
    names: tuple[str, ...]
    parameter: Parameter
    is_updated: bool
    first: Snapshot
    last_step: int
    indices: Array | None = None
    is_guess: bool = False
    entry: Entry | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_unsure(self) -> bool:
        """Whether it may hold elements that `indices` does not tell."""
        return self.is_guess or self.indices is None or bool((self.indices < 0).any())

    def after(self, step: int) -> Snapshot | None:
        """Its value once a step is done."""
        parameter = self.parameter
        if self.is_updated:
            return parameter.updates[step].after if step in parameter.updates else None
        later = parameter.reads.get(step + 1) or (parameter.end if step == self.last_step else None)
        return later if later and later.shape == self.first.shape else None

    def gradient(self, step: int) -> Snapshot | None:
        return self.parameter.updates[step].gradient if self.is_updated and step in self.parameter.updates else None


def family_of(name: str) -> str:
    """Stages and experts may number their modules anew."""
    return re.sub(r"\d+", "*", name)


def name_parameters(rank: Rank) -> Iterator[tuple[tuple[str, ...], Parameter]]:
    unnamed = 0
    for each in rank.observed.parameters:
        unnamed += not each.names
        yield each.names or (each.variable or f"parameter{unnamed}",), each


def list_holders(rank: Rank) -> list[Holder]:
    """A tensor that no module holds and that never changes is an input which wants a gradient, and no parameter."""
    holders, steps = [], max(rank.observed.steps, 1)
    for names, each in name_parameters(rank):
        seen = {snapshot.digest for snapshot in (*each.reads.values(), each.end) if snapshot}
        if each.reads and (each.names or each.updates or len(seen) > 1):
            holders.append(Holder(rank.number, names, each, False, each.reads[min(each.reads)], steps))
        if any(update.gradient for update in each.updates.values()):
            holders.append(Holder(rank.number, names, each, True, each.updates[min(each.updates)].before, steps))
    return holders


class Model:
    """`holders` are the one-rank run's own. What they do not tell of a step is NaN."""

    def __init__(self, firsts: Sequence[tuple[tuple[str, ...], Snapshot]], arrays: Arrays) -> None:
        self.edges = np.cumsum([0, *(prod(first.shape) for _, first in firsts)])
        self.entries = [Entry(names, first, int(start)) for (names, first), start in zip(firsts, self.edges)]
        self.by_name = {name: entry for entry in reversed(self.entries) for name in entry.names}
        self.initial = np.concatenate([np.zeros(0), *(arrays.load(first).ravel() for _, first in firsts)])
        self.holders: list[Holder] = []
        self.arrays = arrays

    def owners(self, indices: Array) -> Array:
        return np.searchsorted(self.edges, indices, "right") - 1

    def split(self, indices: Array) -> Iterator[tuple[Entry, Array]]:
        """Each entry that some of the indices lie in, with the positions of those."""
        owners = self.owners(indices)
        for owner in np.flatnonzero(np.bincount(owners + 1)[1:]):
            yield self.entries[owner], np.flatnonzero(owners == owner)

    def gather(self, held: Sequence[tuple[Holder, Snapshot | None]]) -> Array:
        flat = np.full(len(self.initial), np.nan)
        for holder, snapshot in held:
            if snapshot and holder.indices is not None and prod(snapshot.shape) == holder.indices.size:
                is_known = holder.indices >= 0
                flat[holder.indices[is_known]] = self.arrays.load(snapshot).ravel()[is_known]
        return flat

    def read_in(self, step: int) -> Array:
        return self.gather([(each, each.parameter.reads.get(step)) for each in self.holders if not each.is_updated])

    def after(self, step: int) -> Array:
        return self.gather([(each, each.after(step)) for each in sorted(self.holders, key=lambda x: x.is_updated)])

    def gradient(self, step: int) -> Array:
        """A parameter without one has zeros."""
        flat = self.gather([(each, each.gradient(step)) for each in self.holders])
        for each in self.holders:
            if each.is_updated and each.after(step) and not each.gradient(step) and each.indices is not None:
                flat[each.indices[each.indices >= 0]] = 0
        return flat

    def list_used(self) -> Array:
        """Whether the one-rank run reads or updates each element."""
        return ~np.isnan(self.gather([(each, each.first) for each in self.holders]))
