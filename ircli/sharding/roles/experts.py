"""Expert parallelism: the weights of which each token chooses one, and the ops that choose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ircli.ir import Axis, Op, Program, Value
from ircli.ir.layout import Axes, format_axes
from ircli.ops.expert_parallel import mesh_embedding, mesh_gather_matmul
from ircli.ops.experts import gather_matmul
from ircli.ops.indexing import embedding
from ircli.sharding.roles.model import Model


class Experts(NamedTuple):
    """The inputs that it `reads`, each with the dimension that counts the experts."""

    op: Op
    reads: dict[Value, int]

    @property
    def size(self) -> int:
        return self.op.operands[-2].shape[0]


def find_experts(model: Model) -> list[Experts]:
    """The products in which each row chooses a matrix, and the look-ups of biases by the same choice."""
    weights = model.activations.weights
    chosen = [op for op in model.program.ops if op.kind in (gather_matmul, embedding) and op.operands[-2] in weights]
    choices = {(op.operands[-1], op.operands[-2].shape[0]) for op in chosen if op.kind is gather_matmul}
    found = []
    for op in chosen:
        if (
            (op.operands[-1], op.operands[-2].shape[0]) in choices
            and op.attrs["offset"] is None
            and op.operands[-1].shape
        ):
            reach = model.flow.follow([(op.operands[-2], 0)], spreads=lambda value: False)
            found.append(Experts(op, {value: dim for value, dim in reach.dims.items() if value in model.inputs}))
    return found


def list_copies(model: Model, rows: Value) -> list[Value]:
    """The values that lead from the tokens to these rows, by copying each token once for each of its experts."""
    found = []
    while (op := model.flow.producers.get(rows)) and op.kind.is_view and len(op.results) == 1:
        if (
            min(len(rows.shape), len(op.operands[0].shape)) < 3
            or rows.shape[0] != op.operands[0].shape[0]
            or rows.shape[1] % op.operands[0].shape[1]
        ):
            break
        found.append(rows)
        rows = op.operands[0]
    return found


def mark_experts(program: Program, rows: Mapping[Op, Sequence[Axes]], axis: Axis) -> Program:
    """The program in which the `rows` of some ops are sharded so, and travel along the axis."""

    def mark(op: Op) -> Op:
        kind = mesh_gather_matmul if op.kind is gather_matmul else mesh_embedding
        attrs = {"over": axis.name, "ranks": axis.size, "rows": ",".join(map(format_axes, rows[op]))}
        return op.replace(kind=kind, attrs=attrs)

    return program.replace(ops=tuple(mark(op) if op in rows else op for op in program.ops))
