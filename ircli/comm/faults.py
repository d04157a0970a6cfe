"""A fault of communication in the user's terms: where each call was made, and which rule of the backend it breaks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ircli.comm import backends
from ircli.comm.backends import Rule, backend_of
from ircli.comm.posted import PostedOp
from ircli.ir import Op, Origin
from ircli.ops.collectives import connect, monitored_barrier
from ircli.support.errors import RankFault

_SHOWN = 4  # calls
_OF_CONNECTS = {
    "new_group": backends.G8,
    "first_call": backends.N3,
    "first_transfer": backends.N2,
    "split": backends.N9,
}


def comm_fault(
    code: str,
    message: str,
    posts: Sequence[PostedOp],
    ranks: Iterable[int],
    hint: str | None = None,
    rule: Rule | None = None,
    at: Origin | None = None,
) -> RankFault:
    """It lies `at` a line, by default the first post's. A captured op's place is its line of the script."""
    captured = [post for post in posts if post.op.attrs.get("backend")]
    told = {context: post for post in reversed(captured) if (context := describe_context(post.op.origin))}
    for context, post in list(reversed(told.items()))[:_SHOWN]:
        message += f"\n  rank {post.rank}'s {post.op.kind.name} is called {context}"
    at = at if at and at.place else posts[0].op.origin
    location = at.location if captured else at.place
    fault = RankFault(code, message, ranks, location, "; ".join(map(str, filter(None, (hint, rule)))) or None)
    fault.rule = str(rule) if rule else None
    return fault


def describe_context(origin: Origin) -> str:
    """When and how a captured script made a call."""
    parts = [origin.module and f"in {origin.module}", origin.reason]
    if origin.step:
        is_between = origin.phase == "forward" and not origin.module
        parts.insert(0, f"in {'' if is_between else f'the {origin.phase} phase of '}step {origin.step}")
    return ", ".join(filter(None, parts))


def share_communicator(ops: Sequence[Op]) -> bool:
    """A transfer names no group, and is taken to be on that of the collectives with its `comm`."""
    groups = {frozenset(op.attrs["group"]) for op in ops if op.kind.is_collective}
    return len(groups) <= 1 and len({op.attrs["comm"] for op in ops}) == 1


def find_order_rule(posts: Sequence[PostedOp]) -> Rule | None:
    """The rule that says why these ops do not meet."""
    ops = [post.op for post in posts]
    connects = [op for op in ops if op.kind is connect]
    # The reason says what the script calls the group, and where it made it.
    groups = {(op.attrs["group"], op.attrs["by"] == "first_call" and op.origin.reason) for op in connects}
    if len(groups) < len({op.attrs["comm"] for op in connects}):
        return backends.G8  # one group has two names
    if connects:
        return _OF_CONNECTS[max(op.attrs["by"] for op in connects)]
    if any(op.kind is monitored_barrier for op in ops):
        return backends.G5
    if not any(op.kind.is_collective for op in ops) and ops[0].attrs["backend"] == "gloo":
        return backends.G2
    if {op.attrs["backend"] for op in ops} == {"nccl"} and not share_communicator(ops):
        return backends.N5 if any(op.kind.is_collective for op in ops) else backends.N2
    return backend_of(ops[0]).of_order
