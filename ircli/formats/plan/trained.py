"""The plan's `train.params`: which inputs are trained."""

from __future__ import annotations

from ircli.formats.plan.patterns import NameTable, inputs_by_name
from ircli.ir import Input, Program, dtypes
from ircli.ir.plan import Train
from ircli.support.errors import InputError

GRADIENT_SUFFIX = ".grad"


def can_train(entry: Input) -> bool:
    """A plan never lifts `stop_gradient`: where no gradient could flow, a dump does not show what it detaches."""
    return dtypes.is_float(entry.value.dtype) and not entry.stop_gradient


def has_gradients(program: Program) -> bool:
    """Whether a backward pass or an optimizer is part of the program already."""
    gradients = {entry.name + GRADIENT_SUFFIX for entry in program.inputs}
    named = any(output.name in gradients for output in program.outputs)
    return named or any(op.origin.phase in ("backward", "optimizer") for op in program.walk())


def updates_weights(program: Program) -> bool:
    """Whether the program itself gives a trained parameter a new value."""
    updated, overwritten = {output.name for output in program.outputs if output.update}, program.overwritten()
    return any(entry.is_trained and (entry.name in updated or entry.value in overwritten) for entry in program.inputs)


def mark_trained(program: Program, train: Train) -> Program:
    """Makes the inputs that match `train.params` parameters, and freezes all other parameters."""
    by_name, chosen = inputs_by_name(program), set()
    table = NameTable(by_name)
    for position, pattern in enumerate(train.params):
        location = train.where("params", position)
        names = table.require(pattern, "input or parameter", location)
        trainable = {index for name in names for index in by_name[name] if can_train(program.inputs[index])}
        if not trainable:
            hint = "only floats without stop_gradient can be; export the model with these as trainable parameters"
            raise InputError(f"{pattern!r} matches {names[0]}, but nothing that can be trained", location, hint)
        chosen |= trainable
    if has_gradients(program) or (updates_weights(program) and train.loss is None):
        message = "`train.params` can take no effect: the program is a finished step, with its own gradients or updates"
        raise InputError(message, train.where("params"), "give the key with the forward program, or leave it out")
    inputs = list(program.inputs)
    for index, entry in enumerate(inputs):
        if index in chosen:
            inputs[index] = entry._replace(param=True)
        elif entry.param:
            inputs[index] = entry._replace(stop_gradient=True)
    return program.replace(inputs=tuple(inputs))
