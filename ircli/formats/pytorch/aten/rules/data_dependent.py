"""Operators whose result has a size that depends on data. Each holds only for data that gives the recorded size."""

from __future__ import annotations

from math import prod

from ircli.formats.pytorch.aten.parts import fill_tensor, find_true
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.pytorch.aten.rules.joins import cat
from ircli.formats.pytorch.aten.rules.views import flatten
from ircli.ir import Sym
from ircli.ops.elementwise import broadcast, floor_divide, remainder
from ircli.ops.indexing import embedding, segment_sum
from ircli.ops.lib.creation import iota
from ircli.ops.lib.shapes import insert_axis
from ircli.ops.reduction import cumsum


@lowering("nonzero")
def nonzero(x: Sym, *, call: Call) -> Sym:
    places = insert_axis(find_true(x, call.result.type.shape[0]), 1)
    columns = []
    for axis, size in enumerate(x.shape):
        outer = floor_divide(places, prod(x.shape[axis + 1 :])) if axis < x.ndim - 1 else places
        columns.append(remainder(outer, size) if axis else outer)
    return cat(columns, 1)


@lowering("masked_select")
def masked_select(x: Sym, mask: Sym, *, call: Call) -> Sym:
    shape = broadcast(x.shape, mask.shape)
    return embedding(flatten(x.broadcast_to(shape)), find_true(mask.broadcast_to(shape), call.result.type.size))


@lowering("bincount")
def bincount(x: Sym, weights: Sym | None = None, minlength: int = 0, *, call: Call) -> Sym:
    counted = weights.astype(call.dtype) if weights else fill_tensor(x.builder, x.shape, 1, call.dtype)
    return segment_sum(counted, x, size=call.result.type.size)


@lowering("repeat_interleave.Tensor")
def repeat_positions(repeats: Sym, output_size: int | None = None, *, call: Call) -> Sym:
    places = iota(repeats.builder, (call.result.type.size, 1))
    return (places >= cumsum(repeats, axis=0)).sum([1]).astype(call.dtype)
