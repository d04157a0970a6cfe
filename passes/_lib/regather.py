"""The plan's `train.regather`: between the two passes only an activation's shard is kept, not what was gathered."""

from __future__ import annotations

from ircli.ir import Layout, Op, Program, Rewriter, Value
from ircli.ops.elementwise import identity
from ircli.ops.expert_parallel import PLAIN


def regather(program: Program) -> Program:
    """Layouts are closed, and reshards not yet inserted. The backward pass reads a value of its own, to gather that.

    Rows that have gone to their experts are kept there, so that they do not travel again.
    """
    return _Regatherer(program).run().replace(plan=program.plan.without_train("regather"))


class _Regatherer(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.axes = set(program.plan.train.regather)
        self.forward = {value for op in program.ops if op.origin.phase == "forward" for value in op.results}
        self.again: dict[Value, Value] = {}

    def visit(self, op: Op) -> None:
        if op.origin.phase in ("backward", "recompute") and op.needs and not op.regions and op.kind not in PLAIN:
            op = op.replace(operands=[self.read(op, value, need) for value, need in zip(op.operands, op.needs)])
        self.builder.ops.append(op)

    def read(self, user: Op, value: Value, need: Layout | None) -> Value:
        if value not in self.forward or not need or not value.layout or value.layout.partial:
            return value
        gathered = {axis.name for axis in value.layout.axes} - {axis.name for axis in need.axes}
        if self.axes.isdisjoint(gathered):
            return value
        if value not in self.again:
            builder = self.stand_at(user, f"only a shard of `{value.name}` is kept for the backward pass")
            builder.stem = value.name
            (self.again[value],) = builder.emit(identity, [value], types=[value.type], needs=(value.layout,))
        return self.again[value]
