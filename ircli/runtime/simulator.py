"""Runs the rank programs of a job in one process, as they are written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ircli.comm.matching import Message, Network, Run
from ircli.comm.mismatches import takes_any_shape
from ircli.comm.posted import PostedOp
from ircli.comm.received_bytes import received_bytes
from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import Value
from ircli.ir.boxes import extent, volume
from ircli.ir.dtypes import WIDTH
from ircli.ir.op_rules import types_of
from ircli.runtime.arrays import Array, box_slices, storage_dtype
from ircli.runtime.backends import Backend, Job, RankError, Tensor, find_backend
from ircli.runtime.dispatch import choose_kernel, dtype_key, to_host
from ircli.runtime.interpreter import Interpreter
from ircli.support.errors import InputError, InternalError, IrcliError


def run_together(job: Job, backend: Backend, widen: bool = False) -> tuple[list[list[Array]], tuple[int, ...]]:
    """What each rank yields, and the bytes that it received."""
    interpreter = Interpreter(widen, backend=backend)
    return _run(job, [interpreter] * len(job.programs), _TensorTransport(backend, widen))


def run_ranks(job: Job, interpreters: Sequence[Interpreter], widen: bool) -> list[list[Array]]:
    """What each rank yields on numpy, with an interpreter of its own."""
    return _run(job, interpreters, _TensorTransport(find_backend("numpy"), widen))[0]


def _run(
    job: Job, interpreters: Sequence[Interpreter], transport: _TensorTransport
) -> tuple[list[list[Array]], tuple[int, ...]]:
    def run(rank: int) -> Run[Tensor]:
        try:
            return (yield from interpreters[rank].start(job.programs[rank], job.inputs(job.programs[rank])))
        except InputError as error:
            raise RankError(rank, error) from None

    ranks = range(len(job.programs))
    network = Network({rank: run(rank) for rank in ranks}, transport)
    with np.errstate(all="ignore"):
        network.advance()
    if network.waiting:
        raise network.standstill() or InternalError("ranks wait, and for no one")
    return [network.finished[rank] for rank in ranks], tuple(round(transport.received[rank]) for rank in ranks)


class _TensorTransport:
    """Moves tensors between ranks. `received` counts bytes by the declared dtypes, whatever the tensors are held in."""

    def __init__(self, backend: Backend, widen: bool) -> None:
        self.received: defaultdict[int, Fraction] = defaultdict(Fraction)
        self._backend = backend
        self._widen = widen

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[Tensor]]) -> list[list[Tensor]]:
        for post in posts:
            self.received[post.rank] += received_bytes(post.op, post.rank) or 0
        if all(takes_any_shape(post.op) for post in posts):
            return self._collective_by_count(posts, operands)
        return self._apply_kernel(posts, operands)

    def _collective_by_count(self, posts: Sequence[PostedOp], operands: Sequence[list[Tensor]]) -> list[list[Tensor]]:
        """Members whose backend only counts elements may each have their own shapes."""

        def reshape(xs: Sequence[Tensor], values: Sequence[Value]) -> list[Tensor]:
            return [self._backend.upload(self._backend.download(x).reshape(v.shape)) for x, v in zip(xs, values)]

        results = self._apply_kernel(posts, [reshape(xs, posts[0].op.operands) for xs in operands])
        return [reshape(xs, post.op.results) for xs, post in zip(results, posts)]

    def _apply_kernel(self, posts: Sequence[PostedOp], operands: Sequence[list[Tensor]]) -> list[list[Tensor]]:
        backend, first = self._backend, posts[0].op
        try:
            kernel, borrowed = choose_kernel(first.kind, dtype_key(first, self._widen), backend)
            assert kernel is not None, "a collective has no decomposition"
            if not borrowed:
                return list(kernel(operands, **first.attrs))
            arrays = [to_host(backend, xs, types_of(op.operands), self._widen) for (_, op), xs in zip(posts, operands)]
            return [list(map(backend.upload, results)) for results in kernel(arrays, **first.attrs)]
        except IrcliError as error:
            raise error.at(first.location) from None

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[Tensor]]) -> Tensor:
        array = np.zeros(result.shape, numpy_dtype(storage_dtype(result.dtype, self._widen)))
        for sender, sent, _, source, target in messages:
            part = np.asarray(self._backend.download(sent)[box_slices(source)])
            if part.shape == extent(target):
                array[box_slices(target)] = part
            else:  # the backend only counts elements
                array[box_slices(target)].flat[: part.size] = part
            if sender != post.rank:
                self.received[post.rank] += volume(target) * WIDTH[result.dtype]
        return self._backend.upload(array)
