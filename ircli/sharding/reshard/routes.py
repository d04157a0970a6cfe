"""Serving all the layouts in which one value is read, each from the cheapest copy at hand."""

from collections import defaultdict
from functools import cache
from math import prod
from typing import NamedTuple

from ircli.ir import Layout, Mesh, Shape, TensorType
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
    alike: dict[object, Layout] = {}  # the first of the copies that differ only in their stage
    on_mesh: defaultdict[Mesh, list[Layout]] = defaultdict(list)
    for need in sorted(needs, key=turn):
        if need is not held and need not in sources:
            copies = (held, *alike.values(), *on_mesh[need.mesh])
            costs = {source: _count_received(shape, source, need) for source in copies}
            sources[need] = min(costs, key=costs.__getitem__)
            elements += costs[sources[need]]
            alike.setdefault((need.mesh.root, need.mesh.axes, need.dims, need.partial), need)
            on_mesh[need.mesh].append(need)
    return Route(sources, round(elements * WIDTH[concrete(tensor.dtype)], 6))


@cache
def _count_received(shape: Shape, source: Layout, target: Layout) -> float:
    return received_elements(plan_reshard(shape, source, target))
