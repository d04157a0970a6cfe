"""Communication between its start and its wait: the ops that stand for it, and the data that really moves."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from ircli.capture.link import Address, Link
from ircli.capture.pytorch.fake import forget
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.tensors import packed, type_of, unpacked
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
class Flight:
    """One call. Each of the `results` of its `ops` fills the tensors beside it, one after the other.

    Both ends of a message must give the same `label`. `land` takes the tensors of each incoming message, flat, and
    writes the results; without it they are copied to the tensors that they are like.
    """

    ops: list[Op]
    channel: Hashable
    label: str
    outgoing: Sequence[Outgoing]
    incoming: Sequence[Incoming]
    results: Sequence[tuple[Sym, Tensors]]
    land: Callable[[list[list[torch.Tensor]]], None] | None = None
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


class Flights:
    """Without a `link` no data moves. `stop` ends the rank, and is told why."""

    def __init__(self, builder: Builder, memory: Memory, link: Link | None, stop: Callable[[str], NoReturn]) -> None:
        self._builder, self._memory, self._link, self._stop = builder, memory, link, stop
        self._flying: dict[Flight, None] = {}
        self._counts: Counter[Hashable] = Counter()

    def start(self, flight: Flight) -> None:
        self._flying[flight] = None
        for tensor in flight.sent:
            self._memory.lend(tensor, flight.ops[-1])
        for result, tensors in flight.results:
            for tensor in tensors:
                self._memory.expect(tensor, result)
                if self._link is None:
                    forget(tensor)
        if self._link is not None:
            rank, messages, bodies = self._link.rank, {}, dict[int, list[bytes]]()
            for peer, tensors in flight.outgoing:
                if id(tensors) not in bodies:
                    bodies[id(tensors)] = list(map(packed, tensors))
                address = self._address("to", rank, peer, flight)
                messages[address] = flight.label, _sizes(tensors), bodies[id(tensors)]
            flight.addresses = [self._address("from", peer, rank, flight) for peer, _ in flight.incoming]
            self._link.post(messages)

    def finish(self, flight: Flight) -> None:
        if flight not in self._flying:
            return
        del self._flying[flight]
        for tensor in flight.sent:
            self._memory.release(tensor, flight.ops[-1])
        self._record_wait(flight)
        if self._link is not None and flight.incoming:
            arrived = list(self._receive(self._link, flight))
            with torch.no_grad():
                (flight.land or _copier(flight))(arrived)
        for result, tensors in flight.results:
            for tensor, contents in zip(tensors, _shards(result, tensors)):
                self._memory.write(tensor, contents)

    def _address(self, side: str, sender: int, receiver: int, flight: Flight) -> Address:
        link = side, sender, receiver, flight.channel
        self._counts[link] += 1
        return Address(sender, receiver, flight.channel, self._counts[link])

    def _receive(self, link: Link, flight: Flight) -> Iterator[list[torch.Tensor]]:
        messages = link.receive(flight.addresses, str(flight))
        if messages is None:
            self._stop(f"waits in {flight}")
        for (peer, like), (label, sizes, bodies) in zip(flight.incoming, messages):
            if label != flight.label:
                self._stop(f"is in {flight}, where rank {peer} is in {label}")
            if sizes != _sizes(like):
                self._stop(f"is in {flight}, where rank {peer} has another size or dtype")
            yield [unpacked(body, tensor.dtype) for body, tensor in zip(bodies, like)]

    def _record_wait(self, flight: Flight) -> None:
        """An op that is waited for at once is written as a blocking one."""
        ops, count = self._builder.ops, len(flight.ops)
        queued = flight.queues and any(other.channel == flight.channel for other in self._flying)
        if ops[-count:] == flight.ops and not queued:
            ops[-count:] = [op.replace(attrs=type(op.attrs)(op.attrs, use_calc_stream=None)) for op in flight.ops]
        else:
            awaited: list[Value] = [value for op in flight.ops for value in op.results or op.operands]
            self._builder.emit(wait, awaited)


def _copier(flight: Flight) -> Callable[[list[list[torch.Tensor]]], None]:
    def land(arrived: list[list[torch.Tensor]]) -> None:
        for message, tensors in zip(flight.incoming, arrived):
            for tensor, elements in zip(message.like, tensors):
                fill(tensor, elements)

    return land


def _shards(result: Sym, tensors: Tensors) -> Iterator[Sym]:
    flat, start = result.reshape([result.type.size]) if len(tensors) > 1 else result, 0
    for type_ in map(type_of, tensors):
        shard = slice_(flat, axis=0, start=start, stop=start + type_.size) if len(tensors) > 1 else flat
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
