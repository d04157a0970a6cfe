"""Stands in for c10d's operators, through which every process group's calls pass, from Python or from C++."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ircli.capture.pytorch.async_work import Flight, Flights, Incoming, Outgoing, Tensors, Work
from ircli.capture.pytorch.collectives import Collectives, Group, each
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.tensors import has_storage, tensors_in
from ircli.formats.pytorch.aten import Unsupported
from ircli.ir import Builder


def _all_to_all(calls: Collectives, output: Any, tensor: Any, output_rows: list[int], rows: list[int]) -> Flight:
    if not output_rows and not rows:
        return calls.all_to_all(output, tensor)
    count = len(output_rows or rows)
    shards = [
        x.split(sizes) if sizes else x.tensor_split(count) for x, sizes in ((output, output_rows), (tensor, rows))
    ]
    return calls.uneven_all_to_all(*shards)


# Each takes the operator's arguments in order, without its process group, and with a reduction as its number.
COLLECTIVES: dict[str, Callable[..., Flight]] = {
    "allreduce_": lambda calls, tensors, op, *_: calls.all_reduce(tensors, op),
    "allreduce_coalesced_": lambda calls, tensors, op, *_: calls.all_reduce(tensors, op),
    "reduce_": lambda calls, tensors, op, root, *_: calls.reduce(tensors[0], op, root),
    "broadcast_": lambda calls, tensors, root, *_: calls.broadcast(tensors[0], root),
    "allgather_": lambda calls, outputs, inputs, *_: calls.all_gather(outputs, inputs),
    "_allgather_base_": lambda calls, output, tensor, *_: calls.all_gather([[output]], [tensor]),
    "allgather_coalesced_": lambda calls, outputs, inputs, *_: calls.all_gather(list(zip(*outputs)), inputs),
    "allgather_into_tensor_coalesced_": lambda calls, outputs, inputs, *_: calls.all_gather(each(outputs), inputs),
    "reduce_scatter_": lambda calls, outputs, inputs, op, *_: calls.reduce_scatter(outputs, inputs, op),
    "_reduce_scatter_base_": lambda calls, output, tensor, op, *_: calls.reduce_scatter([output], [[tensor]], op),
    "reduce_scatter_tensor_coalesced_": lambda calls, ys, xs, op, *_: calls.reduce_scatter(ys, each(xs), op),
    "gather_": lambda calls, outputs, inputs, root, *_: calls.gather(outputs[0] if outputs else [], inputs[0], root),
    "scatter_": lambda calls, outputs, inputs, root, *_: calls.scatter(outputs[0], inputs[0] if inputs else [], root),
    "alltoall_": lambda calls, outputs, inputs, *_: calls.uneven_all_to_all(outputs, inputs),
    "alltoall_base_": lambda calls, *arguments: _all_to_all(calls, *arguments[:4]),
    "barrier": lambda calls, *_: calls.barrier(),
    "monitored_barrier_": lambda calls, *_: calls.barrier(),
}
OPERATORS = (*COLLECTIVES, "send", "recv_", "recv_any_source_")


class _Batch:
    """Calls that are posted together. Transfers are held back until it ends."""

    def __init__(self) -> None:
        self.flights: list[Flight] = []
        self.transfers: dict[tuple[Group, int], tuple[list[Outgoing], list[Incoming]]] = defaultdict(lambda: ([], []))


class Traffic:
    """`recording(name)` is the context in which a call or a wait is recorded."""

    def __init__(
        self,
        builder: Builder,
        memory: Memory,
        flights: Flights,
        recording: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self.groups: dict[str, Group] = {}
        self._builder, self._memory, self._flights, self._recording = builder, memory, flights, recording
        self._batch: _Batch | None = None

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Starts what the operator would, and returns what it would."""
        name = function._opname
        handle, *reductions = (x for x in args if isinstance(x, torch.ScriptObject))
        group = self.groups[dist.ProcessGroup.unbox(handle).group_name]
        arguments = [x.op() if any(x is op for op in reductions) else x for x in args if x is not handle]
        with self._recording(name.strip("_")):
            if not all(map(has_storage, tensors_in(arguments))):
                raise Unsupported("with a sparse tensor")
            if name == "recv_any_source_":
                raise Unsupported("without `src`, since its sender then depends on timing")
            flights = (
                self._collective(name, group, arguments)
                if name in COLLECTIVES
                else self._transfer(name, group, *arguments)
            )
        work, returns = self._work(flights, list(tensors_in(arguments[0]))), len(function._schema.returns)
        if not returns:
            work.wait()
        return (args[0], work.boxed()) if returns == 2 else work.boxed() if returns else None

    def begin_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self) -> Work:
        batch, self._batch = self._batch or _Batch(), None
        with self._recording("exchange"):
            for (group, tag), (sends, recvs) in batch.transfers.items():
                batch.flights.append(self._start(self._calls(group).transfers(sends, recvs, tag)))
        return self._work(batch.flights, [])

    def _calls(self, group: Group) -> Collectives:
        return Collectives(self._builder, self._memory, group)

    def _start(self, flight: Flight) -> Flight:
        self._flights.start(flight)
        return flight

    def _collective(self, name: str, group: Group, arguments: Sequence[Any]) -> list[Flight]:
        flight = self._start(COLLECTIVES[name](self._calls(group), *arguments))
        if self._batch is not None:
            self._batch.flights.append(flight)
        return [flight]

    def _transfer(self, name: str, group: Group, tensors: Tensors, peer: int, tag: int) -> list[Flight]:
        batch, tag = self._batch or _Batch(), 0 if group.on_nccl else tag  # NCCL has no tags
        sends, recvs = batch.transfers[group, tag]
        if name == "send":
            sends.append(Outgoing(peer, tensors))
        else:
            recvs.append(Incoming(peer, tensors))
        if batch is not self._batch:
            batch.flights.append(self._start(self._calls(group).transfers(sends, recvs, tag)))
        return batch.flights

    def _work(self, flights: list[Flight], tensors: Tensors) -> Work:
        return Work(partial(self._finish, flights), tensors)

    def _finish(self, flights: list[Flight]) -> None:
        with self._recording("wait"):
            for flight in flights:
                self._flights.finish(flight)
