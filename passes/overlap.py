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

from ircli.analysis.activations import Activations
from ircli.analysis.layers import find_layers
from ircli.ir import Program
from ircli.ir.rewriting.calls import inline_calls
from ircli.ops.scheduling import call
from ircli.ops.structure import mesh_all_gather
from ircli.pipeline import Pass

from ._lib.preconditions import no_effect_error, require_lowered
from ._overlap.calls import move_into_calls
from ._overlap.windows import Windows, overlap_collectives


class Overlap(Pass):
    name = "overlap"

    def run(self, program: Program) -> Program:
        if not program.plan.train.overlap:
            return program
        require_lowered(program)
        if all(op.origin.phase != "backward" for op in program.walk()):
            raise no_effect_error(program, "train.overlap", "the program has no backward pass", "set train.loss")
        program = move_into_calls(program)
        return overlap_collectives(program, _one_layer(program)).replace(plan=program.plan.without_train("overlap"))


def _one_layer(program: Program) -> Windows:
    """How many weights a repeated layer gathers, and how many it trains. Without layers, one weight stands for one."""
    first = (op for op in program.ops if op.kind is not call or not op.attrs["micro_batch"])
    program = inline_calls(program.replace(ops=tuple(first), outputs=()))
    weights = Activations(program).weights
    trained = {entry.value for entry in program.inputs if entry.is_trained}
    gathers = reductions = 1
    for layer in find_layers(program):
        ops = program.ops[layer.ops.start : layer.ops.stop]
        gathers = max(gathers, sum(op.kind is mesh_all_gather and op.operands[0] in weights for op in ops))
        reductions = max(reductions, len(trained & {weights.get(value) for op in ops for value in op.operands}))
    return Windows(gathers, reductions)
