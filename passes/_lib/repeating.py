"""Computes values again where the backward pass reads them, so that they need not be kept."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ircli.ir import Op, Program, Rewriter, Value
from ircli.ir.rewriting.rewriter import clone_ops


def repeat_on_demand(program: Program, ops: Sequence[Op], phase: str, reason: str = "") -> Program:
    """Each of `ops`, which are in program order, is repeated once in `phase`, when a backward op first needs it."""
    return _Repeater(program, ops, phase, reason).run() if ops else program


class _Repeater(Rewriter):
    def __init__(self, program: Program, ops: Sequence[Op], phase: str, reason: str) -> None:
        super().__init__(program)
        self.ops, self.phase, self.reason = ops, phase, reason
        self.index = {value: index for index, op in enumerate(ops) for value in op.results}

    def run(self) -> Program:
        for op in self.program.ops:
            if op.origin.phase == "backward":
                self.repeat(op.reads())
                self.visit_all([op])
            else:
                self.builder.ops.append(op)
        return self.program.replace(ops=tuple(self.builder.ops))

    def repeat(self, values: Iterable[Value]) -> None:
        pending, wanted = list(values), set()
        while pending:
            value = pending.pop()
            if value in self.index and value not in self.replaced and self.index[value] not in wanted:
                wanted.add(self.index[value])
                pending += self.ops[self.index[value]].reads()
        for op in clone_ops([self.ops[index] for index in sorted(wanted)], self.replaced, self.builder, self.phase):
            self.builder.ops.append(op.replace(origin=op.origin.because(self.reason)) if self.reason else op)
