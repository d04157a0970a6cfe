"""Which ranks' programs to cost, when there are too many to make them all.

The classes are those of `partition --distinct`. Where several of them cost the same, one stands for all.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from ircli.ir import Layout, Mesh, Program, TensorType
from ircli.ir.boxes import extent, volume
from ircli.ir.layout import Axes
from ircli.ir.rank_classes import SMALL_WORLD
from ircli.sharding.local_shards import unequal_terms, uneven_axes
from ircli.sharding.rank_classes import ranks_by_class, steps_in, tensors_of, uniform_axes
from ircli.sharding.reshard.halo import stitched_over
from ircli.sharding.reshard.transfers import plan_transfers

Trait = Callable[[int], Hashable]


class Representatives(NamedTuple):
    """`classes` lists under a rank all that differ from it only in position, itself first.

    `stages` are the coarser classes of ranks that lie in the same meshes. The first of each has its largest shards.
    """

    classes: dict[int, list[int]]
    stages: dict[int, list[int]]

    @staticmethod
    def each(ranks: Iterable[int]) -> Representatives:
        alone = {rank: [rank] for rank in ranks}
        return Representatives(alone, alone)


def choose_representatives(whole: Program, alike: bool) -> Representatives:
    """`whole` is the last program that all ranks share. Meshes that list their ranks need have no symmetry.

    Nor do ranks that the passes may not treat `alike`.
    """
    world = whole.count_ranks()
    if world <= SMALL_WORLD or not alike or whole.named_meshes():
        return Representatives.each(range(world))
    classes = ranks_by_class(whole, uniform_axes(whole))
    meshes: list[Trait] = [mesh.__contains__ for mesh in {layout.mesh for layout in whole.layouts()}]
    costs = [
        *map(_shard_shape, filter(uneven_axes, tensors_of(whole))),
        *starmap(_part_in_exchange, steps_in(whole, "exchange")),
        *starmap(_keeps_true_term, steps_in(whole, "defer")),
        *starmap(_place_along, {(op.mesh, axes) for op in whole.walk() if op.mesh and (axes := stitched_over(op))}),
    ]
    return Representatives(_merged(classes, [*meshes, *costs]), _merged(classes, meshes))


def _merged(classes: Mapping[int, Sequence[int]], traits: Sequence[Trait]) -> dict[int, list[int]]:
    """The classes whose first ranks agree in all traits, as one."""
    alike: dict[Hashable, list[int]] = {}
    for first, ranks in classes.items():
        alike.setdefault(tuple([trait(first) for trait in traits]), []).extend(ranks)
    return {ranks[0]: sorted(ranks) for ranks in alike.values()}


def _layout(tensor: TensorType) -> Layout:
    assert tensor.layout is not None
    return tensor.layout


def _shard_shape(tensor: TensorType) -> Trait:
    layout = _layout(tensor)
    return lambda rank: rank in layout.mesh and extent(layout.box(tensor.shape, rank))


def _place_along(mesh: Mesh, axes: Axes) -> Trait:
    return lambda rank: rank in mesh and mesh.index(axes, rank)


def _keeps_true_term(source: TensorType, target: TensorType) -> Trait:
    mesh, axes = _layout(target).mesh, unequal_terms(source, target)
    return lambda rank: rank in mesh and tuple(not mesh.index([axis], rank) for axis in axes)


def _part_in_exchange(source: TensorType, target: TensorType) -> Trait:
    """Ranks lack different amounts, and of several replicas only some may send."""
    sends, recvs = plan_transfers(source.shape, _layout(source), _layout(target))
    lacking = {rank: sum(volume(part.box) for part in parts if part.peer != rank) for rank, parts in recvs.items()}
    sending = {rank for rank, parts in sends.items() if any(part.peer != rank for part in parts)}
    return lambda rank: (lacking.get(rank, 0), rank in sending)
