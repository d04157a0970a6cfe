"""Runs the rank programs of a job in one process, as they are written."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ircli.comm.matching import Network, Run
from ircli.runtime.arrays import Array
from ircli.runtime.backends import Backend, Job, RankError, Tensor, find_backend
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.transport import TensorTransport
from ircli.support.errors import InputError, InternalError
from ircli.support.limits import MAX_ITERATIONS


def run_together(
    job: Job, backend: Backend, widen: bool = False, max_iterations: int = MAX_ITERATIONS
) -> tuple[list[list[Array]], tuple[int, ...]]:
    """What each rank yields, and the bytes that it received."""
    interpreter = Interpreter(widen, max_iterations, backend)
    return _run(job, [interpreter] * len(job.programs), TensorTransport(backend, widen))


def run_ranks(job: Job, interpreters: Sequence[Interpreter], widen: bool) -> list[list[Array]]:
    """What each rank yields on numpy, with an interpreter of its own."""
    return _run(job, interpreters, TensorTransport(find_backend("numpy"), widen))[0]


def _run(
    job: Job, interpreters: Sequence[Interpreter], transport: TensorTransport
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
