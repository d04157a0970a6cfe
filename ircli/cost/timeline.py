"""When each op of each rank runs, given how long each takes.

A rank does its work in order, and waits only for data that it needs: an op that takes no time never holds it up. A
collective starts when its last member arrives, and after those before it on its communicator. Transfers run beside the
rank, in order on their link, and so do asynchronous collectives. Communicators overlap, as they do on a GPU when ranks
use them in one order. The work of all ranks is one graph, and a step lasts as long as its longest path.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ircli.analysis.functions import Functions
from ircli.comm.matching import communicator
from ircli.ir import Op, Value
from ircli.ops.collectives import is_asynchronous, transfers, wait
from ircli.ops.scheduling import call

StandIn = Callable[[int], int] | None


class Span(NamedTuple):
    start: float
    end: float


class Lane:
    """One rank's part of a step: when each of its ops runs, and for how long they occupy it."""

    def __init__(self, slots: Sequence[_Slot], busy: float) -> None:
        self._slots, self.busy = slots, busy

    @cached_property
    def spans(self) -> list[Span]:
        starts = ((node.start + offset, duration) for node, offset, duration in self._slots)
        return [Span(start, start + duration) for start, duration in starts]


class Step(NamedTuple):
    length: float
    lanes: dict[int, Lane]


class _Node:
    __slots__ = ("after", "duration", "start")

    def __init__(self, duration: float, after: Iterable[_Node]) -> None:
        self.duration = duration
        self.after = set(after)
        self.start: float = 0

    @property
    def end(self) -> float:
        return self.start + self.duration


_Slot = tuple[_Node, float, float]  # where in a node an op occupies its rank: from when, and for how long


class Timeline:
    """`stand_in` gives the rank that is simulated in place of another. Nobody waits for a rank that is not added."""

    def __init__(self, stand_in: StandIn) -> None:
        self.exact = stand_in is None
        self.stand_ins = cache(lambda ranks: frozenset(map(stand_in, ranks) if stand_in else ranks))
        self._nodes: list[_Node] = []
        self._rendezvous: dict[Hashable, _Node] = {}
        self._ranks: dict[int, _Rank] = {}

    def add(self, rank: int, ops: Sequence[Op], durations: Iterable[float], functions: Functions) -> None:
        state = self._ranks[rank] = _Rank(self, rank)
        for op, duration in zip(ops, durations, strict=True):
            state.append(op, duration, functions.reads(op))

    def run(self) -> Step | None:
        """None if the ranks wait for each other in a cycle."""
        try:
            for node in TopologicalSorter({node: node.after for node in self._nodes}).static_order():
                node.start = max([earlier.start + earlier.duration for earlier in node.after], default=0)
        except CycleError:
            return None
        length = max((node.end for node in self._nodes), default=0)
        return Step(length, {rank: Lane(state.slots, state.busy) for rank, state in self._ranks.items()})

    def node(self, duration: float = 0, after: Iterable[_Node] = ()) -> _Node:
        self._nodes.append(_Node(duration, after))
        return self._nodes[-1]

    def rendezvous(self, key: Hashable) -> _Node:
        """The node that several ranks share."""
        if key not in self._rendezvous:
            self._rendezvous[key] = self.node()
        return self._rendezvous[key]


class _Rank:
    """Adds one rank's ops to the graph. Computations between two communication ops share a node, to keep it small."""

    def __init__(self, timeline: Timeline, rank: int) -> None:
        self.timeline = timeline
        self.rank = rank
        self.last = timeline.node()  # the latest that occupies the rank
        self.growing = False  # whether more work may join `last`
        self.passed: set[_Node] = set()  # those that are over when `last` is
        self.producers: dict[Value, _Node] = {}
        self.joins: dict[frozenset[_Node], _Node] = {}
        self.streams: defaultdict[Hashable, list[_Node]] = defaultdict(list)
        self.counts: Counter[Hashable] = Counter()
        self.slots: list[_Slot] = []
        self.busy: float = 0

    def append(self, op: Op, duration: float, reads: Iterable[Value]) -> None:
        needs = {self.producers[value] for value in reads if value in self.producers}
        if op.kind.communicates and op.kind is not wait:
            self.growing = False
            add = self.add_collective if op.kind.is_collective else self.add_transfer
            node = add(op, duration, needs)
        elif not duration:
            node = needs.pop() if len(needs) == 1 else self.join(needs)
        else:
            node = self.add_computation(duration, needs, alone=op.kind is call)
        for value in op.results:
            self.producers[value] = node
        last = self.last
        self.slots.append((last, last.duration - duration, duration) if node is last else (last, last.duration, 0))

    def join(self, needs: set[_Node]) -> _Node:
        if (key := frozenset(needs)) not in self.joins:
            self.joins[key] = self.timeline.node(0, needs)
        if needs <= self.passed:
            self.passed.add(self.joins[key])
        return self.joins[key]

    def add_computation(self, duration: float, needs: set[_Node], alone: bool) -> _Node:
        if alone or not (self.growing and needs <= self.passed):
            self.occupy(self.timeline.node(), needs)
        self.last.duration += duration
        self.busy += duration
        self.growing = not alone
        return self.last

    def occupy(self, node: _Node, needs: set[_Node]) -> None:
        node.after |= {self.last, *needs}
        self.passed |= {node, *needs}
        self.last = node

    def add_collective(self, op: Op, duration: float, needs: set[_Node]) -> _Node:
        node = self.next_rendezvous(op, self.timeline.stand_ins(op.attrs["group"]))
        node.duration = max(node.duration, duration)
        if not duration:
            node.after |= needs
            return node
        self.queue(node, communicator(op))
        if is_asynchronous(op):
            node.after |= {self.last, *needs}
        else:
            self.occupy(node, needs)
            self.busy += duration
        return node

    def add_transfer(self, op: Op, duration: float, needs: set[_Node]) -> _Node:
        """It takes its time at the receiver. A peer that this rank stands for sends when this rank does."""
        receivers, senders = (self.timeline.stand_ins(tuple(side)) for side in peers(op))
        for peer in receivers - {self.rank}:
            self.next_rendezvous(op, (self.rank, peer)).after |= needs
        node = self.timeline.node(duration, needs if self.rank in senders else ())
        for peer in senders - {self.rank}:
            node.after.add(self.next_rendezvous(op, (peer, self.rank)))
            if duration:
                self.queue(node, peer)
        return node

    def next_rendezvous(self, op: Op, ranks: Hashable) -> _Node:
        """Ops pair up in order. Stand-ins need not be each other's partners, so theirs must also share an origin."""
        channel = ranks, op.attrs["comm"], op.attrs["backend"], self.timeline.exact or op.origin
        self.counts[channel] += 1
        return self.timeline.rendezvous((channel, self.counts[channel]))

    def queue(self, node: _Node, stream: Hashable) -> None:
        node.after.update(self.streams[stream])
        self.streams[stream] = [node]


def peers(op: Op) -> tuple[list[int], list[int]]:
    """The ranks to which a transfer sends, and those from which it receives."""
    sends, recvs = transfers(op)
    return [part.peer for part in sends], [part.peer for part in recvs]
