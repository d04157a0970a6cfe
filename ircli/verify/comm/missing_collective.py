"""Finds the collective that one rank lacks. Its later ones meet the wrong partners, so the hang comes far behind it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

from ircli.comm.matching import communicator
from ircli.comm.posted import PostedOp
from ircli.ir import Op
from ircli.support.text import format_group


def find_missing_collective(orders: Mapping[int, Sequence[Op]], ranks: Collection[int]) -> str | None:
    """A hint, if among the `ranks` one member of a group has the collectives of another, less some."""
    posted: defaultdict[Hashable, dict[int, list[Op]]] = defaultdict(dict)
    for rank in ranks:
        for op in orders.get(rank, ()):
            if op.kind.is_collective:
                posted[communicator(op)].setdefault(rank, []).append(op)
    for members in posted.values():
        by_count = sorted(members, key=lambda rank: len(members[rank]))
        short, long = by_count[0], by_count[-1]
        if lacking := _first_lacking(members[short], members[long]):
            counts = f"{len(members[short])} of rank {long}'s {len(members[long])}"
            first = f"the first that it lacks is {PostedOp(long, lacking)}"
            return f"rank {short} has {counts} collectives over {format_group(lacking.attrs['group'])}; {first}"
    return None


def _first_lacking(fewer: Sequence[Op], more: Sequence[Op]) -> Op | None:
    """Ops are told apart by where they come from. None unless `fewer` is `more` with some left out."""
    lacking, matched = None, 0
    for op in more:
        if matched < len(fewer) and _source(op) == _source(fewer[matched]):
            matched += 1
        elif lacking is None:
            lacking = op
    return lacking if matched == len(fewer) else None


def _source(op: Op) -> Hashable:
    return op.kind, op.origin.location, op.origin.module, op.origin.phase
