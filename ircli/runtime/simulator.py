"""Runs all rank programs in one process, as they are written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ircli.comm.matching import Network, Run
from ircli.ir import Program
from ircli.runtime.arrays import Array
from ircli.runtime.backends import Backend, Job, Tensor, find_backend
from ircli.runtime.inputs.bindings import name_results
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.jobs import RankError, assemble_results, make_job
from ircli.runtime.transport import TensorTransport
from ircli.support.errors import InputError, InternalError
from ircli.support.limits import MAX_ITERATIONS


class Simulation(NamedTuple):
    """`outputs` are global tensors by outside name, and `received[rank]` is the bytes that came from other ranks."""

    outputs: dict[str, Array]
    received: tuple[int, ...]


def simulate(programs: Sequence[Program], inputs: Mapping[str, Array], *, widen: bool = False) -> Simulation:
    """Hands each rank its shards of the global `inputs`, runs the ranks, and puts their outputs together.

    Raises CheckFailed if the ranks do not make a world, do not match, hang, or disagree.
    """
    job = make_job(programs, inputs, widen)
    yielded, received = run_together(job, find_backend("numpy"), widen)
    return Simulation(name_results(job.programs, assemble_results(job, yielded)), received)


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
