"""Finds the ops that some results depend on, across ranks. Both ends of any communication stay, or neither."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

from ircli.check.runs import Rank
from ircli.ir import Op, Value
from ircli.ops.collectives import transfers, wait


def _list_meetings(rank: Rank) -> Iterator[tuple[Op, Hashable]]:
    """Ops that meet have the same place on their channel."""
    counts: Counter[Hashable] = Counter()
    for op in rank.program.ops:
        if op.kind.communicates and op.kind is not wait and "comm" in op.attrs:
            sends, recvs = transfers(op)
            ends: Sequence[tuple[object, ...]] = [(True, rank.number, each.peer) for each in sends] + [
                (False, each.peer, rank.number) for each in recvs
            ]
            for side, *channel in ends or [(True, *op.attrs.get("group", ()), "all")]:
                counts[key := (side, *channel, op.attrs["comm"], op.attrs["backend"])] += 1
                yield op, (key[1:], counts[key])


def find_needed_ops(
    ranks: Sequence[Rank], results: Sequence[Iterable[str]], given: Sequence[Container[str]]
) -> list[list[Op]]:
    """Each rank's ops, in order, that lead from the values which it is `given` to any rank's results."""
    meetings, partners = defaultdict(list), defaultdict(list)
    for index, rank in enumerate(ranks):
        for op, meeting in _list_meetings(rank):
            meetings[op].append(meeting)
            partners[meeting].append((index, op))

    def list_makers(index: int, names: Iterable[str]) -> list[tuple[int, Op]]:
        producers = ranks[index].producers
        return [(index, producers[name]) for name in names if name in producers and name not in given[index]]

    needed: set[Op] = set()
    ahead = [each for index, names in enumerate(results) for each in list_makers(index, names)]
    while ahead:
        index, op = ahead.pop()
        if op not in needed:
            needed.add(op)
            ahead += list_makers(index, (value.name for value in ranks[index].reads_of(op)))
            ahead += [each for meeting in meetings.get(op, ()) for each in partners[meeting]]
    return [list(_keep_needed(rank, needed)) for rank in ranks]


def _keep_needed(rank: Rank, needed: set[Op]) -> Iterator[Op]:
    under_way: set[Value] = set()
    for op in rank.program.ops:
        if op in needed:
            under_way.update((op.results or op.operands) if op.kind.communicates else ())
            yield op
        elif op.kind is wait and (awaited := [value for value in op.operands if value in under_way]):
            yield op.replace(operands=awaited)
