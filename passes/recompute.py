"""Carries out the plan's `train.recompute`: the backward pass computes a module's inner values again.

Runs after `backward`. For each call of an outermost module that matches, the ops whose values the backward pass
reads are repeated just before it first needs one, so only what enters and leaves the module is kept. A repeated
dropout has the same mask. No result changes.

Before:
    program p {
      plan train = {recompute: [block]}
      input x : f32[4]
      h = exp(x) | in block
      y = sin(h) | in block
      g = cos(h) | in block phase backward
      output y, g
    }
After:
    program p {
      input x : f32[4]
      h = exp(x)
      y = sin(h)
      h.1 = exp(x)
      g = cos(h.1)
      output y
      output g
    }
"""

from __future__ import annotations

from collections.abc import Iterable

from ircli.formats.plan.patterns import glob
from ircli.ir import Op, Program, Rewriter, Value
from ircli.ir.rewriting.rewriter import clone_ops, live_ops, remove_dead_ops
from ircli.ir.rewriting.uses import last_reads
from ircli.pipeline import Pass

from ._lib.modules import find_calls
from ._lib.preconditions import no_effect_error, require_pure_program


class Recompute(Pass):
    name = "recompute"

    def run(self, program: Program) -> Program:
        patterns = [glob(pattern) for pattern in program.plan.train.recompute]
        if not patterns:
            return program
        require_pure_program(program)
        if all(op.origin.phase != "backward" for op in program.ops):
            why, hint = "the program has no backward pass", "set train.loss, and run `backward` first"
            raise no_effect_error(program, "train.recompute", why, hint)
        forward = [op for op in program.ops if op.origin.phase == "forward"]
        calls = find_calls(forward, lambda module: any(pattern.fullmatch(module) for pattern in patterns))
        repeated = _Repeater(program, forward, [span for _, span in calls]).run()
        return remove_dead_ops(repeated).replace(plan=program.plan.without_train("recompute"))


class _Repeater(Rewriter):
    def __init__(self, program: Program, forward: list[Op], spans: Iterable[range]) -> None:
        super().__init__(program)
        last_read = last_reads(forward)
        self.read_later = {value for op in program.ops if op.origin.phase != "forward" for value in op.reads()}
        self.producers: dict[Value, list[Op]] = {}  # for each inner value, the ops of its module that may be repeated
        for span in spans:
            ops = [
                op for op in forward[span.start : span.stop] if all(last_read.get(v, 0) < span.stop for v in op.results)
            ]
            self.producers |= {value: ops for op in ops for value in op.results}

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op.origin.phase == "backward":
                for value in op.reads():
                    if value in self.producers and value not in self.replaced:
                        self.repeat(self.producers[value])
            super().visit_all([op])

    def repeat(self, ops: list[Op]) -> None:
        wanted = {value for op in ops for value in op.results if value in self.read_later}
        self.builder.ops += clone_ops(live_ops(ops, wanted), self.replaced, self.builder, "recompute")
