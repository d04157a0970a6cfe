"""What a run takes from a checkpoint, and what from its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ircli.ir import Input, Program
from ircli.ir.ports import tied_names
from ircli.runtime.arrays import Array
from ircli.runtime.checkpoints.store import holdings, load_checkpoint
from ircli.runtime.inputs.near_misses import require_no_near_miss
from ircli.runtime.inputs.optimizer_state import (
    DEFAULT_RATE,
    LEARNING_RATE,
    format_names,
    is_state_name,
    learning_rates,
)
from ircli.support.errors import InputError, Location


def resume_inputs(
    folder: str | Path, programs: Sequence[Program], inputs: Mapping[str, Array], states_rate: bool | None
) -> dict[str, Array]:
    """The tensors of a checkpoint that go before the `inputs`, under all tied names.

    `states_rate` is whether the plan gives `optimizer.lr`; None for a step that was made earlier.
    """
    stored, tied, place = load_checkpoint(folder), tied_names(programs), Location(str(folder))
    found = {name: stored[key] for key in stored if key in tied for name in tied[key]}
    found |= {key: x for key, x in stored.items() if key in tied}  # untied weights that differ are then refused
    given = {name for key in inputs if key in tied for name in tied[key]}
    rates = [entry for entry in learning_rates(programs) if entry.name in found]
    of_rates = {name for entry in rates for name in tied[entry.name]}
    require_no_near_miss(programs, inputs, besides=found.keys() - of_rates)
    _require_same_model(programs, stored, found, given, place)
    overridden: set[str] = set()
    updated = {output.name for program in programs for output in program.outputs if output.update}
    for rate in rates:
        if rate.name in given or (rate.name not in updated and _is_stated(rate, found, states_rate, place)):
            overridden.update(tied[rate.name])
    return {name: x for name, x in found.items() if name not in overridden}


def _require_same_model(
    programs: Sequence[Program], stored: Mapping[str, Array], found: Mapping[str, Array], given: set[str], at: Location
) -> None:
    """An optimizer's state may go unread."""
    used = set(map(id, found.values()))
    unused = [name for name, x in stored.items() if id(x) not in used and not is_state_name(name)]
    faults = []
    if lacking := _find_lacking(programs, found, given):
        faults.append(f"it does not hold {format_names(lacking)}")
    if unused or not found:
        faults.append(f"the program does not read its {format_names(unused or stored)}")
    if faults:
        hint = "resume the program that saved it; to take only the tensors whose names match, give it to --inputs"
        raise InputError(f"this is a checkpoint of another model: {', and '.join(faults)}", at, hint)


def _find_lacking(programs: Sequence[Program], found: Mapping[str, Array], given: set[str]) -> list[str]:
    """The inputs may add weights, if they hold none of the checkpoint's. An optimizer's state may start afresh."""
    starts = given | {entry.name for program in programs for entry in program.inputs if entry.init is not None}
    supplied = set(filter(is_state_name, starts))
    if all(map(is_state_name, given.intersection(found))):
        supplied |= given
    return [name for name in holdings(programs) if name not in found and name not in supplied]


def _is_stated(rate: Input, found: Mapping[str, Array], states_rate: bool | None, place: Location) -> bool:
    if rate.name != LEARNING_RATE or rate.init != DEFAULT_RATE:
        return rate.init is not None
    if states_rate is None and not np.allclose(saved := found[rate.name].astype(float), DEFAULT_RATE, 1e-6, 0):
        message = (
            f"the checkpoint's learning rate is {saved.flat[0]:g}, and the program's {DEFAULT_RATE:g} may be a default"
        )
        raise InputError(message, place, f"say which is meant: supply {rate.name} with --inputs")
    return bool(states_rate)
