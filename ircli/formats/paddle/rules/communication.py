"""The communication of rank dumps. Paddle gathers and scatters along dimension 0, but for `c_concat` and `c_split`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ircli.formats.paddle.process_groups import Ring
from ircli.formats.paddle.registry import DType, Ints, dim_of, lowers, require
from ircli.ir import REDUCTIONS, Builder, IllFormed, Sym, TensorType, dtypes
from ircli.ops import collectives, routing
from ircli.ops.shape import slice_

_BY_REDUCE_TYPE = ("sum", "max", "min", "prod", "avg", "max", "min")  # the last two are `any` and `all`
_UNUSED = "use_model_parallel"


def on_ring(ring: Ring, use_calc_stream: bool = True) -> dict[str, Any]:
    """The attributes that put a collective on a ring."""
    return {"group": ring.group, **_stream_attrs(ring, use_calc_stream)}


def _stream_attrs(ring: Ring, use_calc_stream: bool) -> dict[str, Any]:
    return {"comm": ring.comm, "use_calc_stream": None if use_calc_stream else False}


def _check_size(ring: Ring, nranks: int) -> None:
    if nranks != len(ring.group):
        raise IllFormed(f"its nranks is {nranks}, but ring {ring.comm} is {list(ring.group)}")


def _reduction(reduce_type: int) -> str:
    if not 0 <= reduce_type < len(_BY_REDUCE_TYPE):
        raise IllFormed(f"Paddle has no reduce_type {reduce_type}")
    return _BY_REDUCE_TYPE[reduce_type]


@lowers("all_reduce mp_allreduce_sum", ignores=_UNUSED)
def _all_reduce(x: Sym, *, ring_id: Ring, reduce_type: int = 0, use_calc_stream: bool = True) -> Sym:
    return collectives.all_reduce(x, reduce=_reduction(reduce_type), **on_ring(ring_id, use_calc_stream))


def _all_reduce_by(reduction: str) -> Callable[..., Sym]:
    def build(x: Sym, *, ring_id: Ring, use_calc_stream: bool = True) -> Sym:
        return collectives.all_reduce(x, reduce=reduction, **on_ring(ring_id, use_calc_stream))

    return build


for _name in REDUCTIONS:
    lowers(f"c_allreduce_{_name}", ignores=_UNUSED)(_all_reduce_by(_name))


@lowers("reduce_", writes={0: 0})
def _reduce_in_place(x: Sym, *, ring_id: Ring, root_id: int, reduce_type: int = 0, use_calc_stream: bool = True) -> Sym:
    root = ring_id.member(root_id)
    total = collectives.reduce_(x, root=root, reduce=_reduction(reduce_type), **on_ring(ring_id, use_calc_stream))
    return total if x.builder.rank == root else x


@lowers("reduce")
def _reduce(x: Sym, *, ring_id: Ring, root_id: int, reduce_type: int = 0, use_calc_stream: bool = True) -> Sym:
    """Paddle leaves the result undefined on all but the root, so nothing may rely on it."""
    total = _reduce_in_place(
        x, ring_id=ring_id, root_id=root_id, reduce_type=reduce_type, use_calc_stream=use_calc_stream
    )
    return x.full_like(math.nan if dtypes.is_float(x.dtype) else True) if total is x else total


@lowers("all_gather c_allgather")
def _all_gather(x: Sym, *, ring_id: Ring, nranks: int, use_calc_stream: bool = True) -> Sym:
    _check_size(ring_id, nranks)
    return collectives.all_gather(x, axis=0, **on_ring(ring_id, use_calc_stream))


@lowers("reduce_scatter c_reducescatter")
def _reduce_scatter(x: Sym, *, ring_id: Ring, nranks: int, use_calc_stream: bool = True) -> Sym:
    _check_size(ring_id, nranks)
    return collectives.reduce_scatter(x, axis=0, **on_ring(ring_id, use_calc_stream))


@lowers("all_to_all")
def _all_to_all(x: Sym, *, ring_id: Ring, use_calc_stream: bool = True) -> Sym:
    return collectives.all_to_all(x, split_axis=0, concat_axis=0, **on_ring(ring_id, use_calc_stream))


@lowers("broadcast c_broadcast")
def _broadcast(x: Sym, *, ring_id: Ring, root: int, use_calc_stream: bool = True) -> Sym:
    return collectives.broadcast(x, root=ring_id.member(root), **on_ring(ring_id, use_calc_stream))


@lowers("c_scatter")
def _scatter(x: Sym, *, ring_id: Ring, root: int, nranks: int, use_calc_stream: bool = True) -> Sym:
    _check_size(ring_id, nranks)
    return collectives.scatter(x, root=ring_id.member(root), axis=0, **on_ring(ring_id, use_calc_stream))


@lowers("c_concat", ignores=f"rank {_UNUSED}")
def _c_concat(x: Sym, *, ring_id: Ring, nranks: int, use_calc_stream: bool = True) -> Sym:
    _check_size(ring_id, nranks)
    return collectives.all_gather(x, axis=dim_of(-1, x.ndim), **on_ring(ring_id, use_calc_stream))


@lowers("c_split", ignores=f"use_calc_stream {_UNUSED}")
def _c_split(x: Sym, *, ring_id: Ring, rank: int, nranks: int) -> Sym:
    """Sends nothing: the attributes alone say which part is kept."""
    if not 0 <= rank < nranks or x.shape[-1] % nranks:
        raise IllFormed(f"{x.shape[-1]} elements in {nranks} equal parts have no part {rank}")
    size = x.shape[-1] // nranks
    return slice_(x, axis=x.ndim - 1, start=rank * size, stop=(rank + 1) * size)


@lowers("c_identity", ignores=f"use_calc_stream {_UNUSED}")
def _c_identity(x: Sym, *, ring_id: Ring) -> Sym:
    """Only its gradient communicates, and a dump has an op for that."""
    return x


@lowers("barrier")
def _barrier(x: Sym, *, ring_id: Ring) -> Sym:
    return collectives.barrier(x, **on_ring(ring_id))


@lowers("send_v2 p_send")
def _send(x: Sym, *, ring_id: Ring, peer: int, use_calc_stream: bool = True, dynamic_shape: bool = False) -> tuple[()]:
    require(not dynamic_shape, "a shape that travels with the tensor")
    x.builder.call_many(collectives.send, x, peer=ring_id.member(peer), **_stream_attrs(ring_id, use_calc_stream))
    return ()


@lowers("recv_v2 p_recv")
def _recv(
    builder: Builder,
    *,
    ring_id: Ring,
    peer: int,
    out_shape: Ints,
    dtype: DType,
    use_calc_stream: bool = True,
    dynamic_shape: bool = False,
) -> Sym:
    require(not dynamic_shape, "a shape that travels with the tensor")
    attrs = {"peer": ring_id.member(peer), **_stream_attrs(ring_id, use_calc_stream)}
    (received,) = builder.emit(collectives.recv, [], attrs, types=[TensorType(out_shape, dtype or "f32")])
    return builder.sym(received)


@lowers("global_scatter")
def _global_scatter(x: Sym, local_count: Sym, global_count: Sym, *, ring_id: Ring, use_calc_stream: bool = True) -> Sym:
    """Paddle's result has as many rows as arrive. Here there is room for all of every member's."""
    capacity = x.shape[0] * len(ring_id.group)
    return routing.global_scatter(x, local_count, global_count, capacity=capacity, **on_ring(ring_id, use_calc_stream))


@lowers("global_gather")
def _global_gather(x: Sym, local_count: Sym, global_count: Sym, *, ring_id: Ring, use_calc_stream: bool = True) -> Sym:
    capacity, spare = divmod(x.shape[0], len(ring_id.group))
    require(not spare, "rows that no global_scatter has brought")
    return routing.global_gather(x, local_count, global_count, capacity=capacity, **on_ring(ring_id, use_calc_stream))
