"""The reshard planner: the steps from any layout to any other, with the bytes that they move.

Without a partial reduction a rank receives exactly what it lacks. With one, the data is made as small as it
gets before it is reduced.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

from ircli.ir import Axis, Layout, Shape
from ircli.ir.boxes import overlap, volume
from ircli.ir.layout import Axes, Partials
from ircli.ir.mesh import count_shards
from ircli.sharding.axes import canonicalize_axes, is_free, refine_axes

_ADDITIVE = {"sum", "avg"}
_RANKS_TO_ENUMERATE = 64


class Step(NamedTuple):
    """One `mesh.<kind>` op. `received` counts the elements that reach the busiest rank."""

    kind: str
    layout: Layout
    received: float = 0
    over: Axes = ()
    dims: tuple[int, ...] = ()  # for an all-to-all: the one that is cut, then the one that is joined
    reduce: str = ""


Plan = tuple[Step, ...]


def received(plan: Plan) -> float:
    return round(sum(step.received for step in plan), 6)


@cache
def plan_reshard(shape: Shape, source: Layout, target: Layout) -> Plan:
    """The cheapest known plan; among equals, the shortest. It is empty if the layouts mean the same."""
    source, target = canonicalize_axes(source, shape), canonicalize_axes(target, shape)
    source, target = refine_axes(source, target, shape), refine_axes(target, source, shape)
    wanted = dict(target.partial)
    kept = tuple(
        (axis, kind)
        for axis, kind in source.partial
        if wanted.get(axis) == kind or {kind, wanted.get(axis)} == _ADDITIVE
    )
    complete = Layout(target.mesh, target.dims, kept)
    plans = [
        (*steps, *_move(shape, steps[-1].layout if steps else source, complete))
        for steps in _reductions(shape, source, target, kept)
    ]
    best = min(plans, key=lambda plan: (received(plan), sum(step.received > 0 for step in plan), len(plan)))
    return best if complete is target else (*best, Step("defer", target))


def _shard(layout: Layout, shape: Shape) -> int:
    return prod(layout.largest_shard(shape))


def _with_dim(layout: Layout, dim: int, axes: Axes, partial: Partials | None = None) -> Layout:
    dims = (*layout.cuts[:dim], axes, *layout.cuts[dim + 1 :])
    return Layout(layout.mesh, dims, layout.partial if partial is None else partial)


def _reductions(shape: Shape, source: Layout, target: Layout, kept: Partials) -> Iterator[Plan]:
    """The ways to complete the reductions that are not `kept`.

    Each axis that the target cuts by may do its cutting early: a free one by a slice, a pending one by a
    reduce-scatter. A pending axis that the target does not cut by may still scatter, if an exchange follows.
    """
    pending = {axis: kind for axis, kind in source.partial if (axis, kind) not in kept}
    if not pending:
        yield ()
        return
    cuts = {}
    if source.mesh.root is target.mesh.root:
        usable = {axis.name for axis in source.mesh.axes}
        cuts = {
            axis: dim
            for dim, axes in enumerate(target.cuts)
            for axis in axes
            if axis in pending or (axis.name in usable and is_free(axis, source.axes))
        }
    shard = source.largest_shard(shape)
    for axis in pending:
        if shape and axis not in cuts:
            cuts[axis] = max(range(len(shape)), key=lambda dim: (shard[dim] % axis.size == 0, dim > 0, shard[dim]))
    for chosen in product((False, True), repeat=len(cuts)):
        yield _reduce(shape, source, pending, [cut for cut, early in zip(cuts.items(), chosen) if early])


def _reduce(shape: Shape, layout: Layout, pending: dict[Axis, str], early: list[tuple[Axis, int]]) -> Plan:
    steps = []
    for axis, dim in early:
        if axis not in pending:
            layout = _with_dim(layout, dim, (*layout.cuts[dim], axis))
            steps = [Step("slice", layout)]
    groups: dict[tuple[int | None, str], Axes] = {}
    scattered = {axis: dim for axis, dim in early if axis in pending}
    for axis in (*scattered, *(axis for axis in pending if axis not in scattered)):
        key = (scattered.get(axis), pending[axis])
        groups[key] = (*groups.get(key, ()), axis)
    for (along, kind), axes in groups.items():
        n, left = count_shards(axes), tuple(entry for entry in layout.partial if entry[0] not in axes)
        if along is None:
            layout = Layout(layout.mesh, layout.dims, left)
            steps.append(Step("all_reduce", layout, 2 * (n - 1) / n * _shard(layout, shape), axes, (), kind))
        else:
            layout = _with_dim(layout, along, layout.cuts[along] + axes, left)
            steps.append(Step("reduce_scatter", layout, (n - 1) * _shard(layout, shape), axes, (along,), kind))
    return tuple(steps)


@cache
def _move(shape: Shape, source: Layout, target: Layout) -> Plan:
    """Between layouts that have the same reductions pending."""
    if source is target:
        return ()
    named = _named_collectives(shape, source, target) if source.mesh is target.mesh else None
    return named or (Step("exchange", target, _most_lacking(shape, source, target)),)


def _named_collectives(shape: Shape, source: Layout, target: Layout) -> Plan | None:
    """A slice, at most one all-to-all and some all-gathers, each on other dimensions: that is at the floor."""
    leaving, coming = {}, {}
    for dim, (old, new) in enumerate(zip(source.cuts, target.cuts)):
        if len(old) > len(new) and old[: len(new)] == new:
            leaving[dim] = old[len(new) :]
        elif len(new) > len(old) and new[: len(old)] == old:
            coming[dim] = new[len(old) :]
        elif old != new:
            return None
    steps, layout, moved = [], source, []
    for dim, axes in coming.items():
        if all(is_free(axis, source.axes) for axis in axes):
            layout = _with_dim(layout, dim, target.cuts[dim])
            steps = [Step("slice", layout)]
        else:
            moved.append(dim)
    for dim in moved:
        axes = coming[dim]
        origin = next((other for other in leaving if leaving[other] == axes), None)
        if origin is None or len(moved) > 1:
            return None
        if shape[dim] % count_shards(target.cuts[dim]) or shape[origin] % count_shards(source.cuts[origin]):
            return None
        del leaving[origin]
        layout = _with_dim(_with_dim(layout, origin, target.cuts[origin]), dim, target.cuts[dim])
        steps.append(
            Step("all_to_all", layout, _shard(layout, shape) * (1 - 1 / count_shards(axes)), axes, (dim, origin))
        )
    for dim, axes in leaving.items():
        layout = _with_dim(layout, dim, target.cuts[dim])
        steps.append(Step("all_gather", layout, _shard(layout, shape) * (1 - 1 / count_shards(axes)), axes, (dim,)))
    return tuple(steps)


def _most_lacking(shape: Shape, source: Layout, target: Layout) -> int:
    """The most that a rank lacks. Among very many ranks, some rank is taken to hold none of its new shard."""
    ranks = target.mesh.ranks
    if source.mesh is target.mesh:
        names = {axis.name for axis in source.axes + target.axes}
        ranks = target.mesh.group([axis for axis in target.mesh.axes if axis.name in names], ranks[0])
    if len(ranks) > _RANKS_TO_ENUMERATE:
        return _shard(target, shape)

    def lacking(rank: int) -> int:
        wanted = target.box(shape, rank)
        held = overlap(wanted, source.box(shape, rank)) if rank in source.mesh else None
        return volume(wanted) - (0 if held is None else volume(held))

    return max(map(lacking, ranks))
