"""One run from end to end: files and a checkpoint in, any backend, files and a checkpoint out."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ircli.ir import Program
from ircli.runtime.arrays import Array
from ircli.runtime.backends import Backend
from ircli.runtime.checkpoints.resuming import resume_inputs
from ircli.runtime.checkpoints.saved_files import StoredFiles
from ircli.runtime.checkpoints.store import Saving, files_of
from ircli.runtime.dispatch import announce_fallbacks
from ircli.runtime.inputs.bindings import bind_inputs, name_results, supplied_inputs
from ircli.runtime.inputs.seeded import random_inputs
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.jobs import assemble_results, make_job
from ircli.runtime.memory_guard import require_memory_to_run
from ircli.support.files import real_path, write_together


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
        require_memory_to_run(programs)
    stored = StoredFiles(programs, files)
    saving = None if save is None else Saving(save, programs, resume)
    layers: list[Any] = [
        stored.load(),
        {} if resume is None else resume_inputs(resume, programs, inputs, states_rate),
        inputs,
    ]
    given: Mapping[str, Array] = ChainMap[str, Array](*layers)
    found = supplied_inputs(programs, given)
    if seed is not None:
        given = _draw_missing(programs, found, seed)
    if len(programs) == 1 and programs[0].rank is None:
        results = Interpreter(backend=backend).evaluate(programs[0], bind_inputs(programs, given))
    else:
        job = make_job(programs, given, timeout=timeout)
        if (yielded := backend.run_ranks(job)) is None:
            return {}
        programs, results = job.programs, assemble_results(job, yielded)
    with write_together() as staging:
        staging.read |= stored.only_read()
        if resume is not None and (save is None or real_path(save) != real_path(resume)):
            staging.read |= set(map(real_path, files_of(resume)))
        if saving:
            updates = name_results(programs, {result: x for result, x in results.items() if result.update})
            saving.write(bind_inputs(programs, given) | updates)
        return stored.save(name_results(programs, results))


def _draw_missing(programs: Sequence[Program], given: dict[str, Array], seed: int) -> dict[str, Array]:
    """Inputs that have an initial value keep it."""
    initial = {entry.name for program in programs for entry in program.inputs if entry.init is not None}
    for program in programs:
        own = {entry.name: given[entry.name] for entry in program.inputs if entry.name in given}
        given = {name: x for name, x in random_inputs(program, seed, own).items() if name not in initial} | given
    return given
