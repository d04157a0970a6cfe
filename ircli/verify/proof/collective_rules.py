"""What communication makes of facts. Ranks must meet in the same branches and iterations for that to hold."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ircli.analysis.repetition import LayerOps
from ircli.comm.matching import Message
from ircli.comm.posted import PostedOp
from ircli.ir import Attrs, Box, Op, Shape, TensorType, Value
from ircli.ir.boxes import full_box, with_span
from ircli.ir.movement import Group, Movement, shard_sizes
from ircli.ops.shape import resize_dim
from ircli.verify.proof.class_sums import gather_over_class, sum_over_class
from ircli.verify.proof.facts import (
    AbstractValue,
    Step,
    at_member,
    constant_tensor,
    scale_tensor,
)
from ircli.verify.proof.reductions import reduce_tensors
from ircli.verify.proof.reference import element_type
from ircli.verify.proof.routing import Routes
from ircli.verify.proof.traps import Guards
from ircli.verify.proof.views import assemble_tiles, boxes_along, concat_tensors, find_tiling, slice_tensor
from ircli.verify.symmetry.affine import drop_primes, substitute
from ircli.verify.symmetry.quotient import PATTERN, Pattern


class Frame(NamedTuple):
    """A region that a rank is in: the op, and all the whole program's branches or loops that it follows."""

    op: Op
    follows: Guards


class Payload(NamedTuple):
    known: AbstractValue
    frames: tuple[Frame, ...] = ()
    pattern: Pattern | None = None
    layer: LayerOps | None = None  # that the facts are about, in a walk by layer


class OutOfStep(Exception):
    """Ranks communicate from regions that are not known to run together."""

    def __init__(self, post: PostedOp) -> None:
        self.post = post


class FactTransport:
    def __init__(self) -> None:
        self.frames: dict[PostedOp, tuple[Frame, ...]] = {}
        self._partners: dict[tuple[int, Op, int], Op] = {}
        self._routes = Routes(_collective_results)

    def _check_in_step(self, post: PostedOp, senders: Sequence[tuple[int, tuple[Frame, ...]]]) -> None:
        """Two loops are walked as one, so neither may also be walked with another loop of the same rank."""
        own = self.frames.get(post, ())
        for rank, frames in senders:
            if len(frames) != len(own):
                raise OutOfStep(post)
            for ours, theirs in zip(own, frames):
                pairs = {(post.rank, ours.op, rank): theirs.op, (rank, theirs.op, post.rank): ours.op}
                crossed = ours.op.loops and any(self._partners.setdefault(k, op) is not op for k, op in pairs.items())
                if crossed or (rank != post.rank and ours.follows.isdisjoint(theirs.follows)):
                    raise OutOfStep(post)

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[Payload]]) -> Payload:
        self._check_in_step(post, [(message.sender, message.tensor.frames) for message in messages])
        if PATTERN in post.op.attrs:
            parts = _arriving_tiles(post, messages)
        else:
            parts = [(message.target, slice_tensor(message.tensor.known, message.source)) for message in messages]
        return _deliver(post, assemble_tiles(element_type(result), parts), [part for _, part in parts])

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[Payload]]) -> list[list[Payload]]:
        if any(map(self.frames.get, posts)):
            for post in posts:
                self._check_in_step(post, [(other.rank, self.frames[other]) for other in posts])
        results: list[list[Payload]] = [[] for _ in posts]
        for index in range(len(posts[0].op.results)):
            types = [element_type(post.op.results[index]) for post in posts]
            members = [payloads[index].known for payloads in operands if index < len(payloads)]
            for own, post, known in zip(results, posts, self.move(posts[0].op, members, types)):
                own.append(_deliver(post, known, members))
        if any(payload.known.routed for payload in operands[0]):
            given = [[payload.known for payload in payloads] for payloads in operands]
            self._routes.follow(posts[0].op, given, [payload.known for own in results for payload in own])
        return results

    def move(self, op: Op, members: Sequence[AbstractValue], types: Sequence[TensorType]) -> Sequence[AbstractValue]:
        return _collective_results(op, members, types)


def _deliver(post: PostedOp, known: AbstractValue, sources: Sequence[AbstractValue]) -> Payload:
    if not (known.facts or known.maps or known.lost or find_tiling(sources)):
        known.lost = Step(post.rank, post.op, sources)
    return Payload(known)


class _Facts:
    """Carries facts through a collective's movement."""

    def split(self, x: AbstractValue, axis: int, group: Group, sizes: Shape | None) -> list[AbstractValue]:
        return [
            slice_tensor(x, box) for box in boxes_along(x.type, shard_sizes(x.type.shape[axis], group, sizes), axis)
        ]

    def concat(self, parts: Sequence[AbstractValue], axis: int) -> AbstractValue:
        first, length = parts[0].type, sum(part.type.shape[axis] for part in parts)
        return concat_tensors(first.reshaped(resize_dim(first.shape, axis, length)), parts, axis)

    def reduce(self, parts: Sequence[AbstractValue], reduction: str) -> AbstractValue:
        return reduce_tensors(parts, reduction)

    def zeros_like(self, x: AbstractValue) -> AbstractValue:
        return constant_tensor(x.type, 0)


def _collective_results(
    op: Op, members: Sequence[AbstractValue], types: Sequence[TensorType]
) -> Sequence[AbstractValue]:
    """One result of a collective, for each member. Nothing is known of it unless its movement is."""
    movement = op.kind.movement
    if movement is None:
        return [AbstractValue(type_, sources=members) for type_ in types]
    if PATTERN in op.attrs:
        return _class_results(op.attrs, movement, members, types[0])
    return movement.deliver(members, op.attrs, _Facts())


def _class_results(
    attrs: Attrs, movement: Movement, classes: Sequence[AbstractValue], type_: TensorType
) -> list[AbstractValue]:
    """Each operand stands for those of a class, and so does each result. Shards are equal."""
    pattern: Pattern = attrs[PATTERN]
    known_of, count = dict(zip(attrs["group"], classes)), len(pattern.members)

    def members() -> list[AbstractValue]:
        return [at_member(known_of[first], dict(where)) for first, where in pattern.members]

    def own_shard(known: AbstractValue, index: int) -> AbstractValue:
        if movement.split is None:
            return known
        axis = attrs[movement.split]
        box, size = full_box(known.type.shape), known.type.shape[axis] // count
        return slice_tensor(known, with_span(box, axis, (index * size, (index + 1) * size)))

    if pattern.root:
        if movement.concat or movement.reduces:  # the root's result is unlike those of the rest of its class
            return [AbstractValue(type_, sources=classes) for _ in classes]
        sent = at_member(known_of[pattern.root.first], dict(pattern.root.where))
        return [own_shard(sent, index) for _, index in pattern.places]
    if movement.concat and movement.split:
        arriving = ([own_shard(each, index) for each in members()] for _, index in pattern.places)
        return [concat_tensors(type_, shards, attrs[movement.concat]) for shards in arriving]
    if movement.concat:
        axis, index, names = attrs[movement.concat], pattern.places[0][1], dict(pattern.members[0].where)
        at_once = len(classes) == 1 and gather_over_class(classes[0], type_, axis, index, names)
        return [at_once or concat_tensors(type_, members(), axis)] * len(classes)
    reduce = attrs.get("reduce", "sum")
    for name, last in max(peer.where for peer in pattern.members):  # axis by axis
        classes = [_reduce_over_axis(each, name, last + 1, reduce) for each in classes]
    total = reduce_tensors(classes, reduce)
    return [own_shard(total, index) for _, index in pattern.places]


def _reduce_over_axis(known: AbstractValue, name: str, size: int, reduce: str) -> AbstractValue:
    if reduce in ("sum", "avg") and (total := sum_over_class(known, name, size)):
        return scale_tensor(total, Fraction(1, size)) if reduce == "avg" else total
    return reduce_tensors([at_member(known, {name: index}) for index in range(size)], reduce)


def _arriving_tiles(post: PostedOp, messages: Sequence[Message[Payload]]) -> list[tuple[Box, AbstractValue]]:
    """One message from a class stands for one from each of its members that the op names."""
    payloads, parts = {message.sender: message.tensor for message in messages}, []
    for (first, where), target in post.op.attrs[PATTERN].recvs:
        known, _, pattern, _ = payloads[first]
        assert pattern is not None
        source = drop_primes(substitute(dict(pattern.sends)[post.rank], dict(where)))
        parts.append((target, slice_tensor(at_member(known, dict(where)) if where else known, source)))
    return parts
