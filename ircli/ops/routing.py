"""Routing rows to experts and back, by counts that are known only at run time.

Each of a group's n members holds e experts. Entry m * e + k of `local_count` is the number of this rank's rows that
are for expert k of member m; that of `global_count` is the number of member m's rows that are for this rank's
expert k. A rank's own rows lie in the order of `local_count`, and routed ones by expert and then by member.
A result has `capacity` rows. Those beyond the counts are zero, and more than fit are an error.
"""

from __future__ import annotations

from typing import Any

from ircli.ir import IllFormed, TensorType, dtypes
from ircli.ir.attrs import COUNT, RANKS
from ircli.ir.movement import Group
from ircli.ops.collectives import communication, place_in

global_scatter = communication(
    "global_scatter",
    "x, local_count, global_count",
    "Sends the rows of x to experts, as `local_count` says. Yields those that `global_count` announces, by expert "
    "and then by sender, with zeros up to `capacity` rows.",
    may_trap=True,
    group=RANKS,
    capacity=COUNT,
)
global_gather = communication(
    "global_gather",
    "x, local_count, global_count",
    "Undoes a global_scatter with the same counts: each row returns to where it came from, with zeros up to "
    "`capacity` rows.",
    may_trap=True,
    group=RANKS,
    capacity=COUNT,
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


for _kind in (global_scatter, global_gather):
    _kind.types(_routed_type)
    _kind.received(lambda results, *operands, **attrs: results[0].nbytes)  # rows count by their capacity
