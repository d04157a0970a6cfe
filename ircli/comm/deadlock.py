"""Detects why waiting ranks can never go on: a deadlock, or a partner that has finished."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from ircli.comm.posted import PostedOp
from ircli.support.errors import RankFault
from ircli.support.text import name_ranks


def find_deadlock(
    posts: Mapping[int, PostedOp], awaited: Mapping[int, Sequence[int]], finished: Container[int]
) -> RankFault | None:
    """A wait for a rank that has finished, or else a cycle of waits among `posts`."""
    for rank, post in posts.items():
        if gone := [peer for peer in awaited[rank] if peer in finished]:
            code = "missing-participant" if post.op.kind.is_collective else "unmatched-transfer"
            message = f"rank {rank} waits in {post} for {name_ranks(gone)}, where no op is left to meet it"
            hint = "an op is missing there, or is one too many here"
            return RankFault(code, message, [rank, *gone], post.op.location, hint)
    cycle = _find_cycle(awaited)
    if not cycle:
        return None
    steps = zip(cycle, [*cycle[1:], cycle[0]])
    lines = "".join(f"\n  rank {rank} waits in {posts[rank]} for rank {peer}" for rank, peer in steps)
    if any(posts[rank].op.kind.is_collective for rank in cycle):
        hint = "ranks must reach the ops that they share in one order"
    else:
        hint = "a send waits for its recv: let one side go second, or post both in one `exchange`"
    return RankFault("deadlock", f"ranks wait in a cycle:{lines}", cycle, posts[cycle[0]].op.location, hint)


def _find_cycle(edges: Mapping[int, Sequence[int]]) -> list[int]:
    """Some cycle of the graph, from its lowest node on; empty if there is none."""
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1][:0:-1]  # graphlib lists it against the edges, and closes it
        start = cycle.index(min(cycle))
        return cycle[start:] + cycle[:start]
    return []
