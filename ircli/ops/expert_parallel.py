"""The ops of expert parallelism in a whole program. `over` names the mesh axis of the experts, of `ranks` ranks.

That axis shards the experts and the rows at once, which works only if each row travels to its expert. `place` writes
these ops for the role `expert`, `route-experts` adds the travel, and `to-local` replaces them all.

*Routed* rows have `ranks` slots for each row, since one rank may get them all. On one device a row takes the first of
its slots. On a mesh, the slots of a rank hold the rows that are for its experts, in no fixed place.
"""

from __future__ import annotations

from typing import Any

from ircli.ir import Factors, OpDef, Sym, TensorType
from ircli.ir.attrs import BOOL, COUNT, POSITIVE, STRING
from ircli.ir.factors import Dim, Label, every_dim
from ircli.ops.experts import gather_matmul, segment_matmul
from ircli.ops.indexing import embedding, segment_sum
from ircli.ops.lib.shapes import drop_axes, insert_axis, merge_axes, slice_axis, split_axis
from ircli.ops.shape import pad

_OVER = {"over": STRING, "ranks": POSITIVE}
PLAIN: dict[OpDef, OpDef] = {}  # what each is on one device


def _on_experts(plain: OpDef) -> OpDef:
    """The ids come last. The experts are the first dimension of the operand before them, or of a result of `size`."""
    sized = {"size": COUNT} if "size" in plain.attrs else {}
    kind = OpDef(
        f"mesh.{plain.name}",
        ", ".join(plain.operands),
        f"`{plain.name}`, where the ranks along `over` hold the experts. `rows` has the axes that shard each "
        "dimension of the ids, as in `dp*ep,cp`. If `routed`, the rows are with their experts.",
        {**sized, **_OVER, "rows": STRING, "routed": BOOL(False)},
        looks_up=plain.looks_up,
    )
    PLAIN[kind] = plain

    @kind.decomposition
    def _(*operands: Sym, over: str, ranks: int, rows: str, routed: bool, **size: int) -> Sym:
        return plain(*operands, **size, offset=0 if routed else None)

    @kind.factors
    def _(y: TensorType, *operands: TensorType, over: str, ranks: int, rows: str, **attrs: Any) -> Factors:
        assert plain.factor_rule is not None
        factors: Factors = plain.factor_rule(y, *operands, offset=None)
        tensors: list[list[Dim]] = [list(dims) for dims in (*factors.operands, *factors.results)]
        place = -1 if sized else -3
        tensors[place][0] = ("rank", "own")
        sizes: dict[Label, int] = {"rank": ranks, "own": (*operands, y)[place].shape[0] // ranks}
        routed: dict[Label, str] = dict(enumerate(rows.split(",")))
        return Factors(
            tensors[:-1], tensors[-1:], factors.linear, sizes=sizes, whole=["own"], pinned={"rank": over}, routed=routed
        )

    if plain.flop_rule:

        @kind.flops
        def _(y: TensorType, *operands: TensorType, ranks: int, routed: bool, **attrs: Any) -> int:
            assert plain.flop_rule is not None
            return int(plain.flop_rule(y, *operands, offset=None)) // (ranks if routed else 1)

    return kind


mesh_gather_matmul = _on_experts(gather_matmul)
mesh_segment_matmul = _on_experts(segment_matmul)
mesh_embedding = _on_experts(embedding)
mesh_segment_sum = _on_experts(segment_sum)
mesh_embedding.gradient(lambda g, y, table, ids, **at: (mesh_segment_sum(g, ids, size=table.shape[0], **at), None))


@mesh_gather_matmul.gradient
def _(g: Sym, z: Sym, x: Sym, w: Sym, ids: Sym, **at: Any) -> tuple[Sym, Sym, None]:
    back = mesh_gather_matmul(g, w.transpose((0, 2, 1)), ids, **at)
    return back, mesh_segment_matmul(x, g, ids, size=w.shape[0], **at), None


def row_operands(kind: OpDef) -> range:
    """The operands of one of `PLAIN` that have rows, beside the ids."""
    return range({mesh_embedding: 0, mesh_segment_matmul: 2}.get(kind, 1))


_ROUTE = {**_OVER, "experts": POSITIVE}
mesh_dispatch = OpDef("mesh.dispatch", "x, ids", "The rows of x, routed to the experts that `ids` name.", _ROUTE)
mesh_combine = OpDef("mesh.combine", "x, ids", "Undoes a `mesh.dispatch` with the same ids.", _ROUTE)
mesh_routed_ids = OpDef("mesh.routed_ids", "ids", "The expert of each routed row. An empty slot names none.", _ROUTE)
TRAVEL = (mesh_dispatch, mesh_combine, mesh_routed_ids)


def _with_slots(x: Sym, axis: int, ranks: int, empty: int) -> Sym:
    widths = [(0, ranks - 1 if dim == axis + 1 else 0) for dim in range(x.ndim + 1)]
    return merge_axes(pad(insert_axis(x, axis + 1), widths=widths, value=empty), axis, axis + 2)


mesh_dispatch.decomposition(lambda x, ids, over, ranks, experts: _with_slots(x, ids.ndim - 1, ranks, 0))
mesh_routed_ids.decomposition(lambda ids, over, ranks, experts: _with_slots(ids, ids.ndim - 1, ranks, experts))


@mesh_combine.decomposition
def _(x: Sym, ids: Sym, over: str, ranks: int, experts: int) -> Sym:
    return drop_axes(slice_axis(split_axis(x, ids.ndim - 1, (-1, ranks)), ids.ndim, stop=1), [ids.ndim])


@mesh_dispatch.factors
@mesh_combine.factors
@mesh_routed_ids.factors
def _(y: TensorType, *operands: TensorType, ranks: int, **attrs: Any) -> Factors:
    ids = operands[-1]

    def dims_of(x: TensorType) -> list[Dim]:
        dims, last = every_dim(x.ndim), ids.ndim - 1
        return dims if x.shape[last] == ids.shape[last] else [*dims[:last], (last, "slot"), *dims[last + 1 :]]

    return Factors(
        [*map(dims_of, operands)], [dims_of(y)], [[0]][: len(operands) - 1], "sum", {"slot": ranks}, ["slot"]
    )
