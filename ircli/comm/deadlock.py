"""Detects why waiting ranks can never go on: a deadlock, or a partner that has finished."""

from collections.abc import Container, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ircli.comm import backends
from ircli.comm.faults import comm_fault, find_order_rule, share_communicator
from ircli.comm.posted import PostedOp
from ircli.ops.collectives import partners
from ircli.support.errors import RankFault
from ircli.support.text import name_ranks


class Wait(NamedTuple):
    """The op that holds a rank up, the `peers` that it lacks, and the ops that are `queued` behind it."""

    post: PostedOp
    peers: Sequence[int]
    queued: Sequence[PostedOp]


def find_deadlock(waits: Mapping[int, Wait], finished: Container[int]) -> RankFault | None:
    """A wait for a rank that has finished, or else a cycle of waits."""
    for rank, (post, peers, _) in waits.items():
        if gone := [peer for peer in peers if peer in finished]:
            code = "missing-participant" if post.op.kind.is_collective else "unmatched-transfer"
            message = f"rank {rank} waits in {post} for {name_ranks(gone)}, where no op is left to meet it"
            hint = "an op is missing there, or is one too many here"
            return comm_fault(code, message, [post], [rank, *gone], hint, find_order_rule([post]))
    cycle = _find_cycle({rank: wait.peers for rank, wait in waits.items()})
    if not cycle:
        return None
    posts = [waits[rank].post for rank in cycle]
    message, rule = "ranks wait in a cycle:", find_order_rule(posts)
    for before, rank, peer in zip([cycle[-1], *cycle], cycle, [*cycle[1:], cycle[0]]):
        post, _, queued = waits[rank]
        message += f"\n  rank {rank} waits in {post} for rank {peer}"
        if needed := next((each for each in queued if before in partners(each.op)), None):
            message += f"; {needed} is queued behind it"
            rule = backends.N1 if share_communicator([post.op, needed.op]) else backends.N5
    if any(post.op.kind.is_collective for post in posts):
        hint = "ranks must reach the ops that they share in one order"
    else:
        batch = "one `batch_isend_irecv`" if posts[0].op.attrs["backend"] else "one `exchange`"
        hint = f"a send waits for its recv: let one side go second, or post both in {batch}"
    if len(stated := {post.op.attrs["backend"] or "none" for post in posts}) > 1:
        hint += f"; ops meet only if they state the same backend, and these state {' and '.join(sorted(stated))}"
    return comm_fault("deadlock", message, posts, cycle, hint, rule)


def _find_cycle(edges: Mapping[int, Sequence[int]]) -> list[int]:
    """Some cycle of the graph, from its lowest node on; empty if there is none."""
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1][:0:-1]  # graphlib lists it against the edges, and closes it
        start = cycle.index(min(cycle))
        return cycle[start:] + cycle[:start]
    return []
