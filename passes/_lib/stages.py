"""The plan's `stages`: splitting a program into the stages of a pipeline."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

from ircli.formats.plan.modules import ModuleCalls
from ircli.ir import Layout, Mesh, Op, Program, Rewriter, Value, walk, with_layout
from ircli.ir.plan import Stages
from ircli.sharding.balancing import Balancer, find_from_weights
from ircli.support.errors import InputError, Location

from .preconditions import no_effect_error, plan_location


def assign_stages(program: Program, stages: Stages) -> Program:
    """Places what is computed from weights. Stage i is at index i of the axis, modulo its size.

    Masks and tables stay unplaced, so that every stage makes its own.
    """
    where = plan_location(program, "stages")
    axis = program.mesh.axis(stages.axis)
    count = axis.size * stages.chunks
    if axis.size == 1:
        return program
    heavy = find_from_weights(program)
    if stages.starts is None:
        if not (starts := Balancer(program).find_starts(count)):
            hint = "use a smaller axis, or fewer chunks"
            raise InputError(f"the program has too few ops for {count} stages", where, hint)
    else:
        starts = _named_starts(program.ops, stages.starts, count, where)
    meshes = [program.mesh.slice({axis.name: index % axis.size}) for index in range(count)]
    stage_of = {
        value: meshes[bisect_right(starts, index)]
        for index, op in enumerate(program.ops)
        for inner in walk([op])
        for value in inner.results
        if value in heavy
    }
    placer = _Placer(program, stage_of)
    staged = placer.run()
    if not placer.replaced:
        raise no_effect_error(program, "stages", "every op has its place already", "remove the `at` of the ops")
    return staged


def _named_starts(ops: Sequence[Op], modules: Sequence[str], count: int, where: Location) -> list[int]:
    if len(modules) != count - 1:
        hint = "name the first module of every stage but the first, or leave `starts` out to balance them"
        raise InputError(f"{count} stages need {count - 1} starts, not {len(modules)}", where, hint)
    calls = ModuleCalls(ops)
    starts = [min((span.start for _, span in calls.find(name)), default=0) for name in modules]
    if starts != sorted(set(starts)):
        raise InputError("the starts are not in the order in which they run", where, "see `ircli inspect`")
    return starts


class _Placer(Rewriter):
    def __init__(self, program: Program, stage_of: dict[Value, Mesh]) -> None:
        super().__init__(program)
        self.stage_of = stage_of

    def visit(self, op: Op) -> None:
        self.keep(op.replace(results=tuple(map(self.place, op.results))))

    def place(self, value: Value) -> Value:
        """A layout that says where it is, or that spans the stages, is left alone."""
        mesh, layout = self.stage_of.get(value), value.layout or Layout(self.program.mesh)
        if mesh is None or layout.mesh is not mesh.root or any(axis.name in dict(mesh.at) for axis in layout.axes):
            return value
        return self.retype(value, with_layout(value.type, Layout(mesh, layout.dims, layout.partial)))
