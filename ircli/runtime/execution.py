"""One run from end to end: files and a checkpoint in, any backend, files and a checkpoint out."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ircli.formats.files import real_path, together
from ircli.ir import Program
from ircli.runtime.arrays import Array
from ircli.runtime.backends import Backend
from ircli.runtime.checkpoints import Saving, files_of
from ircli.runtime.dispatch import announce_fallbacks
from ircli.runtime.footprint import require_room
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.jobs import assembled, job_of
from ircli.runtime.resuming import resumed
from ircli.runtime.samples import random_inputs
from ircli.runtime.stored import StoredFiles
from ircli.runtime.tensors import bind, by_name, supplied


class Folders(NamedTuple):
    """That of the program's own `files`, and those of the checkpoints to `resume` from and to `save`."""

    files: str | Path | None = None
    resume: str | Path | None = None
    save: str | Path | None = None


def execute(
    programs: Sequence[Program],
    inputs: Mapping[str, Array],
    backend: Backend,
    folders: Folders,
    seed: int | None,
    fallback: bool,
    timeout: float,
    states_rate: bool | None = None,
) -> dict[str, Array]:
    """Runs one whole program or a world of ranks. It writes its checkpoint and its files, or neither."""
    files, resume, save = folders
    announce_fallbacks(programs, backend, fallback)
    if backend.simulated:
        require_room(programs)
    stored = StoredFiles(programs, files)
    saving = None if save is None else Saving(save, programs, resume)
    layers: list[Any] = [
        stored.load(),
        {} if resume is None else resumed(resume, programs, inputs, states_rate),
        inputs,
    ]
    given: Mapping[str, Array] = ChainMap[str, Array](*layers)
    found = supplied(programs, given)
    if seed is not None:
        given = _with_drawn(programs, found, seed)
    if len(programs) == 1 and programs[0].rank is None:
        results = Interpreter(backend=backend).evaluate(programs[0], bind(programs, given))
    else:
        job = job_of(programs, given, timeout=timeout)
        if (yielded := backend.run_ranks(job)) is None:
            return {}
        programs, results = job.programs, assembled(job, yielded)
    with together() as staging:
        staging.read |= stored.only_read()
        if resume is not None and (save is None or real_path(save) != real_path(resume)):
            staging.read |= set(map(real_path, files_of(resume)))
        if saving:
            updates = by_name(programs, {result: x for result, x in results.items() if result.update})
            saving.write(bind(programs, given) | updates)
        return stored.save(by_name(programs, results))


def _with_drawn(programs: Sequence[Program], given: dict[str, Array], seed: int) -> dict[str, Array]:
    """Inputs that have an initial value keep it."""
    initial = {entry.name for program in programs for entry in program.inputs if entry.init is not None}
    for program in programs:
        own = {entry.name: given[entry.name] for entry in program.inputs if entry.name in given}
        given = {name: x for name, x in random_inputs(program, seed, own).items() if name not in initial} | given
    return given
