"""A forward program as a row of units, and a short program that has one unit of each kind."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from math import gcd
from typing import NamedTuple

from ircli.analysis.repetition import Cut, LayerOps, find_repeats, list_kinds
from ircli.formats.plan.modules import ModuleCalls
from ircli.formats.plan.patterns import enclosing_modules
from ircli.ir import Op, Program
from ircli.ops.attention import attention
from ircli.sharding.balancing import Balancer
from ircli.sharding.roles.experts import find_experts
from ircli.sharding.roles.model import Model
from ircli.support.errors import Location

SHARED = 0  # the part that needs no weight, such as masks and positions, which every stage has
_PART = "part of the short model"

Starts = tuple[int, ...]  # the units that begin chunks 1, 2 and so on


class Unit(NamedTuple):
    """A layer, or what lies between layers, from its `first` op that needs a weight to its `last`.

    It costs what its `part` of the short program does.
    """

    first: int
    last: int
    part: int
    is_layer: bool


def part_of(op: Op) -> int | None:
    """The short program has its parts in place of lines, since the passes hand those on to the ops that they make."""
    location = op.origin.location
    return location.line if location and location.file == _PART else None


class ShortModel:
    """For a forward program without vectors, calls or writes."""

    def __init__(self, program: Program) -> None:
        self.program, self._model, self._balancer = program, Model(program), Balancer(program)
        self.balance = cache(self._balance)
        cut = Cut(program)
        kinds = list_kinds([layer.structure(_describe) for layer in cut.layers], [None] * len(cut.layers))
        runs = list(find_repeats(kinds, [None] * len(kinds)))
        can_drop = runs and not any(op.regions for op in program.ops)
        short = (cut.drop(runs) if can_drop else None) or program
        alike = {
            layer: number if short is program or not any(number in run for run in runs) else kinds.index(kinds[number])
            for number, layer in enumerate(cut.layers)
        }
        self.units = self._list_units(cut, alike)
        parts = {value: SHARED for op in program.ops for value in op.results}
        for unit in self.units:
            ops = (program.ops[index] for index in range(unit.first, unit.last + 1) if self._needs_weight(index))
            parts.update((value, unit.part) for op in ops for value in op.results)
        labelled = (_label(op, parts[op.results[0]] if op.results else SHARED) for op in short.ops)
        self.short = short.replace(ops=tuple(labelled))

    def _needs_weight(self, index: int) -> bool:
        return self._balancer.totals[index + 1] > self._balancer.totals[index]

    def _list_units(self, cut: Cut, alike: dict[LayerOps, int]) -> list[Unit]:
        units: list[Unit] = []
        before = None
        for index, op in enumerate(self.program.ops):
            if not self._needs_weight(index):
                continue
            home = cut.homes[op.results[0]]
            if home is before:
                units[-1] = units[-1]._replace(last=index)
            else:
                part = 1 + (alike[home] if home in alike else len(alike) + len(units))
                units.append(Unit(index, index, part, home in alike))
            before = home
        return units or [Unit(0, len(self.program.ops) - 1, 1, False)]

    @property
    def layers(self) -> int:
        return sum(unit.is_layer for unit in self.units)

    @cached_property
    def rows(self) -> int:
        """Of the batch."""
        return next((value.shape[dim] for value, dim in self._model.batch.items()), 1)

    @cached_property
    def tokens(self) -> int:
        """In a row, or 1 if the products have no rows but the batch."""
        batch = self._model.batch
        return max((x.shape[dim] for x, dim in self._model.tokens.items() if dim != batch.get(x)), default=1)

    @cached_property
    def heads(self) -> int:
        """What divides the key heads of every attention: any number, so 0, if there is none."""
        keys = (op.operands[1].shape for op in self.short.ops if op.kind is attention)
        return gcd(*(shape[-3] for shape in keys if len(shape) > 3))

    @cached_property
    def experts(self) -> int:
        return min((each.size for each in find_experts(self._model)), default=1)

    def _balance(self, count: int) -> Starts | None:
        """The chunks that a plan gets which names none, if they begin with units."""
        return self.units_at(self._balancer.find_starts(count), count)

    def units_at(self, ops: Sequence[int], count: int) -> Starts | None:
        """None if one of the ops lies inside a unit."""
        starts = tuple(bisect_right(self.units, index - 1, key=lambda unit: unit.last) for index in ops)
        inner = set(starts).intersection(range(1, len(self.units)))
        are_first = len(inner) == count - 1 and all(index <= self.units[unit].first for index, unit in zip(ops, starts))
        return starts if are_first and len(starts) == len(inner) else None

    @cached_property
    def calls(self) -> ModuleCalls:
        return ModuleCalls(self.program.ops)

    @cached_property
    def modules(self) -> dict[int, str]:
        """The outermost module that begins with each unit, where one does. A plan can name only those."""
        found = {}
        for number, (before, unit) in enumerate(zip(self.units, self.units[1:]), 1):
            for module in reversed(enclosing_modules(self.program.ops[unit.first].origin.module)):
                if before.last < min((span.start for _, span in self.calls.find(module)), default=0) <= unit.first:
                    found[number] = module
        return found


def _describe(op: Op) -> Hashable:
    """Each layer's dropout has a seed of its own, which costs the same."""
    attrs = [(name, repr(value)) for name, value in op.attrs.items() if name != "seed"]
    return op.kind, *attrs, *[value.type for value in op.operands + op.results]


def _label(op: Op, part: int) -> Op:
    regions = [region._replace(ops=tuple(_label(inner, part) for inner in region.ops)) for region in op.regions]
    return op.replace(origin=op.origin._replace(location=Location(_PART, part)), regions=regions)
