"""The functions of a scheduled program, for those who follow its calls without inlining them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import count

from ircli.ir import Block, Op, Program, Value
from ircli.ops.scheduling import call, function


class Functions:
    def __init__(self, program: Program) -> None:
        self._bodies = {op.attrs["name"]: op.regions[0] for op in program.ops if op.kind is function}
        self._captures = {name: body.captures() for name, body in self._bodies.items()}

    def body(self, op: Op) -> Block:
        return self._bodies[op.attrs["function"]]

    def reads(self, op: Op) -> tuple[Value, ...]:
        """What must exist when the op runs: a function's outer values are read by its calls, not by itself."""
        if op.kind is call:
            return (*op.operands, *self._captures[op.attrs["function"]])
        if not op.regions:
            return op.operands
        return () if op.kind is function else op.reads()

    def structure(self, op: Op, describe: Callable[[Op], Hashable]) -> Hashable:
        """What the ops of a call are, and how they are wired. Stages that hold as many layers have the same."""
        body = self.body(op)
        if any(inner.regions for inner in body.ops):
            return body
        results = [value for inner in body.ops for value in inner.results]
        numbers = dict(zip([*body.args, *self._captures[op.attrs["function"]], *results], count()))
        reads = [*[value for inner in body.ops for value in inner.operands], *body.yields]
        return tuple(map(describe, body.ops)), tuple(map(numbers.get, reads)), len(body.args), len(body.yields)
