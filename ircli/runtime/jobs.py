"""Running rank programs on any backend: sharding global inputs, and putting the outputs together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ircli.comm.world import rank_of, world_faults
from ircli.ir import Program
from ircli.ir.ports import Result, holders_of, shard_faults
from ircli.runtime.arrays import Array
from ircli.runtime.backends import TIMEOUT, Job
from ircli.runtime.inputs.bindings import bind_inputs
from ircli.runtime.inputs.shards import Sharder, assemble_shards
from ircli.support.errors import InputError


class RankError(InputError):
    """An error that one rank met as it ran, such as an index out of range."""

    def __init__(self, rank: int, cause: InputError) -> None:
        super().__init__(f"on rank {rank}, {cause.message}", cause.location, cause.hint)
        self.rank = rank
        self.cause = cause


def make_job(
    programs: Sequence[Program], inputs: Mapping[str, Array], widen: bool = False, timeout: float = TIMEOUT
) -> Job:
    """Raises CheckFailed if the programs do not make a world."""
    for fault in world_faults(programs):
        raise fault
    programs = sorted(programs, key=rank_of)
    sharder = Sharder(bind_inputs(programs, inputs, widen))
    return Job(programs, lambda program: [sharder.shard(entry) for entry in program.inputs], timeout)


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
