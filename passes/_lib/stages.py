"""The plan's `stages`: splitting a program into the stages of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

from ircli.formats.plan.modules import ModuleCalls
from ircli.ir import Layout, Mesh, Op, Program, Rewriter, Type, Value, walk, with_layout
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
    stage_of: dict[Value, Mesh] = {}
    for mesh, (start, stop) in zip(meshes, pairwise([0, *starts, len(program.ops)])):
        stage_of |= {value: mesh for op in walk(program.ops[start:stop]) for value in op.results if value in heavy}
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
        results = tuple(map(self.place, op.results))
        self.keep(Op(op.kind, op.operands, results, op.attrs, op.origin, op.regions, op.needs))

    def place(self, value: Value) -> Value:
        type_ = _on_stage(value.type, self.stage_of[value]) if value in self.stage_of else None
        return self.retype(value, type_) if type_ else value


@cache
def _on_stage(type_: Type, mesh: Mesh) -> Type | None:
    """None for a layout that says where it is, or that spans the stages."""
    layout = type_.layout or Layout(mesh.root)
    if layout.mesh is not mesh.root or any(axis.name in dict(mesh.at) for axis in layout.axes):
        return None
    return with_layout(type_, layout.on(mesh))
