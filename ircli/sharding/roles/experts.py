"""Expert parallelism: the weights of which each token chooses one, and the ops that choose."""

from __future__ import annotations

from typing import NamedTuple

from ircli.ir import Axis, Op, Program, Value
from ircli.ops.expert_parallel import mesh_embedding, mesh_gather_matmul
from ircli.ops.experts import gather_matmul
from ircli.ops.indexing import embedding
from ircli.sharding.roles.model import Model


class Experts(NamedTuple):
    """The inputs that it `reads`, each with the dimension that counts the experts."""

    op: Op
    reads: dict[Value, int]

    @property
    def count(self) -> int:
        return self.op.operands[-2].shape[0]


def find_experts(model: Model) -> list[Experts]:
    """The products in which each row chooses a matrix, and the look-ups of biases by the same choice."""
    weights = model.activations.weights
    chosen = [op for op in model.program.ops if op.kind in (gather_matmul, embedding) and op.operands[-2] in weights]
    choices = {(op.operands[-1], op.operands[-2].shape[0]) for op in chosen if op.kind is gather_matmul}
    found = []
    for op in chosen:
        if (op.operands[-1], op.operands[-2].shape[0]) in choices and op.attrs["offset"] is None and op.operands[-1].shape:
            reach = model.flow.follow([(op.operands[-2], 0)], spreads=lambda value: False)
            found.append(Experts(op, {value: dim for value, dim in reach.dims.items() if value in model.inputs}))
    return found


def mark_experts(program: Program, ops: set[Op], axis: Axis) -> Program:
    """The program in which the rows of these ops travel along the axis."""

    def mark(op: Op) -> Op:
        kind = mesh_gather_matmul if op.kind is gather_matmul else mesh_embedding
        return op.replace(kind=kind, attrs=kind.bind({"over": axis.name, "ranks": axis.size}, 0))

    return program.replace(ops=tuple(mark(op) if op in ops else op for op in program.ops))
