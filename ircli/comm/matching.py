"""The strict communication model, apart from what travels: the simulator sends arrays through it, and the
verifier symbols.

A rank runs its ops in order. A collective waits for its whole group, and a send for its receive. Messages
between two ranks pair up in order, and the transfers of one op proceed together. An asynchronous op runs beside
its rank, after those that the rank put on the same communicator before. Which ops meet never depends on timing,
so one schedule that finishes shows that all do.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from ircli.comm.async_ops import Finish, Start
from ircli.comm.deadlock import find_deadlock
from ircli.comm.mismatches import check_collective, check_message
from ircli.comm.posted import PostedOp
from ircli.ir import Box, Op, Shape, Transfer, Value
from ircli.ops.collectives import is_asynchronous, partners, transfers
from ircli.support.errors import RankFault

T = TypeVar("T")

# A rank at work. It yields an op that communicates with its operands, and is sent the results.
Run = Generator[tuple[Op, list[T]], list[T], list[T]]


class Message(NamedTuple, Generic[T]):
    """The box `source` of the sender's tensor of `shape`, bound for the box `target` of the receiver's result."""

    sender: int
    tensor: T
    shape: Shape
    source: Box
    target: Box


class Transport(Protocol[T]):
    """Gives the results of ops that have met."""

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[T]]) -> list[list[T]]:
        """The results of each member. All three are in group order."""

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[T]]) -> T:
        """One result of the op, from the messages that fill it."""


def communicator(rank: int, op: Op) -> Hashable:
    # The order is left out, so that members who disagree on it meet and are told so.
    group = op.attrs.get("group")
    return frozenset(group or [rank, *partners(op)]), op.attrs["comm"], group is None


class _Work(Generic[T]):
    """The work handle of a posted op. It is done once it has `results`."""

    __slots__ = ("ahead", "behind", "inbox", "operands", "post", "results", "unmatched")

    def __init__(self, post: PostedOp, operands: list[T]) -> None:
        self.post = post
        self.operands = operands
        self.results: list[T] | None = None
        self.inbox: list[list[Message[T]]] = [[] for _ in post.op.results]
        self.unmatched: Counter[int] = Counter()  # transfers, by peer
        self.ahead: _Work[T] | None = None  # on its stream, and not done
        self.behind: _Work[T] | None = None


_Link = tuple[int, int, int | None]  # sender, receiver and comm


class Network(Generic[T]):
    """Runs ranks together. One that yields an op with regions stays `waiting` until the caller resumes it."""

    def __init__(self, runs: Mapping[int, Run[T]], transport: Transport[T]) -> None:
        self.waiting: dict[int, PostedOp] = {}
        self.finished: dict[int, list[T]] = {}
        self._runs = runs
        self._transport = transport
        self._ready: deque[tuple[int, list[T] | None]] = deque((rank, None) for rank in runs)
        self._blocking: dict[int, _Work[T]] = {}
        self._started: dict[PostedOp, _Work[T]] = {}
        self._last_on_stream: dict[tuple[int, Hashable], _Work[T]] = {}
        self._arrived: defaultdict[Hashable, dict[int, deque[_Work[T]]]] = defaultdict(dict)
        self._sends: defaultdict[_Link, deque[tuple[_Work[T], Transfer]]] = defaultdict(deque)
        self._recvs: defaultdict[_Link, deque[tuple[_Work[T], Transfer]]] = defaultdict(deque)
        self._woken: deque[_Link] = deque()

    def advance(self) -> None:
        """Runs until no rank can move. Raises RankFault if ops meet that do not match."""
        while self._ready:
            rank, results = self._ready.popleft()
            run = self._runs[rank]
            try:
                op, operands = next(run) if results is None else run.send(results)
            except StopIteration as stop:
                self.finished[rank] = stop.value
                continue
            if op.regions:
                self.waiting[rank] = PostedOp(rank, op)
            elif isinstance(op, Start):
                post = PostedOp(rank, op.op)
                self._started[post] = self._launch(post, operands)
                self._ready.append((rank, []))
            elif isinstance(op, Finish):
                self._block(self._started.pop(PostedOp(rank, op.op)))
            else:
                self._block(self._launch(PostedOp(rank, op), operands))

    def resume(self, rank: int, results: list[T]) -> None:
        del self.waiting[rank]
        self._ready.append((rank, results))

    def _list_awaited(self, rank: int) -> list[int]:
        """The ranks that a rank in a communication op still waits for."""
        work = self._blocking[rank]
        while work.ahead:
            work = work.ahead
        op = work.post.op
        if not op.kind.is_collective:
            return list(work.unmatched)
        arrived = self._arrived[communicator(rank, op)]
        return [member for member in op.attrs["group"] if member not in arrived]

    def standstill(self) -> RankFault | None:
        """Why the ranks that wait in communication ops can never go on, if that is certain."""
        posts = {rank: self.waiting[rank] for rank in sorted(self._blocking)}
        return find_deadlock(posts, {rank: self._list_awaited(rank) for rank in posts}, self.finished)

    def _block(self, work: _Work[T]) -> None:
        rank = work.post.rank
        if work.results is None:
            self.waiting[rank], self._blocking[rank] = work.post, work
        else:
            self._ready.append((rank, work.results))

    def _complete(self, work: _Work[T], results: list[T]) -> None:
        rank = work.post.rank
        work.results, work.operands, work.inbox = results, [], []
        if self._blocking.get(rank) is work:
            del self._blocking[rank]
            self.resume(rank, results)
        if work.behind:
            work.behind.ahead = None
            self._wake_links(work.behind)

    def _launch(self, post: PostedOp, operands: list[T]) -> _Work[T]:
        work = _Work(post, operands)
        if post.op.kind.is_collective:
            self._join(work)
        else:
            self._post_transfers(work)
        return work

    def _join(self, work: _Work[T]) -> None:
        """The members' collectives on one communicator meet in order, which also keeps its stream in order."""
        rank, op = work.post
        arrived = self._arrived[communicator(rank, op)]
        arrived.setdefault(rank, deque()).append(work)
        if len(arrived) < len(op.attrs["group"]):
            return
        works = [arrived[member].popleft() for member in op.attrs["group"]]
        for member in [member for member, queue in arrived.items() if not queue]:
            del arrived[member]
        posts = [met.post for met in works]
        check_collective(posts)
        results = self._transport.collective(posts, [met.operands for met in works])
        for met, own in zip(works, results, strict=True):
            self._complete(met, own)

    def _post_transfers(self, work: _Work[T]) -> None:
        rank, op = work.post
        sends, recvs = transfers(op)
        if not sends and not recvs:
            return self._deliver(work)
        if is_asynchronous(op):
            stream = rank, communicator(rank, op)
            last, self._last_on_stream[stream] = self._last_on_stream.get(stream), work
            if last and last.results is None:
                work.ahead, last.behind = last, work
        work.unmatched.update(transfer.peer for transfer in (*sends, *recvs))
        for transfer in sends:
            self._sends[rank, transfer.peer, op.attrs["comm"]].append((work, transfer))
        for transfer in recvs:
            self._recvs[transfer.peer, rank, op.attrs["comm"]].append((work, transfer))
        self._wake_links(work)
        while self._woken:
            self._match(self._woken.popleft())

    def _wake_links(self, work: _Work[T]) -> None:
        """Notes the links on which the work may now find its other halves."""
        rank, comm = work.post.rank, work.post.op.attrs["comm"]
        for peer in work.unmatched:
            self._woken += (rank, peer, comm), (peer, rank, comm)

    def _match(self, link: _Link) -> None:
        sends, recvs = self._sends[link], self._recvs[link]
        while sends and recvs and not sends[0][0].ahead and not recvs[0][0].ahead:
            (sender, sent), (receiver, wanted) = sends.popleft(), recvs.popleft()
            check_message(sender.post, sent, receiver.post, wanted)
            tensor, shape = sender.operands[sent.tensor], sender.post.op.operands[sent.tensor].shape
            receiver.inbox[wanted.tensor].append(Message(sender.post.rank, tensor, shape, sent.box, wanted.box))
            for work, peer in ((sender, sent.peer), (receiver, wanted.peer)):
                work.unmatched[peer] -= 1
                if not work.unmatched[peer]:
                    del work.unmatched[peer]
                if not work.unmatched:
                    self._deliver(work)

    def _deliver(self, work: _Work[T]) -> None:
        filled = zip(work.post.op.results, work.inbox)
        self._complete(work, [self._transport.assemble(work.post, result, messages) for result, messages in filled])
