"""Stands in for c10d's operators, through which every process group's calls pass, from Python or from C++."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ircli.capture.locations import find_user_line, find_variable, list_library_frames
from ircli.capture.pytorch.accelerator.graphs import capture_call, capture_collective, is_captured, replayed
from ircli.capture.pytorch.accelerator.placement import CPU, known_device, process
from ircli.capture.pytorch.distributed.async_work import Call, Incoming, Outgoing, Tensors, Transport
from ircli.capture.pytorch.distributed.collectives import Collectives, Reduction, wrap_each
from ircli.capture.pytorch.distributed.communicators import Communicator, Group
from ircli.capture.pytorch.distributed.handles import GlooTransfer, Work
from ircli.capture.pytorch.distributed.requirements import TRANSFERS, check_tensors, takes_other_elements
from ircli.capture.pytorch.tensors import has_storage, list_tensors
from ircli.comm.backends import B2, G3, G4, G6
from ircli.formats.pytorch.aten import Unsupported
from ircli.ir import Origin

_LINGER = 1.0  # seconds for which a thread keeps a call open, so that a race with another thread shows

# Each takes the group's `Collectives`, and then the operator's other arguments.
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
    "alltoall_base_": lambda group, *arguments: group.all_to_all(*arguments[:4]),
    "barrier": lambda group, *_: group.barrier(),
    "monitored_barrier_": lambda group, *_: group.monitored_barrier(),
}
OPERATORS = (*COLLECTIVES, *TRANSFERS)


class Script(Protocol):
    """What c10d's stand-in needs of the recorder of the whole script."""

    @property
    def transport(self) -> Transport:
        """That of the calling thread."""

    def origin(self) -> Origin:
        """Where the script stands."""

    def recording(self, name: str, reason: str = "") -> Any:
        """The context in which a call or a wait is recorded."""


class _Batch:
    """Calls that are posted together. Transfers are held back until it ends."""

    def __init__(self) -> None:
        self.started: list[Call] = []
        self.transfers: dict[Communicator, tuple[list[Outgoing], list[Incoming]]] = defaultdict(lambda: ([], []))


class _Thread(threading.local):
    batch: _Batch | None = None
    factor = 1.0
    last: tuple[Work, list[Call]] | None = None  # of the latest transfer


class C10dRecorder:
    def __init__(self, script: Script) -> None:
        self.groups: dict[str, Group] = {}  # by c10d's name
        self.used: dict[Group, None] = {}
        self._script = script
        self._thread = _Thread()

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Starts what the operator would, and returns what it would."""
        if is_captured(list_tensors(args)):
            return capture_collective(partial(self.call, function, **kwargs), function, args, self._script.origin())
        name = function._opname
        handle, *reductions = (x for x in args if isinstance(x, torch.ScriptObject))
        process_group = dist.ProcessGroup.unbox(handle)
        group = self.groups[process_group.group_name]
        group.label = group.label or find_variable(process_group) or f"group{group.name}"
        arguments = [
            self._read_reduction(x) if any(x is op for op in reductions) else x for x in args if x is not handle
        ]
        tensors = list_tensors(arguments)
        with self._recording(name.strip("_"), group):
            if not all(map(has_storage, tensors)):
                raise Unsupported("with a sparse tensor")
            if name == "recv_any_source_":
                raise Unsupported("without `src`, since its sender then depends on timing")
            backend = choose_backend(group, tensors, prefers_cpu=name.endswith(("barrier", "barrier_")))
            check_tensors(name, backend, len(group.members), arguments)
            if name in COLLECTIVES:
                started = self._start_collective(name, Communicator(group, backend), arguments)
            else:
                started = self._start_transfer(name, Communicator(group, backend), arguments)
        work, returns = self._make_work(started, list_tensors(arguments[0])), function._schema.returns
        self._thread.last = (work, started) if name in TRANSFERS and backend == "gloo" else None
        if not returns:
            work.wait()
            return None
        return (args[0], work.boxed()) if len(returns) == 2 else work.boxed()

    @replayed
    def note_reduction(self, reduction: Any) -> None:
        """An operator gets only the kind of its reduction, so the factor is taken as it goes into the options."""
        if reduction == dist.ReduceOp.PREMUL_SUM:
            self._thread.factor = float(reduction.factor)

    def _read_reduction(self, boxed: Any) -> Reduction:
        name = dist.ReduceOp.RedOpType(boxed.op()).name
        return Reduction(name, self._thread.factor if name == "PREMUL_SUM" else None)

    def connect(self, communicator: Communicator, by: str, members: Sequence[int] | None = None) -> None:
        """Records that a communicator is created, which blocks until all its members do the same."""
        group, transport = communicator.group, self._script.transport
        members = members or group.members
        if len(members) > 1 and (by == "split" or communicator not in group.connected):
            group.connected.add(communicator)
            with self._recording("connect", group, is_made=by != "split"):
                transport.finish(transport.start(Collectives(transport, communicator, members).connect(by)))

    @replayed
    def begin_batch(self) -> None:
        self._thread.batch = _Batch()

    def end_batch(self) -> Work:
        if is_captured([]):
            return capture_call(self.end_batch, [], self._script.origin())
        batch, self._thread.batch = self._thread.batch or _Batch(), None
        for communicator, (sends, recvs) in batch.transfers.items():
            with self._recording("exchange", communicator.group):
                batch.started.append(self._post_transfers(communicator, sends, recvs))
        return self._make_work(batch.started, [])

    def guard_transfer(self, handle: Any) -> Any:
        """What `isend` or `irecv` gives the script, for the handle that c10d has just returned."""
        last, self._thread.last = self._thread.last, None
        if handle is None or last is None or not last[1]:
            return handle
        work, (call, *_), transport = *last, self._script.transport

        def misused(how: str, hangs: bool) -> None:
            with self._script.recording("wait"):
                transport.note_misuse(G3, how, hangs=hangs)

        return GlooTransfer(work, misused, partial(transport.note_dropped, call, G4))

    @contextmanager
    def _recording(self, name: str, group: Group, is_made: bool = False) -> Iterator[None]:
        words = [f"on the group {group.label}" if group.label else "on a new group"]
        if is_made and group.made_at not in (None, find_user_line()):
            words[0] += f", which is made at {group.made_at}"
        if frames := list_library_frames():
            words.append(f"through {' > '.join(frames)}")
        with self._script.recording(name, ", ".join(words)):
            yield

    def _make_work(self, started: list[Call], tensors: Tensors) -> Work:
        transport = self._script.transport

        def finish() -> None:
            with self._script.recording("wait"):
                for call in started:
                    transport.finish(call)

        return Work(finish, tensors, lambda: transport.calls)

    def _start_collective(self, name: str, communicator: Communicator, arguments: Sequence[Any]) -> list[Call]:
        group, transport, thread = communicator.group, self._script.transport, threading.current_thread()
        self.used[group] = None
        self.connect(communicator, "first_call")
        if takes_other_elements(name, communicator.backend, arguments):
            transport.note_misuse(G6, "a tensor that is not contiguous is communicated in place")
        if set(group.under_way.values()) - {thread}:
            transport.note_misuse(B2, "a collective starts while another thread has one under way on its group")
        transport.queue_behind(communicator, list_tensors(arguments))
        call = transport.start(COLLECTIVES[name](Collectives(transport, communicator), *arguments))
        if group.users - {thread} and thread not in group.users and thread is not threading.main_thread():
            time.sleep(_LINGER)
        group.users.add(thread)
        if self._thread.batch is not None:
            self._thread.batch.started.append(call)
        return [call]

    def _start_transfer(self, name: str, communicator: Communicator, arguments: Sequence[Any]) -> list[Call]:
        tensors, peer, tag = arguments
        group, batch = communicator.group, self._thread.batch
        self.used[group] = None
        self._script.transport.allow_transfer()
        if communicator.backend == "nccl" and not batch and not group.is_eager:
            pair = tuple(sorted({self._script.transport.rank, group.members[peer]}))
            communicator = communicator._replace(lane=pair)
            self.connect(communicator, "first_transfer", pair)
        else:
            self.connect(communicator, "first_call")
        if communicator.backend != "nccl":
            communicator = communicator._replace(lane=tag or None)
        sends, recvs = batch.transfers[communicator] if batch else ([], [])
        if name == "send":
            sends.append(Outgoing(peer, tensors))
        else:
            recvs.append(Incoming(peer, tensors))
        return batch.started if batch else [self._post_transfers(communicator, sends, recvs)]

    def _post_transfers(self, communicator: Communicator, sends: list[Outgoing], recvs: list[Incoming]) -> Call:
        transport = self._script.transport
        transport.queue_behind(communicator, [x for _, tensors in (*sends, *recvs) for x in tensors])
        return transport.start(Collectives(transport, communicator).transfers(sends, recvs))


def choose_backend(group: Group, tensors: Tensors, prefers_cpu: bool = False) -> str | None:
    """That of the tensors' device. A group with only one backend leaves it to that to refuse another device."""
    if prefers_cpu:
        on_gpu = any(known_device(x) not in (CPU, None) for x in tensors)
    else:
        devices = list(filter(None, map(known_device, tensors)))
        on_gpu = devices[0] != CPU if devices else process.uses_gpu
    return group.backends.get("cuda" if on_gpu else "cpu", next(iter(group.backends.values())))
