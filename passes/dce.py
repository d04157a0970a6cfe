"""Removes the ops that no output depends on, also inside regions.

Communication, in-place writes, loads and saves stay, since they matter even if nothing reads their results.

Before:
    program p {
      input x : f32[4]
      unused = exp(x)
      y = tanh(x)
      output y
    }
After:
    program p {
      input x : f32[4]
      y = tanh(x)
      output y
    }
"""

from __future__ import annotations

from ircli.ir import Program
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.pipeline import Pass


class DeadCodeElimination(Pass):
    name = "dce"

    def run(self, program: Program) -> Program:
        return remove_dead_ops(program)
