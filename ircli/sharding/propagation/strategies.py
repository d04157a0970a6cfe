"""Strategies: the ways in which an op's factor rule lets it run on shards.

A strategy assigns mesh axes to factors. What the op reads and what it yields both follow from that, so every
strategy is right by construction; hints only decide which ones are looked at.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from math import gcd, isfinite, prod
from typing import NamedTuple

from ircli.ir import Layout, Literal, Mesh, Op, Rule, rule_of
from ircli.ir.factors import Dims
from ircli.ir.layout import Axes
from ircli.ir.mesh import count_shards
from ircli.ir.signatures import once_per_signature
from ircli.sharding.axes import free_prefix, is_free, map_to_mesh, merge_axes
from ircli.sharding.reshard.halo import can_exchange_halo

Assignment = tuple[Axes, ...]  # per factor
Groups = tuple[tuple[int, ...], ...]
Hint = tuple[Dims, Layout]


class Strategy(NamedTuple):
    """`work` is the size of one rank's part of the op, for comparing strategies of one op.

    `fetches` are the bytes that the op itself moves, which it does only along a seam.
    """

    needs: tuple[Layout, ...]
    yields: tuple[Layout, ...]
    work: int
    fetches: float = 0


@once_per_signature
def linear_groups(op: Op) -> Groups:
    """The sets of operands through which a partial sum can flow. A literal zero is its own sum of terms."""
    rule = rule_of(op)
    literals = {index: value.number for index, value in enumerate(op.operands) if isinstance(value, Literal)}
    if not literals:
        return rule.linear
    if not all(map(isfinite, literals.values())):
        return ()
    groups = (group for group in rule.linear if not any(literals.get(index) for index in group))
    return tuple(filter(None, (tuple(index for index in group if index not in literals) for group in groups)))


def project(rule: Rule, dims: Dims, layout: Layout) -> Assignment:
    """The assignment that keeps as much of one tensor's layout as the rule can."""
    return _project(rule, dims, layout.dim_axes)


@cache
def _project(rule: Rule, dims: Dims, dim_axes: tuple[Axes, ...]) -> Assignment:
    assigned: list[Axes] = [()] * len(rule.sizes)
    for factors, axes in zip(dims, dim_axes):
        left = [axis for axis in reversed(axes) if axis.size > 1]
        for factor in factors:
            size = rule.sizes[factor]
            if factor in rule.whole or assigned[factor]:
                break
            if len(factors) == 1:
                assigned[factor] = tuple(reversed(left))
                break
            while left and (common := gcd(size, left[-1].size)) > 1:
                axis = left.pop()
                if common < axis.size:
                    axis, rest = axis.split(common)
                    left.append(rest)
                assigned[factor] += (axis,)
                size //= common
            if size > 1:
                break
    return tuple(assigned)


def _merge(rule: Rule, mesh: Mesh, assignments: Iterable[Assignment]) -> Assignment:
    """Earlier assignments win; later ones add the axes that are still free."""
    return _merge_once(rule, mesh if rule.pinned or rule.routed else mesh.root, tuple(assignments))


@cache
def _merge_once(rule: Rule, mesh: Mesh, assignments: Sequence[Assignment]) -> Assignment:
    merged: list[Axes] = [()] * len(rule.sizes)
    for factor, over in (rule.pinned | rule.routed).items():
        merged[factor] = tuple(axis for axis in map(mesh.axis, filter(None, over.split("*"))) if axis.size > 1)
    for assignment in assignments:
        for factor, axes in enumerate(assignment):
            held = merged[factor]
            if len(axes) > len(held) and axes[: len(held)] == held and factor not in rule.routed:
                merged[factor] += free_prefix(axes[len(held) :], (axis for taken in merged for axis in taken))
    return _keep_exact(rule, merged)


def _keep_exact(rule: Rule, assigned: list[Axes]) -> Assignment:
    """In a compound dimension, a factor is split only into equal shards, and only once those before it are used up."""
    before = None
    while before != assigned:
        before = list(assigned)
        for factors in rule.compound:
            can_shard = True
            for factor in factors:
                size, axes = rule.sizes[factor], assigned[factor] if can_shard else ()
                while size % count_shards(axes):
                    axes = axes[:-1]
                assigned[factor] = axes
                can_shard = can_shard and count_shards(axes) == size
    return tuple(assigned)


@cache
def _strategy(
    rule: Rule, mesh: Mesh, assigned: Assignment, group: tuple[int, ...] = (), flowing: Axes = ()
) -> Strategy:
    """The strategy in which sums over `flowing` are partial on the operands of `group`, and stay so."""
    if mesh.at:  # all stages have that of the whole mesh
        whole = _strategy(rule, mesh.root, assigned, group, flowing)
        needs, yields = (tuple([x.on(mesh) for x in side]) for side in (whole.needs, whole.yields))
        return Strategy(needs, yields, whole.work)

    def shard_dims(dims: Dims) -> tuple[Axes, ...]:
        def shard_dim(factors: tuple[int, ...]) -> Axes:
            axes = tuple(axis for factor in factors for axis in assigned[factor])
            return axes if prod(rule.sizes[factor] for factor in factors) % count_shards(axes) else merge_axes(axes)

        return tuple(map(shard_dim, dims))

    kept = tuple((axis, "sum") for axis in flowing)
    made = [tuple((axis, rule.reduction) for f in sorted(each) for axis in assigned[f]) for each in rule.reduced_in]
    if rule.routed:  # all rows that add to a rank's experts come to it
        routing = [axis for factor in rule.pinned for axis in assigned[factor]]
        made = [tuple(entry for entry in each if is_free(entry[0], routing)) for each in made]
    work = 1
    for size, axes in zip(rule.sizes, assigned):
        for axis in axes:
            size = -(-size // axis.size)
        work *= size
    return Strategy(
        tuple(
            Layout(mesh, shard_dims(dims), kept if index in group else ()) for index, dims in enumerate(rule.operands)
        ),
        tuple(Layout(mesh, shard_dims(dims), kept + own) for dims, own in zip(rule.results, made)),
        work,
    )


def _flowing_axes(rule: Rule, mesh: Mesh, assigned: Assignment, layout: Layout | None) -> Axes:
    """The axes of a layout's partial sums that an assignment lets through."""
    if layout is None or not layout.partial or layout.mesh is not mesh:
        return ()
    if rule.reduction != "sum" and any(assigned[factor] for each in rule.reduced_in for factor in each):
        return ()
    taken = [axis for axes in assigned for axis in axes]
    return tuple(axis for axis, kind in layout.partial if kind == "sum" and is_free(axis, taken))


def _on_stage(layout: Layout, mesh: Mesh) -> Layout:
    is_like = layout.mesh.root is mesh.root and layout.mesh.axes == mesh.axes
    return layout.on(mesh) if is_like else layout


def candidates(
    rule: Rule,
    mesh: Mesh,
    hints: Iterable[Hint],
    groups: Groups = (),
    held: Sequence[Layout | None] = (),
    defers: bool = False,
) -> list[Strategy]:
    """The strategies that follow one hint, or one hint first and the others as far as they fit.

    Each comes also with the partial sums that a group of operands has in `held` flowing through it. With `defers`,
    it is enough that one of the group is partial: the others are made so. It may then come from another stage.
    """
    if defers:
        held = [each and _on_stage(each, mesh) for each in held]
    projected = dict.fromkeys(project(rule, dims, map_to_mesh(layout, mesh)) for dims, layout in hints)
    assignments = dict.fromkeys(_merge(rule, mesh, [first, *projected]) for first in projected)
    assignments |= dict.fromkeys(_merge(rule, mesh, [alone]) for alone in [*projected, ()])
    found: dict[Strategy, None] = {}
    for assigned in assignments:
        found[_strategy(rule, mesh, assigned)] = None
        for group in groups:
            each = [_flowing_axes(rule, mesh, assigned, held[index]) for index in group]
            shared = tuple(axis for axis in each[0] if all(axis in axes for axes in each))
            for axes in filter(None, (shared, *each) if defers else (shared,)):
                found[_strategy(rule, mesh, assigned, group, axes)] = None
    return list(found)


@cache
def least_work(rule: Rule, mesh: Mesh, held: tuple[Layout | None, ...]) -> int:
    """The work per rank when an op makes the most of how its operands are sharded."""
    hints = [(dims, layout) for dims, layout in zip(rule.operands, held) if layout]
    return min(strategy.work for strategy in candidates(rule, mesh, hints))


@cache
def settle(
    rule: Rule, mesh: Mesh, groups: Groups, needs: tuple[Layout | None, ...], results: tuple[Layout, ...]
) -> Strategy:
    """The valid strategy nearest to what is written on an op. If that is valid, it is the answer."""
    read = {factor for dims in rule.operands for dim in dims for factor in dim}
    written = [project(rule, dims, map_to_mesh(need, mesh)) for dims, need in zip(rule.operands, needs) if need]
    for dims, layout in zip(rule.results, results):
        hint = project(rule, dims, map_to_mesh(layout, mesh))
        written.append(tuple(() if factor in read else axes for factor, axes in enumerate(hint)))
    assigned = _merge(rule, mesh, written)
    for group in groups:
        flowing = {_flowing_axes(rule, mesh, assigned, needs[index]) for index in group}
        if len(flowing) == 1 and (axes := flowing.pop()):
            return _strategy(rule, mesh, assigned, group, axes)
    plain = _strategy(rule, mesh, assigned)
    if rule.seam is None:
        return plain
    along_seam = [map_to_mesh(need, mesh).dim_axes[rule.seam.axis] if need else () for need in needs]
    return halo_strategy(rule, plain, next(filter(None, along_seam), ()), map(bool, along_seam)) or plain


def halo_strategy(rule: Rule, plain: Strategy, axes: Axes, sharded: Iterable[bool]) -> Strategy | None:
    """The strategy in which `axes` also shard the seam: of the results, and of the `sharded` operands."""
    seam, taken = rule.seam, plain.yields[0]
    if seam is None or taken.partial or free_prefix(axes, taken.axes) != axes or not can_exchange_halo(rule, axes):
        return None
    across = Layout(taken.mesh, (*taken.dim_axes[: seam.axis], axes, *taken.dim_axes[seam.axis + 1 :]))
    needs = tuple(across if is_sharded else taken for is_sharded in sharded)
    if across not in needs:
        return None
    return Strategy(needs, (across,) * len(plain.yields), -(-plain.work // count_shards(axes)))


@cache
def detours(rule: Rule, dims: Dims, layout: Layout, first: int) -> list[Hint]:
    """Layouts that move the axes which the rule cannot keep to another dimension, from `first` on.

    An all-to-all there and back can move less than a gather does, and leaves the op's work divided.
    """
    assigned = _merge(rule, layout.mesh, [project(rule, dims, layout)])
    kept = tuple(tuple(axis for factor in factors for axis in assigned[factor]) for factors in dims)
    taken = [axis for axes in kept for axis in axes]
    lost = tuple(axis for axes in layout.dim_axes for axis in axes if axis.size > 1 and is_free(axis, taken))
    return [
        (dims, Layout(layout.mesh, (*kept[:dim], kept[dim] + lost, *kept[dim + 1 :])))
        for dim, factors in enumerate(dims)
        if lost and dim >= first and len(factors) == 1 and factors[0] not in rule.whole | rule.reduced
        if rule.sizes[factors[0]] % count_shards(kept[dim] + lost) == 0
    ]


@cache
def lost_dims(rule: Rule, operand: int, layout: Layout) -> tuple[int, ...]:
    """The dimensions of an operand whose axes the rule cannot keep."""
    assigned = _merge(rule, layout.mesh, [project(rule, rule.operands[operand], layout)])
    kept = _strategy(rule, layout.mesh, assigned).needs[operand]
    return tuple(
        dim
        for dim, (old, new) in enumerate(zip(layout.dim_axes, kept.dim_axes))
        if count_shards(new) < count_shards(old)
    )
