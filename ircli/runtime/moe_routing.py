"""Which rows `global_scatter` and `global_gather` move, for every backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ircli.runtime.arrays import Array
from ircli.support.errors import InputError


class Side(NamedTuple):
    """One end of a routing. `counts` is members by experts; `rows` are those that travel, in that order."""

    counts: Array
    rows: Array

    @property
    def per_member(self) -> list[int]:
        return [int(count) for count in self.counts.sum(axis=1)]


def sides(counts: Sequence[Array], members: int, rows: int, capacity: int, outbound: bool) -> tuple[Side, Side]:
    """What a member sends of its `rows`, and where it puts what arrives. A scatter is `outbound`."""
    local, routed = (count.astype(np.int64).reshape(members, -1) for count in counts)
    for table, room in zip((local, routed) if outbound else (routed, local), (rows, capacity)):
        if table.min() < 0 or table.max() > room or table.sum() > room:
            hint = "counts are 0 or more, and sum to at most the rows of x on one side and `capacity` on the other"
            raise InputError(f"the counts {table.ravel().tolist()} do not fit {room} rows", hint=hint)
    starts = (routed.T.cumsum() - routed.T.ravel()).reshape(routed.T.shape).T
    by_expert = np.concatenate([np.arange(start, start + count) for start, count in zip(starts.flat, routed.flat)])
    own, experts = Side(local, np.arange(local.sum())), Side(routed, by_expert)
    return (own, experts) if outbound else (experts, own)


def check_announced(rank: int, group: Sequence[int], expected: Array, sent: Array) -> None:
    """Both tables are members by experts: what `rank` expects from each, and what each sends it."""
    for member, ours, theirs in zip(group, expected.tolist(), sent.tolist()):
        if ours != theirs:
            message = f"rank {rank} expects {ours} rows from rank {member}, which sends {theirs}"
            raise InputError(message, hint="global_count must be the all_to_all of local_count")
