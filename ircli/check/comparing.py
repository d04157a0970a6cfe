"""Holds the ranks' steps against the one-rank run's: what they read, their gradients, and their new parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from ircli.capture.observations import Snapshot, Update
from ircli.check.model import Entry, Holder, Model
from ircli.check.runs import Runs
from ircli.runtime.arrays import Array, magnitude

Kind = Literal["read", "gradient", "update", "left"]

# Relative to a parameter's largest gradient or change, by the coarsest dtype that any operator had to compute in.
TOLERANCES = {"f64": 1e-5, "f32": 2e-4, "f16": 1e-2, "bf16": 5e-2}
EXACT = 1e-4  # for the shape of an error, such as a factor
_OF_OTHERS = 1e-3  # of that, relative to the largest of any parameter: a gradient may be nothing but noise
_ONE_ROUNDING = 2e-7  # a parameter may pass through f32 where no operator sees it, as in a checkpoint
_GROWTH = 100  # by which a step may amplify the error that earlier ones left
_REDUCE: dict[str, Any] = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}


class Part(NamedTuple):
    """What one tensor of a rank has of one parameter. For an update, `got` and `expected` are changes."""

    holder: Holder
    value: str
    indices: Array
    got: Array
    expected: Array
    is_wrong: bool


class Difference(NamedTuple):
    """The first that was found. `parts` has all the parameters that were compared there, and `expected` is flat."""

    step: int
    kind: Kind
    parts: dict[Entry, list[Part]]
    expected: Array

    def list_wrong(self) -> list[Entry]:
        return [entry for entry, parts in self.parts.items() if any(part.is_wrong for part in parts)]


class Unchanged(NamedTuple):
    """Elements that a step changes on one rank, and of which no rank was seen to get a new value."""

    step: int
    entries: list[Entry]


class Comparison:
    def __init__(self, runs: Runs, model: Model, holders: Sequence[Holder]) -> None:
        self._runs, self._model = runs, model
        self._holders = [each for each in holders if each.indices is not None]
        dtypes = {dtype for rank in (runs.reference, *runs.ranks) for dtype in rank.observed.rounded.values()}
        self.tolerance = max(TOLERANCES[dtype] for dtype in ("f64", *dtypes))
        self.largest_error = 0.0
        self.steps = 0  # that agree, and in which something was learned
        self.compares_gradients = self.excuses_gradients = False
        self._values = model.initial
        self._slack = np.zeros(len(model.initial))  # what earlier steps may have left

    def run(self, steps: int) -> Difference | Unchanged | None:
        for step in range(1, steps + 1):
            if self.largest_error > self.tolerance:
                return None  # rounding has grown too far for a slip to show
            if found := self._compare_step(step):
                return found
        return self._compare_what_is_left(steps)

    def _compare_what_is_left(self, step: int) -> Difference | None:
        """A script may change its parameters after the last step, also on some ranks alone, as for a checkpoint.

        So a rank may still have what that step made. If it puts off the gather, it has what that step read.
        """
        model, readers = self._model, [each for each in self._holders if not each.is_updated]
        if any(each.last_step != step for each in (*readers, *model.holders)):
            return None
        left = model.gather([(each, each.parameter.left) for each in model.holders if not each.is_updated])
        allowed = self._slack + _ONE_ROUNDING * np.abs(left)
        found = self._compare(step, "left", [(each, each.parameter.left) for each in readers], left, allowed)
        rights = np.stack([left, self._values, model.read_in(step)])
        margins = self._slack + _ONE_ROUNDING * np.abs(rights)

        def judge(part: Part) -> Part:
            is_right = (np.abs(part.got - rights[:, part.indices]) <= margins[:, part.indices]).any(axis=0)
            return part._replace(is_wrong=part.is_wrong and not is_right.all())

        found = found._replace(parts={entry: list(map(judge, parts)) for entry, parts in found.parts.items()})
        return found if found.list_wrong() else None

    def _compare_step(self, step: int) -> Difference | Unchanged | None:
        model, before = self._model, self._values
        tolerance = max(self.tolerance, _GROWTH * self.largest_error)
        readers = [each for each in self._holders if not each.is_updated]
        updaters = [each for each in self._holders if each.is_updated]
        is_by_hand = not any(each.is_updated for each in model.holders)
        if step > 1 and not is_by_hand:
            read = _fill(model.read_in(step), before)
            held = [(each, each.parameter.reads.get(step)) for each in readers]
            found = self._compare(step, "read", held, read, self._slack + _ONE_ROUNDING * np.abs(read))
            if found.list_wrong():
                return found

        gradient, after = model.gradient(step), model.after(step)
        gradients = self._compare_gradients(step, updaters, gradient, tolerance)
        change = np.nan_to_num(after - before)
        if not gradients.list_wrong():
            self._note_errors(gradients, magnitude(change))
        self._slack += self._allow(change, tolerance)
        allowed = self._slack + _ONE_ROUNDING * np.abs(np.nan_to_num(after))
        held = [(each, each.after(step)) for each in (readers if is_by_hand else updaters)]
        updates = self._compare(step, "update", held, after, allowed, before)
        if gradients.list_wrong() and (updates.list_wrong() or not self._may_make_up_for(gradients)):
            return gradients
        if updates.list_wrong():
            return updates
        self.excuses_gradients |= bool(gradients.list_wrong())

        ends = [(each, each.after(step)) for each in readers if step + 1 not in each.parameter.reads]
        if not is_by_hand and (found := self._compare(step, "read", ends, after, allowed)).list_wrong():
            return found
        unseen = (np.abs(change) > allowed) & np.isnan(model.gather([(x, x.after(step)) for x in self._holders]))
        if unseen.any():
            return Unchanged(step, [entry for entry, _ in model.split(np.flatnonzero(unseen))])
        self._values = _fill(after, before)
        self.steps += bool(np.nan_to_num(gradient).any() or change.any())
        return None

    def _allow(self, flat: Array, tolerance: float) -> Array:
        scales = np.array([magnitude(flat[entry.span]) for entry in self._model.entries])
        allowed: Array = np.repeat(tolerance * (scales + _OF_OTHERS * scales.max()), np.diff(self._model.edges))
        return allowed

    def _compare_gradients(self, step: int, holders: Sequence[Holder], gradient: Array, tolerance: float) -> Difference:
        held = [(each, each.gradient(step) or each.first._replace(digest="")) for each in holders if each.after(step)]
        found = self._compare(step, "gradient", held, gradient, self._allow(gradient, tolerance))
        self.compares_gradients |= bool(found.parts)
        return found

    def _note_errors(self, gradients: Difference, largest_change: float) -> None:
        """An optimizer that normalises a gradient, as Adam does, turns its noise into a change of full size."""
        parts = [part for parts in gradients.parts.values() for part in parts]
        scale, noise = max((magnitude(part.expected) for part in parts), default=0), np.zeros(len(self._slack))
        for part in parts:
            error = np.nan_to_num(np.abs(part.got - part.expected))
            self.largest_error = max(self.largest_error, magnitude(error) / (scale or 1))
            relative = error / np.maximum(np.maximum(np.abs(part.expected), 10 * error), 1e-300)
            noise[part.indices] = np.maximum(noise[part.indices], np.nan_to_num(relative))
        self._slack += 20 * largest_change * noise

    def _may_make_up_for(self, gradients: Difference) -> bool:
        """Whether the optimizer has other settings, or may reduce the gradients itself.

        One that gets a multiple of the right gradient has nothing left to reduce, and Adam would hide the factor.
        """
        ours, theirs = (list_updates(holders, gradients.step) for holders in (self._holders, self._model.holders))
        settings = [update.settings for update in theirs]
        if any(update.settings not in settings for update in ours):
            return True
        wrong = [part for parts in gradients.parts.values() for part in parts if part.is_wrong]
        is_reduced = all(
            part.got.any() and fit_factors([part.expected], part.got) is not None for part in wrong if len(part.got) > 1
        )
        return not is_reduced and any(update.communicates for update in ours)

    def without_guesses(self, difference: Difference) -> Difference:
        """A part whose place is a guess stays wrong only if it has a value that no place could explain."""

        def is_wrong_anywhere(part: Part) -> bool:
            initial = self._model.initial
            possible = np.sort(np.r_[0, difference.expected[np.isin(initial, initial[part.indices])]])
            allowed = 10 * self.tolerance * (magnitude(part.got) + _OF_OTHERS * magnitude(difference.expected))
            low, high = (np.searchsorted(possible, part.got + offset) for offset in (-allowed, allowed))
            return bool((low == high).any())

        def judge(part: Part) -> Part:
            return part._replace(is_wrong=is_wrong_anywhere(part)) if part.is_wrong and part.holder.is_guess else part

        return difference._replace(parts={entry: list(map(judge, parts)) for entry, parts in difference.parts.items()})

    def _compare(
        self,
        step: int,
        kind: Kind,
        held: Sequence[tuple[Holder, Snapshot | None]],
        expected: Array,
        allowed: Array,
        base: Array | None = None,
    ) -> Difference:
        parts: defaultdict[Entry, list[Part]] = defaultdict(list)
        for holder, snapshot in held:
            for entry, indices, got in self._list_elements(holder, snapshot, step) if snapshot else ():
                is_known = ~np.isnan(expected[indices])
                indices, got = indices[is_known], got[is_known]
                wanted, offset = expected[indices], 0 if base is None else base[indices]
                is_wrong = not ((got == wanted) | (np.abs(got - wanted) <= allowed[indices])).all()
                if len(indices) and snapshot:
                    parts[entry].append(Part(holder, snapshot.value, indices, got - offset, wanted - offset, is_wrong))
        in_order = {entry: parts[entry] for entry in self._model.entries if entry in parts}
        return Difference(step, kind, in_order, expected if base is None else expected - base)

    def _list_elements(self, holder: Holder, snapshot: Snapshot, step: int) -> Iterator[tuple[Entry, Array, Array]]:
        """A DTensor's gradient may be laid out otherwise than it is, and may be partial."""
        arrays, placement, indices = self._runs.arrays, snapshot.placement, holder.indices
        assert indices is not None
        if placement and holder.entry:
            indices = arrays.load(placement.indices).ravel() + holder.entry.start
        if prod(snapshot.shape) != len(indices):
            return
        got = arrays.load(snapshot) if snapshot.digest else np.zeros(len(indices))
        if placement and placement.term:
            peers = [x for x in self._holders if x.rank in placement.ranks and x.names == holder.names]
            terms = [arrays.load(term) for each in peers if (term := each.gradient(step))]
            got = _REDUCE[placement.term.reduce](terms, axis=0)
        for entry, positions in self._model.split(indices):
            yield entry, indices[positions], got.ravel()[positions]


def fit_factors(terms: Sequence[Array], total: Array) -> Array | None:
    """The factors by which some vectors add up to another, if there are any."""
    matrix = np.stack(terms, axis=1)
    if len(total) <= len(terms) or not total.any() or not (np.isfinite(matrix).all() and np.isfinite(total).all()):
        return None
    factors = np.linalg.lstsq(matrix, total)[0]
    return factors if magnitude(matrix @ factors - total) <= EXACT * magnitude(total) else None


def list_updates(holders: Sequence[Holder], step: int) -> list[Update]:
    return [each.parameter.updates[step] for each in holders if each.is_updated and step in each.parameter.updates]


def _fill(flat: Array, other: Array) -> Array:
    return np.where(np.isnan(flat), other, flat)
