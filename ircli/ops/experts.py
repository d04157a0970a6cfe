"""Products in which each row chooses its own matrix, as in a mixture of experts. `offset` is as in `indexing`.

Each stays one op, so that a program never holds a copy of a matrix for every row.
"""

from __future__ import annotations

from math import prod
from typing import Any

from ircli.ir import Factors, IllFormed, OpDef, Sym, TensorType
from ircli.ir.factors import every_dim
from ircli.ops.contraction import einsum
from ircli.ops.indexing import embedding, local_offset, segment_sum

gather_matmul = OpDef(
    "gather_matmul",
    "x, w, ids",
    "Each row of x times the matrix of w that its entry of `ids` names.",
    {"offset": embedding.attrs["offset"]},
)
segment_matmul = OpDef(
    "segment_matmul",
    "x, y, ids",
    "`size` matrices, each x' y over the rows that `ids` send there: the gradient of gather_matmul's matrices.",
    segment_sum.attrs,
)

gather_matmul.flops(lambda z, x, w, ids, offset: 2 * ids.size * prod(w.shape[1:]))
gather_matmul.local(lambda site, offset: local_offset(site.operands[1][0], site.shapes[1][0], offset))
segment_matmul.flops(lambda w, x, y, ids, **attrs: 2 * ids.size * prod(w.shape[1:]))
segment_matmul.local_rule = segment_sum.local_rule


@gather_matmul.factors
def _(z: TensorType, x: TensorType, w: TensorType, ids: TensorType, **attrs: Any) -> Factors:
    rows = every_dim(ids.ndim)
    return Factors([[*rows, "k"], "gkn", rows], [[*rows, "n"]], [[0], [1]])


@segment_matmul.factors
def _(w: TensorType, x: TensorType, y: TensorType, ids: TensorType, **attrs: Any) -> Factors:
    rows = every_dim(ids.ndim)
    return Factors([[*rows, "k"], [*rows, "n"], rows], ["gkn"], [[0], [1]])


@gather_matmul.decomposition
def _(x: Sym, w: Sym, ids: Sym, offset: int | None) -> Sym:
    if w.ndim != 3 or x.shape != (*ids.shape, w.shape[1]):
        raise IllFormed("takes x of [..., k], w of [matrices, k, n] and ids of [...]")
    return einsum(x, embedding(w, ids, offset=offset), equation="...k,...kn->...n")


@segment_matmul.decomposition
def _(x: Sym, y: Sym, ids: Sym, size: int, offset: int | None) -> Sym:
    if not (x.ndim and y.ndim) or not ids.shape == x.shape[:-1] == y.shape[:-1]:
        raise IllFormed("takes x of [..., k], y of [..., n] and ids of [...]")
    return segment_sum(einsum(x, y, equation="...k,...n->...kn"), ids, size=size, offset=offset)


@gather_matmul.gradient
def _(g: Sym, z: Sym, x: Sym, w: Sym, ids: Sym, offset: int | None) -> tuple[Sym, Sym, None]:
    back = gather_matmul(g, w.transpose((0, 2, 1)), ids, offset=offset)
    return back, segment_matmul(x, g, ids, size=w.shape[0], offset=offset), None


@segment_matmul.gradient
def _(g: Sym, w: Sym, x: Sym, y: Sym, ids: Sym, size: int, offset: int | None) -> tuple[Sym, Sym, None]:
    return gather_matmul(y, g.transpose((0, 2, 1)), ids, offset=offset), gather_matmul(x, g, ids, offset=offset), None
