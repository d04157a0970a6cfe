"""The calls of a scheduled program. Where a layer's value passes through one, so must its copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby

from ircli.ir import Block, Op, Program, Value
from ircli.ops.scheduling import call, function

Stretches = list[tuple[slice, int]]  # of a list of values, each with the number of copies that its values have


class Calls:
    """An argument of a function, and a result of a call, stands for its entry in `sources`: what an op has made."""

    def __init__(self, program: Program) -> None:
        self.functions = [op for op in program.ops if op.kind is function]
        self.bodies = {op.attrs["name"]: op.regions[0] for op in self.functions}
        self.calls: defaultdict[str, list[Op]] = defaultdict(list)
        self.sources: dict[Value, Value] = {}
        for op in program.ops:
            if op.kind is call:
                body, calls = self.bodies[op.attrs["function"]], self.calls[op.attrs["function"]]
                if not calls:
                    self.sources.update(zip(body.args, map(self.sources.get, op.operands, op.operands)))
                self.sources.update(zip(op.results, body.yields))
                calls.append(op)
        self.operands: dict[Value, Sequence[Value]] = {}  # of all calls, for each argument
        self.results: dict[Value, Sequence[Value]] = {}  # of all calls, for each value that is yielded
        for name, body in self.bodies.items():
            self.operands.update(zip(body.args, zip(*[op.operands for op in self.calls[name]])))
            self.results.update(zip(body.yields, zip(*[op.results for op in self.calls[name]])))
        self.copies: dict[Value, tuple[Value, ...]] = {}

    def pass_on(self, value: Value, copy: Callable[[Value], tuple[Value, ...]]) -> tuple[Value, ...]:
        """The copies of a value, which from now on come through the calls that it comes through."""
        if value not in self.copies:
            self.copies[value] = copy(value)
            if value in self.operands:
                for operand in self.operands[value]:
                    self.pass_on(operand, copy)
            elif yielded := self.sources.get(value):
                self.pass_on(yielded, copy)
                self.copies.update({result: copy(result) for result in self.results[yielded]})
        return self.copies[value]

    def rebuild(self, bodies: Sequence[tuple[Op, ...]]) -> Iterator[tuple[Op, Op]]:
        """Each function and each call with a new one, given the new ops of each function."""
        for op, ops in zip(self.functions, bodies, strict=True):
            (body,), calls = op.regions, self.calls[op.attrs["name"]]
            taken, given = self._cut(body.args), self._cut(calls[0].results)
            yield op, op.replace(regions=[Block(ops, self._widen(body.yields, given), self._widen(body.args, taken))])
            for each in calls:
                operands, results = self._widen(each.operands, taken), self._widen(each.results, given)
                yield each, Op(call, operands, results, each.attrs, each.origin)

    def _cut(self, values: Sequence[Value]) -> Stretches:
        stretches, start = [], 0
        for count, run in groupby(len(self.copies.get(value, ())) for value in values):
            stop = start + len(list(run))
            stretches.append((slice(start, stop), count))
            start = stop
        return stretches

    def _widen(self, values: Sequence[Value], stretches: Stretches) -> tuple[Value, ...]:
        """Copies go layer by layer, in the order in which the backward pass reads them."""
        wide: list[Value] = []
        for stretch, count in stretches:
            layers = zip(*map(self.copies.__getitem__, values[stretch]), strict=True) if count else [values[stretch]]
            wide += chain(*reversed(list(layers)))
        return tuple(wide)
