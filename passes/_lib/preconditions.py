"""What passes require of the programs that they are given. Each check says which pass to run first."""

from __future__ import annotations

from ircli.ir import Layout, Literal, Program, Value
from ircli.ir.rewriting.calls import CALL
from ircli.ops.structure import reshard
from ircli.support.errors import InputError, Location


def require_pure_program(program: Program) -> None:
    """A whole program, with no calls and no in-place writes."""
    if program.rank is not None:
        hint = "give the whole program that it was made from"
        raise InputError(f"this is the program of rank {program.rank}", Location(program.source), hint)
    for op in program.walk():
        if op.kind.name == CALL and op.attrs["task"] is None:
            raise InputError("this call is not inlined", op.location, "run `functionalize` first")
        if op.kind.name == CALL:
            raise InputError("the program is already scheduled", op.location, "start from its source")
        if op.kind.writes is not None:
            raise InputError(f"{op.kind.name} writes in place", op.location, "run `functionalize` first")


def require_placeable(program: Program) -> None:
    """An op runs where its results lie, so it needs some."""
    require_pure_program(program)
    for op in program.walk():
        if not op.results and not op.regions:
            hint = "run `functionalize` first if it saves tensors; let an op of your own yield its operand"
            raise InputError(f"{op.kind.name} yields nothing, so no layout says which ranks run it", op.location, hint)


def closed_layout(value: Value, location: Location | None) -> Layout:
    layout = value.layout
    if layout is None or not layout.closed:
        raise InputError(f"the layout of {value.name} is still open", location, "run `propagate` first")
    return layout


def plan_location(program: Program, *path: str) -> Location:
    """Where a key of the plan was written."""
    return program.plan.where(*path) or Location(program.source)


def no_effect_error(program: Program, key: str, why: str, hint: str) -> InputError:
    """The refusal of a key of the plan, such as `train.zero`."""
    message = f"`{key}` can take no effect: {why}"
    return InputError(message, plan_location(program, *key.split(".")), f"{hint}; --set {key}=null removes the key")


def require_lowered(program: Program) -> None:
    for op in program.ops:
        if op.kind is reshard and not isinstance(op.operands[0], Literal):
            raise InputError("a reshard is not lowered", op.location, "run `lower-reshards` first")
        for value in op.results:
            closed_layout(value, op.location)
