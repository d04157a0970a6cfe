"""Sorts the ranks of a large world into classes, and checks classes as the `structure` check does ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from math import prod
from operator import itemgetter

from ircli.comm.world import rank_of, unknown_rank_faults
from ircli.ir import Box, ClassAxis, IllFormed, IndexMap, Op, Program, walk
from ircli.ir.boxes import Span
from ircli.ir.builder import infer
from ircli.ir.ports import Holder, Result
from ircli.ir.rank_classes import (
    RanksDiffer,
    class_member,
    coordinates,
    first_ranks,
    guess_axes,
    make_class,
    port_key,
    rank_at,
    shifts_between,
)
from ircli.ir.rewriting.calls import CALL, FUNCTION
from ircli.ir.signatures import signature_of
from ircli.ir.well_formed import check_ports
from ircli.verify.symmetry.affine import Affine, Variable, names_in, substitute
from ircli.verify.verdict import Finding


def steps_to_follow(programs: Sequence[Program]) -> int:
    """How many ops it takes to walk every rank by itself."""
    total = 0
    for program in programs:
        bodies = {op.attrs["name"]: len(op.regions[0].ops) for op in program.ops if op.kind.name == FUNCTION}
        ops = sum(bodies.get(op.attrs["function"], 0) if op.kind.name == CALL else 1 for op in program.ops)
        total += ops * prod(axis.size for axis in program.stands_for)
    return total


def sort_into_classes(ranks: Sequence[Program]) -> tuple[list[Program], Finding | None]:
    """One program per class, of which every rank's is shown to be a member, for a world with each rank once.

    The finding names a rank that spoils one of the axes that were tried.
    """
    ranks = sorted(ranks, key=rank_of)
    axes, odd = guess_axes(ranks[0]), None
    while True:
        classes, faults = _classes(ranks, axes)
        if not faults:
            return classes, odd
        axis, odd = faults[0][0], odd or faults[0][1]
        axes.remove(axis)


def _classes(ranks: Sequence[Program], axes: list[ClassAxis]) -> tuple[list[Program], list[tuple[ClassAxis, Finding]]]:
    classes = []
    for first in (ranks[rank] for rank in first_ranks(len(ranks), axes)):
        try:
            classes.append(make_class(rank_of(first), axes, ranks.__getitem__))
        except RanksDiffer as unlike:
            return [], [(unlike.axis, _odd_one(rank_of(first) + unlike.axis.step, rank_of(first), unlike))]
        if not axes:
            continue
        for steps in coordinates(axes):
            other = ranks[rank_at(classes[-1], steps)]
            try:
                if moved := shifts_between(class_member(classes[-1], steps), other):
                    names = {op.results[0].name: op for op in other.walk() if op.results}
                    raise RanksDiffer(next((names[key].location for key in moved if key in names), None))
            except RanksDiffer as unlike:
                axis = next(axis for axis, count in zip(axes, steps) if count)
                return [], [(axis, _odd_one(rank_of(other), rank_of(first), unlike))]
    return classes, []


def _odd_one(rank: int, like: int, unlike: RanksDiffer) -> Finding:
    message = f"rank {rank} differs here from rank {like} in more than its position"
    return Finding("odd-rank", message, (like, rank), unlike.location, "compare the two with `ircli diff`")


def ill_formed_members(classes: Sequence[Program], every: bool) -> Iterator[Finding]:
    """Checks what shifts: in `every` member, or else in those at the ends of the axes."""
    for first in map(_without_repeats, filter(lambda program: program.stands_for, classes)):
        for steps in product(*(range(axis.size) if every else (0, axis.size - 1) for axis in first.stands_for)):
            try:
                if any(steps):  # the first is checked as any rank is
                    yield from map(Finding.of, unknown_rank_faults(_checked_member(first, steps), {}))
            except IllFormed as error:
                place = error.location or (first.ops[0].location if first.ops else None)
                yield Finding("ill-formed", error.message, (rank_at(first, steps),), place, error.hint)
                return


def _without_repeats(first: Program) -> Program:
    """Keeps of the ops and ports that can differ between members one of each kind and shift. It is no longer a program.

    Those whose shifts go by their count all stay. So do all ports if one's global shape shifts, which others must have.
    """
    seen: set[Hashable] = set()
    dropped: set[str] = set()

    def is_new(kind: Hashable, key: str) -> bool:
        shifted = kind, *[tuple(axis.shifts[key].items()) if key in axis.shifts else () for axis in first.stands_for]
        if shifted in seen:
            dropped.add(key)
            return False
        seen.add(shifted)
        return True

    def can_differ(op: Op) -> bool:
        return op.kind.communicates or op.results[0].name in keys

    def sample(ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            if op.kind.name == FUNCTION:
                yield op.replace(regions=[body._replace(ops=tuple(sample(body.ops))) for body in op.regions])
            elif op.regions or not op.results or (can_differ(op) and is_new(signature_of(op), op.results[0].name)):
                yield op

    keys = {key for axis in first.stands_for for key in axis.shifts}
    ops, inputs, outputs = tuple(sample(first.ops)), first.inputs, first.outputs
    if not any("shape" in shifts for axis in first.stands_for for shifts in axis.shifts.values()):
        names = Counter([output.name for output in outputs])
        inputs = tuple([each for each in inputs if is_new((each.value.type, each.shard), port_key(each))])
        outputs = tuple(
            each
            for each in outputs
            if each.shard and (names[each.name] > 1 or is_new((each.value.type, each.shard), port_key(each)))
        )
    axes = [a._replace(shifts={key: a.shifts[key] for key in a.shifts.keys() - dropped}) for a in first.stands_for]
    return first.replace(inputs=inputs, ops=ops, outputs=outputs, stands_for=tuple(axes))


def _checked_member(first: Program, steps: Sequence[int]) -> Program:
    program = class_member(first, steps)
    check_ports(program)
    for old, op in zip(walk(first.ops), program.walk()):
        if op.attrs is not old.attrs or op.kind.communicates:
            try:
                infer(op.kind, op.operands, op.attrs, [value.type for value in op.results], op.regions, program.rank)
            except IllFormed as error:
                raise error.at(op.location) from None
    return program


def distinct_holders(classes: Sequence[Program], symbolic: Sequence[Program]) -> dict[Result, list[Holder]]:
    """The different shards in which results are held. Of results that are sharded alike, only the first is listed.

    `symbolic` has each class with symbols for its coordinates.
    """
    held: dict[Result, list[tuple[Program, Holder]]] = {}
    for each, member in zip(classes, symbolic):
        for output in member.outputs:
            held.setdefault(Result(output.name, output.update), []).append((each, Holder(rank_of(each), output)))
    seen: Counter[object] = Counter()
    holders = {}
    for result, listed in held.items():
        seen[key := tuple((output.shard, output.value.type) for _, (_, output) in listed)] += 1
        if seen[key] == 1:
            holders[result] = [found for each, holder in listed for found in _members(each, holder)]
    return holders


def _members(program: Program, holder: Holder) -> Iterator[Holder]:
    shard = holder.output.shard
    assert shard is not None
    if not shard.elements and (box := _tiled_box(shard.box)):
        yield holder._replace(output=holder.output._replace(shard=shard._replace(box=box)))
        return
    moving = names_in((shard.box, shard.elements))
    for steps in product(*(range(axis.size if axis.name in moving else 1) for axis in program.stands_for)):
        where = {axis.name: count for axis, count in zip(program.stands_for, steps)}
        elements = shard.elements and IndexMap(*substitute(shard.elements, where))
        own = shard._replace(box=substitute(shard.box, where), elements=elements)
        yield Holder(rank_at(program, steps), holder.output._replace(shard=own))


def _tiled_box(box: Box) -> Box | None:
    """The box that those of all members fill, if they lie side by side. It then stands for them, however many."""
    spans: list[Span] = []
    used: set[Variable] = set()
    for start, stop in box:
        length = stop - start
        if type(length) is not int or length <= 0:
            return None
        first = start if isinstance(start, Affine) else Affine(start, ())
        for variable, slope in sorted(first.slopes, key=itemgetter(1)):
            if slope != length or variable in used:
                return None
            used.add(variable)
            length *= variable[1]
        spans.append((first.base, first.base + length))
    return tuple(spans)
