"""What passes require of the programs that they are given. Each check says which pass to run first."""

from __future__ import annotations

from math import prod

from ircli.analysis.varying import Varying
from ircli.ir import Layout, Literal, Program, Value
from ircli.ir.rewriting.calls import CALL
from ircli.ops import manual
from ircli.ops.structure import reshard
from ircli.support.errors import InputError, Location


def require_pure_program(program: Program) -> None:
    """A whole program, with no calls and no in-place writes."""
    if program.rank is not None:
        hint = "give the whole program that it was made from"
        raise InputError(f"this is the program of rank {program.rank}", Location(program.source), hint)
    if not any(kind.name == CALL or kind.writes is not None for kind in program.kinds()):
        return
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


def require_manual_axes(program: Program, varying: Varying) -> None:
    """A manual region is written for the sizes of its axes, and nothing else may use those while a value varies."""
    if program.kinds().isdisjoint(manual.MANUAL):
        return
    sizes = program.mesh.sizes
    for op in program.walk():
        if op.kind in manual.MANUAL:
            names, size = manual.axis_names(op), op.attrs["size"]
            if prod(sizes.get(name, 0) for name in set(names)) != size or len(set(names)) < len(names):
                message = f"{op.kind} is written for {size} ranks along {op.attrs['over']}, but the mesh is {sizes}"
                raise InputError(message, op.location, "a manual region cannot be resized: write it for this mesh")
            if op.kind is manual.split and (again := varying[op.operands[0]].intersection(names)):
                raise InputError(f"{op.operands[0].name} varies over {min(again)} already", op.location)
        for value in op.results:
            if used := [axis for axis in value.layout.axes if axis.name in varying[value]] if value.layout else []:
                raise InputError(f"{value.name} varies over {used[0].name}, which cannot also shard it", op.location)
    for output in program.outputs:
        if axes := varying[output.value]:
            hint = "end the manual region with `manual.join` or `manual.replicated`"
            raise InputError(f"output {output.name} varies over {min(axes)}", output.location, hint)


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
    if reshard not in program.kinds() and all(type_.layout and type_.layout.closed for type_ in program.types()):
        return
    for op in program.ops:
        if op.kind is reshard and not isinstance(op.operands[0], Literal):
            raise InputError("a reshard is not lowered", op.location, "run `lower-reshards` first")
        for value in op.results:
            closed_layout(value, op.location)
