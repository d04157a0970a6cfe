"""Products in which each row chooses its own matrix, as in a mixture of experts. `offset` is as in `indexing`.

Each stays one op, so that a program never holds a copy of a matrix for every row.
"""

from __future__ import annotations

from math import prod

from ircli.ir import Factors, IllFormed, OpDef, Sym
from ircli.ops.contraction import einsum
from ircli.ops.indexing import embedding, local_offset, segment_sum

gather_matmul = OpDef(
    "gather_matmul", "x, w, ids", "Row i of x times the matrix `w[ids[i]]`.", {"offset": embedding.attrs["offset"]}
)
segment_matmul = OpDef(
    "segment_matmul",
    "x, y, ids",
    "`size` matrices, each x' y over the rows that `ids` send there: the gradient of gather_matmul's matrices.",
    segment_sum.attrs,
)

gather_matmul.factors(lambda *types, **attrs: Factors(["mk", "gkn", "m"], ["mn"], [[0], [1]]))
gather_matmul.flops(lambda z, x, w, ids, offset: 2 * x.shape[0] * prod(w.shape[1:]))
gather_matmul.local(lambda site, offset: local_offset(site.operands[1][0], site.shapes[1][0], offset))
segment_matmul.factors(lambda *types, **attrs: Factors(["mk", "mn", "m"], ["gkn"], [[0], [1]]))
segment_matmul.flops(lambda w, x, y, ids, **attrs: 2 * x.shape[0] * prod(w.shape[1:]))
segment_matmul.local_rule = segment_sum.local_rule


@gather_matmul.decomposition
def _(x: Sym, w: Sym, ids: Sym, offset: int | None) -> Sym:
    if (x.ndim, w.ndim) != (2, 3) or ids.shape != x.shape[:1] or x.shape[1] != w.shape[1]:
        raise IllFormed("takes x of [m, k], w of [matrices, k, n] and ids of [m]")
    return einsum(x, embedding(w, ids, offset=offset), equation="mk,mkn->mn")


@segment_matmul.decomposition
def _(x: Sym, y: Sym, ids: Sym, size: int, offset: int | None) -> Sym:
    if (x.ndim, y.ndim) != (2, 2) or not ids.shape == x.shape[:1] == y.shape[:1]:
        raise IllFormed("takes x of [m, k], y of [m, n] and ids of [m]")
    return segment_sum(einsum(x, y, equation="mk,mn->mkn"), ids, size=size, offset=offset)


@gather_matmul.gradient
def _(g: Sym, z: Sym, x: Sym, w: Sym, ids: Sym, offset: int | None) -> tuple[Sym, Sym, None]:
    back = gather_matmul(g, w.transpose((0, 2, 1)), ids, offset=offset)
    return back, segment_matmul(x, g, ids, size=w.shape[0], offset=offset), None


@segment_matmul.gradient
def _(g: Sym, w: Sym, x: Sym, y: Sym, ids: Sym, size: int, offset: int | None) -> tuple[Sym, Sym, None]:
    return gather_matmul(y, g.transpose((0, 2, 1)), ids, offset=offset), gather_matmul(x, g, ids, offset=offset), None
