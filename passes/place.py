"""Decides on which slice of the mesh each value lives, and carries out the plan's `parallel`, `activations`
and `stages`.

Runs before `backward`, so that each gradient op can stand where its forward op does. It changes no result.
An op runs with its weights, or else with its latest operand. Inputs, masks and tables that nothing constrains are
repeated wherever they are read.

Before:
    program p mesh(pp=2) {
      input x : f32[4, 4]
      param w : f32[4, 4] at(pp=1)
      y = matmul(x, w)
      output y
    }
After:
    program p mesh(pp=2) {
      input x : f32[4, 4] open at(pp=1)
      param w : f32[4, 4] open at(pp=1)
      y = matmul(x, w) : f32[4, 4] open at(pp=1)
      output y
    }
"""

from __future__ import annotations

from ircli.ir import Program
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.pipeline import Pass
from ircli.sharding.propagation.placement import place

from ._lib.preconditions import require_placeable


class Place(Pass):
    name = "place"

    def run(self, program: Program) -> Program:
        require_placeable(program)
        program = unpack_vectors(program)
        if program.plan.train.micro_batches > 1:
            from ._lib.merged_batch import unmerge_batch

            program = unmerge_batch(program)
        if "parallel" in program.plan.given:
            from ircli.sharding.roles import assign_roles

            program, _ = assign_roles(program)
        if program.plan.activations:
            from ._lib.activations import constrain_activations

            program = constrain_activations(program)
        if program.plan.stages:
            from ._lib.stages import assign_stages

            program = assign_stages(program, program.plan.stages)
        return place(program).replace(plan=program.plan.without("activations", "stages"))
