"""Who sends which box to whom in an exchange."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from itertools import product
from typing import NamedTuple

from ircli.ir import Layout, Mesh, Shape, Transfer
from ircli.ir.boxes import Span, relative_box
from ircli.ir.layout import Axes
from ircli.ir.mesh import positions_along
from ircli.sharding.axes import shard_spans


class Transfers(NamedTuple):
    """Per rank, the boxes of its old shard that it sends, and those of its new shard that it receives."""

    sends: dict[int, list[Transfer]]
    recvs: dict[int, list[Transfer]]


@cache
def plan_transfers(shape: Shape, source: Layout, target: Layout) -> Transfers:
    """Each rank takes what it holds from itself, and the rest from the replica that is nearest in the mesh.

    That spreads the senders over the replicas. The terms of a partial reduction are kept apart.
    """
    sends, recvs = defaultdict(list), defaultdict(list)
    senders = source.mesh
    for index, (rank, position) in enumerate(target.mesh.positions.items()):
        near = _nearest_sender(senders, target.mesh, rank, index)
        corner = near - sum(axis.coordinate(near) * axis.stride for axis in source.axes)
        corner += sum(axis.coordinate(position) * axis.stride for axis, _ in source.partial)
        wanted = target.box(shape, rank)
        for parts in product(*map(_holders, shape, source.dim_axes, wanted)):
            sender = senders.grid[corner + sum(offset for offset, _ in parts)]
            box = tuple(span for _, span in parts)
            sends[sender].append(Transfer(rank, relative_box(box, source.box(shape, sender))))
            recvs[rank].append(Transfer(sender, relative_box(box, wanted)))
    return Transfers(dict(sends), dict(recvs))


def _nearest_sender(senders: Mesh, receivers: Mesh, rank: int, index: int) -> int:
    """The position of the sender that is nearest to receiver number `index`.

    Between slices of one mesh it shares every coordinate that it can. That keeps ranks alike along the other axes.
    """
    if senders.root is not receivers.root:
        return senders.positions[rank if rank in senders else senders.ranks[index % len(senders.ranks)]]
    position = receivers.positions[rank]
    fixed = ((senders.root.axis(name), at) for name, at in senders.at)
    return position + sum((at - axis.coordinate(position)) * axis.stride for axis, at in fixed)


@cache
def _holders(size: int, axes: Axes, wanted: Span) -> list[tuple[int, Span]]:
    """The parts of `wanted` in each shard of a dimension, with the shard's distance from the mesh's corner."""
    shards = zip(positions_along(0, axes), shard_spans(size, axes))
    parts = ((at, (max(start, wanted[0]), min(stop, wanted[1]))) for at, (start, stop) in shards)
    return [(at, (start, stop)) for at, (start, stop) in parts if start < stop]
