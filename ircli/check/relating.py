"""Finds which elements of the one-rank run's parameters each tensor of a rank holds.

Its first values must be theirs. Where that leaves a choice, as for zeros, then names decide, the weight beside it, and
what the first steps made of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from math import ceil, prod

import numpy as np

from ircli.capture.observations import Snapshot
from ircli.check.evidence import Evidence
from ircli.check.locating import Haystack, find_places, index_along, is_constant, join_keys, narrow
from ircli.check.model import Entry, Holder, Model, family_of, list_holders, name_parameters
from ircli.check.runs import Arrays, Rank
from ircli.runtime.arrays import Array, magnitude

_Option = tuple[Entry, Array]
_EXACTLY, _ROUGHLY = 1e-9, 1e-4


def build_model(reference: Rank, arrays: Arrays) -> Model:
    """A tensor without a name may be a flat buffer or a master copy of named ones. If not, it is a parameter too."""
    holders = list_holders(reference)
    firsts: dict[str, tuple[tuple[str, ...], Snapshot]] = {}
    starts = [(names, each.start) for names, each in name_parameters(reference) if each.names]
    for names, first in (*((each.names, each.first) for each in holders if each.parameter.names), *starts):
        if first and prod(first.shape):
            firsts.setdefault(names[0], (names, first))
    order = {names[0]: index for index, (names, _) in reversed(list(enumerate(starts)))}
    listed = sorted(firsts.values(), key=lambda pair: order[pair[0][0]])
    model = _locate_own(listed, holders, arrays)
    if unfound := [each for each in holders if each.indices is None]:
        listed += {each.name: (each.names, each.first) for each in unfound}.values()
        model = _locate_own(listed, holders, arrays, unfound)
    return model


def _locate_own(
    firsts: Sequence[tuple[tuple[str, ...], Snapshot]],
    holders: list[Holder],
    arrays: Arrays,
    unnamed: Sequence[Holder] = (),
) -> Model:
    """The `unnamed` are among the `firsts`. Copies are located last, by what the first steps make of the others."""
    model = Model(firsts, arrays)
    for each in holders:
        entry = model.by_name[each.name] if each in unnamed else None
        is_itself = entry and entry.first.digest == each.first.digest
        each.indices = np.arange(entry.span.start, entry.span.stop) if entry and is_itself else None
    Locator(model, arrays, holders).locate([x for x in holders if x.parameter.names or x.name in model.by_name])
    model.holders = holders
    Locator(model, arrays, holders).locate(holders)
    return model


def find_global_families(model: Model, holders: Sequence[Holder]) -> set[str]:
    """Those of which the ranks together have the very names that the one-rank run uses."""
    theirs, ours = defaultdict(set), defaultdict(set)
    for each in holders:
        theirs[family_of(each.name)].add(each.name)
    for name in (name for each in model.holders or holders for name in each.names):
        ours[family_of(name)].add(name)
    return {family for family, names in theirs.items() if ours[family] <= names <= model.by_name.keys()}


class Locator:
    def __init__(self, model: Model, arrays: Arrays, holders: Sequence[Holder]) -> None:
        self._model, self._arrays, self._holders = model, arrays, holders
        self._global = find_global_families(model, holders)
        self._prefixes: dict[tuple[int, str], str] = {}  # what a rank's module is called on one rank
        self._rows: dict[tuple[int, str], Array] = {}  # which rows of its weight a rank's module has
        self._evidence = Evidence(model, len({each.rank for each in holders}))

    def locate(self, holders: Sequence[Holder]) -> None:
        """Constant tensors come last, since they lean on the others."""
        constant = {each: is_constant(self._arrays.load(each.first)) for each in holders if each.indices is None}
        done: dict[object, Holder] = {}
        for holder in sorted(constant, key=lambda each: (constant[each], not each.is_updated)):
            same = done.setdefault((holder.rank, holder.names, holder.first._replace(value="")), holder)
            if same is holder:
                self._locate(holder, self._arrays.load(holder.first), constant[holder])
            else:
                holder.indices, holder.is_guess, holder.entry = same.indices, same.is_guess, same.entry

    def _locate(self, holder: Holder, local: Array, constant: bool) -> None:
        if not local.size or not self._model.entries:
            holder.indices = None if local.size else np.zeros(0, int)
            return
        for entries, is_named in self._list_candidates(holder, local, constant):
            options = [(entry, place) for entry in entries for place in self._list_places(holder, local, entry)]
            if local.ndim == 1 and not is_named:  # what looks like padding may be the rest of a flat buffer
                options = [(entry, place) for entry, place in options if place.min() >= 0]
            if is_named and not local.any() and not holder.first.placement and local.size < prod(entries[0].shape):
                options.append((entries[0], np.full(local.shape, -1)))  # a last shard may be nothing but padding
            if option := self._choose(holder, options, is_named or not constant):
                entry, place = option
                holder.indices = np.where(place < 0, -1, place + entry.start).ravel()
                holder.entry = entry if holder.first.placement and holder.first.placement.shape == entry.shape else None
                self._learn(holder, entry, place)
                return
        holder.indices = self.find_in_buffer(local.ravel(), holder)

    def _list_candidates(self, holder: Holder, local: Array, constant: bool) -> Iterator[tuple[list[Entry], bool]]:
        model, parts = self._model, holder.name.split(".")
        names = [holder.name] if family_of(holder.name) in self._global else []
        for depth in range(len(parts) - 1, 0, -1):
            if prefix := self._prefixes.get((holder.rank, ".".join(parts[:depth]))):
                names.append(".".join([prefix, *parts[depth:]]))
        for name in names:
            if name in model.by_name:
                yield [model.by_name[name]], True
        if constant:
            yield [entry for entry in model.entries if family_of(entry.name) == family_of(holder.name)], False
            yield model.entries, False
        else:
            first = join_keys(local.ravel()[[np.argmax(local.ravel() != 0)]], None, 0)[0]
            yield [model.entries[owner] for owner in np.unique(model.owners(self._values.find_all(first)))], False

    def _list_places(self, holder: Holder, local: Array, entry: Entry) -> Iterator[Array]:
        whole, placement = self._model.initial[entry.span].reshape(entry.shape), holder.first.placement
        rows = self._rows.get((holder.rank, holder.name.rpartition(".")[0]))
        if placement and placement.shape == entry.shape:
            place = self._arrays.load(placement.indices)
        elif (
            rows is not None
            and local.shape == rows.shape != entry.shape
            and whole.ndim == 1
            and rows.max() < len(whole)
        ):
            place = index_along(entry.shape, 0, rows)
        else:
            yield from find_places(local, whole)
            return
        if np.array_equal(narrow(whole.ravel()[place][place >= 0]), narrow(local[place >= 0])):
            yield place
        elif not placement:
            yield from find_places(local, whole)

    def _choose(self, holder: Holder, options: list[_Option], is_plausible: bool) -> _Option | None:
        """The option that the first steps bear out, or else a guess. One that is not plausible needs their support."""
        if not options or (len(options) == 1 and is_plausible):
            return options[0] if options else None
        is_borne_out = False
        for close in (_EXACTLY, _ROUGHLY):
            for source, seen in self._evidence.list_for(holder):
                theirs = self._evidence.on_one_rank(source)
                fitting = [x for x in options if _fits(seen, theirs[x[0].span], x[1].ravel(), close)]
                if fitting and (is_plausible or seen.any()):
                    options, is_borne_out = fitting, is_borne_out or bool(seen.any())
                    if len(options) == 1:
                        # Roughly, Adam's first change tells only the signs of a gradient.
                        holder.is_guess = not is_borne_out or (close, source.kind) == (_ROUGHLY, "change")
                        return options[0]
        if not is_borne_out and is_plausible and (scattered := self._find_scattered(holder, options[0][0])):
            options = [scattered]
        if not is_borne_out:
            options = [each for each in options if is_plausible or family_of(each[0].name) == family_of(holder.name)]
        if not options:
            return None
        holder.is_guess = True
        return self._guess(holder, options)

    def _find_scattered(self, holder: Holder, entry: Entry) -> _Option | None:
        """A shard of a fused bias is several stretches, which only the first steps tell."""
        local = self._arrays.load(holder.first)
        found = np.full(local.size, -1)
        self._evidence.find_runs(holder, local.ravel(), found)
        is_inside = (entry.start <= found) & (found < entry.span.stop)
        return (entry, (found - entry.start).reshape(local.shape)) if is_inside.all() else None

    def _guess(self, holder: Holder, options: list[_Option]) -> _Option:
        """Parameters are taken to keep their order, and shards to follow the ranks."""
        entry = min((entry for entry, _ in options), key=partial(self._count_places_off, holder))
        places = [place for each, place in options if each is entry]
        shards = places[: ceil(prod(entry.shape) / places[0].size)]
        peers = sorted({each.rank for each in self._holders if each.name == holder.name})
        return entry, shards[peers.index(holder.rank) % len(shards)]

    def _count_places_off(self, holder: Holder, entry: Entry) -> int:
        """How far an entry is from where the nearest located tensor of the same rank puts the holder."""
        own = [each for each in self._holders if (each.rank, each.is_updated) == (holder.rank, holder.is_updated)]
        position = own.index(holder)
        for index, other in sorted(enumerate(own), key=lambda pair: abs(pair[0] - position)):
            if other.indices is not None and other.indices.max(initial=-1) >= 0 and not other.is_guess:
                theirs, candidate = self._model.owners(np.array([other.indices.max(), entry.start]))
                return abs(int(candidate - theirs) - (position - index))
        return 0

    def _learn(self, holder: Holder, entry: Entry, place: Array) -> None:
        ours = holder.name.split(".")
        theirs = next((name for name in entry.names if family_of(name) == family_of(holder.name)), "").split(".")
        if len(ours) == len(theirs) and not holder.is_guess:
            for depth in range(1, len(ours)):
                self._prefixes.setdefault((holder.rank, ".".join(ours[:depth])), ".".join(theirs[:depth]))
        if place.ndim > 1 and not holder.is_guess:
            rows = place.reshape(len(place), -1)[:, 0] // prod(entry.shape[1:])
            if len(set(rows)) > 1 or len(rows) == 1:
                self._rows.setdefault((holder.rank, ".".join(ours[:-1])), rows)

    @cached_property
    def _values(self) -> Haystack:
        return Haystack(join_keys(self._model.initial, None, 0), self._model.edges)

    def find_in_buffer(self, local: Array, holder: Holder | None = None) -> Array | None:
        """Stretches of any parameters. What is left must be padding, or constants that nothing tells apart."""
        found, initial = np.full(len(local), -1), self._model.initial
        if holder:
            self._evidence.find_runs(holder, local, found)
        varies = np.r_[True, local[1:] != local[:-1]] & np.r_[local[1:] != local[:-1], True] & (local != 0)
        self._values.find_runs(np.where(varies, join_keys(local, None, 0), 0), found, varies)
        known = np.flatnonzero(found >= 0)
        for before, after in zip(known[:-1][np.diff(known) > 1], known[1:][np.diff(known) > 1]):
            between = np.arange(found[before], found[after])
            if np.array_equal(narrow(initial[between]), narrow(local[before:after])):
                found[before:after] = between
        return found if len(known) and len(np.unique(local[varies & (found < 0)])) <= 1 + len(local) // 50 else None


def _fits(seen: Array, whole: Array, place: Array, close: float) -> bool:
    """Padding gets no gradient, and does not change."""
    wanted = np.where(place < 0, 0, whole[place])
    return bool(np.allclose(seen, wanted, rtol=0, atol=close * magnitude(wanted)))
