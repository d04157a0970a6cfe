"""Classes of ranks: those that differ only in position, that is in offsets, groups and peers.

Before any rank program is made, a class is the ranks along the mesh axes, or minor parts of them, that no `Asymmetry`
of the lowered program involves. That is what `partition --distinct` stores. A report may tell less apart, and joins
the classes that agree in a key: what their asymmetries cost, or the outline of their programs.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, takewhile
from math import gcd, lcm
from operator import eq
from typing import NamedTuple

from ircli.ir import Axis, ClassAxis, Layout, Mesh, Program, Shape, TensorType, lookup
from ircli.ir.boxes import extent, volume
from ircli.ir.mesh import count_shards
from ircli.ir.rank_classes import RanksDiffer, make_class
from ircli.ir.signatures import signature_of
from ircli.ops import manual
from ircli.ops.scheduling import call
from ircli.sharding.local_shards import unequal_term_axes, uneven_axes
from ircli.sharding.reshard.halo import halo_axes
from ircli.sharding.reshard.transfers import plan_recvs, plan_sends
from ircli.support.plugins import is_built_in

Classes = Mapping[int, Sequence[int]]  # all ranks of each class, under the first
RankKey = Callable[[int], Hashable]


class Asymmetry(NamedTuple):
    """Something that ranks do differently along some `axes`. Ranks with an equal `cost_key` pay the same for it."""

    axes: Sequence[Axis]
    cost_key: RankKey | None = None


def classes_of(lowered: Program, program_of: Callable[[int], Program], alike: bool) -> dict[int, Program]:
    """The first rank of each class, with its program.

    An axis along which the next rank differs in more is given up. Unless the passes treat ranks `alike`, all are.
    """
    axes = []
    if alike and program_of(0).rank is not None and not program_of(0).layouts():
        axes = uniform_axes(lowered, find_asymmetries(lowered))
    while True:
        along = [ClassAxis(axis.name, axis.size, axis.stride, {}) for axis in axes]
        try:
            return {rank: make_class(rank, along, program_of) for rank in group_ranks(lowered, axes)}
        except RanksDiffer as error:
            del axes[along.index(error.axis)]


def uniform_axes(lowered: Program, asymmetries: Iterable[Asymmetry]) -> list[Axis]:
    """The axes, or minor parts of them, along which ranks differ only in position. A listed mesh need have none."""
    mesh = lowered.mesh
    if lowered.named_meshes() or mesh.grid != tuple(range(lowered.count_ranks())):
        return []
    majors = dict.fromkeys(mesh.sizes, 1)
    for axis in {axis for asymmetry in asymmetries for axis in asymmetry.axes}:
        majors[axis.name] = lcm(majors[axis.name], axis.before * axis.size)
    return [axis.split(majors[axis.name])[1] for axis in mesh.axes if majors[axis.name] < axis.size]


def group_ranks(lowered: Program, axes: Sequence[Axis]) -> Classes:
    """The classes that span some of the `uniform_axes`."""
    if not axes:
        return {rank: (rank,) for rank in range(lowered.count_ranks())}
    mesh = lowered.mesh
    sizes = {axis.name: axis.size for axis in axes}
    firsts = mesh.group([axis.split(axis.size // sizes.get(axis.name, 1))[0] for axis in mesh.axes], 0)
    return {first: mesh.group(axes, first) for first in firsts}


def join_classes(classes: Classes, keys: Sequence[RankKey]) -> Classes:
    """The classes whose first ranks agree in all keys, as one."""
    joined: dict[Hashable, list[int]] = {}
    for first, ranks in classes.items():
        joined.setdefault(tuple([key(first) for key in keys]), []).extend(ranks)
    return {ranks[0]: sorted(ranks) for ranks in joined.values()}


def outline_of(program: Program) -> Hashable:
    """A rank's program without what says its position: the same ops on the same shapes have the same outline."""
    return (
        tuple([(entry.name, entry.value.type) for entry in program.inputs]),
        tuple([op.attrs if op.kind is call else op.kind for op in program.walk()]),
        tuple([value.name for op in program.walk() for value in op.operands + op.results]),
        tuple([value.type for value in program.values()]),
        tuple([(output.name, output.value.name) for output in program.outputs]),
    )


def find_asymmetries(lowered: Program) -> Iterator[Asymmetry]:
    return chain(_in_layouts(lowered), _in_reshards(lowered), _in_ops(lowered))


def _in_layouts(lowered: Program) -> Iterator[Asymmetry]:
    """Partial outputs, slices of the mesh, parts of axes, and uneven shards."""
    for output in lowered.outputs:
        if output.layout:
            yield Asymmetry([axis for axis, _ in output.layout.partial])
    for tensor in {tensor for type_ in lowered.types() for tensor in type_.tensors}:
        if layout := tensor.layout:
            yield Asymmetry([layout.mesh.root.axis(name) for name, _ in layout.mesh.at])
            yield Asymmetry([layout.mesh.axis(axis.name) for axis in layout.axes if axis.size != axis.full_size])
            if uneven := uneven_axes(tensor):
                yield Asymmetry(uneven, partial(_shard_shape, tensor.shape, layout))


def _in_reshards(lowered: Program) -> Iterator[Asymmetry]:
    """Values that only the first rank keeps as they become partial, and exchanges."""
    for source, target in _reshard_steps(lowered, "mesh.defer"):
        if target.layout and (unequal := unequal_term_axes(source, target)):
            yield Asymmetry(unequal, partial(_is_first_along, target.layout.mesh, unequal))
    for source, target in _reshard_steps(lowered, "mesh.exchange"):
        if source.layout and target.layout:
            permuted = _permuted_axes(source.layout, target.layout)
            yield Asymmetry(permuted, partial(_exchange_load, source.shape, source.layout, target.layout))


def _in_ops(lowered: Program) -> Iterator[Asymmetry]:
    """Halo exchanges, and manual and plug-ins' ops that depend on position. Only built-in rules are linear in it."""
    ops = {op.signature or signature_of(op): op for op in lowered.walk() if op.kind is not call}.values()
    for mesh, axes in {(op.mesh, axes) for op in ops if (axes := halo_axes(op)) and op.mesh}:
        yield Asymmetry(axes, partial(_index_along, mesh, axes))
    for op in ops:
        if manual.tells_ranks_apart(op) and op.mesh:
            along = [op.mesh.axis(name) for name in manual.axis_names(op)]
            yield Asymmetry(along, partial(_index_along, op.mesh, along))
        if op.kind.local_rule and not is_built_in(op.kind.local_rule):
            yield from (Asymmetry(value.layout.axes) for value in op.operands + op.results if value.layout)


def _reshard_steps(lowered: Program, name: str) -> set[tuple[TensorType, TensorType]]:
    """The source and the target of each such step of the reshard planner."""
    kind = lookup(name)
    return {(op.operands[0].tensor, op.results[0].tensor) for op in lowered.walk() if op.kind is kind}


def _permuted_axes(source: Layout, target: Layout) -> list[Axis]:
    """An axis stays uniform if it shards as it did. So does a minor part that only divides the other side's shards."""
    permuted: list[Axis] = []
    for old, new in zip(source.dim_axes, target.dim_axes):
        common = len(list(takewhile(bool, map(eq, old, new))))
        for ours, theirs in ((old[common:], new[common:]), (new[common:], old[common:])):
            left = count_shards(theirs)  # how many of their shards one of ours may still span
            for axis in ours:
                permuted.append(axis if axis.size % left else axis.split(left)[0])
                left //= gcd(left, axis.size)
    return [axis for axis in permuted if axis.size > 1]


def _shard_shape(shape: Shape, layout: Layout, rank: int) -> Hashable:
    return rank in layout.mesh and extent(layout.box(shape, rank))


def _index_along(mesh: Mesh, axes: Sequence[Axis], rank: int) -> Hashable:
    return rank in mesh and mesh.index(axes, rank)


def _is_first_along(mesh: Mesh, axes: Sequence[Axis], rank: int) -> Hashable:
    return rank in mesh and tuple(mesh.index([axis], rank) == 0 for axis in axes)


def _exchange_load(shape: Shape, source: Layout, target: Layout, rank: int) -> Hashable:
    """Ranks lack different amounts, and of several replicas only some may send."""
    sends, recvs = (plan(shape, source, target, rank) for plan in (plan_sends, plan_recvs))
    lacking = sum(volume(part.box) for part in recvs if part.peer != rank)
    return lacking, any(part.peer != rank for part in sends)
