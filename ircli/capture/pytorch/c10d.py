"""Stands in for c10d's operators, through which every process group's calls pass, from Python or from C++."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ircli.capture.pytorch.async_work import Call, Incoming, Outgoing, Tensors, Transport, Work
from ircli.capture.pytorch.collectives import Collectives, Group, wrap_each
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.tensors import has_storage, list_tensors
from ircli.formats.pytorch.aten import Unsupported
from ircli.ir import Builder


def _all_to_all(group: Collectives, output: Any, tensor: Any, output_rows: list[int], rows: list[int]) -> Call:
    if not output_rows and not rows:
        return group.all_to_all(output, tensor)
    count = len(output_rows or rows)
    outputs = output.split(output_rows) if output_rows else output.tensor_split(count)
    return group.uneven_all_to_all(outputs, tensor.split(rows) if rows else tensor.tensor_split(count))


# Each takes the group's `Collectives`, and then the operator's other arguments, with a reduction as its number.
COLLECTIVES: dict[str, Callable[..., Call]] = {
    "allreduce_": lambda group, tensors, op, *_: group.all_reduce(tensors, op),
    "allreduce_coalesced_": lambda group, tensors, op, *_: group.all_reduce(tensors, op),
    "reduce_": lambda group, tensors, op, root, *_: group.reduce(tensors[0], op, root),
    "broadcast_": lambda group, tensors, root, *_: group.broadcast(tensors[0], root),
    "allgather_": lambda group, outputs, inputs, *_: group.all_gather(outputs, inputs),
    "_allgather_base_": lambda group, output, tensor, *_: group.all_gather([[output]], [tensor]),
    "allgather_coalesced_": lambda group, outputs, inputs, *_: group.all_gather(list(zip(*outputs)), inputs),
    "allgather_into_tensor_coalesced_": lambda group, ys, xs, *_: group.all_gather(wrap_each(ys), xs),
    "reduce_scatter_": lambda group, outputs, inputs, op, *_: group.reduce_scatter(outputs, inputs, op),
    "_reduce_scatter_base_": lambda group, output, tensor, op, *_: group.reduce_scatter([output], [[tensor]], op),
    "reduce_scatter_tensor_coalesced_": lambda group, ys, xs, op, *_: group.reduce_scatter(ys, wrap_each(xs), op),
    "gather_": lambda group, outputs, inputs, root, *_: group.gather(outputs[0] if outputs else [], inputs[0], root),
    "scatter_": lambda group, outputs, inputs, root, *_: group.scatter(outputs[0], inputs[0] if inputs else [], root),
    "alltoall_": lambda group, outputs, inputs, *_: group.uneven_all_to_all(outputs, inputs),
    "alltoall_base_": lambda group, *arguments: _all_to_all(group, *arguments[:4]),
    "barrier": lambda group, *_: group.barrier(),
    "monitored_barrier_": lambda group, *_: group.barrier(),
}
OPERATORS = (*COLLECTIVES, "send", "recv_", "recv_any_source_")


class _Batch:
    """Calls that are posted together. Transfers are held back until it ends."""

    def __init__(self) -> None:
        self.started: list[Call] = []
        self.transfers: dict[tuple[Group, int], tuple[list[Outgoing], list[Incoming]]] = defaultdict(lambda: ([], []))


class C10dRecorder:
    """`recording(name)` is the context in which a call or a wait is recorded."""

    def __init__(
        self,
        builder: Builder,
        memory: Memory,
        transport: Transport,
        recording: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self.groups: dict[str, Group] = {}
        self._builder, self._memory, self._transport, self._recording = builder, memory, transport, recording
        self._batch: _Batch | None = None

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Starts what the operator would, and returns what it would."""
        name = function._opname
        handle, *reductions = (x for x in args if isinstance(x, torch.ScriptObject))
        group = self.groups[dist.ProcessGroup.unbox(handle).group_name]
        arguments = [x.op() if any(x is op for op in reductions) else x for x in args if x is not handle]
        with self._recording(name.strip("_")):
            if not all(map(has_storage, list_tensors(arguments))):
                raise Unsupported("with a sparse tensor")
            if name == "recv_any_source_":
                raise Unsupported("without `src`, since its sender then depends on timing")
            if name in COLLECTIVES:
                started = self._start_collective(name, group, arguments)
            else:
                started = self._start_transfer(name, group, *arguments)
        work, returns = Work(partial(self._finish, started), list_tensors(arguments[0])), function._schema.returns
        if not returns:
            work.wait()
            return None
        return (args[0], work.boxed()) if len(returns) == 2 else work.boxed()

    def begin_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self) -> Work:
        batch, self._batch = self._batch or _Batch(), None
        with self._recording("exchange"):
            for (group, tag), (sends, recvs) in batch.transfers.items():
                batch.started.append(self._start(self._collectives(group).transfers(sends, recvs, tag)))
        return Work(partial(self._finish, batch.started), [])

    def _collectives(self, group: Group) -> Collectives:
        return Collectives(self._builder, self._memory, group)

    def _start(self, call: Call) -> Call:
        self._transport.start(call)
        return call

    def _start_collective(self, name: str, group: Group, arguments: Sequence[Any]) -> list[Call]:
        call = self._start(COLLECTIVES[name](self._collectives(group), *arguments))
        if self._batch is not None:
            self._batch.started.append(call)
        return [call]

    def _start_transfer(self, name: str, group: Group, tensors: Tensors, peer: int, tag: int) -> list[Call]:
        batch, tag = self._batch or _Batch(), 0 if group.on_nccl else tag  # NCCL has no tags
        sends, recvs = batch.transfers[group, tag]
        if name == "send":
            sends.append(Outgoing(peer, tensors))
        else:
            recvs.append(Incoming(peer, tensors))
        if batch is not self._batch:
            batch.started.append(self._start(self._collectives(group).transfers(sends, recvs, tag)))
        return batch.started

    def _finish(self, started: list[Call]) -> None:
        with self._recording("wait"):
            for call in started:
                self._transport.finish(call)
