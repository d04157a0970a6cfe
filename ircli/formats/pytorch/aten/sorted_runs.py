"""What is known of indices that a sort or a top-k has made, as those of a mixture of experts are."""

from __future__ import annotations

from collections.abc import Callable

from ircli.formats.pytorch.aten.history import find_producer, recorder
from ircli.ir import Literal, Op, Sym, Value
from ircli.ops.creation import full
from ircli.ops.elementwise import cast, floor_divide
from ircli.ops.indexing import argsort, segment_sum, take_along_axis, top_k
from ircli.ops.reduction import cumsum
from ircli.ops.shape import reshape

_EXACT = ("i32", "i64", "f32", "f64")  # these hold every index that matters


def index_limit(ids: Value, producer_of: Callable[[Value], Op | None]) -> int | None:
    """A size, if all the ids are known to be indices into it."""
    while op := producer_of(ids):
        if op.kind is argsort or (op.kind is top_k and ids is op.results[1]):
            return int(op.operands[0].shape[op.attrs["axis"]])
        divisor = op.operands[-1] if op.kind is floor_divide else None
        shrinks = isinstance(divisor, Literal) and type(divisor.number) is int and divisor.number > 0
        if not (shrinks or op.kind is reshape or (op.kind is take_along_axis and op.attrs["offset"] is None)):
            return None
        ids = op.operands[0]
    return None


def find_indices(x: Sym, size: int) -> Sym | None:
    """The integers that x is or is a cast of, if they are all indices into `size`."""
    ids = _before_casts(x)
    limit = index_limit(ids.value, recorder(x).find_producer)
    return ids if limit is not None and limit <= size else None


def find_sorted_ids(ends: Sym, rows: int) -> Sym | None:
    """The sorted ids of the rows, if `ends` is the running count of the rows that have each id."""
    total = find_producer(_before_casts(ends), cumsum)
    counts = total and find_producer(_before_casts(ends.builder.sym(total.operands[0])), segment_sum)
    if not total or not counts or counts.attrs["offset"] is not None:
        return None
    ones, ids = map(ends.builder.sym, counts.operands)
    fill, taken = find_producer(ones, full), find_producer(ids, take_along_axis)
    if not fill or fill.attrs["value"] != 1 or not taken or not ones.shape == ids.shape == (rows,):
        return None
    order = find_producer(ends.builder.sym(taken.operands[1]), argsort)
    return ids if order and order.operands[0] is taken.operands[0] and not order.attrs["descending"] else None


def _before_casts(x: Sym) -> Sym:
    while x.dtype in _EXACT and (op := find_producer(x, cast)) and op.operands[0].dtype in _EXACT:
        x = x.builder.sym(op.operands[0])
    return x
