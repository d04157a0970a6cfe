"""Records a Paddle script that uses static auto-parallel: its whole program, and what Paddle makes of it per rank.

The script runs until Paddle has partitioned its program, and stops before a process group is made.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from ircli.capture.link import Job, Link, Recording
from ircli.capture.locations import find_user_line
from ircli.capture.patching import patch
from ircli.formats.signature import digest, sign_text
from ircli.support.errors import Location

WHOLE_FILE, _GROUPS_FILE = "program.pir", "groups.json"


def start(job: Job, link: Link) -> _Recorder:
    # Paddle reads its place in the world from these. No endpoint is ever opened.
    endpoints = [f"127.0.0.1:{6170 + rank}" for rank in range(job.world)]
    os.environ.update(
        PADDLE_TRAINER_ID=str(link.rank),
        PADDLE_TRAINERS_NUM=str(job.world),
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[link.rank],
    )
    os.environ.pop("POD_NAME", None)  # with it, `to_static` joins a cluster
    return _Recorder(job, link)


def merge_recordings(recordings: Mapping[int, Recording]) -> dict[str, str]:
    """The folder's files. `c_embedding` makes the whole program differ by rank, and rank 0's is the plain one."""
    files = {name: text for recording in reversed(list(recordings.values())) for name, text in recording.files.items()}
    groups = {rank: json.loads(recording.files[_GROUPS_FILE]) for rank, recording in recordings.items()}
    del files[_GROUPS_FILE]
    table = json.dumps(groups) + "\n"
    vouching = f"; that of {_GROUPS_FILE} is {digest(table)}\n"
    return {name: sign_text("# ", vouching + text) for name, text in files.items()} | {_GROUPS_FILE: table}


class _Recorder:
    def __init__(self, job: Job, link: Link) -> None:
        import paddle.distributed as dist
        from paddle.distributed.auto_parallel.static import engine

        self._job, self._link, self._whole = job, link, ""
        patch("apply_partition_pass", engine)(self._partition)
        patch("_parallel_pir", engine.Engine)(self._parallelise)
        patch("init_parallel_env", dist)(lambda original, *args, **kwargs: None)
        patch("init", dist.fleet)(lambda original, *args, **kwargs: None)

    def finish(self) -> NoReturn:
        hint = "capture takes a Paddle script that calls `paddle.distributed.to_static`, and then uses its model"
        self._link.refuse("the script ended before Paddle partitioned a program", Location(self._job.script), hint)

    def explain(self, error: BaseException) -> str | None:
        return None

    def _partition(self, original: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        self._whole = self._whole or str(program)  # the pass calls itself for each region
        return original(program, *args, **kwargs)

    def _parallelise(self, original: Any, engine: Any, mode: str) -> NoReturn:
        from paddle.distributed.auto_parallel.static.process_group import get_all_process_groups

        for name in ("pipeline", "gradient_merge"):
            if getattr(engine._strategy, name).enable:
                message = f"`strategy.{name}` splits the rank's program into jobs, which capture does not record"
                hint = "turn it off for the capture: stages that are given by meshes are still recorded"
                self._link.refuse(message, find_user_line(), hint)
        original(engine, mode)
        rank = self._link.rank
        groups = {group.id: list(map(int, group.ranks)) for group in get_all_process_groups()}
        if (highest := max((member for group in groups.values() for member in group), default=0)) >= self._job.world:
            self._link.refuse(f"the script's meshes name rank {highest}", find_user_line(), "raise --world")
        files = {
            WHOLE_FILE: self._whole,
            f"rank{rank}.pir": str(engine._pir_dense_main_progs[mode]),
            _GROUPS_FILE: json.dumps({ring: members for ring, members in groups.items() if rank in members}),
        }
        self._link.end(Recording(files))
