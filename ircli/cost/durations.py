"""How long the ops of a rank take on a cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial

from ircli.analysis.aliasing import find_overwriting, nbytes, viewed_operands
from ircli.analysis.functions import Functions
from ircli.analysis.trip_counts import TripCounts
from ircli.comm.matching import communicator
from ircli.comm.received_bytes import received_bytes
from ircli.cost.cluster import Cluster
from ircli.cost.flops import flops_of, is_attention, product_dtype
from ircli.cost.fusion import Fused, fuse
from ircli.cost.timeline import Timeline, peers
from ircli.ir import Block, Op, Program
from ircli.ir.signatures import signature_of
from ircli.ops.attention import causal_share
from ircli.ops.collectives import is_asynchronous, wait
from ircli.ops.indexing import update_slice
from ircli.ops.scheduling import call, function
from ircli.ops.shape import concat


class Durations:
    """The seconds of the ops of one rank program. Programs may share `calls`, to time like functions once."""

    def __init__(self, program: Program, cluster: Cluster, calls: dict[Hashable, float] | None = None) -> None:
        self.rank = program.rank or 0
        self.cluster = cluster
        self.functions = Functions(program)
        self._trip_counts = cache(lambda: TripCounts(program))
        self._overwriting = cache(lambda: find_overwriting(program))
        self._link = cache(partial(link_rates, cluster))
        self._seconds: dict[Op | str, float] = {}
        self._calls = {} if calls is None else calls
        self._fused: dict[Op, Fused] = {}
        self._unfused = {op.attrs["name"] for op in program.ops if op.kind is function}
        self._fuse(program.body())

    def _fuse(self, block: Block) -> None:
        self._fused |= fuse(block.ops, block.yields, self.functions)
        for op in block.ops:
            for region in () if op.kind is function else op.regions:
                self._fuse(region)

    def enter(self, op: Op) -> Block:
        """The body of a call, whose ops can then be timed."""
        if op.attrs["function"] in self._unfused:
            self._unfused.remove(op.attrs["function"])
            self._fuse(self.functions.body(op))
        return self.functions.body(op)

    def along(self, ops: Sequence[Op]) -> Iterator[float]:
        """Each op's time, with the wait for the host, which launches kernels in order and runs ahead if it can."""
        ahead = 0.0  # of the host
        for op in ops:
            seconds = self.of(op)
            if op.regions or op.kind is call or not seconds:
                yield seconds
                continue
            ahead -= self.cluster.launch if op not in self._fused or self._fused[op].launches else 0
            yield seconds - min(ahead, 0)
            ahead = max(ahead, 0) + (seconds if holds_up(op) else 0)

    def of(self, op: Op) -> float:
        key = op.attrs["function"] if op.kind is call else op
        if key not in self._seconds:
            self._seconds[key] = self._time(op)
        return self._seconds[key]

    def _time(self, op: Op) -> float:
        """A branch takes as long as its slower side, and a loop of unknown length runs once."""
        if op.kind is call:
            return self._call(op)
        if op.kind is function:
            return 0
        if op.regions:
            trips = self._trip_counts().of(op) if op.loops else 1
            return max(map(self._alone, op.regions)) * (1 if trips is None else trips)
        return self._communication(op) if op.kind.communicates else self._computation(op)

    def _call(self, op: Op) -> float:
        streams: dict[Hashable, int] = {}

        def describe(inner: Op) -> Hashable:
            if not inner.kind.communicates:
                overwrites = inner.kind in (concat, update_slice) and inner.results[0] in self._overwriting()
                return inner.signature or signature_of(inner), overwrites
            if not (inner.kind.is_collective or inner.kind is wait):
                return inner
            stream = None if inner.kind is wait else streams.setdefault(communicator(inner), len(streams))
            return inner.kind, is_asynchronous(inner), stream, self._communication(inner), nbytes(*inner.results)

        if (key := self.functions.structure(op, describe)) not in self._calls:
            self._calls[key] = self._alone(self.enter(op))
        return self._calls[key]

    def _computation(self, op: Op) -> float:
        """Its flops or its reading and writing of memory, whichever takes longer."""
        cluster = self.cluster
        moving = self._moved_bytes(op) / (cluster.memory_bandwidth * cluster.efficiency.memory)
        if not flops_of(op):
            return moving
        peak = cluster.flops_in(product_dtype(op))
        if is_attention(op):
            return max(moving, flops_of(op) * causal_share(op) / (peak * cluster.efficiency.attention))
        # For m, n and k this is 2mnk (1 + ramp/m + ramp/n + ramp/k).
        elements = sum(tensor.size for value in op.operands[:2] + op.results for tensor in value.type.tensors)
        return max(moving, (flops_of(op) + 2 * cluster.ramp * elements) / (peak * cluster.efficiency.products))

    def _moved_bytes(self, op: Op) -> int:
        if op.kind is concat and op.results[0] in self._overwriting():
            return 0
        if op in self._fused:
            return self._fused[op].nbytes
        if viewed_operands(op) or op.kind.accepts_stacks:
            return 0
        if op.kind is update_slice and op.results[0] in self._overwriting():
            return 2 * nbytes(op.operands[1])
        written = nbytes(*op.results)
        return written + sum(min(nbytes(x), written) if op.kind.looks_up else nbytes(x) for x in op.operands)

    def _communication(self, op: Op) -> float:
        if not (arriving := received_bytes(op, self.rank)):
            return 0
        is_ring = op.kind.movement is not None and op.kind.movement.is_ring
        latency, bandwidth = self._link(op.attrs.get("group") or (self.rank, *peers(op)[1]), is_ring)
        return latency + float(arriving) / bandwidth

    def _alone(self, block: Block) -> float:
        """Inside a call or a region, all partners are taken to keep step with this rank."""
        timeline = Timeline(lambda rank: self.rank)
        timeline.add(self.rank, block.ops, self.along(block.ops), self.functions)
        step = timeline.run()
        assert step is not None, "one rank alone waits for nobody"
        return step.length


def link_rates(cluster: Cluster, ranks: tuple[int, ...], is_ring: bool) -> tuple[float, float]:
    """The latency and the bandwidth. A ring through several nodes uses the adapters of its members in a node."""
    members = len(set(ranks))
    inside, between = cluster.inside, cluster.between
    bandwidth = min(inside.bandwidth, cluster.peer_bandwidth * max(members - 1, 1)) * inside.efficiency
    per_node = Counter(rank // cluster.devices_per_node for rank in set(ranks))
    link = inside if len(per_node) == 1 else between
    if link is between:
        local = min(per_node.values()) if is_ring else 1
        adapters = min(local, cluster.adapters) * (1 if local == cluster.devices_per_node else cluster.cross_rail)
        one = between.bandwidth * between.efficiency
        bandwidth = max(one, min(one * adapters, inside.bandwidth * inside.efficiency))
    return link.latency + link.step_latency * (members - 1 if is_ring else 1), bandwidth


def holds_up(op: Op) -> bool:
    """Transfers and asynchronous collectives run beside their rank."""
    return not op.kind.communicates or (op.kind.is_collective and not is_asynchronous(op))
