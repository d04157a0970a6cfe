"""Replaces each reshard by the collectives that carry it out, still for all ranks at once.

Needs closed layouts. The steps come from the reshard planner: a rank receives only what it lacks, and a partial
value is reduced where the data is smallest. Reshards of one value share the steps that they have in common.

Before:
    program p mesh(tp=2) {
      input x : f32[4, 8] whole partial(tp=sum)
      y = reshard(x) : f32[4@tp, 8]
      output y
    }
After:
    program p mesh(tp=2) {
      input x : f32[4, 8] whole partial(tp=sum)
      y = mesh.reduce_scatter(x, axis=0, over=tp) : f32[4@tp, 8]
      output y
    }
"""

from __future__ import annotations

from ircli.ir import Block, Layout, Op, Program, Rewriter, Value, lookup
from ircli.ir.layout import format_axes
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.structure import reshard
from ircli.pipeline import LayerwisePass
from ircli.sharding.reshard.planner import Step, plan_reshard

from ._lib.preconditions import closed_layout


class LowerReshards(LayerwisePass):
    name = "lower-reshards"

    def run(self, program: Program) -> Program:
        return _Lowering(unpack_vectors(program)).run()


class _Lowering(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.done: dict[tuple[Value, Layout, str], Value] = {}

    def visit_block(self, block: Block) -> Block:
        outer, self.done = self.done, {}
        block = super().visit_block(block)
        self.done = outer
        return block

    def visit(self, op: Op) -> None:
        if op.kind is not reshard:
            return self.keep(op)
        (value,), (result,) = op.operands, op.results
        target = closed_layout(result, op.location)
        steps = plan_reshard(value.shape, closed_layout(value, op.location), target)
        builder = self.stand_at(op, op.origin.reason or "the program asks for this layout")
        for step in steps:
            last = step is steps[-1]
            key = (value, target if last else step.layout, op.origin.phase)
            if key not in self.done:
                kind, type_, names = lookup(f"mesh.{step.kind}"), value.tensor.laid_out(key[1]), [result.name]
                (self.done[key],) = builder.emit(
                    kind, [value], _attrs(step), types=[type_], names=names if last else None
                )
            value = self.done[key]
        self.replace([result], [value])


def _attrs(step: Step) -> dict[str, object]:
    attrs: dict[str, object] = dict(zip(["axis"] if len(step.dims) == 1 else ["split_axis", "concat_axis"], step.dims))
    if step.over:
        attrs["over"] = format_axes(step.over)
    if step.reduce:
        attrs["reduce"] = step.reduce
    return attrs
