"""Communication between its start and its wait: the ops that stand for it, and the data that really moves."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from ircli.capture.link import Address, Link, Post
from ircli.capture.pytorch.distributed.communicators import Communicator
from ircli.capture.pytorch.fake import forget
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.tensors import type_of
from ircli.capture.pytorch.widening import pack_tensor, store, unpack_tensor, unwatched
from ircli.comm.backends import B1, BACKENDS, Rule
from ircli.ir import Builder, Op, Sym, Value
from ircli.ops.collectives import misuse, wait
from ircli.ops.shape import slice_

TRANSFER = "a transfer"  # the label of every message that is no part of a collective
_COUNTS: Counter[Hashable] = Counter()  # messages, by channel; a group may pass from one thread to the next

Tensors = Sequence[torch.Tensor]


class Outgoing(NamedTuple):
    peer: int
    tensors: Tensors


class Incoming(NamedTuple):
    """A message that must have the dtypes and numbers of elements of `like`."""

    peer: int
    like: Tensors


@dataclass(eq=False)
class Call:
    """One call to c10d. Each of the `results` of its `ops` fills the tensors beside it, one after the other.

    Both ends of a message must give the same `label`. `deliver` takes the tensors of each incoming message, flat, and
    writes the results; without it they are copied to the tensors that they are like.
    """

    ops: list[Op]
    communicator: Communicator
    label: str
    outgoing: Sequence[Outgoing]
    incoming: Sequence[Incoming]
    results: Sequence[tuple[Sym, Tensors]]
    deliver: Callable[[list[list[torch.Tensor]]], None] | None = None
    factor: float | None = None  # by which the sender multiplies
    addresses: list[Address] = field(default_factory=list)
    number: int = 0  # among its thread's calls

    @property
    def sent(self) -> Iterator[torch.Tensor]:
        for tensors in {id(tensors): tensors for _, tensors in self.outgoing}.values():
            yield from tensors

    def __str__(self) -> str:
        op = self.ops[-1]
        peers = sorted({message.peer for side in (self.outgoing, self.incoming) for message in side})
        whom = f"over {list(op.attrs['group'])}" if op.kind.is_collective else f"with {peers}"
        return f"{op.kind.name} {whom} ({op.location})"


def _sizes(tensors: Tensors) -> list[tuple[str, int]]:
    return [(type_.dtype, type_.size) for type_ in map(type_of, tensors)]


def fill(tensor: torch.Tensor, elements: torch.Tensor) -> None:
    """Writes as a backend does: unseen by autograd."""
    tensor = tensor.data.view(-1)[: len(elements)] if len(elements) < tensor.numel() else tensor.data
    store(tensor, elements.view(tensor.shape))


class Stop(Protocol):
    def __call__(self, stuck: str | None, is_cut: bool = False) -> NoReturn: ...


class Transport:
    """The calls of one thread. `stop` ends the rank.

    Once the script `is_past_last_step`, its peers may have stopped. It then goes on only as far as they do, with
    collectives that block, so that all ranks are cut at one place.
    """

    def __init__(
        self,
        builder: Builder,
        memory: Memory,
        link: Link,
        moves_data: bool,
        stop: Stop,
        is_past_last_step: Callable[[], bool],
    ) -> None:
        self.builder, self.memory, self.rank = builder, memory, link.rank
        self.in_flight: dict[Call, None] = {}
        self.calls = 0
        self.on_start: Callable[[Call], None] = lambda call: None
        self._link = link if moves_data else None
        self._stop, self._is_past_last_step = stop, is_past_last_step
        self._last_heard: Counter[int] = Counter()  # by peer, the number of the latest call that has waited for it
        self._dropped: list[Op] = []

    def list_ops(self) -> list[Op]:
        return [*self.builder.ops, *self._dropped]

    def note_misuse(self, rule: Rule, how: str, hangs: bool = False) -> None:
        self.builder.emit(misuse, [], {"rule": rule.name, "how": how})
        if hangs:
            self._stop(f"hangs at {self.builder.origin.location}: {how}")

    def note_dropped(self, call: Call, rule: Rule) -> None:
        """A later call that has met the peer is taken to show that it had posted its half."""
        peers = [peer for peer, _ in (*call.outgoing, *call.incoming)]
        if call in self.in_flight and any(self._last_heard[peer] < call.number for peer in peers):
            how = f"the handle of a {call.ops[-1].kind.name} is dropped without a wait"
            self._dropped.append(
                Op(misuse, (), (), misuse.bind({"rule": rule.name, "how": how}, 0), call.ops[-1].origin)
            )

    def allow_transfer(self) -> None:
        if self._is_past_last_step():
            self._stop(None, is_cut=True)

    def queue_behind(self, communicator: Communicator, tensors: Tensors) -> None:
        """On a stream, a call may use the buffers of those before it. They are done when it starts."""
        earlier = [call for call in self.in_flight if call.communicator == communicator]
        if earlier and communicator.backend == "nccl" and any(map(self.memory.is_in_use, tensors)):
            self.finish(earlier[-1])

    def start(self, call: Call) -> Call:
        self.calls += 1
        self.on_start(call)
        call.number, self.in_flight[call] = self.calls, None
        if call.label == TRANSFER:
            self._lend(call)  # transfers that are posted together have no order, while a collective may be in place
        else:
            call.communicator.group.under_way[call] = threading.current_thread()
        if any(self.memory.is_in_use(tensor) for _, tensors in call.results for tensor in tensors):
            how = f"{call.ops[-1].kind.name} writes a tensor that a call under way is using"
            self.builder.ops.insert(
                -len(call.ops), Op(misuse, (), (), misuse.bind({"rule": B1.name, "how": how}, 0), call.ops[-1].origin)
            )
        self._lend(call)
        for result, tensors in call.results:
            for tensor in tensors:
                self.memory.expect(tensor, result)
                if self._link is None:
                    forget(tensor)
        if self._link is not None:
            bodies = {id(tensors): tensors for _, tensors in call.outgoing}
            packed = {key: [pack_tensor(x, call.factor) for x in tensors] for key, tensors in bodies.items()}
            sent = [(peer, (call.label, _sizes(tensors), packed[id(tensors)])) for peer, tensors in call.outgoing]
            call.addresses = self._post(call.communicator, call.label, sent, [peer for peer, _ in call.incoming])
        if self._is_past_last_step():
            self.finish(call, may_be_cut=True)
        return call

    def agree(self, communicator: Communicator, label: str, own: bool, alone: bool) -> bool:
        """Whether all members of a collective say yes. Without data, the answer is `alone`.

        If they do not all come, the collective itself will show it.
        """
        if self._link is None:
            return alone
        members = communicator.group.members
        addresses = self._post(communicator, label, [(peer, (label, [], own)) for peer in members], members)
        answers = self._link.receive(addresses, label)
        return own if answers is None else all(answer is not False for _, _, answer in answers)

    def finish(self, call: Call, may_be_cut: bool = False) -> None:
        if call not in self.in_flight:
            return
        if call.communicator.backend == "nccl":  # a communicator runs its calls in order
            for earlier in [each for each in self.in_flight if each.communicator == call.communicator]:
                if earlier.number < call.number:
                    self.finish(earlier)
        del self.in_flight[call]
        for tensor in call.sent:
            self.memory.release(tensor, call.ops[-1])
        self._record_wait(call)
        if self._link is not None and call.incoming:
            arrived = list(self._receive(self._link, call, may_be_cut))
            with unwatched():
                (call.deliver or partial(_copy_arrived, call))(arrived)
        call.communicator.group.under_way.pop(call, None)
        for peer, _ in call.incoming:
            self._last_heard[peer] = max(self._last_heard[peer], call.number)
        for result, tensors in call.results:
            for tensor, contents in zip(tensors, _split_result(result, tensors)):
                self.memory.write(tensor, contents)

    def finish_on_gpu(self) -> None:
        for call in [call for call in self.in_flight if call.communicator.backend == "nccl"]:
            self.finish(call)

    def _lend(self, call: Call) -> None:
        for tensor in call.sent:
            self.memory.lend(tensor, call.ops[-1])

    def _post(
        self, communicator: Communicator, label: str, sent: Sequence[tuple[int, Any]], senders: Sequence[int]
    ) -> list[Address]:
        """Sends the messages, and gives the addresses of those to come."""
        assert self._link is not None
        group, backend, lane = communicator
        thread = threading.current_thread()
        channel = group.name, backend, lane, label == TRANSFER, thread is threading.main_thread()

        def address(side: str, sender: int, receiver: int) -> Address:
            _COUNTS[side, sender, receiver, channel] += 1
            return Address(sender, receiver, channel, _COUNTS[side, sender, receiver, channel])

        if messages := {address("to", self.rank, peer): message for peer, message in sent}:
            self._link.send(Post(messages))
        return [address("from", peer, self.rank) for peer in senders]

    def _receive(self, link: Link, call: Call, may_be_cut: bool) -> Iterator[list[torch.Tensor]]:
        messages = link.receive(call.addresses, str(call))
        if messages is None and may_be_cut:
            del self.builder.ops[-len(call.ops) :]
            self._stop(None, is_cut=True)
        if messages is None:
            self._stop(f"waits in {call}")
        may_be_short = call.label == TRANSFER and BACKENDS[call.communicator.backend].fills_prefix
        for (peer, like), (label, sizes, bodies) in zip(call.incoming, messages):
            if label != call.label:
                self._stop(f"is in {call}, where rank {peer} is in {label}")
            wanted = _sizes(like)
            if sizes != wanted and not (may_be_short and sizes[0][0] == wanted[0][0] and sizes[0][1] < wanted[0][1]):
                self._stop(f"is in {call}, where rank {peer} has another size or dtype")
            yield [unpack_tensor(body, x.dtype, size) for body, x, (_, size) in zip(bodies, like, sizes)]

    def _record_wait(self, call: Call) -> None:
        """An op that is waited for at once is written as a blocking one."""
        ops, count = self.builder.ops, len(call.ops)
        if ops[-count:] == call.ops:
            ops[-count:] = [op.replace(attrs=op.attrs | {"use_calc_stream": None}) for op in call.ops]
        else:
            awaited: list[Value] = [value for op in call.ops for value in op.results or op.operands]
            self.builder.emit(wait, awaited, {} if awaited else {"comm": call.ops[-1].attrs["comm"]})


def _copy_arrived(call: Call, arrived: list[list[torch.Tensor]]) -> None:
    for message, tensors in zip(call.incoming, arrived):
        for tensor, elements in zip(message.like, tensors):
            fill(tensor, elements)


def _split_result(result: Sym, tensors: Tensors) -> Iterator[Sym]:
    is_split = len(tensors) > 1
    flat, start = result.reshape([result.type.size]) if is_split else result, 0
    for type_ in map(type_of, tensors):
        shard = slice_(flat, axis=0, start=start, stop=start + type_.size) if is_split else flat
        yield shard.reshape(type_.shape)
        start += type_.size
