"""One rank at work in its own process, once torch.distributed has joined it to the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ircli.comm.async_ops import Finish, Start
from ircli.comm.posted import PostedOp
from ircli.ir import Op
from ircli.ir.boxes import extent
from ircli.ir.op_rules import types_of
from ircli.ops.collectives import transfers
from ircli.runtime.arrays import Array, box_slices
from ircli.runtime.backends import Backend, Job, RankError
from ircli.runtime.dispatch import choose_kernel, dtype_key, to_host
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.kernels import Kernel
from ircli.runtime.torch_backend.collectives import Posting, Team, all_gather
from ircli.runtime.torch_backend.groups import Communicator, make_groups
from ircli.runtime.torch_backend.tensors import DTYPES
from ircli.runtime.torch_backend.wire import nbytes, pack_tensors, unpack_tensors
from ircli.support.errors import InputError, IrcliError, RankFault


class LostContact(RankFault):
    """The library gave up on an op. The cause usually lies with another rank."""

    def __init__(self, post: PostedOp, cause: Exception) -> None:
        message = f"rank {post.rank} failed in {post}: {str(cause).splitlines()[0]}"
        super().__init__("lost-contact", message, [post.rank], post.op.location)


class Rank:
    """On gloo an asynchronous op runs beside the rank, and beside other ops. On NCCL it runs where it is issued.

    That is the model's one stream: ops that finish there, in order, also finish if each of them blocks.
    """

    def __init__(self, job: Job, backend: Backend, library: str, device: torch.device, timeout: timedelta) -> None:
        self._job, self._backend, self._device = job, backend, device
        self._on_nccl = library == "nccl"
        self._rank: int = dist.get_rank()
        self._groups = make_groups(job.programs, library, device, timeout)
        self._messages: Counter[tuple[str, int, Communicator]] = Counter()
        self._kept: dict[tuple[Communicator, int], Tensor] = {}  # what the rank has sent to itself

    def run(self, watch: Callable[[Op], None]) -> list[Array]:
        """What the rank yields. `watch` is told of each op before it runs, and once the op before it has finished."""

        def reach(op: Op) -> None:
            if self._on_nccl:  # there a kernel or a `wait()` returns at once, and holds only the GPU (N6)
                torch.cuda.synchronize()
            watch(op)

        program = self._job.programs[self._rank]
        run = Interpreter(backend=self._backend, watch=reach).start(program, self._job.inputs(program))
        in_flight: dict[Op, Callable[[], list[Tensor]]] = {}
        results = None
        try:
            with np.errstate(all="ignore"):
                while True:
                    try:
                        op, operands = next(run) if results is None else run.send(results)
                    except StopIteration as stop:
                        return list(stop.value)
                    if isinstance(op, Start):
                        in_flight[op.op], results = self._post(op.op, operands), []
                    elif isinstance(op, Finish):
                        results = in_flight.pop(op.op)()
                    else:
                        results = self._post(op, operands)()
        except InputError as error:
            raise RankError(self._rank, error) from None

    def _post(self, op: Op, operands: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts an op, and gives the function that waits for its results."""
        posting = self._collective(op, operands) if op.kind.is_collective else self._transfers(op, operands)
        with self._blaming(op):
            first = next(posting)

        def finish() -> list[Tensor]:
            handles = first
            with self._blaming(op):
                while True:
                    for handle in handles:
                        handle.wait()
                    try:
                        handles = next(posting)
                    except StopIteration as stop:
                        return list(stop.value)

        if self._on_nccl:
            results = finish()
            return lambda: results
        return finish

    @contextmanager
    def _blaming(self, op: Op) -> Iterator[None]:
        try:
            yield
        except IrcliError as error:
            raise error.at(op.location) from None
        except RuntimeError as error:
            raise LostContact(PostedOp(self._rank, op), error) from None

    def _communicator(self, op: Op) -> Communicator:
        return Communicator.of(op, len(self._job.programs))

    def _collective(self, op: Op, operands: list[Tensor]) -> Posting:
        handle, blocks = self._groups[self._communicator(op)]
        team = Team(self._rank, op.attrs["group"], handle, self._device, blocks)
        kernel, borrowed = choose_kernel(op.kind, dtype_key(op), self._backend)
        assert kernel is not None, "a collective has no decomposition"
        return self._run_on_host(kernel, op, team, operands) if borrowed else kernel(team, *operands, **op.attrs)

    def _run_on_host(self, kernel: Kernel, op: Op, team: Team, operands: list[Tensor]) -> Posting:
        """Every member fetches all operands, and runs the simulator's kernel on them."""
        stacks = yield from all_gather(team, *(x[None] for x in operands), axis=0, sizes=None)
        members = [to_host(self._backend, xs, types_of(op.operands)) for xs in zip(*stacks)]
        results = kernel(members, **op.attrs)[team.group.index(team.rank)]
        return [self._backend.upload(np.asarray(result)) for result in results]

    def _number(self, side: str, peer: int, comm: Communicator) -> int:
        """Counts the messages to or from a peer. The two ends agree on each one's number."""
        self._messages[side, peer, comm] += 1
        return self._messages[side, peer, comm]

    def _transfers(self, op: Op, operands: list[Tensor]) -> Posting:
        (sends, recvs), comm = transfers(op), self._communicator(op)
        batch, arriving = [], []
        for peer, box, tensor in sends:
            number, buffer = self._number("to", peer, comm), pack_tensors([operands[tensor][box_slices(box)]])
            if peer == self._rank:
                self._kept[comm, number] = buffer
            else:
                batch.append(dist.P2POp(dist.isend, buffer, peer, self._groups[comm].handle, number % 2**31))
        for peer, box, tensor in recvs:
            number, kind = self._number("from", peer, comm), (extent(box), DTYPES[op.results[tensor].dtype])
            buffer = torch.zeros(nbytes([kind]), dtype=torch.uint8, device=self._device)  # gloo may send less
            if peer != self._rank:
                batch.append(dist.P2POp(dist.irecv, buffer, peer, self._groups[comm].handle, number % 2**31))
            arriving.append((number, kind, buffer))
        yield dist.batch_isend_irecv(batch) if batch else []
        results = [torch.empty(value.shape, dtype=DTYPES[value.dtype], device=self._device) for value in op.results]
        for (peer, box, tensor), (number, kind, buffer) in zip(recvs, arriving):
            if peer == self._rank:
                kept = self._kept.pop((comm, number))
                buffer[: len(kept)] = kept
            results[tensor][box_slices(box)] = unpack_tensors(buffer, [kind])[0]
        return results
