"""Sends rows to their experts, and brings them back when something reads them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ircli.analysis.routed_rows import attrs_for_rows, find_row_operands, with_rows
from ircli.ir import Attrs, Op, OpDef, Program, Rewriter, Shape, Value
from ircli.ir.layout import format_axes
from ircli.ir.mesh import count_shards
from ircli.ops.creation import full
from ircli.ops.expert_parallel import PLAIN, mesh_combine, mesh_dispatch, mesh_routed_ids, row_operands
from ircli.ops.structure import mesh_defer, mesh_slice
from ircli.support.errors import InputError

from .preconditions import closed_layout


def needs_routing(op: Op) -> bool:
    return op.kind in PLAIN and not op.attrs["routed"]


class _Route(NamedTuple):
    """Values that took one route have their rows in the same slots."""

    ids: Value
    attrs: Attrs

    @property
    def slots(self) -> Shape:
        return (*self.ids.shape[:-1], self.ids.shape[-1] * self.attrs["ranks"])


class Router(Rewriter):
    """A value that is made with the experts keeps its name for the copy that comes back, when something reads that."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.routed: dict[tuple[Value, _Route], Value] = {}
        self.routed_ids: dict[_Route, Value] = {}
        self.made_away: dict[Value, tuple[_Route, Op]] = {}
        self.returned: set[Value] = set()
        self.filled = {op.results[0]: op for op in program.ops if op.kind is full}

    def run(self) -> Program:
        for op in self.program.ops:
            if needs_routing(op):
                self.run_on_experts(op)
            elif not self.follow_rows(op):
                self.bring_back(op.reads())
                self.builder.ops.append(op)
        self.bring_back(output.value for output in self.program.outputs)
        return self.build_program()

    def run_on_experts(self, op: Op) -> None:
        ids, operands = op.operands[-1], list(op.operands)
        _require_equal_shards(op, ids)
        experts = op.attrs.get("size") or operands[-2].shape[0]
        route = _Route(ids, Attrs(over=op.attrs["over"], ranks=op.attrs["ranks"], experts=experts))
        self.bring_back(operands[len(row_operands(op.kind)) :])
        for index in row_operands(op.kind):
            operands[index] = self.send_out(operands[index], route, op)
        if route not in self.routed_ids:
            self.routed_ids[route] = self.emit(mesh_routed_ids, [ids], route, op)
        operands[-1] = self.routed_ids[route]
        results = op.results if "size" in op.attrs else self.results_away(op, route)
        self.builder.ops.append(op.replace(operands=operands, results=results, attrs=dict(op.attrs, routed=True)))

    def follow_rows(self, op: Op) -> bool:
        """Runs the op with the experts, if it works row by row and all its rows are there already."""
        value = next((value for value in op.operands if value in self.made_away), None)
        if value is None:
            return False
        route = self.made_away[value][0]
        has_rows = find_row_operands(op, value, route.ids.shape) if _keeps_rows_in_place(op, route) else None
        if has_rows is None or any(x in self.made_away and not has for x, has in zip(op.operands, has_rows)):
            return False
        if not all((x, route) in self.routed or x in self.filled for x, has in zip(op.operands, has_rows) if has):
            return False
        operands = [self.send_out(x, route, op) if has else x for x, has in zip(op.operands, has_rows)]
        attrs = attrs_for_rows(op, has_rows, route.slots)
        self.builder.ops.append(op.replace(operands=operands, results=self.results_away(op, route), attrs=dict(attrs)))
        return True

    def results_away(self, op: Op, route: _Route) -> list[Value]:
        for value in op.results:
            self.routed[value, route] = self.builder.value(with_rows(value.tensor, route.slots), value.name)
            self.made_away[value] = route, op
        return [self.routed[value, route] for value in op.results]

    def send_out(self, value: Value, route: _Route, user: Op) -> Value:
        if (value, route) not in self.routed:
            if fill := self.filled.get(value):
                routed = self.builder.value(with_rows(value.tensor, route.slots), value.name)
                self.builder.ops.append(fill.replace(results=[routed], attrs=dict(fill.attrs, shape=routed.shape)))
            else:
                self.bring_back([value])
                routed = self.emit(mesh_dispatch, [value, route.ids], route, user)
            self.routed[value, route] = routed
        return self.routed[value, route]

    def emit(self, kind: OpDef, operands: Sequence[Value], route: _Route, user: Op) -> Value:
        builder = self.stand_at(user, f"each row goes to the rank along {route.attrs['over']} that holds its expert")
        builder.stem = operands[0].name
        return builder.emit(kind, operands, route.attrs, types=[with_rows(operands[0].tensor, route.slots)])[0]

    def bring_back(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.made_away and value not in self.returned:
                route, maker = self.made_away[value]
                origin = maker.origin.because("each row returns from its expert")
                operands = (self.routed[value, route], route.ids)
                self.builder.ops.append(Op(mesh_combine, operands, (value,), route.attrs, origin))
                self.returned.add(value)


def _keeps_rows_in_place(op: Op, route: _Route) -> bool:
    """No other communication is done on slots, most of which are empty."""
    if op.regions or (op.kind.is_reshard and op.kind not in (mesh_slice, mesh_defer)):
        return False
    wanted, count = closed_layout(route.ids, op.location), len(route.ids.shape)
    layouts = (closed_layout(value, op.location) for value in op.results)
    return all(layout.mesh is wanted.mesh and layout.dim_axes[:count] == wanted.dim_axes for layout in layouts)


def _require_equal_shards(op: Op, ids: Value) -> None:
    for size, axes in zip(ids.shape, closed_layout(ids, op.location).dim_axes):
        if size % count_shards(axes):
            over = f"{format_axes(axes)}={count_shards(axes)}"
            message = f"the {size} rows that go to experts do not divide evenly over {over}"
            raise InputError(message, op.location, "change the batch size or the mesh")
