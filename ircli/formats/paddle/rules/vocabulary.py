"""Paddle's fused ops for a vocabulary that is sharded over ranks.

In a whole program the vocabulary is unsharded, whichever rank printed its own place into the attributes. On a rank
they take the steps of the plain op's decomposition, in its order, so that the two can be held against each other.
"""

from __future__ import annotations

from ircli.formats.paddle.process_groups import Ring
from ircli.formats.paddle.registry import lowers
from ircli.formats.paddle.rules.communication import on_ring
from ircli.formats.paddle.rules.losses import cross_entropy, cross_entropy_gradient
from ircli.ir import IllFormed, Sym
from ircli.ops import elementwise as ew
from ircli.ops.collectives import all_reduce
from ircli.ops.indexing import embedding, take_along_axis
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import max_, sum_


@lowers("c_embedding", "weight, ids, g", ignores="vocab_size")
def _c_embedding(weight: Sym, ids: Sym, *, start_index: int = 0) -> Sym:
    return embedding(weight, ids, offset=None if weight.builder.rank is None else start_index)


def _first_class(x: Sym, rank: int, nranks: int) -> int:
    """Paddle takes all shards to be as long as the rank's own."""
    if not 0 <= rank < nranks:
        raise IllFormed(f"its rank {rank} is not one of {nranks}")
    return rank * x.shape[-1]


@lowers("c_softmax_with_cross_entropy")
def _c_cross_entropy(
    x: Sym, labels: Sym, *, ignore_index: int, ring_id: Ring | None, rank: int, nranks: int
) -> tuple[Sym, Sym]:
    if ring_id is None:
        return cross_entropy(x, labels, ignore_index=ignore_index)
    kept, labels = (*x.shape[:-1], 1), labels.reshape(x.shape[:-1])
    counted = ew.not_equal(labels, ignore_index)
    wide = upcast_half(x)
    top = all_reduce(max_(wide, axis=-1, keepdims=True), reduce="max", **on_ring(ring_id))
    shifted = wide - ew.stop_gradient(top)
    ids = ew.where(counted, labels, 0).reshape(kept)
    local = take_along_axis(shifted, ids, axis=-1, offset=_first_class(x, rank, nranks))
    chosen = all_reduce(local, **on_ring(ring_id))
    weights = ew.exp(shifted)
    total = all_reduce(sum_(weights, axis=-1, keepdims=True), **on_ring(ring_id))
    loss = ew.where(counted, (ew.log(total) - chosen).reshape(labels.shape), 0.0)
    return (weights / total).astype(x.dtype), loss.astype(x.dtype).reshape(kept)


@lowers("c_softmax_with_cross_entropy_grad")
def _c_cross_entropy_grad(
    softmax: Sym, labels: Sym, g: Sym, *, ignore_index: int, ring_id: Ring | None, rank: int, nranks: int
) -> Sym:
    first_class = 0 if ring_id is None else _first_class(softmax, rank, nranks)
    return cross_entropy_gradient(labels, softmax, g, ignore_index=ignore_index, axis=-1, first_class=first_class)
