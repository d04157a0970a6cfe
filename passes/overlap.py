"""Carries out the plan's `train.overlap`: gathers of weights and reductions of gradients run beside compute.

Runs after `schedule`, on the one program that all ranks share, so they agree on the order. A gather starts one layer
before its weight is read. A reduction is waited for one layer after it starts, and what reads its result stands behind
the wait. With micro-batches, what a step does once moves into its first forward call and its last backward call.

Before:
    program p mesh(dp=2) {
      plan train = {overlap: true}
      input x : f32[4] whole partial(dp=sum)
      g = mesh.all_reduce(x, over=dp) : f32[4] whole | phase backward
      h = negative(x) : f32[4] whole partial(dp=sum) | phase backward
      output g, h
    }
After:
    program p mesh(dp=2) {
      input x : f32[4] whole partial(dp=sum)
      g.1 = mesh.all_reduce(x, over=dp) : f32[4] whole
      h = negative(x) : f32[4] whole partial(dp=sum)
      g = mesh.wait(g.1) : f32[4] whole
      output g
      output h
    }
"""

from __future__ import annotations

from ircli.ir import Program
from ircli.pipeline import Pass

from ._lib.preconditions import no_effect_error, require_lowered


class Overlap(Pass):
    name = "overlap"

    def run(self, program: Program) -> Program:
        if not program.plan.train.overlap:
            return program
        require_lowered(program)
        if all(op.origin.phase != "backward" for op in program.walk()):
            raise no_effect_error(program, "train.overlap", "the program has no backward pass", "set train.loss")
        from ._overlap.calls import move_into_calls
        from ._overlap.windows import overlap_collectives

        return overlap_collectives(move_into_calls(program)).replace(plan=program.plan.without_train("overlap"))
