"""The plan's `activations`: layouts for what goes into a module, or comes out of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ircli.formats.plan.modules import ModuleCalls
from ircli.ir import Layout, Literal, Op, Program, Rewriter, Value
from ircli.ir.rewriting.uses import last_reads
from ircli.ops.structure import reshard
from ircli.support.errors import InputError, Location

from .preconditions import plan_location

Constraints = dict[Op, dict[Value, tuple[str, Layout]]]  # each with its pattern


def constrain_activations(program: Program) -> Program:
    """Puts a reshard on each value that a pattern names. All later ops read the resharded value."""
    last_read = last_reads(program.ops)
    last_read |= {output.value: len(program.ops) for output in program.outputs}
    params = {entry.value for entry in program.inputs if entry.param}
    calls = ModuleCalls(program.ops)
    before: Constraints = {}
    after: Constraints = {}
    for pattern, shard in program.plan.activations.items():
        modules, _, side = pattern.rpartition(":")
        where = plan_location(program, "activations", pattern)
        for module, span in calls.find(modules):
            ops = program.ops[span.start : span.stop]
            if side == "in":
                made = {value for op in ops for value in op.results}
                found = [(op, value) for op in ops for value in op.reads() if value not in made and value not in params]
            else:
                found = [
                    (op, value) for op in ops[::-1] for value in op.results if last_read.get(value, 0) >= span.stop
                ]
            op, value = _first_fitting(found, len(shard), f"{module}:{side}", where)
            layout = Layout.parse(program.mesh, shard)
            (before if side == "in" else after).setdefault(op, {}).setdefault(value, (pattern, layout))
    return _Constrainer(program, before, after).run()


def _first_fitting(found: Sequence[tuple[Op, Value]], ndim: int, what: str, where: Location) -> tuple[Op, Value]:
    """A module's code may look at masks or positions before its first input, so the layout's length helps to tell."""
    tensors = [(op, value) for op, value in found if not isinstance(value, Literal)]
    for op, value in tensors:
        if len(value.shape) == ndim:
            return op, value
    has = f"it is a {tensors[0][1].type.bare}" if tensors else "there is no such tensor"
    raise InputError(f"the layout for {what} has {ndim} entries, but {has}", where, "give one entry per dimension")


class _Constrainer(Rewriter):
    def __init__(self, program: Program, before: Constraints, after: Constraints) -> None:
        super().__init__(program)
        self.before, self.after = before, after

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.constrain(op, self.before)
            super().visit_all([op])
            self.constrain(op, self.after)

    def constrain(self, op: Op, constraints: Constraints) -> None:
        for value, (pattern, layout) in constraints.get(op, {}).items():
            builder = self.stand_at(op, f"the plan lays out {pattern}")
            builder.stem = value.name
            self.replace([value], builder.emit(reshard, [self.current(value)], types=[value.tensor.laid_out(layout)]))
