"""What is known of a local tensor, and what cutting, joining and reducing make of that.

A fact says: "this tensor is that box of that global node, at that share". A span of None says that the node is
the same all along that dimension, so that the tensor is its box wherever the box is put.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from ircli.ir import Box, Literal, Number, Op, Shape, StackType, TensorType, Value, dtypes
from ircli.ir.boxes import Span, extent, full_box, overlap, relative_box, with_span
from ircli.verify.proof.partial_sums import Scale, Share, Terms, have_a_term_in_common, over, share_at, times, total
from ircli.verify.proof.reference import CONSTANTS, ONE, Node, Ref, constant, element_type, literal_value
from ircli.verify.proof.traps import Guards
from ircli.verify.symmetry.affine import substitute

Place = tuple[Span | None, ...]
Fact = tuple[Place, Share]  # a constant has the place ()
Facts = dict[Node, list[Fact]]

NEUTRAL: dict[str, Number] = {"sum": 0, "avg": 0, "prod": 1, "max": -inf, "min": inf}
TRIES_PER_MEMBER = 8
MOST_READINGS = 128  # as terms of one node; they can multiply at each op, and to forget a fact is sound


class Step(NamedTuple):
    """An op on a rank, with what was known of its operands. It may be part of the composite step `within`."""

    rank: int
    op: Op
    operands: Sequence[Known]
    within: Step | None = None
    guards: Guards = frozenset()

    @property
    def shown(self) -> Op:
        """The op that the user sees."""
        return (self.within or self).op


class Flaw(NamedTuple):
    """A step that read an `operand` at `share`, where the whole program reads all of the value."""

    step: Step
    operand: int
    share: Share
    order: int  # of the whole program's op


class Known:
    """All the facts about one local tensor; it may be several global values at once.

    A tensor that is no box of anything may still be `tiles` that are. `lost` is the first step that gave no fact.
    After a `flaw`, the facts are those that would hold without it: they explain a fault, and prove nothing.
    With `unsure`, facts that show a fault may not be all that holds, so they do not refute the rank programs.
    `neutral` names a reduction to which the tensor adds nothing.
    """

    __slots__ = ("facts", "flaw", "is_stack", "lost", "neutral", "tiles", "type", "unsure")

    def __init__(self, type_: TensorType, facts: Facts | None = None, sources: Iterable[Known] = ()) -> None:
        self.type = type_
        self.facts = facts or {}
        self.tiles: Sequence[tuple[Box, Known]] = ()
        self.neutral = ""
        self.lost: Step | None = None
        self.flaw: Flaw | None = None
        self.unsure = self.is_stack = False
        for source in sources:
            self.flaw = self.flaw or source.flaw
            self.unsure |= source.unsure
            if not self.facts and not source.facts:
                self.lost = self.lost or source.lost

    @staticmethod
    def about(value: Value, sources: Iterable[Known] = ()) -> Known:
        """No facts yet about a value that is computed from `sources`."""
        known = Known(element_type(value), sources=sources)
        known.is_stack = isinstance(value.type, StackType)
        return known

    @property
    def empty(self) -> bool:
        """Whether there is nothing to know. A stack of empty tensors still has a depth."""
        return 0 in self.type.shape and not self.is_stack

    @property
    def number(self) -> Scale | None:
        """The finite number that the tensor holds everywhere, if that is known."""
        return next((share for _, share in self.facts.get(ONE, ()) if not isinstance(share, Terms)), None)

    def add(self, node: Node, place: Place, share: Share | None) -> None:
        if share is None:
            return
        if share == 0:
            node = ONE
        fact = ((), share) if node in CONSTANTS else (place, share)
        listed = self.facts.setdefault(node, [])
        if fact in listed:
            return
        if listed and isinstance(share, Terms):
            self.unsure = True  # the search among several readings is bounded
            if len(listed) >= MOST_READINGS:
                return
        listed.append(fact)

    def of(self, ref: Ref) -> list[Fact]:
        """The facts that make this tensor a box of a value of the whole program, with shares of that value."""
        if len(self.type.shape) != len(ref.type.shape):
            return []
        if ref.node not in CONSTANTS and ref.node in self.facts:
            shares = [(place, over(share, ref.scale)) for place, share in self.facts[ref.node]]
            return [(place, share) for place, share in shares if share is not None]
        sizes, share = list(zip(self.type.shape, ref.type.shape)), self._share_anywhere(ref)
        if share is None or any(size > limit for size, limit in sizes):
            return []
        return [(tuple([(0, size) if size == limit else None for size, limit in sizes]), share)]

    def _share_anywhere(self, ref: Ref) -> Scale | None:
        """The share of a value that the tensor is wherever it lies: by being empty, zero, or a like constant."""
        if self.empty:
            return 1
        if ref.node not in CONSTANTS:
            return 0 if self.number == 0 else None
        if ref.node is not ONE:
            return 1 if ref.node in self.facts else None
        if not ref.scale:
            return 1 if self.number == 0 else None
        return None if self.number is None else Fraction(self.number) / ref.scale


def constant_tensor(type_: TensorType, number: Number) -> Known:
    known = Known(type_)
    node, scale = constant(number, type_.dtype)
    known.add(node, (), scale)
    return known


def literal_tensor(literal: Literal, reader: Op | None) -> Known:
    known = Known(literal.tensor)
    node, scale = literal_value(literal, reader)
    known.add(node, (), scale)
    return known


def meet(first: Place, second: Place) -> Place | None:
    """The place that is both, if there is one."""
    if any(a != b for a, b in zip(first, second) if a and b):
        return None
    return tuple([a or b for a, b in zip(first, second)])


def scaled(known: Known, factor: Scale) -> Known:
    if factor == 1:
        return known
    result = Known(known.type, sources=[known])
    for node, facts in known.facts.items():
        for place, share in facts if node is ONE or node not in CONSTANTS else ():
            product = times(share, factor)
            if node is not ONE or isinstance(product, Terms) or _is_exact(known.type.dtype, product):
                result.add(node, place, product)
    result.tiles = [(box, scaled(tile, factor)) for box, tile in known.tiles]
    return result


def at_member(known: Known, where: Mapping[str, int]) -> Known:
    """What is known of that member of a class whose coordinates are `where`."""
    result, shares = Known(known.type, sources=[known]), dict[Terms, Share]()
    for node, facts in known.facts.items():
        result.facts[node] = [(substitute(place, where), share_at(share, where, shares)) for place, share in facts]
    result.tiles = [(substitute(box, where), at_member(tile, where)) for box, tile in known.tiles]
    result.neutral = known.neutral
    return result


def cut(known: Known, box: Box) -> Known:
    """A box of the tensor."""
    if box == full_box(known.type.shape):
        return known
    type_ = known.type.reshaped(extent(box))
    if not known.facts and known.tiles:
        shared = [(tile, tile_box, overlap(box, tile_box)) for tile_box, tile in known.tiles]
        return joined(
            type_, [(relative_box(part, box), cut(tile, relative_box(part, at))) for tile, at, part in shared if part]
        )
    result = Known(type_, sources=[known])
    result.neutral = known.neutral
    for node, facts in known.facts.items():
        for place, share in facts:
            moved = tuple([span and (span[0] + start, span[0] + stop) for span, (start, stop) in zip(place, box)])
            result.add(node, moved, share)
    return result


def joined(type_: TensorType, parts: Sequence[tuple[Box, Known]]) -> Known:
    """The tensor that `parts` fill exactly once."""
    parts = [(box, part) for box, part in parts if not part.empty]
    if any(part.type.dtype != type_.dtype for _, part in parts):
        return Known(type_)
    if len(parts) == 1:
        return parts[0][1]
    result = Known(type_, sources=[part for _, part in parts])
    for node, facts in parts[0][1].facts.items() if parts else ():
        for first, share in facts:
            place = _widened(first, parts[0][0], type_.shape, node)
            for box, part in parts[1:]:
                others = (_widened(at, box, type_.shape, node) for at, its in part.facts.get(node, ()) if its == share)
                met = (meet(place, other) for other in others if place is not None and other is not None)
                place = next((found for found in met if found is not None), None)
            if place is not None:
                result.add(node, place, share)
    if len({part.neutral for _, part in parts}) == 1:
        result.neutral = parts[0][1].neutral
    if not result.facts:
        result.tiles = parts
    return result


def joined_along(type_: TensorType, parts: Sequence[Known], axis: int) -> Known:
    return joined(type_, list(zip(boxes_along(type_, [part.type for part in parts], axis), parts)))


def boxes_along(outer: TensorType, shards: Sequence[TensorType], axis: int) -> list[Box]:
    """Where the shards lie in a tensor that they fill, one after the other."""
    edges = [0, *accumulate(shard.shape[axis] for shard in shards)]
    return [with_span(full_box(outer.shape), axis, span) for span in pairwise(edges)]


def _widened(place: Place, box: Box, shape: Shape, node: Node) -> Place | None:
    """Where a tensor of `shape` lies in the node, if its `box` lies at `place`."""
    spans: list[Span | None] = []
    for span, (start, _), size, limit in zip(place, box, shape, node.shape):
        corner = span[0] - start if span else 0
        if corner < 0 or corner + size > limit:
            return None
        spans.append((corner, corner + size) if span or size == limit else None)
    return tuple(spans)


def reduced(members: Sequence[Known], kind: str) -> Known:
    """The sum, average, maximum, minimum or product of tensors of one type."""
    if kind == "avg" and not dtypes.is_float(members[0].type.dtype):  # each term may have wrapped round on its own
        return Known(members[0].type, sources=members)
    if kind == "avg":
        return scaled(reduced(members, "sum"), Fraction(1, len(members)))
    if tiles := next((member.tiles for member in members if member.tiles), None):
        parts = [(box, reduced([cut(member, box) for member in members], kind)) for box, _ in tiles]
        return joined(members[0].type, parts)
    result = Known(members[0].type, sources=members)
    idle = [member.neutral == kind or member.number == NEUTRAL[kind] for member in members]
    if all(idle):
        result.neutral = kind
    for node in dict.fromkeys(node for member in members for node in member.facts):
        holders = [
            member.facts.get(node, []) for member, rests in zip(members, idle) if node in member.facts or not rests
        ]
        if kind == "prod" and node is ONE:
            holders = [facts for facts in holders if facts != [((), 1)]] or holders[:1]
        for place, shares in _alignments(holders):
            agreed = len(shares) == 1 or (kind in ("max", "min") and len(set(shares)) == 1)
            share = shares[0] if agreed else total(shares, kind)
            if result.flaw and node not in CONSTANTS:
                # Terms that were taken for replicas meet here, so this may be the reduction that the flaw lacked.
                result.unsure |= any(have_a_term_in_common(shares[0], other) for other in shares[1:])
            if agreed or node not in CONSTANTS or (node is ONE and _is_exact(result.type.dtype, share)):
                result.add(node, place, share)
    return result


def _alignments(holders: Sequence[list[Fact]]) -> Iterator[tuple[Place, list[Share]]]:
    """A fact of each member, all at one place.

    A member may have several there, as a shard of `concat(x, x)` does. Any choice is sound. The first are tried, the
    last, the first that no earlier member has given, and a choice in which no term counts twice.
    """
    orders: list[Callable[[list[Fact], list[Share]], Iterable[Fact]]] = [lambda facts, taken: facts]
    if any(len(facts) > 1 for facts in holders[1:]):
        orders.append(lambda facts, taken: reversed(facts))
        orders.append(lambda facts, taken: sorted(facts, key=lambda fact: fact[1] in taken))
        surest_first = sorted(holders[1:], key=len)
        for place, first in holders[0]:
            if isinstance(first, Terms) and (apart := _each_term_once(place, first, surest_first)):
                yield apart
    for order in orders:
        for place, first in holders[0]:
            shares = [first]
            for facts in holders[1:]:
                ordered = order(facts, shares)
                met = next(((both, share) for at, share in ordered if (both := meet(place, at)) is not None), None)
                if met is None:
                    break
                place = met[0]
                shares.append(met[1])
            else:
                yield place, shares


def _each_term_once(place: Place, first: Share, others: Sequence[list[Fact]]) -> tuple[Place, list[Share]] | None:
    """A depth-first search, which gives up early: exact cover is hard in general."""
    pending = [(place, [first])]
    for _ in range(TRIES_PER_MEMBER * len(others)):
        place, shares = pending.pop()
        if len(shares) > len(others):
            return place, shares
        for at, share in reversed(others[len(shares) - 1]):
            both = meet(place, at)
            if both is not None and not any(have_a_term_in_common(share, taken) for taken in shares):
                pending.append((both, [*shares, share]))
        if not pending:
            break
    return None


def _is_exact(dtype: str, number: Share | None) -> bool:
    """Whether arithmetic on constants gives that number, and has not wrapped round, overflowed or underflowed."""
    if not isinstance(number, int | Fraction):
        return dtypes.is_float(dtype)
    return dtypes.in_normal_range(number, dtype)
