"""Serving all the layouts in which one value is read, each from the cheapest copy at hand."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import NamedTuple

from ircli.ir import Layout, TensorType
from ircli.ir.dtypes import WIDTH, concrete
from ircli.sharding.reshard.planner import plan_reshard, received_elements


class Route(NamedTuple):
    """The layout from which each needed one is made, and the bytes that all of it costs."""

    sources: dict[Layout, Layout]
    nbytes: float


@cache
def route(tensor: TensorType, held: Layout, needs: tuple[Layout, ...]) -> Route:
    """Large shards are made first, since small ones can often be sliced from them.

    A shard that goes to another mesh as it is goes first, so that the rest is gathered there, over its faster links.
    """

    def turn(need: Layout) -> tuple[bool, bool, int]:
        crosses = need.mesh is not held.mesh
        return crosses, crosses and need.dims != held.dims, -prod(need.largest_shard(shape))

    shape, sources, elements = tensor.shape, dict[Layout, Layout](), 0.0
    for need in sorted(needs, key=turn):
        if need is not held and need not in sources:
            costs = {source: received_elements(plan_reshard(shape, source, need)) for source in (held, *sources)}
            sources[need] = min(costs, key=costs.__getitem__)
            elements += costs[sources[need]]
    return Route(sources, round(elements * WIDTH[concrete(tensor.dtype)], 6))
