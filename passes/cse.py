"""Computes equal ops once.

Ops are equal if their kind, operands, attributes, layouts and phase are. Nothing is merged across phases, which
keeps deliberate recomputation. A program that still writes in place is left alone: there, one name may stand for
different contents.

Before:
    program p {
      input x : f32[4]
      a = exp(x)
      b = exp(x)
      y = add(a, b)
      output y
    }
After:
    program p {
      input x : f32[4]
      a = exp(x)
      y = add(a, a)
      output y
    }
"""

from __future__ import annotations

from collections.abc import Hashable

from ircli.ir import Block, Literal, Op, Program, Rewriter, Value
from ircli.ir.signatures import signature_of
from ircli.pipeline import LayerwisePass


class CommonSubexpressionElimination(LayerwisePass):
    name = "cse"

    def run(self, program: Program) -> Program:
        if program.first_write():
            return program
        return _Merger(program).run()


class _Merger(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.seen: dict[Hashable, tuple[Value, ...]] = {}

    def visit_block(self, block: Block) -> Block:
        visible = len(self.seen)
        block = super().visit_block(block)
        while len(self.seen) > visible:
            self.seen.popitem()
        return block

    def visit(self, op: Op) -> None:
        if op.regions or op.kind.effects:
            return self.keep(op)
        operands = tuple([value for value in op.operands if type(value) is not Literal])  # the signature has those
        key = signature_of(op), operands, op.needs, op.origin.phase
        first = self.seen.setdefault(key, op.results)
        if first is op.results:
            self.keep(op)
        else:
            self.replace(op.results, first)
