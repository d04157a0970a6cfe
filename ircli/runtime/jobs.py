"""Running rank programs on any backend: sharding global inputs, and putting the outputs together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ircli.comm.world import rank_of, world_faults
from ircli.ir import Program
from ircli.ir.ports import Result, holders_of, shard_faults
from ircli.runtime.arrays import Array
from ircli.runtime.backends import TIMEOUT, Job, find_backend
from ircli.runtime.inputs.bindings import bind_inputs, name_results
from ircli.runtime.inputs.shards import Sharder, assemble_shards
from ircli.runtime.simulator import run_together


class Simulation(NamedTuple):
    """`outputs` are global tensors by outside name, and `received[rank]` is the bytes that came from other ranks."""

    outputs: dict[str, Array]
    received: tuple[int, ...]


def make_job(
    programs: Sequence[Program], inputs: Mapping[str, Array], widen: bool = False, timeout: float = TIMEOUT
) -> Job:
    """Raises CheckFailed if the programs do not make a world."""
    for fault in world_faults(programs):
        raise fault
    programs = sorted(programs, key=rank_of)
    sharder = Sharder(bind_inputs(programs, inputs, widen))
    return Job(programs, lambda program: [sharder.shard(entry) for entry in program.inputs], timeout, run_together)


def assemble_results(job: Job, yielded: Sequence[Sequence[Array]]) -> dict[Result, Array]:
    """The global results, from what each rank yielded. Raises CheckFailed if they leave a hole or disagree."""
    shards = {
        (rank, output): x
        for rank, program in enumerate(job.programs)
        for output, x in zip(program.outputs, yielded[rank], strict=True)
    }
    results = {}
    for result, holders in holders_of(job.programs).items():
        for fault in shard_faults(result, holders):
            raise fault
        with np.errstate(all="ignore"):
            results[result] = assemble_shards(result, {holder: shards[holder] for holder in holders})
    return results


def simulate(programs: Sequence[Program], inputs: Mapping[str, Array], *, widen: bool = False) -> Simulation:
    """Hands each rank its shards of the global `inputs`, runs the ranks, and puts their outputs together.

    Raises CheckFailed if the ranks do not make a world, do not match, hang, or disagree.
    """
    job = make_job(programs, inputs, widen)
    yielded, received = run_together(job, find_backend("numpy"), widen)
    return Simulation(name_results(job.programs, assemble_results(job, yielded)), received)
