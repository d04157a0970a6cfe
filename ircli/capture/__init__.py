"""Runs a user's script once per rank, and records what each rank does. There is a subpackage per framework.

This process never imports a framework: only the ranks' processes do.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ircli.capture.link import Job, Recording
from ircli.capture.observations import Observation, Watch
from ircli.capture.server import run_ranks
from ircli.formats import parse_program, write
from ircli.formats.rank_folders import write_ranks
from ircli.ir.rewriting.rewriter import builder_for, clone_ops
from ircli.support.errors import InputError, Location, suggest
from ircli.support.files import read_bytes, write_together
from ircli.support.limits import MAX_RANKS, require_processes
from ircli.support.text import name_ranks

_SUBPACKAGES = {"torch": "pytorch", "paddle": "paddle"}
_LAUNCHES = re.compile(rb"\b(spawn|start_processes|Process)\(")


class Capture(NamedTuple):
    """The `files` of a folder of rank programs. If the script hangs, `stuck` says where each rank stopped.

    `is_distributed` is false if there are several ranks and none communicates. `steps` are the optimizer's.
    """

    files: Mapping[str, str]
    stuck: Mapping[int, str]
    is_distributed: bool = True
    steps: int = 0
    observations: Mapping[int, Observation] = {}

    def save(self, folder: str | Path) -> None:
        with write_together(apart=True):  # so that the folder can be read at once
            write_ranks(folder, self.files)


def record(
    script: str,
    arguments: Sequence[str],
    world: int,
    *,
    module: bool,
    steps: int | None,
    ranks: Iterable[int] | None,
    fake: bool,
    framework: str | None,
    timeout: float,
    quiet: bool,
    watch: Watch | None = None,
) -> Capture:
    source = b"" if module else read_bytes(script)
    framework = framework or _guess_framework(source)
    if framework not in _SUBPACKAGES:
        raise InputError(f"cannot capture scripts for {framework!r}", hint=suggest(framework, _SUBPACKAGES))
    if not 1 <= world <= MAX_RANKS:
        raise InputError(f"a world has 1 to {MAX_RANKS} ranks, not {world}")
    alone = fake or framework == "paddle"
    chosen = list(range(world)) if ranks is None else sorted(set(ranks))
    if not chosen or not 0 <= chosen[0] <= chosen[-1] < world:
        raise InputError(f"the ranks to capture must be some of 0 to {world - 1}")
    if len(chosen) < world and not fake:
        raise InputError("ranks that exchange data must all run", hint="add --fake, or leave out --ranks")
    if fake and framework == "paddle":
        raise InputError("--fake is for PyTorch scripts", Location(script), "Paddle's are captured without data anyway")
    if steps is not None and (steps < 1 or framework == "paddle"):
        raise InputError("--steps takes a PyTorch script, and 1 or more steps", Location(script))
    if watch and framework == "paddle":
        raise InputError("check takes PyTorch scripts", Location(script), "capture this one, and verify its folder")
    if not alone:
        require_processes(world, "record it with --fake")
    _require_framework(framework, script)
    job = Job(script, module, tuple(arguments), _SUBPACKAGES[framework], world, fake, steps, watch)
    at_once = min(os.cpu_count() or 1, 8) if alone else world
    runs = run_ranks(job, chosen, at_once, bool(_LAUNCHES.search(source)), timeout, quiet)
    if missing := [rank for rank in chosen if rank not in runs]:
        raise InputError(f"the script starts no worker for {name_ranks(missing)}", Location(script), "change --world")
    runs = {rank: runs[rank] for rank in chosen}
    recordings = [recording for each in runs.values() for recording in each]
    return Capture(
        _collect_files(job, runs),
        {rank: each[-1].stuck for rank, each in runs.items() if each[-1].stuck},
        world == 1 or any(recording.communicates for recording in recordings),
        max(recording.steps for recording in recordings),
        {rank: each[0].observation for rank, each in runs.items() if each[0].observation},
    )


def _guess_framework(source: bytes) -> str:
    """A script that names neither framework may still reach one through its own modules."""
    imports = b" ".join(re.findall(rb"^\s*(?:import [\w., ]+|from \w+)", source, re.MULTILINE))
    named = [name for name in _SUBPACKAGES if re.search(rf"[ ,]{name}\b".encode(), imports)]
    candidates = named or list(_SUBPACKAGES)
    return next(filter(_is_installed, candidates), candidates[0])


def _is_installed(framework: str) -> bool:
    spec = find_spec(framework)
    return spec is not None and spec.origin is not None  # a mere folder of that name has no origin


def _require_framework(framework: str, script: str) -> None:
    if os.name != "posix":
        raise InputError("capture needs Linux or macOS")
    if not _is_installed(framework):
        hint = "install ircli where the script runs, or name its framework with --framework"
        raise InputError(f"{framework} is not installed for {sys.executable}", Location(script), hint)


def _collect_files(job: Job, runs: Mapping[int, Sequence[Recording]]) -> dict[str, str]:
    if job.framework == "paddle":
        from ircli.capture.paddle import merge_recordings

        return merge_recordings({rank: each[0] for rank, each in runs.items()})
    return {name: _join_runs([run.files[name] for run in each]) for each in runs.values() for name in each[0].files}


def _join_runs(texts: Sequence[str]) -> str:
    """One program for the workers that were a rank, one after another."""
    if len(texts) == 1:
        return texts[0]
    first, *later = map(parse_program, texts)
    builder = builder_for(first)
    ops = [op for program in later for op in clone_ops(program.ops, {}, builder)]
    return write(first.replace(ops=(*first.ops, *ops)))
