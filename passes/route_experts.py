"""Sends each row to the rank that holds its expert, and brings the result back.

Needs a lowered program, and changes only what the role `expert` has marked. A value travels out once, however many
products read it. Ops that work row by row stay with the experts, so only what the last of them yields travels back.
Routed rows have a slot for every row of the group, so none is ever dropped.

Before:
    program p mesh(ep=2) {
      input x : f32[4@ep, 3]
      input ids : i64[4@ep]
      param w : f32[2@ep, 3, 5]
      h = mesh.gather_matmul(x, w, ids, over=ep, ranks=2, rows=ep) : f32[4@ep, 5]
      y = relu(h) : f32[4@ep, 5]
      output y
    }
After:
    program p mesh(ep=2) {
      input x : f32[4@ep, 3]
      input ids : i64[4@ep]
      param w : f32[2@ep, 3, 5]
      x.1 = mesh.dispatch(x, ids, over=ep, ranks=2, experts=2) : f32[8@ep, 3]
      ids.1 = mesh.routed_ids(ids, over=ep, ranks=2, experts=2) : i64[8@ep]
      h.1 = mesh.gather_matmul(x.1, w, ids.1, over=ep, ranks=2, rows=ep, routed=true) : f32[8@ep, 5]
      y.1 = relu(h.1) : f32[8@ep, 5]
      y = mesh.combine(y.1, ids, over=ep, ranks=2, experts=2) : f32[4@ep, 5]
      output y
    }
"""

from ircli.ir import Program
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ops.expert_parallel import PLAIN
from ircli.pipeline import LayerwisePass

from ._lib.preconditions import require_lowered


class RouteExperts(LayerwisePass):
    name = "route-experts"

    def run(self, program: Program) -> Program:
        if program.kinds().isdisjoint(PLAIN):
            return program
        from ._lib.router import Router, needs_routing

        if not any(map(needs_routing, program.ops)):
            return program
        require_lowered(program)
        return remove_dead_ops(Router(program).run())
