"""Runs programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ircli.api.completing import complete_ranks
from ircli.api.partitioning import list_programs, meaning
from ircli.ir import Program

if TYPE_CHECKING:
    from numpy.typing import NDArray


def run(
    program: Program | Sequence[Program],
    inputs: Mapping[str, NDArray[Any]],
    *,
    seed: int | None = None,
    backend: str = "numpy",
    fallback: bool = True,
    timeout: float = 600.0,
    files: str | Path | None = None,
    resume: str | Path | None = None,
    save: str | Path | None = None,
) -> dict[str, NDArray[Any]]:
    """The outputs and updates, by name: of a whole program on one device, or of rank programs together.

    With a `seed`, inputs that are neither given nor have an initial value are drawn at random. The other keywords
    are the options of `ircli run`. Under torchrun, rank 0 gets the results and the others get none.
    """
    from ircli.runtime.backends import find_backend
    from ircli.runtime.execution import Folders, execute

    programs = list_programs(program)
    is_whole_program, device = programs[0].rank is None, find_backend(backend)
    optimizer = programs[0].plan.train.optimizer if is_whole_program else None
    states_rate = None if optimizer is None else "lr" in optimizer.given
    programs = [meaning(programs[0])] if is_whole_program else complete_ranks(programs)
    if not is_whole_program and not device.simulated:
        from ircli.verify.comm import require_matched

        require_matched(programs)
    return execute(programs, inputs, device, Folders(files, resume, save), seed, fallback, timeout, states_rate)
