"""Which ranks' programs to cost, when there are too many to make them all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ircli.ir import Program
from ircli.sharding.rank_classes import Classes, RankKey, find_asymmetries, group_ranks, join_classes, uniform_axes

_FEW_RANKS = 4  # each is costed


class Representatives(NamedTuple):
    """The ranks of one of the `classes` cost the same.

    `stages` are the coarser classes of ranks that lie in the same meshes. The first of each has its largest shards.
    """

    classes: Classes
    stages: Classes

    @staticmethod
    def each(ranks: Iterable[int]) -> Representatives:
        alone = {rank: [rank] for rank in ranks}
        return Representatives(alone, alone)


def choose_representatives(lowered: Program, alike: bool) -> Representatives:
    """`lowered` is the last program that all ranks share. Unless the passes treat ranks `alike`, each is costed."""
    world = lowered.count_ranks()
    shapes = {tuple(mesh.sizes.values()) for mesh in lowered.named_meshes()}
    if world <= _FEW_RANKS or not alike or len(shapes) > 1:
        return Representatives.each(range(world))
    asymmetries = list(find_asymmetries(lowered))
    classes = group_ranks(lowered, uniform_axes(lowered, asymmetries))
    meshes: list[RankKey] = [mesh.__contains__ for mesh in {layout.mesh for layout in lowered.layouts()}]
    costs = [asymmetry.cost_key for asymmetry in asymmetries if asymmetry.cost_key]
    return Representatives(join_classes(classes, meshes + costs), join_classes(classes, meshes))
