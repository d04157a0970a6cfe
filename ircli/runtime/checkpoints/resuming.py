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
from ircli.runtime.inputs.optimizer_state import DEFAULT_RATE, LEARNING_RATE, learning_rates, names_state, some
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
    starts = given | {entry.name for program in programs for entry in program.inputs if entry.init is not None}
    absent = [name for name in holdings(programs) if name not in found and not (names_state(name) and name in starts)]
    _require_same_model(stored, found, absent, given, place)
    updated = {output.name for program in programs for output in program.outputs if output.update}
    outvoted = {
        name
        for entry in rates
        if entry.name in given or (entry.name not in updated and _is_stated(entry, found, states_rate, place))
        for name in tied[entry.name]
    }
    return {name: x for name, x in found.items() if name not in outvoted}


def _require_same_model(
    stored: Mapping[str, Array], found: Mapping[str, Array], absent: Sequence[str], given: set[str], place: Location
) -> None:
    """An optimizer's state may go unread. The inputs may add weights, if they hold none of the checkpoint's."""
    used = set(map(id, found.values()))
    unused = [name for name, x in stored.items() if id(x) not in used and not names_state(name)]
    adds_weights = all(names_state(name) for name in given.intersection(found))
    lacking = [name for name in absent if not (adds_weights and name in given)]
    if unused or lacking or not found:
        faults = [f"it does not hold {some(lacking)}"] * bool(lacking)
        faults += [f"the program does not read its {some(unused or stored)}"] * bool(unused or not found)
        hint = "resume the program that saved it; to take only the tensors whose names match, give it to --inputs"
        raise InputError(f"this is a checkpoint of another model: {', and '.join(faults)}", place, hint)


def _is_stated(rate: Input, found: Mapping[str, Array], states_rate: bool | None, place: Location) -> bool:
    if rate.name != LEARNING_RATE or rate.init != DEFAULT_RATE:
        return rate.init is not None
    if states_rate is None and not np.allclose(saved := found[rate.name].astype(float), DEFAULT_RATE, 1e-6, 0):
        message = (
            f"the checkpoint's learning rate is {saved.flat[0]:g}, and the program's {DEFAULT_RATE:g} may be a default"
        )
        raise InputError(message, place, f"say which is meant: supply {rate.name} with --inputs")
    return bool(states_rate)
