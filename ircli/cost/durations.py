"""How long an op takes on a cluster, if it runs at the cluster's full rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache

from ircli.analysis.aliasing import find_overwriting, nbytes, viewed_operands
from ircli.analysis.functions import Functions
from ircli.analysis.trip_counts import TripCounts
from ircli.comm.received_bytes import received_bytes
from ircli.cost.cluster import Cluster, Link
from ircli.cost.flops import flops_of, product_dtype
from ircli.cost.timeline import Timeline, peers
from ircli.ir import Op, Program
from ircli.ops.indexing import update_slice
from ircli.ops.scheduling import call, function


class Durations:
    """The seconds of the ops of one rank program."""

    def __init__(self, program: Program, cluster: Cluster) -> None:
        self.rank = program.rank or 0
        self.cluster = cluster
        self.functions = Functions(program)
        self._trip_counts = cache(lambda: TripCounts(program))
        self._overwriting = cache(lambda: find_overwriting(program))
        self._link = cache(self._slowest_link)
        self._calls: dict[str, float] = {}

    def of(self, op: Op) -> float:
        """A branch takes as long as its slower side, and a loop of unknown length runs once."""
        if op.kind is call:
            if (name := op.attrs["function"]) not in self._calls:
                self._calls[name] = self._alone(self.functions.body(op).ops)
            return self._calls[name]
        if op.kind is function:
            return 0
        if op.regions:
            trips = self._trip_counts().of(op) if op.loops else 1
            return max(self._alone(region.ops) for region in op.regions) * (1 if trips is None else trips)
        return self.communication(op) if op.kind.communicates else self.computation(op)

    def computation(self, op: Op) -> float:
        """Its flops or its reading and writing of memory, whichever takes longer."""
        if viewed_operands(op) or op.kind.accepts_stacks:
            return 0
        if op.kind is update_slice and op.results[0] in self._overwriting():
            return 2 * nbytes(op.operands[1]) / self.cluster.memory_bandwidth
        written = nbytes(*op.results)
        read = sum(min(nbytes(value), written) if op.kind.looks_up else nbytes(value) for value in op.operands)
        flops = flops_of(op)
        computing = flops and flops / self.cluster.flops_in(product_dtype(op))
        return max(computing, (read + written) / self.cluster.memory_bandwidth)

    def communication(self, op: Op) -> float:
        if not (arriving := received_bytes(op, self.rank)):
            return 0
        is_ring = op.kind.movement is not None and op.kind.movement.is_ring
        link = self._link(op.attrs.get("group") or (self.rank, *peers(op)[1]), is_ring)
        return link.latency + float(arriving) / link.bandwidth

    def _slowest_link(self, ranks: tuple[int, ...], ring: bool) -> Link:
        """Rings through several nodes use the adapter of every member in a node."""
        inside, between = self.cluster.inside, self.cluster.between
        per_node = Counter(rank // self.cluster.devices_per_node for rank in set(ranks))
        if len(per_node) == 1:
            return inside
        adapters = min(per_node.values()) if ring else 1
        return between._replace(bandwidth=max(between.bandwidth, min(between.bandwidth * adapters, inside.bandwidth)))

    def _alone(self, ops: Sequence[Op]) -> float:
        """Inside a call or a region, all partners are taken to keep step with this rank."""
        timeline = Timeline(lambda rank: self.rank)
        timeline.add(self.rank, ops, map(self.of, ops), self.functions)
        step = timeline.run()
        assert step is not None, "one rank alone waits for nobody"
        return step.length
