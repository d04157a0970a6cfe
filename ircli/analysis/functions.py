"""The functions of a scheduled program, for those who follow its calls without inlining them."""

from __future__ import annotations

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
        return () if op.kind is function else op.reads()
