"""Inputs of an export that were one tensor in the model, though the file lists them apart.

PyTorch reads such a tensor by its last name alone, so the others seem unused. Here they become one input with
several names, for which different values are refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ircli.formats.pytorch.archive import Archive
from ircli.ir import Input, Program, Value
from ircli.support.errors import InputError
from ircli.support.warning_policy import warn

Ties = dict[str, str]  # for the name of an input that nothing reads, the name that is read in its place


def merge_tied_inputs(program: Program, archive: Archive, stored: Collection[str]) -> Program:
    """`stored` names the tensors whose place in memory the file gives, so that their ties are known already."""
    read = {value for op in program.ops for value in op.reads()} | {output.value for output in program.outputs}
    read |= {entry.value for entry in program.inputs if any(o.update and o.name == entry.name for o in program.outputs)}
    arguments = [entry for entry in program.inputs if not entry.param]
    ties = _tie_by_examples(arguments, _find_candidates(arguments, read), archive)
    candidates = _find_candidates([entry for entry in program.inputs if entry.param and entry.name not in stored], read)
    ties |= _tie_by_modules(program, candidates)
    unsure = _find_unsure(program, candidates, ties)
    return _merge_inputs(program.replace(inputs=tuple(x for x in program.inputs if x.name not in unsure)), ties)


def _find_unsure(program: Program, candidates: Mapping[Input, list[Input]], ties: Ties) -> set[str]:
    written = {output.name for output in program.outputs if output.update}
    unsure = set()
    for entry, others in candidates.items():
        # If it is a tied name, it would keep the old value of a tensor that changes.
        if entry.name not in ties and (entry.is_trained or any(other.name in written for other in others)):
            unsure.add(entry.name)
            message = f"{entry.name} is left out: nothing reads it, and a meta export does not say whether it is tied"
            warn("unread-parameter", message, entry.location)
    return unsure


def _find_candidates(inputs: Sequence[Input], read: Collection[Value]) -> dict[Input, list[Input]]:
    """Each unread input, with the later ones that may be read in its place."""
    candidates = {}
    for index, entry in enumerate(inputs):
        if entry.value not in read:
            alike = (x for x in inputs[index:] if (x.value.type, x.is_trained) == (entry.value.type, entry.is_trained))
            if others := [other for other in alike if other.value in read]:
                candidates[entry] = others
    return candidates


def _tie_by_examples(arguments: Sequence[Input], candidates: Mapping[Input, list[Input]], archive: Archive) -> Ties:
    if not candidates:
        return {}
    examples = archive.example_identities()
    if len(examples) == len(arguments):
        same = dict(zip(arguments, examples))
        return {x.name: other.name for x in candidates for other in candidates[x] if same[other] == same[x]}
    for entry, others in candidates.items():
        if len(others) > 1:
            message = f"the export never reads the input {entry.name!r}, and may read another in its place"
            raise InputError(message, entry.location, "export it with a tensor of its own for each input: `x.clone()`")
    return {entry.name: other.name for entry, (other,) in candidates.items()}


def _tie_by_modules(program: Program, candidates: Mapping[Input, list[Input]]) -> Ties:
    """A module that reads another's weight, and never its own of that type, has it for its own."""
    if not candidates:
        return {}
    reads = {(op.origin.module, value) for op in program.walk() for value in op.operands}
    ties = {}
    for entry, others in candidates.items():
        module = entry.name.rpartition(".")[0]
        found = [x.name for x in others if (module, x.value) in reads and not x.name.startswith(f"{module}.")]
        if module and len(found) == 1:
            ties[entry.name] = found[0]
    for entry, (other, *more) in candidates.items():  # a table that only holds what others share, as T5's `shared`
        if not more and other.name in ties.values():
            ties.setdefault(entry.name, other.name)
    return ties


def _merge_inputs(program: Program, ties: Ties) -> Program:
    """Tied names as one input, which stands where the first did, and is called as that."""
    by_name = {entry.name: entry for entry in program.inputs}
    merged: dict[str, Input] = {}
    for entry in program.inputs:
        used = by_name[ties.get(entry.name, entry.name)]
        if first := merged.get(used.name):
            merged[used.name] = first._replace(aliases=(*first.aliases, entry.name))
        else:
            used.value.name = entry.value.name
            merged[used.name] = entry.with_value(used.value)
    outputs = (x._replace(name=merged[x.name].name) if x.update else x for x in program.outputs)
    return program.replace(inputs=tuple(merged.values()), outputs=tuple(outputs))
