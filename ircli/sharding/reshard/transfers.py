"""Who sends which box to whom in an exchange."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, product

from ircli.ir import Axis, Box, Layout, Mesh, Shape, Transfer
from ircli.ir.boxes import Span, relative_box
from ircli.ir.layout import Axes
from ircli.ir.mesh import positions_along
from ircli.sharding.axes import shard_spans


@cache
def plan_recvs(shape: Shape, source: Layout, target: Layout, rank: int) -> list[Transfer]:
    """The boxes of its new shard that a rank receives.

    It takes what it holds from itself, and the rest from the replica that is nearest in the mesh. That spreads the
    senders over the replicas. The terms of a partial reduction are kept apart.
    """
    if rank not in target.mesh:
        return []
    wanted, corner = target.box(shape, rank), _first_sender(source, target, rank)
    return [
        Transfer(source.mesh.grid[corner + offset], relative_box(box, wanted))
        for offset, box in _shards_within(shape, source, wanted)
    ]


@cache
def plan_sends(shape: Shape, source: Layout, target: Layout, rank: int) -> list[Transfer]:
    """The boxes of its old shard that a rank sends, in the order of the receivers."""
    if rank not in source.mesh:
        return []
    held, position, mesh = source.box(shape, rank), source.mesh.positions[rank], target.mesh
    first = position - _distance(position, chain(*source.dim_axes))
    free = _receivers_axes(source, target)
    corner = _nearest(mesh, position if mesh.root is source.mesh.root else 0)
    corners = positions_along(corner - _distance(corner, free), free)
    starts = {each - _distance(each, chain(*target.dim_axes)) for each in corners}
    parts = sorted((start + offset, box) for start in starts for offset, box in _shards_within(shape, target, held))
    return [
        Transfer(mesh.grid[place], relative_box(box, held))
        for place, box in parts
        if _first_sender(source, target, mesh.grid[place]) == first
    ]


def _receivers_axes(source: Layout, target: Layout) -> Axes:
    """The axes along which the receivers of one box may differ from its sender."""
    if source.mesh.root is not target.mesh.root:
        return target.mesh.axes
    terms = {axis for axis, _ in source.partial if axis in target.mesh.axes}  # each stays at its coordinate
    names = {axis.name for axis in source.axes if axis not in terms}.union(dict(source.mesh.at))
    sharding = set(chain(*target.dim_axes))
    return tuple(axis for axis in target.mesh.axes if axis.name in names and axis not in sharding)


def _first_sender(source: Layout, target: Layout, rank: int) -> int:
    """The position of the sender that holds the first shard of the replica from which `rank` receives.

    Between slices of one mesh it shares every coordinate that it can. That keeps ranks alike along the other axes.
    """
    senders, position = source.mesh, target.mesh.positions[rank]
    if senders.root is target.mesh.root:
        near = _nearest(senders, position)
    elif rank in senders:
        near = senders.positions[rank]
    else:
        near = senders.positions[senders.ranks[target.mesh.index(target.mesh.axes, rank) % len(senders.ranks)]]
    return near - _distance(near, source.axes) + _distance(position, (axis for axis, _ in source.partial))


def _nearest(mesh: Mesh, position: int) -> int:
    """The position in a slice that is nearest to one of its root."""
    fixed = [axis for axis in mesh.all_axes if axis not in mesh.axes]
    return position - _distance(position, fixed) + _distance(next(iter(mesh.positions.values())), fixed)


def _distance(position: int, axes: Iterable[Axis]) -> int:
    return sum([axis.coordinate(position) * axis.stride for axis in axes])


def _shards_within(shape: Shape, layout: Layout, box: Box) -> Iterator[tuple[int, Box]]:
    """The parts of a box in each shard, with the shard's distance from the first."""
    for parts in product(*map(_holders, shape, layout.dim_axes, box)):
        yield sum(offset for offset, _ in parts), tuple([span for _, span in parts])


@cache
def _holders(size: int, axes: Axes, wanted: Span) -> list[tuple[int, Span]]:
    """The parts of `wanted` in each shard of a dimension, with the shard's distance from the mesh's corner."""
    shards = zip(positions_along(0, axes), shard_spans(size, axes))
    parts = ((at, (max(start, wanted[0]), min(stop, wanted[1]))) for at, (start, stop) in shards)
    return [(at, (start, stop)) for at, (start, stop) in parts if start < stop]
