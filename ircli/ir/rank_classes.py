"""Classes of ranks that differ only in position: one program stands for all of them.

Along each axis of a class, every number that differs (a shard's corner, an offset, a group's members) grows by
a fixed shift per step. A shift has the nesting of its value, or is one number for all that is nested there.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

from ircli.ir.attrs import Attrs
from ircli.ir.graph import Op, Value
from ircli.ir.program import ClassAxis, Input, Output, Program, Shard, Shifts
from ircli.support.errors import IllFormed, Location

SMALL_WORLD = 8  # up to so many ranks are made one by one, which takes no longer than making classes

_Move = tuple[tuple[tuple[str, Any], ...], Any]  # the shift of each field, and a number of steps


class RanksDiffer(Exception):
    """Two rank programs differ in more than position, first at `location` in the second. They lie along `axis`."""

    axis: ClassAxis  # set by `make_class`

    def __init__(self, location: Location | None = None) -> None:
        self.location = location


def coordinates(axes: Sequence[ClassAxis]) -> Iterator[tuple[int, ...]]:
    return product(*(range(axis.size) for axis in axes))


def rank_at(program: Program, steps: Sequence[int]) -> int:
    return (program.rank or 0) + sum(axis.step * count for axis, count in zip(program.stands_for, steps))


def ranks_of(program: Program) -> list[int]:
    ranks = [program.rank or 0]
    for axis in program.stands_for:
        ranks = [rank + axis.step * count for rank in ranks for count in range(axis.size)]
    return ranks


def guess_axes(first: Program) -> list[ClassAxis]:
    """The axes along which ranks may form classes: the named groups of rank 0, or else those of its collectives."""
    axes: list[ClassAxis] = []
    used = dict.fromkeys(op.attrs["group"] for op in first.walk() if op.kind.is_collective)
    groups = first.groups or {f"group{index}": group for index, group in enumerate(used)}
    for name, group in sorted(groups.items(), key=lambda entry: len(entry[1])):
        step, size = (*group, 0)[1], len(group)
        regular = size > 1 and group == tuple(range(0, step * size, step or 1)) and first.world % (step * size) == 0
        if regular and all(step % (a.step * a.size) == 0 or a.step % (step * size) == 0 for a in axes):
            axes.append(ClassAxis(name, size, step, {}))
    return axes


def first_ranks(world: int, axes: Sequence[ClassAxis]) -> list[int]:
    """Those of the classes that have these axes."""
    return [rank for rank in range(world) if not any(rank // axis.step % axis.size for axis in axes)]


def make_class(rank: int, axes: Sequence[ClassAxis], program_of: Callable[[int], Program]) -> Program:
    """The class that begins at `rank`. An axis's shifts are read off the next rank along it."""
    first, shifted = program_of(rank), []
    for axis in axes:
        try:
            shifted.append(axis._replace(shifts=shifts_between(first, program_of(rank + axis.step))))
        except RanksDiffer as error:
            error.axis = axis
            raise
    return first.replace(stands_for=tuple(shifted))


def expand_classes(programs: Iterable[Program]) -> list[Program]:
    """A program for each rank that these stand for."""
    members = (
        class_member(each, steps) if each.stands_for else each
        for each in programs
        for steps in coordinates(each.stands_for)
    )
    return sorted(members, key=lambda program: program.rank or 0)


def rewrite_classes(programs: Iterable[Program], change: Callable[[Program], Program]) -> list[Program]:
    """The programs after a change. A class that it would alter is taken apart first: its shifts fit only itself."""
    result: list[Program] = []
    for program in programs:
        first = program.replace(stands_for=()) if program.stands_for else program
        changed = change(first)
        if not program.stands_for:
            result.append(changed)
        elif changed is first:
            result.append(program)
        else:
            result += map(change, expand_classes([program]))
    return result


def port_key(port: Input | Output, seen: Counter[str] | None = None) -> str:
    """The parts of a fused weight are several outputs of one name, which are counted in `seen`."""
    if isinstance(port, Input):
        return f"input {port.value.name}"
    key = f"{'update' if port.update else 'output'} {port.name}"
    return key if seen is None else _count_key(key, seen)


def _op_key(op: Op, seen: Counter[str]) -> str:
    """An op goes by its first result; one that has none, by its kind and operand, and a count if that is not all."""
    if op.results:
        return op.results[0].name
    return _count_key(" ".join([op.kind.name, *(value.name for value in op.operands[:1])]), seen)


def _count_key(key: str, seen: Counter[str]) -> str:
    seen[key] = count = seen.get(key, 0) + 1
    return key if count == 1 else f"{key} {count}"


def _apply_shift(value: Any, shift: Any, count: Any) -> Any:
    if shift == 0 or value is None or isinstance(value, bool | str | float):
        return value
    if not isinstance(value, tuple):
        if not isinstance(shift, int):
            raise IllFormed(f"the shift {shift} does not fit the number {value}")
        return value + shift * count
    if isinstance(shift, int) and set(map(type, value)) == {int} and type(value) is tuple:  # a group may have thousands
        distance = shift * count
        return tuple([part + distance for part in value])
    shifts = [shift] * len(value) if isinstance(shift, int) else shift
    if len(shifts) != len(value):
        raise IllFormed(f"the shift {shift} does not fit {value}")
    parts = [_apply_shift(part, its, count) for part, its in zip(value, shifts)]
    return getattr(value, "_make", tuple)(parts)


def class_member(program: Program, steps: Sequence[Any]) -> Program:
    """The program of the rank that lies so many steps along each axis. A step may also be a symbol."""
    moves: defaultdict[str, tuple[_Move, ...]] = defaultdict(tuple)
    for axis, count in zip(program.stands_for, steps, strict=True):
        for key, shifts in axis.shifts.items() if count != 0 else ():
            moves[key] += ((tuple(shifts.items()), count),)
    seen: Counter[str] = Counter()

    def shift_port(each: Any) -> Any:
        own = each.shard and moves.get(port_key(each, seen))
        return each._make((*each[:-2], _shift_shard(each.shard, own), each.location)) if own else each

    def shift_op(each: Op) -> Op:
        if own := moves.get(_op_key(each, seen)):
            try:
                attrs = _shift_attrs(each.attrs, own)
            except IllFormed as error:
                raise error.at(each.location) from None
            each = Op(each.kind, each.operands, each.results, attrs, each.origin, each.regions, each.needs)
        if not each.regions:
            return each
        return each.replace(regions=[region._replace(ops=tuple(map(shift_op, region.ops))) for region in each.regions])

    concrete = all(isinstance(count, int) for count in steps)
    return program.replace(
        inputs=tuple(map(shift_port, program.inputs)),
        ops=tuple(map(shift_op, program.ops)),
        outputs=tuple(map(shift_port, program.outputs)),
        groups=_shift_fields(program.groups, moves["groups"]),
        rank=rank_at(program, steps) if concrete else program.rank,
        stands_for=(),
    )


def _shift_fields(fields: Mapping[str, Any], moves: Sequence[_Move]) -> dict[str, Any]:
    changed = dict(fields)
    for shifts, count in moves:
        changed |= {field: _apply_shift(changed[field], shift, count) for field, shift in shifts if field in fields}
    return changed


@lru_cache(maxsize=4096)  # every layer has the same ones
def _shift_attrs(attrs: Attrs, moves: tuple[_Move, ...]) -> Attrs:
    return Attrs(_shift_fields(attrs, moves))


@lru_cache(maxsize=4096)
def _shift_shard(shard: Shard, moves: tuple[_Move, ...]) -> Shard:
    return Shard(**_shift_fields(shard._asdict(), moves))


def _find_shift(first: Any, second: Any) -> Any:
    if type(first) is not type(second) or (isinstance(first, tuple) and len(first) != len(second)):
        raise RanksDiffer
    if type(first) is int:
        return second - first
    if isinstance(first, tuple):
        shifts = tuple(map(_find_shift, first, second))
        if len(set(shifts)) > 1 or not all(isinstance(shift, int) for shift in shifts):
            return shifts
        return shifts[0] if shifts else 0
    if repr(first) != repr(second):
        raise RanksDiffer
    return 0


def _find_shifts(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    if ours.keys() != theirs.keys():
        raise RanksDiffer
    return {field: shift for field in ours if (shift := _find_shift(ours[field], theirs[field])) != 0}


_find_attrs_shifts = lru_cache(maxsize=4096)(_find_shifts)


@lru_cache(maxsize=4096)
def _find_shard_shifts(ours: Shard | None, theirs: Shard | None) -> dict[str, Any]:
    if not ours or not theirs or ours.shape != theirs.shape:
        raise RanksDiffer
    return _find_shifts(ours._asdict(), theirs._asdict())


def shifts_between(first: Program, second: Program) -> Shifts:
    """What makes the one rank's program of the other's. Raises RanksDiffer if no shifts do."""
    shifts: dict[str, dict[str, Any]] = {}
    seen: Counter[str] = Counter()

    def note(key: str, changes: dict[str, Any]) -> None:
        if changes:
            if key in shifts:
                raise RanksDiffer
            shifts[key] = changes

    def compare(ours: Sequence[Any], theirs: Sequence[Any], compare_one: Callable[[Any, Any], None]) -> None:
        for a, b in zip(ours, theirs):
            try:
                if a is not b or type(a) is not Op or a.regions or not a.results:
                    compare_one(a, b)
            except RanksDiffer as error:
                raise RanksDiffer(error.location or b.location) from None
        if len(ours) != len(theirs):
            raise RanksDiffer(theirs[-1].location if theirs else None)

    def compare_ports(a: Any, b: Any) -> None:
        if a.name != b.name or a[2:-2] != b[2:-2] or not (a.value is b.value or _are_alike([a.value], [b.value])):
            raise RanksDiffer
        if a.shard or b.shard:
            note(port_key(a, seen), _find_shard_shifts(a.shard, b.shard))

    def compare_ops(a: Op, b: Op) -> None:
        key = _op_key(a, seen)
        if a.kind is not b.kind or not (_are_alike(a.operands, b.operands) and _are_alike(a.results, b.results)):
            raise RanksDiffer
        if a.attrs is not b.attrs:
            note(key, _find_attrs_shifts(a.attrs, b.attrs))
        for ours, theirs in zip(a.regions, b.regions):
            compare(ours.ops, theirs.ops, compare_ops)
            if not (_are_alike(ours.args, theirs.args) and _are_alike(ours.yields, theirs.yields)):
                raise RanksDiffer

    compare(first.inputs, second.inputs, compare_ports)
    compare(first.ops, second.ops, compare_ops)
    compare(first.outputs, second.outputs, compare_ports)
    note("groups", _find_shifts(first.groups, second.groups))
    return shifts


def _are_alike(ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    if ours == theirs:
        return True
    for a, b in zip(ours, theirs):
        if a.name != b.name or a.type is not b.type or type(a) is not type(b):
            return False
    return len(ours) == len(theirs)
