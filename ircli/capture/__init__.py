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
from ircli.capture.processes import run_ranks
from ircli.formats.rank_folders import write_ranks
from ircli.support.errors import InputError, Location, suggest
from ircli.support.files import read_bytes, write_together
from ircli.support.limits import MAX_RANKS, require_processes

_SUBPACKAGES = {"torch": "pytorch", "paddle": "paddle"}


class Capture(NamedTuple):
    """The `files` of a folder of rank programs. If the script hangs, `stuck` says where each rank stopped."""

    files: Mapping[str, str]
    stuck: Mapping[int, str]

    def save(self, folder: str | Path) -> None:
        with write_together(apart=True):  # so that the folder can be read at once
            write_ranks(folder, self.files)


def record(
    script: str,
    arguments: Sequence[str],
    world: int,
    *,
    ranks: Iterable[int] | None,
    fake: bool,
    framework: str | None,
    timeout: float,
    quiet: bool,
) -> Capture:
    source = read_bytes(script)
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
    if not alone:
        require_processes(world, "record it with --fake")
    _require_framework(framework, script)
    job = Job(script, tuple(arguments), _SUBPACKAGES[framework], world, fake)
    recordings = run_ranks(job, chosen, min(os.cpu_count() or 1, 8) if alone else world, timeout, quiet)
    stuck = {rank: recording.stuck for rank, recording in recordings.items() if recording.stuck}
    return Capture(_collect_files(job, recordings), stuck)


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


def _collect_files(job: Job, recordings: Mapping[int, Recording]) -> dict[str, str]:
    if job.framework == "paddle":
        from ircli.capture.paddle import merge_recordings

        return merge_recordings(recordings)
    return {name: text for recording in recordings.values() for name, text in recording.files.items()}
