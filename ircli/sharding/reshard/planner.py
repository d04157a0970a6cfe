"""The reshard planner: the steps from any layout to any other, with the bytes that they move.

Without a partial reduction a rank receives exactly what it lacks. With one, the data is made as small as it
gets before it is reduced.
"""

from collections.abc import Iterator
from functools import cache
from itertools import compress, product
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
    dims: tuple[int, ...] = ()  # for an all-to-all: the one that is split, then the one that is joined
    reduce: str = ""


Plan = tuple[Step, ...]


def received_elements(plan: Plan) -> float:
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
        (*steps, *_plan_move(shape, steps[-1].layout if steps else source, complete))
        for steps in _reduction_plans(shape, source, target, kept)
    ]
    best = min(plans, key=lambda plan: (received_elements(plan), sum(step.received > 0 for step in plan), len(plan)))
    return best if complete is target else (*best, Step("defer", target))


def _shard_size(layout: Layout, shape: Shape) -> int:
    return prod(layout.largest_shard(shape))


def _from_others(layout: Layout, shape: Shape, axes: Axes) -> float:
    """The elements of a shard that come from other ranks, if all along `axes` give equal parts."""
    return _shard_size(layout, shape) * (1 - 1 / count_shards(axes))


def _with_dim(layout: Layout, dim: int, axes: Axes, partial: Partials | None = None) -> Layout:
    dims = (*layout.dim_axes[:dim], axes, *layout.dim_axes[dim + 1 :])
    return Layout(layout.mesh, dims, layout.partial if partial is None else partial)


def _reduction_plans(shape: Shape, source: Layout, target: Layout, kept: Partials) -> Iterator[Plan]:
    """The ways to complete the reductions that are not `kept`.

    Each axis that shards the target may do so early: a free one by a slice, a partial one by a reduce-scatter.
    A partial axis that does not shard the target may still scatter, if an exchange follows.
    """
    partial = {axis: kind for axis, kind in source.partial if (axis, kind) not in kept}
    if not partial:
        yield ()
        return
    dim_of = {}
    if source.mesh.root is target.mesh.root:
        usable = {axis.name for axis in source.mesh.axes}
        dim_of = {
            axis: dim
            for dim, axes in enumerate(target.dim_axes)
            for axis in axes
            if axis in partial or (axis.name in usable and is_free(axis, source.axes))
        }
    shard = source.largest_shard(shape)
    for axis in partial:
        if shape and axis not in dim_of:
            dim_of[axis] = max(range(len(shape)), key=lambda dim: (shard[dim] % axis.size == 0, dim > 0, shard[dim]))
    for chosen in product((False, True), repeat=len(dim_of)):
        yield _plan_reduction(shape, source, partial, list(compress(dim_of.items(), chosen)))


def _plan_reduction(shape: Shape, layout: Layout, partial: dict[Axis, str], early: list[tuple[Axis, int]]) -> Plan:
    steps = []
    for axis, dim in early:
        if axis not in partial:
            layout = _with_dim(layout, dim, (*layout.dim_axes[dim], axis))
            steps = [Step("slice", layout)]
    groups: dict[tuple[int | None, str], Axes] = {}
    scattered = {axis: dim for axis, dim in early if axis in partial}
    for axis in (*scattered, *(axis for axis in partial if axis not in scattered)):
        key = (scattered.get(axis), partial[axis])
        groups[key] = (*groups.get(key, ()), axis)
    for (along, kind), axes in groups.items():
        n, left = count_shards(axes), tuple(entry for entry in layout.partial if entry[0] not in axes)
        if along is None:
            layout = Layout(layout.mesh, layout.dims, left)
            steps.append(Step("all_reduce", layout, 2 * (n - 1) / n * _shard_size(layout, shape), axes, (), kind))
        else:
            layout = _with_dim(layout, along, layout.dim_axes[along] + axes, left)
            steps.append(Step("reduce_scatter", layout, (n - 1) * _shard_size(layout, shape), axes, (along,), kind))
    return tuple(steps)


@cache
def _plan_move(shape: Shape, source: Layout, target: Layout) -> Plan:
    """Between layouts that are partial over the same axes."""
    if source is target:
        return ()
    named = _named_collectives(shape, source, target) if source.mesh is target.mesh else None
    return named or (Step("exchange", target, _most_lacking(shape, source, target)),)


def _named_collectives(shape: Shape, source: Layout, target: Layout) -> Plan | None:
    """A slice, at most one all-to-all and some all-gathers, each on other dimensions: that is at the floor."""
    leaving, coming = {}, {}
    for dim, (old, new) in enumerate(zip(source.dim_axes, target.dim_axes)):
        if len(old) > len(new) and old[: len(new)] == new:
            leaving[dim] = old[len(new) :]
        elif len(new) > len(old) and new[: len(old)] == old:
            coming[dim] = new[len(old) :]
        elif old != new:
            return None
    steps, layout, moved = [], source, []
    for dim, axes in coming.items():
        if all(is_free(axis, source.axes) for axis in axes):
            layout = _with_dim(layout, dim, target.dim_axes[dim])
            steps = [Step("slice", layout)]
        else:
            moved.append(dim)
    for dim in moved:
        axes = coming[dim]
        origin = next((other for other in leaving if leaving[other] == axes), None)
        if origin is None or len(moved) > 1:
            return None
        if shape[dim] % count_shards(target.dim_axes[dim]) or shape[origin] % count_shards(source.dim_axes[origin]):
            return None
        del leaving[origin]
        layout = _with_dim(_with_dim(layout, origin, target.dim_axes[origin]), dim, target.dim_axes[dim])
        steps.append(Step("all_to_all", layout, _from_others(layout, shape, axes), axes, (dim, origin)))
    for dim, axes in leaving.items():
        layout = _with_dim(layout, dim, target.dim_axes[dim])
        steps.append(Step("all_gather", layout, _from_others(layout, shape, axes), axes, (dim,)))
    return tuple(steps)


def _most_lacking(shape: Shape, source: Layout, target: Layout) -> int:
    """The most that a rank lacks. Among very many ranks, some rank is taken to hold none of its new shard."""
    ranks = target.mesh.ranks
    if source.mesh is target.mesh:
        names = {axis.name for axis in source.axes + target.axes}
        ranks = target.mesh.group([axis for axis in target.mesh.axes if axis.name in names], ranks[0])
    if len(ranks) > _RANKS_TO_ENUMERATE:
        return _shard_size(target, shape)

    def count_lacking(rank: int) -> int:
        wanted = target.box(shape, rank)
        held = overlap(wanted, source.box(shape, rank)) if rank in source.mesh else None
        return volume(wanted) - (0 if held is None else volume(held))

    return max(map(count_lacking, ranks))
