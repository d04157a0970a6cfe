"""Over which mesh axes the values of manual regions may differ from rank to rank."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import Op, Program, Value
from ircli.ops import manual

_NONE: frozenset[str] = frozenset()
_SAME_ON_ALL = (manual.join, manual.replicated, manual.all_reduce, manual.all_gather)


class Varying(dict[Value, frozenset[str]]):
    """The axes of each value that has some. All that a branch or a loop makes varies as its condition does."""

    def __init__(self, program: Program) -> None:
        if not program.kinds().isdisjoint(manual.MANUAL):
            self._follow(program.ops, _NONE)

    def __missing__(self, value: Value) -> frozenset[str]:
        return _NONE

    def of(self, values: Sequence[Value]) -> frozenset[str]:
        return _NONE.union(*map(self.__getitem__, values))

    def of_condition(self, op: Op) -> frozenset[str]:
        """The axes along which ranks may take other branches, or leave a loop at other times."""
        return self.of([*op.operands[:1], *(region.yields[0] for region in op.regions if op.loops)])

    def _follow(self, ops: Sequence[Op], outer: frozenset[str]) -> None:
        for op in ops:
            if op.regions:
                self._follow_regions(op, outer)
                continue
            axes = self.of(op.operands)
            if op.kind in _SAME_ON_ALL and not op.attrs.get("groups"):
                axes = axes.difference(manual.axis_names(op))
            elif op.kind in manual.MANUAL:
                axes = axes.union(manual.axis_names(op))
            self._add(op.results, axes | outer)

    def _follow_regions(self, op: Op, outer: frozenset[str]) -> None:
        """What a loop carries only ever gains axes, so this ends."""
        before = None
        while True:
            condition = outer | self.of_condition(op)
            for index, (result, sources) in enumerate(zip(op.results, op.sources())):
                args = [region.args[index] for region in op.regions if region.args]
                self._add([result, *args], condition | self.of(sources))
            now = condition, [self[result] for result in op.results]
            if now == before or (before and not op.loops):
                return
            before = now
            for region in op.regions:
                self._follow(region.ops, condition)

    def _add(self, values: Sequence[Value], axes: frozenset[str]) -> None:
        if axes:
            self.update(dict.fromkeys(values, axes))
