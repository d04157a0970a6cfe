"""Carries out the plan's `train.micro_batches` and `train.schedule`. The step's result stays the whole batch's.

Needs a lowered program. The rows of the batch are split into micro-batches. What involves both rows and weights becomes
a function per stage and direction, with a call per micro-batch in the schedule's order and the transfers between
stages standing among the calls. Sums over the rows are accumulated, and reduced once. Outputs and updates with a row
for each sample are put together again. What needs no weight, such as the count of labels, is computed first for the
whole batch. An op that couples the rows is an error.

All ranks take their calls and transfers from one timeline, so no schedule can hang.

Before:
    program p {
      plan train = {micro_batches: 2}
      input x : f32[4, 3] whole
      param w : f32[3] whole
      y = matmul(x, w) : f32[4] whole
      loss = sum(y) : f32[] whole
      output loss
    }
After:
    program p {
      input x : f32[4, 3] whole
      param w : f32[3] whole
      loss.sum = full(shape=[], value=0) : f32[] whole
      function(name=forward0) body(x.1 : f32[2, 3] whole, loss.sum.1 : f32[] whole) {
        y.1 = matmul(x.1, w) : f32[2] whole
        loss.1 = sum(y.1) : f32[] whole
        loss.sum.2 = add(loss.sum.1, loss.1) : f32[] whole
        yield loss.sum.2
      }
      x.2 = mesh.rows(x, axis=0, start=0, stop=2, blocks=1) : f32[2, 3] whole
      loss.mb0 = call(x.2, loss.sum, function=forward0, task=forward, micro_batch=0, chunk=0) : f32[] whole
      x.3 = mesh.rows(x, axis=0, start=2, stop=4, blocks=1) : f32[2, 3] whole
      loss.mb1 = call(x.3, loss.mb0, function=forward0, task=forward, micro_batch=1, chunk=0) : f32[] whole
      output loss = loss.mb1
    }
"""

from __future__ import annotations

from ircli.ir import Program
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.pipeline import LayerwisePass

from ._lib.preconditions import no_effect_error, require_lowered, require_pure_program


class Schedule(LayerwisePass):
    name = "schedule"

    def run(self, program: Program) -> Program:
        train = program.plan.train
        if "micro_batches" not in train.given:
            if "schedule" in train.given:
                raise no_effect_error(program, "train.schedule", "the batch is not split", "add train.micro_batches")
            return program
        plan = program.plan.without_train("micro_batches", "schedule")
        if train.micro_batches > 1:
            from ._schedule.scheduler import Scheduler

            require_pure_program(program)
            require_lowered(program)
            program = remove_dead_ops(Scheduler(remove_dead_ops(program), train).run())
        return program.replace(plan=plan)
