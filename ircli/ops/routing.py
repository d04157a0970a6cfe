"""Routing rows to experts and back, by counts that are known only at run time.

Each of a group's n members holds e experts. Entry m * e + k of `local_count` is the number of this rank's rows that
are for expert k of member m; that of `global_count` is the number of member m's rows that are for this rank's
expert k. A rank's own rows lie in the order of `local_count`, and routed ones by expert and then by member.
A result has `capacity` rows. Those beyond the counts are zero, and more than fit are an error.
With `even`, costs assume that all members get equally many rows.
"""

from __future__ import annotations

from math import prod
from typing import Any

from ircli.ir import IllFormed, OpDef, Shape, Sym, TensorType, dtypes
from ircli.ir.attrs import BOOL, COUNT, POSITIVE, RANKS, SIZES
from ircli.ir.movement import Group
from ircli.ops.collectives import communication, place_in
from ircli.ops.creation import arange
from ircli.ops.indexing import argsort, embedding, segment_sum
from ircli.ops.reduction import cumsum

global_scatter = communication(
    "global_scatter",
    "x, local_count, global_count",
    "Sends the rows of x to experts, as `local_count` says. Yields those that `global_count` announces, by expert "
    "and then by sender, with zeros up to `capacity` rows.",
    may_trap=True,
    group=RANKS,
    capacity=COUNT,
    even=BOOL(None),
)
global_gather = communication(
    "global_gather",
    "x, local_count, global_count",
    "Undoes a global_scatter with the same counts: each row returns to where it came from, with zeros up to "
    "`capacity` rows.",
    may_trap=True,
    group=RANKS,
    capacity=COUNT,
    even=BOOL(None),
)


def _routed_type(
    x: TensorType, *counts: TensorType, rank: int, group: Group, capacity: int, **attrs: Any
) -> TensorType:
    place_in(group, rank)
    if not x.ndim:
        raise IllFormed("x needs a dimension of rows")
    for count in counts:
        if count.ndim != 1 or count.shape != counts[0].shape or not dtypes.is_integer(count.dtype):
            raise IllFormed("the counts must be two lists of integers, of one length")
        if not count.size or count.size % len(group):
            raise IllFormed(f"{count.size} counts are not one for each expert of {len(group)} members")
    return x.reshaped((capacity, *x.shape[1:]))


def _received(results: tuple[TensorType, ...], x: TensorType, *counts: TensorType, **attrs: Any) -> int:
    """Rows count by their capacity or, if `even`, as a rank's own rows less those that stay."""
    members = len(attrs["group"])
    return min(x.nbytes, results[0].nbytes) * (members - 1) // members if attrs["even"] else results[0].nbytes


for _kind in (global_scatter, global_gather):
    _kind.types(_routed_type)
    _kind.received(_received)

count_rows = OpDef(
    "route.count", "ids", "How many of the ids name each of `size` experts: a `local_count`.", {"size": COUNT}
)
sort_rows = OpDef(
    "route.sort", "x, ids", "The rows of x, one for each id, along one dimension in the order of the ids."
)
unsort_rows = OpDef("route.unsort", "x, ids", "Undoes a `route.sort` with the same ids.")
routed_ids = OpDef(
    "route.ids",
    "global_count",
    "For each row that a global_scatter among `members` brings, in `shape`: which of the rank's experts it is for. "
    "Beyond the counts, the number of those experts.",
    {"members": POSITIVE, "shape": SIZES},
)


@count_rows.decomposition
def _(ids: Sym, size: int) -> Sym:
    return segment_sum(ids.astype("i64").full_like(1), ids, size=size)


@sort_rows.decomposition
def _(x: Sym, ids: Sym) -> Sym:
    if x.shape[: ids.ndim] != ids.shape:
        raise IllFormed("the shape of x must begin with that of ids")
    return embedding(x.reshape((ids.type.size, *x.shape[ids.ndim :])), _order(ids))


@unsort_rows.decomposition
def _(x: Sym, ids: Sym) -> Sym:
    if x.shape[:1] != (ids.type.size,):
        raise IllFormed("x must have a row for each id")
    return embedding(x, argsort(_order(ids)).reshape(ids.shape))


def _order(ids: Sym) -> Sym:
    return argsort(ids.reshape((ids.type.size,)))


@routed_ids.decomposition
def _(global_count: Sym, members: int, shape: Shape) -> Sym:
    if global_count.ndim != 1 or global_count.type.size % members:
        raise IllFormed(f"takes a count for each expert and each of the {members} members")
    ends = cumsum(global_count.reshape((members, global_count.type.size // members)).sum([0]), axis=0)
    return (ends.builder.call(arange, size=prod(shape)).reshape((*shape, 1)) >= ends).sum([len(shape)])
