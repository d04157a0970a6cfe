"""Chooses the variants to run the passes on: from a few usual ones, each step tries a neighbour of the best so far."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import inf
from typing import Any

from ircli.cost.cluster import Cluster
from ircli.search.choices import Variant
from ircli.search.estimating import Estimate, estimate_choices, summarise_variant
from ircli.search.space import Space
from ircli.search.summaries import Summary
from ircli.support.errors import InputError
from ircli.support.progress import advance_progress, report_progress

MOST_VARIANTS = 60
_SLACK = 1.03  # the neighbours of a variant that is slower than the best by more are not tried
_MOVES = ("splits_backward", "rows", "sequence", "tp", "ep", "recompute", "zero", "accumulates", "cp")  # as tried
_RECOMPUTING = {"none": 0, "selective": 1, "full": 2, "given": 3}


class Explorer:
    """With `needs_whole_axes`, variants that shard a tensor over part of an axis are left out."""

    def __init__(self, space: Space, cluster: Cluster, limit: int, needs_whole_axes: bool) -> None:
        self.space, self.cluster, self.limit, self.needs_whole_axes = space, cluster, limit, needs_whole_axes
        self.estimates: list[Estimate] = []
        self.summaries: dict[Variant, Summary] = {}
        self.refusals: list[InputError] = []
        self._scores: dict[Variant, float] = {}
        self._roomy: set[Variant] = set()
        self._variants = space.list_variants()
        self._known = set(self._variants)
        self._values = [sorted(set(values), key=_rank) for values in zip(*self._variants)]
        self._places = [{value: place for place, value in enumerate(values)} for values in self._values]
        self._choices = cache(lambda variant: [*space.list_choices(variant)])

    def run(self) -> None:
        untried: dict[Variant, Iterator[Variant | None]] = {}
        seeds = self._list_seeds()
        with report_progress("search", MOST_VARIANTS):
            while len(self._scores) < MOST_VARIANTS and (variant := self._find_next(seeds, untried)):
                self._scores[variant] = self._try(variant)
                untried[variant] = self._list_neighbours(variant)
                advance_progress()

    def finds_fit(self, devices: int) -> bool:
        """Whether a usual variant, or one that was tried, fits on another number of devices. Summaries serve any."""
        space = Space(self.space.model, self.space.given, devices, self.space.allows)
        other = Explorer(space, self.cluster, self.limit, self.needs_whole_axes)
        other.summaries = self.summaries
        for variant in filter(None, (*self.summaries, *other._list_seeds())):
            if other._choices(variant):
                other._try(variant)
            if any(each.peak_memory <= self.limit for each in other.estimates):
                return True
        return False

    def _find_next(
        self, seeds: Iterator[Variant | None], untried: dict[Variant, Iterator[Variant | None]]
    ) -> Variant | None:
        fastest = min((each.step_time for each in self.estimates if each.peak_memory <= self.limit), default=inf)
        promising = sorted(
            (each for each in untried if self._scores[each] <= _SLACK * fastest), key=self._scores.__getitem__
        )
        for candidates in (seeds, *map(untried.__getitem__, promising)):
            if found := next((each for each in candidates if each and each not in self._scores), None):
                return found
        return None

    def _try(self, variant: Variant) -> float:
        """A plan that does not fit counts as slower, so that the search heads for those that do."""
        try:
            summary = self.summaries.get(variant) or summarise_variant(self.space, self._choices(variant), self.cluster)
        except InputError as error:
            self.refusals.append(error)
            return inf
        if summary.splits_axis and self.needs_whole_axes:
            return inf
        self.summaries[variant] = summary
        estimates = [*estimate_choices(self.space, self._choices(variant), summary, self.cluster)]
        self.estimates += estimates
        if min(estimates, key=lambda each: each.step_time).peak_memory <= self.limit:
            self._roomy.add(variant)
        return min(each.step_time * max(each.peak_memory / self.limit, 1) ** 2 for each in estimates)

    def _list_seeds(self) -> Iterator[Variant | None]:
        """What people try first: a pipeline or ZeRO 3, each with and without tensor parallelism in a node."""
        model, devices, node = self.space.model, self.space.devices, self.cluster.devices_per_node
        share, of_node = max(model.rows // devices, 1), max(model.rows * node // devices, 1)
        yield self._find_nearest(Variant("none", 1, node, 1, 1, 1, True, True, False), "tp")
        yield self._find_nearest(Variant("none", 1, 1, 1, min(model.experts, node), 1, True, False, False), "tp")
        yield self._find_nearest(Variant("none", 3, 1, 1, 1, share, False, False, False), "tp")
        yield self._find_nearest(Variant("full", 3, node, 1, 1, of_node, False, True, False), "tp")

    def _list_neighbours(self, variant: Variant) -> Iterator[Variant | None]:
        """If its fastest plan fits, moves that only save memory are left out."""
        if variant.tp > 1:  # less of it alone seldom fits, and more of `cp` alone seldom pays
            zero = max(variant.zero, 1)
            yield self._find_nearest(variant._replace(tp=variant.tp // 2, cp=variant.cp * 2, zero=zero), "cp")
        for field in _MOVES:
            values, own = self._values[Variant._fields.index(field)], getattr(variant, field)
            place = values.index(own)
            is_saving = field == "recompute" or (field == "zero" and own > 0)
            higher = [] if is_saving and variant in self._roomy else values[place + 1 : place + 2 + is_saving]
            for value in (*higher, *values[max(place - 1 - is_saving, 0) : place]):
                yield self._find_nearest(variant._replace(**{field: value}), field)

    def _find_nearest(self, wanted: Variant, field: str) -> Variant | None:
        """Of the variants that have choices, the nearest in one field, and then in all."""
        index = Variant._fields.index(field)
        places = [_find_place(value, values) for value, values in zip(wanted, self._values)]

        def measure(variant: Variant) -> tuple[int, int]:
            steps = [abs(known[value] - place) for value, known, place in zip(variant, self._places, places)]
            return steps[index], sum(steps)

        if wanted in self._known and self._choices(wanted):
            return wanted
        return next(filter(self._choices, sorted(self._variants, key=measure)), None)


def _rank(value: Any) -> int:
    return _RECOMPUTING[value] if isinstance(value, str) else int(value)


def _find_place(value: Any, values: list[Any]) -> int:
    return min(sum(_rank(each) < _rank(value) for each in values), len(values) - 1)
