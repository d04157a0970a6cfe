"""The global tensors that go into programs and come out of them, by their outside names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ircli.ir import Input, Program, dtypes
from ircli.ir.ports import Result, global_type, tied_names
from ircli.runtime.arrays import Array, convert_array, make_scalar, storage_dtype
from ircli.runtime.inputs.near_misses import require_no_near_miss
from ircli.runtime.inputs.optimizer_state import require_complete_state
from ircli.support.errors import InputError, suggest


def supplied_inputs(programs: Sequence[Program], given: Mapping[str, Array], widen: bool = False) -> dict[str, Array]:
    """Those inputs that a user has `given` under any of their names, checked and converted.

    Raises InputError for a near miss of a name, and for a part of an optimizer's state.
    """
    found = _find_given(programs, given, widen)
    require_no_near_miss(programs, given)
    require_complete_state(_declared_inputs(programs), found)
    return found


def _find_given(programs: Sequence[Program], given: Mapping[str, Array], widen: bool) -> dict[str, Array]:
    tied = tied_names(programs)
    found: dict[str, Array] = {}
    for entry in _declared_inputs(programs):
        names = [name for name in tied[entry.name] if name in given]
        tensors = [_convert_input(entry, name, np.asarray(given[name]), widen) for name in names]
        for name, tensor in zip(names[1:], tensors[1:]):
            if not np.array_equal(tensor, tensors[0], equal_nan=True):
                message = f"{names[0]!r} and {name!r} are one tensor, but are given different values"
                raise InputError(message, entry.location, "give only one of them")
        if tensors:
            found[entry.name] = tensors[0]
    return found


def bind_inputs(programs: Sequence[Program], given: Mapping[str, Array], widen: bool = False) -> dict[str, Array]:
    """The global tensor of every input: the one that is given, or else its initial value."""
    tensors = _find_given(programs, given, widen)
    missing, defaulted = [], False
    for entry in _declared_inputs(programs):
        if entry.name not in tensors and entry.init is not None:
            defaulted = True
            shape, dtype = global_type(entry).shape, storage_dtype(entry.value.dtype, widen)
            tensors[entry.name] = np.broadcast_to(make_scalar(entry.init, dtype), shape)
        elif entry.name not in tensors:
            missing.append(entry)
    if missing:
        listed = missing if len(missing) <= 20 else missing[:4]
        names = ", ".join(f"{entry.name} ({global_type(entry)})" for entry in listed)
        more = f" and {len(missing) - len(listed)} more" if listed is not missing else ""
        unused = set(given).difference(tied_names(programs))
        hint = f"of the tensors given, {suggest(missing[0].name, unused)}" if unused else "supply them with --inputs"
        if (at := missing[0].location) and at.file.endswith(".pt2") and missing[0].param:
            hint += f"; the export's own weights come with --inputs {at.file}"
        raise InputError(f"no tensor is given for {names}{more}", at, hint)
    if defaulted:
        supplied_inputs(programs, given, widen)
    return tensors


def name_results(programs: Sequence[Program], results: Mapping[Result, Array]) -> dict[str, Array]:
    """Outputs, and then updates under each of their names, as arrays of their own."""
    tied = tied_names(programs)
    named = {}
    for result in sorted(results, key=lambda result: result.update):
        names = tied.get(result.name, (result.name,)) if result.update else (result.name,)
        named.update(dict.fromkeys(names, np.array(results[result], order="C")))
    return named


def _declared_inputs(programs: Sequence[Program]) -> list[Input]:
    """One input for each outside name; one with an initial value, if there is any."""
    declared: dict[str, Input] = {}
    for entry in (entry for program in programs for entry in program.inputs):
        first = declared.setdefault(entry.name, entry)
        if global_type(first) is not global_type(entry):
            message = f"input {entry.name!r} is both a {global_type(first)} and a {global_type(entry)}"
            raise InputError(message, entry.location, "an input that names no shard is the full tensor")
        if first.init is None and entry.init is not None:
            declared[entry.name] = entry
    return list(declared.values())


def _convert_input(entry: Input, name: str, tensor: Array, widen: bool) -> Array:
    wanted = global_type(entry)
    if tensor.shape != wanted.shape:
        message = f"input {name!r} needs the shape {list(wanted.shape)}, but is given {list(tensor.shape)}"
        raise InputError(message, entry.location)
    if tensor.dtype.kind not in "biuf" and tensor.dtype.name != "bfloat16":
        raise InputError(f"input {name!r} needs {wanted.dtype}, but is given {tensor.dtype}", entry.location)
    with np.errstate(all="ignore"):
        fitted = convert_array(tensor, storage_dtype(wanted.dtype, widen))
        if not dtypes.is_float(wanted.dtype) and fitted is not tensor and not np.array_equal(fitted, tensor):
            message = f"input {name!r} needs {wanted.dtype}, which cannot hold {tensor[fitted != tensor].flat[0]}"
            raise InputError(message, entry.location)
    return fitted
