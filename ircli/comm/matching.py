"""The communication model, apart from what travels: the simulator sends arrays through it, and the
verifier symbols.

A rank issues its ops in order, and all of them, asynchronous or not, run in that order on its one stream. Only gloo's
run apart. A collective waits for its whole group, and a send for its receive. Messages between two ranks pair up in
order, and the transfers of one op proceed together. Which ops meet never depends on timing, so one schedule that
finishes shows that all do.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Hashable, Mapping, Sequence
from functools import cache
from typing import Generic, NamedTuple, Protocol, TypeVar

from ircli.comm.async_ops import Finish, Start
from ircli.comm.backends import backend_of
from ircli.comm.deadlock import Wait, find_deadlock
from ircli.comm.mismatches import check_collective, check_group_name, check_message
from ircli.comm.posted import PostedOp
from ircli.ir import Attrs, Box, Op, Shape, Transfer, Value
from ircli.ops.collectives import transfers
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


def communicator(op: Op) -> Hashable:
    return _communicator(op.attrs)


@cache
def _communicator(attrs: Attrs) -> Hashable:
    # A group's order is left out, so that members who disagree on it meet and are told so.
    return frozenset(attrs.get("group", ())), attrs["comm"], attrs["backend"]


class _Work(Generic[T]):
    """The work handle of a posted op. It is done once it has `results`."""

    __slots__ = ("inbox", "operands", "post", "results", "unmatched")

    def __init__(self, post: PostedOp, operands: list[T]) -> None:
        self.post = post
        self.operands = operands
        self.results: list[T] | None = None
        self.inbox: list[list[Message[T]]] = [[] for _ in post.op.results]
        self.unmatched: Counter[int] = Counter()  # transfers, by peer


_Link = tuple[int, int, Hashable]  # sender, receiver and communicator


class Network(Generic[T]):
    """Runs ranks together. One that yields an op with regions stays `waiting` until the caller resumes it.

    With `same_shapes`, ops that meet need equal shapes even on a backend that only counts elements.
    """

    def __init__(self, runs: Mapping[int, Run[T]], transport: Transport[T], same_shapes: bool = False) -> None:
        self.waiting: dict[int, PostedOp] = {}
        self.finished: dict[int, list[T]] = {}
        self._runs = runs
        self._transport = transport
        self._same_shapes = same_shapes
        self._ready: deque[tuple[int, list[T] | None]] = deque((rank, None) for rank in runs)
        self._blocking: dict[int, _Work[T]] = {}
        self._started: dict[PostedOp, _Work[T]] = {}
        self._streams: dict[int, deque[_Work[T]]] = {rank: deque() for rank in runs}  # only the first is under way
        self._to_launch: deque[_Work[T]] = deque()
        self._arrived: defaultdict[Hashable, dict[int, deque[_Work[T]]]] = defaultdict(dict)
        self._sends: defaultdict[_Link, deque[tuple[_Work[T], Transfer]]] = defaultdict(deque)
        self._recvs: defaultdict[_Link, deque[tuple[_Work[T], Transfer]]] = defaultdict(deque)
        self._connected: dict[Hashable, PostedOp] = {}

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
                self._started[post] = self._issue(post, operands)
                self._ready.append((rank, []))
            elif isinstance(op, Finish):
                self._block(self._started.pop(PostedOp(rank, op.op)))
            else:
                self._block(self._issue(PostedOp(rank, op), operands))

    def resume(self, rank: int, results: list[T]) -> None:
        del self.waiting[rank]
        self._ready.append((rank, results))

    def standstill(self) -> RankFault | None:
        """Why the ranks that wait in communication ops can never go on, if that is certain."""
        return find_deadlock({rank: self._describe_wait(rank) for rank in sorted(self._blocking)}, self.finished)

    def _describe_wait(self, rank: int) -> Wait:
        work, stream = self._blocking[rank], list(self._streams[rank])
        work, *queued = stream if work in stream else [work]
        op = work.post.op
        if op.kind.is_collective:
            peers = [member for member in op.attrs["group"] if member not in self._arrived[communicator(op)]]
        else:
            peers = list(work.unmatched)
        return Wait(work.post, peers, [each.post for each in queued])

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
        stream = self._streams[rank]
        if stream and stream[0] is work:
            stream.popleft()
            if stream:
                self._to_launch.append(stream[0])

    def _issue(self, post: PostedOp, operands: list[T]) -> _Work[T]:
        work, stream = _Work(post, operands), self._streams[post.rank]
        if backend_of(post.op).has_stream:
            stream.append(work)
            if len(stream) > 1:
                return work
        self._to_launch.append(work)
        while self._to_launch:
            launched = self._to_launch.popleft()
            if launched.post.op.kind.is_collective:
                self._join(launched)
            else:
                self._post_transfers(launched)
        return work

    def _join(self, work: _Work[T]) -> None:
        """The members' collectives on one communicator meet in order."""
        rank, op = work.post
        check_group_name(work.post, self._connected)
        arrived = self._arrived[communicator(op)]
        arrived.setdefault(rank, deque()).append(work)
        if len(arrived) < len(op.attrs["group"]):
            return
        works = [arrived[member].popleft() for member in op.attrs["group"]]
        for member in [member for member, queue in arrived.items() if not queue]:
            del arrived[member]
        posts = [met.post for met in works]
        check_collective(posts, self._same_shapes)
        results = self._transport.collective(posts, [met.operands for met in works])
        for met, own in zip(works, results, strict=True):
            self._complete(met, own)

    def _post_transfers(self, work: _Work[T]) -> None:
        rank, op = work.post
        sends, recvs = transfers(op)
        if not sends and not recvs:
            return self._deliver(work)
        work.unmatched.update(transfer.peer for transfer in (*sends, *recvs))
        comm, peers = communicator(op), list(work.unmatched)
        for transfer in sends:
            self._sends[rank, transfer.peer, comm].append((work, transfer))
        for transfer in recvs:
            self._recvs[transfer.peer, rank, comm].append((work, transfer))
        for peer in peers:
            self._match((rank, peer, comm))
            self._match((peer, rank, comm))

    def _match(self, link: _Link) -> None:
        sends, recvs = self._sends[link], self._recvs[link]
        while sends and recvs:
            (sender, sent), (receiver, wanted) = sends.popleft(), recvs.popleft()
            check_message(sender.post, sent, receiver.post, wanted, self._same_shapes)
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
