"""What decides a branch or ends a loop, as text in which no name of an intermediate value stands."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator

from ircli.analysis.aliasing import buffer_owners
from ircli.ir import Literal, Op, Program, Value


class Conditions:
    """Numbers the values that conditions depend on, in the order in which they are reached from there.

    Each is defined once, so equal texts for all conditions of two programs mean that all are computed alike.
    """

    def __init__(self, program: Program) -> None:
        self._inputs = {entry.value: entry for entry in program.inputs}
        self._owners = buffer_owners(program)
        self._producers: dict[Value, tuple[Op, int]] = {}
        self._arguments: set[Value] = set()
        self._places = {op: place for place, op in enumerate(program.walk())}
        self._writes: defaultdict[Value, list[Op]] = defaultdict(list)
        self._around = {inner: op for op in self._places for region in op.regions for inner in region.ops}
        for op in self._places:
            for values in (op.results, *(region.args for region in op.regions)):
                self._producers.update((value, (op, index)) for index, value in enumerate(values))
            self._arguments.update(arg for region in op.regions for arg in region.args)
            if op.kind.writes is not None:
                self._writes[self._owners[op.results[0]]].append(op)
        self._numbers: dict[Value, int] = {}
        self._undefined: list[Value] = []

    def of(self, op: Op) -> list[str]:
        """The condition of a branch or a loop, and then all that it depends on which no earlier one did."""
        lines = [self._decision(op)]
        while self._undefined:
            value = self._undefined.pop()
            lines.append(f"%{self._numbers[value]} = {', '.join(self._definitions(value))}")
        return lines

    def _decision(self, op: Op) -> str:
        again = [self._name(region.yields[0], op) for region in op.regions if op.loops]
        return f"{op.kind.name} {', then '.join([self._name(op.operands[0], op), *again])}"

    def _name(self, value: Value, user: Op) -> str:
        if isinstance(value, Literal):
            return value.name
        if value not in self._numbers:
            self._numbers[value] = len(self._numbers)
            self._undefined.append(value)
        writes = self._writes.get(self._owners.get(value, value), ())
        earlier = bisect(writes, self._places[user] - 1, key=self._places.__getitem__)
        return f"%{self._numbers[value]}" + (f" after {earlier} writes" if earlier else "")

    def _definitions(self, value: Value) -> Iterator[str]:
        if entry := self._inputs.get(value):
            start = "" if entry.init is None else f" init({entry.init})"
            yield f"input {entry.name} : {value.type}{start}" + (
                f" shard{entry.shard.elements or entry.shard.box}" if entry.shard else ""
            )
        else:
            yield self._describe_result(value, *self._producers[value])
        for write in self._writes.get(self._owners.get(value, value), ()):
            within = f" in {self._decision(self._around[write])}" if write in self._around else ""
            yield f"overwritten by {self._name(write.operands[0], write)}{within}"

    def _describe_result(self, value: Value, op: Op, index: int) -> str:
        """Of what passes through a region, only the one value counts, so other work in it does not."""
        if op.regions:
            skip = 1 if op.loops else 0  # a loop yields its condition first
            sources = [*op.operands[1:][index : index + 1], *(region.yields[index + skip] for region in op.regions)]
            role = "carried" if value in self._arguments else "yielded"
            return f"{' or '.join(self._name(source, op) for source in sources)}, {role} by {self._decision(op)}"
        attrs = [f"{key}={attr!r}" for key, attr in op.attrs.items() if attr is not None]
        operands = [self._name(operand, op) for operand in op.operands]
        which = f"[{index}]" if len(op.results) > 1 else ""
        return f"{op.kind.name}({', '.join(operands + attrs)}){which} : {value.type}"
