"""Makes two runs comparable that are not: the run on one rank is repeated with the ranks' weights, draws or batch size.

Whatever is guessed here can only lead to a pass, which the numbers then bear out, and never to a fault.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ircli.capture.observations import DrawKey, Feed, Leaf
from ircli.check.batches import Rows, compare_rows, list_data
from ircli.check.locating import index_along
from ircli.check.model import Entry, Holder, Model, family_of
from ircli.check.relating import find_global_families
from ircli.check.runs import Runs
from ircli.runtime.arrays import Array


class Adaptation(NamedTuple):
    """`places` says where each rank's tensors were put. With `is_sure`, a difference that is left is a fault."""

    feed: Feed
    places: dict[tuple[int, str, bool], tuple[str, Array]]
    is_sure: bool
    notes: list[str]


def adapt(runs: Runs, model: Model, holders: Sequence[Holder], has_own_weights: bool, steps: int) -> Adaptation | None:
    places, is_sure = _place_by_name(model, holders) if has_own_weights else ({}, True)
    weights = {entry.name: model.initial[entry.span].copy() for entry in model.entries}
    for holder in holders:
        if found := places.get((holder.rank, holder.name, holder.is_updated)):
            weights[found[0]][found[1]] = runs.arrays.load(holder.first).ravel()
    parameters = {
        entry.name: runs.arrays.keep(f"weight{index}", weights[entry.name].reshape(entry.shape))
        for index, entry in enumerate(model.entries if places else ())
    }
    notes = ["the run on one rank was given the ranks' initial weights"] if parameters else []

    draws: dict[DrawKey, str] = {}
    first = compare_rows(runs, 1)
    for step in range(1, steps + 1):
        for key, (drawn, fits) in _join_draws(runs, step, compare_rows(runs, step)).items():
            draws.setdefault(key, runs.arrays.keep(f"draw{step}_{len(draws)}", drawn))
            is_sure &= fits and first.relation != "same"
    notes += ["the run on one rank was given the ranks' random draws"] if draws else []

    factor = first.taken // first.wanted if first.relation == "more" and not first.taken % first.wanted else 1
    notes += [f"the batch on one rank was made {factor} times as large, as it is on the ranks"] if factor > 1 else []
    return Adaptation(Feed(parameters, draws, factor), places, is_sure and factor == 1, notes) if notes else None


def _place_by_name(
    model: Model, holders: Sequence[Holder]
) -> tuple[dict[tuple[int, str, bool], tuple[str, Array]], bool]:
    """Without placements, shards are taken to follow the ranks, and stages to follow the groups of those."""
    families, places, is_sure = find_global_families(model, holders), {}, True
    names: defaultdict[str, dict[int, list[str]]] = defaultdict(dict)
    for each in holders:
        listed = names[family_of(each.name)].setdefault(each.rank, [])
        listed += [each.name] * (each.name not in listed)
    for holder in holders:
        family = family_of(holder.name)
        entry = model.by_name[holder.name] if family in families else _renumber(model, holder, names[family])
        peers = [rank for rank, listed in names[family].items() if holder.name in listed]
        if entry and (place := _guess_place(model, holder, entry, peers.index(holder.rank))):
            places[holder.rank, holder.name, holder.is_updated] = entry.name, place[0]
            is_sure &= place[1] and family in families
    return places, is_sure


def _renumber(model: Model, holder: Holder, names: dict[int, list[str]]) -> Entry | None:
    entries = [entry for entry in model.entries if family_of(entry.name) == family_of(holder.name)]
    counts, ranks = [len(listed) for listed in names.values()], list(names)
    if not entries or sum(counts) % len(entries):
        return None
    per_stage = sum(counts) // len(entries)
    stage_start = ranks.index(holder.rank) // per_stage * per_stage
    number = sum(counts[:stage_start:per_stage]) + names[holder.rank].index(holder.name)
    return entries[number] if number < len(entries) else None


def _guess_place(model: Model, holder: Holder, entry: Entry, position: int) -> tuple[Array, bool] | None:
    """The indices, and whether they are sure."""
    shape, placement = holder.first.shape, holder.first.placement
    if placement and placement.shape == entry.shape:
        return model.arrays.load(placement.indices).ravel(), True
    if shape == entry.shape:
        return np.arange(prod(shape)), True
    axes = [axis for axis, sizes in enumerate(zip(shape, entry.shape)) if sizes[0] != sizes[1]]
    if len(shape) != len(entry.shape) or len(axes) > 1 or not prod(shape) or entry.shape[axes[0]] % shape[axes[0]]:
        return None
    size = shape[axes[0]]
    start = position % (entry.shape[axes[0]] // size) * size
    return index_along(entry.shape, axes[0], np.arange(start, start + size)).ravel(), False


def _join_draws(runs: Runs, step: int, rows: Rows) -> dict[DrawKey, tuple[Array, bool]]:
    """For each draw of one rank, the ranks' draws at that line one after another, and whether they have its shape."""
    arrays, joined = runs.arrays, {}
    by_key = [{leaf.key: leaf for leaf in rank.observed.leaves.values()} for rank in runs.ranks]
    for wanted in list_data(runs.reference, step):
        drawn: list[Leaf] = [each[wanted.key] for each in by_key if wanted.key and wanted.key in each]
        distinct = list({leaf.snapshot.digest: leaf.snapshot for leaf in drawn}.values())
        if (
            not wanted.key
            or {x.digest for x in distinct} <= {wanted.snapshot.digest}
            or not all(map(arrays.has, distinct))
        ):
            continue
        shape, own = wanted.snapshot.shape, distinct[0].shape
        if own != shape and rows.relation == "same" and len(drawn) == len(runs.ranks):
            distinct = [drawn[rank].snapshot for rank in rows.takers] or distinct
        axis = next((axis for axis, sizes in enumerate(zip(own, shape)) if sizes[0] != sizes[1]), 0)
        if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in distinct}) == 1 and (own or len(distinct) == 1):
            whole = np.concatenate(list(map(arrays.load, distinct)), axis) if own else arrays.load(distinct[0])
            if own != shape and whole.shape == shape and len(rows.order) == shape[axis]:
                whole = whole.take(rows.order, axis)
            joined[wanted.key] = whole, whole.shape == shape
    return joined
