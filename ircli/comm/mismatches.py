"""What can go wrong when ranks meet, and how it is told."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ircli.comm.backends import G8, Rule, backend_of
from ircli.comm.faults import comm_fault, find_order_rule
from ircli.comm.posted import PostedOp
from ircli.ir import Op, TensorType, Transfer, Type
from ircli.ir.boxes import extent
from ircli.ir.op_rules import types_of
from ircli.ops.collectives import connect
from ircli.support.errors import RankFault
from ircli.support.text import format_group


def _mismatch(code: str, what: str, *sides: tuple[PostedOp, str], rule: Rule | None = None) -> RankFault:
    lines = "".join(f"\n  rank {post.rank}: {post}{f' has {value}' if value else ''}" for post, value in sides)
    posts = [post for post, _ in sides]
    message = f"ops that meet differ in {what}:{lines}"
    return comm_fault(code, message, posts, [post.rank for post in posts], None, rule or find_order_rule(posts))


def _type_mismatch(first: PostedOp, ours: Sequence[Type], second: PostedOp, theirs: Sequence[Type]) -> RankFault:
    same_shapes = [t.tensors[0].shape for t in ours] == [t.tensors[0].shape for t in theirs]
    what = "dtype" if same_shapes else "size"
    shown = (", ".join(map(repr, types)) or "no tensor" for types in (ours, theirs))
    return _mismatch(f"{what}-mismatch", what, *zip((first, second), shown), rule=backend_of(first.op).of_sizes)


def _count_elements(types: Sequence[Type]) -> list[tuple[str, int]]:
    return [(type_.tensors[0].dtype, type_.tensors[0].size) for type_ in types]


def takes_any_shape(op: Op) -> bool:
    """Whether only the number of a collective's elements matters: its shards are then equal runs of memory."""
    movement = op.kind.movement
    if not backend_of(op).counts_elements or movement is None or op.attrs.get("sizes"):
        return False
    return all(op.attrs[axis] == 0 for axis in (movement.split, movement.concat) if axis)


_ATTRIBUTE_CODES = {
    "group": "group-order",
    "reduce": "reduction-mismatch",
    "root": "root-mismatch",
    "sizes": "size-mismatch",
}


def _attribute(post: PostedOp, name: str) -> Any:
    """The attribute, as far as members must agree on it. Each chooses for itself whether to wait at once."""
    value = None if name == "use_calc_stream" else post.op.attrs[name]
    return None if name == "sizes" and value and len(set(value)) == 1 else value


def check_collective(posts: Sequence[PostedOp], same_shapes: bool) -> None:
    """The members of a group must all have posted the same collective."""
    first, *others = sorted(posts, key=lambda post: post.rank)
    operands, results = types_of(first.op.operands), types_of(first.op.results)
    for other in others:
        if other.op.kind is not first.op.kind:
            raise _mismatch("kind-mismatch", "kind", (first, ""), (other, ""))
        # Uneven shards make the operands of a gather differ, or the results of a scatter, but never both.
        uneven = "sizes" in first.op.attrs and types_of(other.op.results) == results
        if (theirs := types_of(other.op.operands)) != operands and not uneven:
            by_count = not same_shapes and all(takes_any_shape(post.op) for post in posts)
            if not by_count or _count_elements(theirs) != _count_elements(operands):
                raise _type_mismatch(first, operands, other, theirs)
        if other.op.attrs is first.op.attrs:
            continue
        for name in first.op.attrs:
            values = [_attribute(post, name) for post in (first, other)]
            if values[0] != values[1]:
                shown = (f"{name}={format_group(v)}" if isinstance(v, tuple) else f"{name}={v}" for v in values)
                code = _ATTRIBUTE_CODES.get(name, "attribute-mismatch")
                raise _mismatch(code, "group order" if name == "group" else name, *zip((first, other), shown))


def check_message(sender: PostedOp, sent: Transfer, receiver: PostedOp, wanted: Transfer, same_shapes: bool) -> None:
    ours = TensorType(extent(sent.box), sender.op.operands[sent.tensor].dtype)
    theirs = TensorType(extent(wanted.box), receiver.op.results[wanted.tensor].dtype)
    if ours is theirs:
        return
    backend = backend_of(sender.op)
    fits = ours.size == theirs.size or (backend.fills_prefix and ours.size < theirs.size)
    if same_shapes or not (backend.counts_elements and fits and ours.dtype == theirs.dtype):
        raise _type_mismatch(sender, [ours], receiver, [theirs])


def names_group(op: Op) -> bool:
    """Whether the op is a `connect` whose `comm` is the name of its group."""
    return op.kind is connect and op.attrs["by"] in ("new_group", "first_call")


def check_group_name(post: PostedOp, connected: dict[Hashable, PostedOp]) -> None:
    """Members find each other by the group's name alone, so no other group may have it. `connected` remembers each."""
    attrs = post.op.attrs
    if names_group(post.op):
        first = connected.setdefault((attrs["comm"], attrs["backend"]), post)
        if set(first.op.attrs["group"]) != set(attrs["group"]):
            message = f"two groups have one name, so their members may mix:\n  rank {first.rank}: {first}"
            message += f"\n  rank {post.rank}: {post}"
            raise comm_fault("group-name", message, [first, post], [first.rank, post.rank], None, G8)
