"""What communication makes of facts. Ranks must meet in the same branches and iterations for that to hold."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ircli.comm.matching import Message
from ircli.comm.posted import PostedOp
from ircli.ir import Box, Op, TensorType, Value
from ircli.ir.boxes import full_box, with_span
from ircli.ops import collectives as ops
from ircli.verify.proof.class_sums import gathered, summed_over
from ircli.verify.proof.facts import (
    Known,
    Step,
    at_member,
    boxes_along,
    constant_tensor,
    cut,
    joined,
    joined_along,
    reduced,
    scaled,
)
from ircli.verify.proof.reference import element_type
from ircli.verify.proof.traps import Guards
from ircli.verify.symmetry.affine import drop_primes, substitute
from ircli.verify.symmetry.quotient import PATTERN, Pattern


class Frame(NamedTuple):
    """A region that a rank is in: the op, and all the whole program's branches or loops that it follows."""

    op: Op
    follows: Guards


class Parcel(NamedTuple):
    known: Known
    frames: tuple[Frame, ...] = ()
    pattern: Pattern | None = None


class OutOfStep(Exception):
    """Ranks communicate from regions that are not known to run together."""

    def __init__(self, post: PostedOp) -> None:
        self.post = post


class FactCarrier:
    def __init__(self) -> None:
        self.frames: dict[PostedOp, tuple[Frame, ...]] = {}
        self._partners: dict[tuple[int, Op, int], Op] = {}

    def _check_in_step(self, post: PostedOp, senders: Sequence[tuple[int, tuple[Frame, ...]]]) -> None:
        """Two loops are walked as one, so neither may also be walked with another loop of the same rank."""
        own = self.frames[post]
        for rank, frames in senders:
            if len(frames) != len(own):
                raise OutOfStep(post)
            for ours, theirs in zip(own, frames):
                pairs = {(post.rank, ours.op, rank): theirs.op, (rank, theirs.op, post.rank): ours.op}
                crossed = ours.op.loops and any(self._partners.setdefault(k, op) is not op for k, op in pairs.items())
                if crossed or (rank != post.rank and ours.follows.isdisjoint(theirs.follows)):
                    raise OutOfStep(post)

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[Parcel]]) -> Parcel:
        self._check_in_step(post, [(message.sender, message.tensor.frames) for message in messages])
        if PATTERN in post.op.attrs:
            parts = _arriving(post, messages)
        else:
            parts = [(message.target, cut(message.tensor.known, message.source)) for message in messages]
        return _delivered(post, joined(element_type(result), parts), [part for _, part in parts])

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[Parcel]]) -> list[list[Parcel]]:
        if any(self.frames[post] for post in posts):
            for post in posts:
                self._check_in_step(post, [(other.rank, self.frames[other]) for other in posts])
        results: list[list[Parcel]] = [[] for _ in posts]
        for index in range(len(posts[0].op.results)):
            types = [element_type(post.op.results[index]) for post in posts]
            members = [parcels[index].known for parcels in operands if index < len(parcels)]
            outcome = _outcome_for_classes if PATTERN in posts[0].op.attrs else _outcome
            for own, post, known in zip(results, posts, outcome(posts[0].op, members, types)):
                own.append(_delivered(post, known, members))
        return results


def _delivered(post: PostedOp, known: Known, sources: Sequence[Known]) -> Parcel:
    if not known.facts and known.lost is None:
        known.lost = Step(post.rank, post.op, sources)
    return Parcel(known)


def _outcome(op: Op, members: Sequence[Known], types: Sequence[TensorType]) -> Sequence[Known]:
    """One result of a collective, for each member."""
    kind, attrs = op.kind, op.attrs
    root = attrs["group"].index(attrs["root"]) if "root" in attrs else None
    if kind in (ops.all_reduce, ops.barrier, ops.reduce_):
        results = [reduced(members, attrs.get("reduce", "sum"))] * len(types)
    elif kind in (ops.all_gather, ops.gather):
        results = [joined_along(types[0], members, attrs["axis"])] * len(types)
    elif kind is ops.reduce_scatter:
        dealt = zip(*(_dealt(member, types, attrs["axis"]) for member in members))
        results = [reduced(shards, attrs["reduce"]) for shards in dealt]
    elif kind is ops.all_to_all:
        axis, shape = attrs["split_axis"], members[0].type.shape
        shard = types[0].reshaped((*shape[:axis], shape[axis] // len(types), *shape[axis + 1 :]))
        dealt = zip(*(_dealt(member, [shard] * len(types), axis) for member in members))
        results = [joined_along(types[0], shards, attrs["concat_axis"]) for shards in dealt]
    elif kind is ops.broadcast and root is not None:
        results = [members[root]] * len(types)
    elif kind is ops.scatter and root is not None:
        results = _dealt(members[root], types, attrs["axis"])
    else:
        results = [Known(type_, sources=members) for type_ in types]
    if kind in (ops.reduce_, ops.gather):
        return [result if index == root else constant_tensor(result.type, 0) for index, result in enumerate(results)]
    return results


def _outcome_for_classes(op: Op, classes: Sequence[Known], types: Sequence[TensorType]) -> Sequence[Known]:
    """As `_outcome`, where each operand stands for those of a whole class, and so does each result."""
    attrs, pattern = op.attrs, op.attrs[PATTERN]
    known_of, count = dict(zip(attrs["group"], classes)), len(pattern.members)

    def members() -> list[Known]:
        return [at_member(known_of[first], dict(where)) for first, where in pattern.members]

    def own_shard(known: Known, axis: int, index: int) -> Known:
        box, size = full_box(known.type.shape), known.type.shape[axis] // count
        return cut(known, with_span(box, axis, (index * size, (index + 1) * size)))

    if op.kind is ops.all_gather:
        index, names = pattern.places[0][1], dict(pattern.members[0].where)
        at_once = len(classes) == 1 and gathered(classes[0], types[0], attrs["axis"], index, names)
        return [at_once or joined_along(types[0], members(), attrs["axis"])] * len(types)
    if op.kind is ops.all_to_all:
        arriving = ([own_shard(each, attrs["split_axis"], index) for each in members()] for _, index in pattern.places)
        return [joined_along(types[0], shards, attrs["concat_axis"]) for shards in arriving]
    reduce = attrs.get("reduce", "sum")
    for name, last in max(peer.where for peer in pattern.members):  # axis by axis
        classes = [_reduced_over(each, name, last + 1, reduce) for each in classes]
    total = reduced(classes, reduce)
    return [own_shard(total, attrs["axis"], i) if op.kind is ops.reduce_scatter else total for _, i in pattern.places]


def _reduced_over(known: Known, name: str, size: int, reduce: str) -> Known:
    if reduce in ("sum", "avg") and (total := summed_over(known, name, size)):
        return scaled(total, Fraction(1, size)) if reduce == "avg" else total
    return reduced([at_member(known, {name: index}) for index in range(size)], reduce)


def _arriving(post: PostedOp, messages: Sequence[Message[Parcel]]) -> list[tuple[Box, Known]]:
    """One message from a class stands for one from each of its members that the op names."""
    parcels, parts = {message.sender: message.tensor for message in messages}, []
    for (first, where), target in post.op.attrs[PATTERN].recvs:
        known, _, pattern = parcels[first]
        assert pattern is not None
        source = drop_primes(substitute(dict(pattern.sends)[post.rank], dict(where)))
        parts.append((target, cut(at_member(known, dict(where)) if where else known, source)))
    return parts


def _dealt(known: Known, shards: Sequence[TensorType], axis: int) -> list[Known]:
    return [cut(known, box) for box in boxes_along(known.type, shards, axis)]
