"""Communication between its start and its wait: the ops that stand for it, and the data that really moves."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from ircli.capture.link import Address, Link
from ircli.capture.pytorch.fake import forget
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.tensors import pack_tensor, type_of, unpack_tensor
from ircli.ir import Builder, Op, Sym, Value
from ircli.ops.collectives import wait
from ircli.ops.shape import slice_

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
    channel: Hashable
    label: str
    outgoing: Sequence[Outgoing]
    incoming: Sequence[Incoming]
    results: Sequence[tuple[Sym, Tensors]]
    deliver: Callable[[list[list[torch.Tensor]]], None] | None = None
    queues: bool = False  # even if it blocks, it goes behind what is under way on its channel
    addresses: list[Address] = field(default_factory=list)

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
    tensor.data.copy_(elements.view(tensor.shape))


class Transport:
    """Without a `link` no data moves. `stop` ends the rank, and is told why."""

    def __init__(self, builder: Builder, memory: Memory, link: Link | None, stop: Callable[[str], NoReturn]) -> None:
        self._builder, self._memory, self._link, self._stop = builder, memory, link, stop
        self._in_flight: dict[Call, None] = {}
        self._counts: Counter[Hashable] = Counter()

    def start(self, call: Call) -> None:
        self._in_flight[call] = None
        for tensor in call.sent:
            self._memory.lend(tensor, call.ops[-1])
        for result, tensors in call.results:
            for tensor in tensors:
                self._memory.expect(tensor, result)
                if self._link is None:
                    forget(tensor)
        if self._link is not None:
            rank, messages, bodies = self._link.rank, {}, dict[int, list[bytes]]()
            for peer, tensors in call.outgoing:
                if id(tensors) not in bodies:
                    bodies[id(tensors)] = list(map(pack_tensor, tensors))
                address = self._address("to", rank, peer, call)
                messages[address] = call.label, _sizes(tensors), bodies[id(tensors)]
            call.addresses = [self._address("from", peer, rank, call) for peer, _ in call.incoming]
            self._link.post(messages)

    def finish(self, call: Call) -> None:
        if call not in self._in_flight:
            return
        del self._in_flight[call]
        for tensor in call.sent:
            self._memory.release(tensor, call.ops[-1])
        self._record_wait(call)
        if self._link is not None and call.incoming:
            arrived = list(self._receive(self._link, call))
            with torch.no_grad():
                (call.deliver or partial(_copy_arrived, call))(arrived)
        for result, tensors in call.results:
            for tensor, contents in zip(tensors, _split_result(result, tensors)):
                self._memory.write(tensor, contents)

    def _address(self, side: str, sender: int, receiver: int, call: Call) -> Address:
        link = side, sender, receiver, call.channel
        self._counts[link] += 1
        return Address(sender, receiver, call.channel, self._counts[link])

    def _receive(self, link: Link, call: Call) -> Iterator[list[torch.Tensor]]:
        messages = link.receive(call.addresses, str(call))
        if messages is None:
            self._stop(f"waits in {call}")
        for (peer, like), (label, sizes, bodies) in zip(call.incoming, messages):
            if label != call.label:
                self._stop(f"is in {call}, where rank {peer} is in {label}")
            if sizes != _sizes(like):
                self._stop(f"is in {call}, where rank {peer} has another size or dtype")
            yield [unpack_tensor(body, tensor.dtype) for body, tensor in zip(bodies, like)]

    def _record_wait(self, call: Call) -> None:
        """An op that is waited for at once is written as a blocking one."""
        ops, count = self._builder.ops, len(call.ops)
        queued = call.queues and any(other.channel == call.channel for other in self._in_flight)
        if ops[-count:] == call.ops and not queued:
            ops[-count:] = [op.replace(attrs=type(op.attrs)(op.attrs, use_calc_stream=None)) for op in call.ops]
        else:
            awaited: list[Value] = [value for op in call.ops for value in op.results or op.operands]
            self._builder.emit(wait, awaited)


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


_WORKS: list[Work] = []  # C++ holds a work without its Python half, and would then wait for ever


class Work(dist.Work):  # type: ignore[misc]
    """The handle that a script gets. Whatever asks whether the work is done waits for it, so timing never matters."""

    def __init__(self, finish: Callable[[], None], tensors: Tensors) -> None:
        super().__init__()
        self._finish: Callable[[], None] | None = finish
        self._tensors = list(map(weakref.ref, tensors))  # until the wait, `finish` holds them
        _WORKS.append(self)

    def wait(self, timeout: Any = None) -> bool:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return True

    is_completed = is_success = synchronize = block_current_stream = wait

    def result(self) -> list[torch.Tensor]:
        tensors = [reference() for reference in self._tensors]
        self.wait()
        return [tensor for tensor in tensors if tensor is not None]

    def get_future(self) -> torch.futures.Future:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future
