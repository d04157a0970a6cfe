"""Sorts the ranks of a lowered program into classes, by the mesh axes along which they differ only in position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ircli.ir import Axis, ClassAxis, Layout, Program, TensorType
from ircli.ir.rank_classes import RanksDiffer, shifts_between
from ircli.sharding.local_shards import unequal_terms, uneven_axes
from ircli.sharding.reshard.halo import stitched_over
from ircli.support.plugins import is_built_in


def classes_of(lowered: Program, program_of: Callable[[int], Program], alike: bool) -> dict[int, Program]:
    """The first rank of each class, with its program. An axis's shifts are read off the next rank along it.

    An axis along which that next rank is unlike is given up. Unless the passes treat ranks `alike`, all are.
    """
    axes = uniform_axes(lowered) if alike and program_of(0).rank is not None and not program_of(0).layouts() else []
    while True:
        classes = {}
        try:
            for rank in ranks_by_class(lowered, axes):
                first, spreads = program_of(rank), []
                for axis in axes:
                    shifts = shifts_between(first, program_of(rank + axis.stride))
                    spreads.append(ClassAxis(axis.name, axis.size, axis.stride, shifts))
                classes[rank] = first.replace(stands_for=tuple(spreads))
            return classes
        except RanksDiffer:
            axes.remove(axis)


def ranks_by_class(lowered: Program, axes: Sequence[Axis]) -> dict[int, Sequence[int]]:
    """Under the first rank of each class, all that differ from it only along some of the `uniform_axes`."""
    if not axes:
        return {rank: (rank,) for rank in range(lowered.count_ranks())}
    mesh = lowered.mesh
    firsts = mesh.group([axis for axis in mesh.axes if axis not in axes], 0)
    return {first: mesh.group(axes, first) for first in firsts}


def uniform_axes(program: Program) -> list[Axis]:
    """The axes that no slice fixes, that cut evenly and as a whole, and along which all ranks do their part alike."""
    mesh = program.mesh
    if program.named_meshes() or mesh.grid != tuple(range(program.count_ranks())):
        return []
    irregular = {axis.name for output in program.outputs for axis, _ in (output.layout or Layout(mesh)).partial}
    irregular.update(name for tensor in tensors_of(program) for name in _irregular_in(tensor))
    irregular.update(axis.name for step in steps_in(program, "defer") for axis in unequal_terms(*step))
    irregular.update(_unknown_positions(program))
    irregular.update(axis.name for op in program.walk() for axis in stitched_over(op))
    for source, target in steps_in(program, "exchange"):
        if source.layout and target.layout:
            irregular.update(_permuted(source.layout, target.layout))
    return [axis for axis in mesh.axes if axis.size > 1 and axis.name not in irregular]


def tensors_of(program: Program) -> set[TensorType]:
    return {tensor for type_ in {value.type for value in program.values()} for tensor in type_.tensors}


def steps_in(program: Program, kind: str) -> set[tuple[TensorType, TensorType]]:
    """The source and the target of each step of this kind that the reshard planner has put there."""
    name = f"mesh.{kind}"
    return {(op.operands[0].tensor, op.results[0].tensor) for op in program.walk() if op.kind.name == name}


def _irregular_in(tensor: TensorType) -> Iterator[str]:
    if layout := tensor.layout:
        yield from (name for name, _ in layout.mesh.at)
        yield from (axis.name for axis in layout.axes if axis.size != axis.full_size)
        yield from (axis.name for axis in uneven_axes(tensor))


def _unknown_positions(program: Program) -> Iterator[str]:
    """The axes of plug-ins' ops that depend on position. Only a built-in rule is known to be linear in it."""
    for op in program.walk():
        if op.kind.local_rule and not is_built_in(op.kind.local_rule):
            yield from (axis.name for value in op.operands + op.results if value.layout for axis in value.layout.axes)


def _permuted(source: Layout, target: Layout) -> set[str]:
    """An axis may go on cutting as it did, or be one of the last cuts that only one side has."""
    names: set[str] = set()
    both = {axis.name for axis in source.axes} & {axis.name for axis in target.axes}
    for old, new in zip(source.cuts, target.cuts):
        short, long = sorted((old, new), key=len)
        if long[: len(short)] != short:
            names.update(axis.name for axis in old + new)
        names.update(axis.name for axis in long[len(short) :] if axis.name in both)
    return names
