"""What is known of a local tensor, and what slicing, concatenating and reducing make of that.

A fact says: "this tensor is that box of that global node, at that share". A span of None says that the node is
the same all along that dimension, so that the tensor is its box wherever the box is put.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from ircli.ir import Box, Literal, Number, Op, Shape, StackType, TensorType, Value, dtypes
from ircli.ir.boxes import Span, extent, full_box, overlap, relative_box, with_span
from ircli.verify.proof.partial_sums import Partial, Scale, Share, divide_share, multiply_share, share_at
from ircli.verify.proof.reference import CONSTANTS, ONE, Node, Ref, constant, element_type, literal_value
from ircli.verify.proof.traps import Guards
from ircli.verify.symmetry.affine import substitute

Place = tuple[Span | None, ...]
Fact = tuple[Place, Share]  # a constant has the place ()
Facts = dict[Node, list[Fact]]

_DEEPEST_TILES = 200  # tiles of tiles, which are followed by recursion
_MOST_READINGS = 128  # as terms of one node; they can multiply at each op, and to forget a fact is sound


class Step(NamedTuple):
    """An op on a rank, with what was known of its operands. It may be part of the composite step `within`."""

    rank: int
    op: Op
    operands: Sequence[AbstractValue]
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


class AbstractValue:
    """All the facts about one local tensor; it may be several global values at once.

    A tensor that is no box of anything may still be `tiles` that are. `lost` is the first step that gave no fact.
    After a `flaw`, the facts are those that would hold without it: they explain a fault, and prove nothing.
    With `unsure`, facts that show a fault may not be all that holds, so they do not refute the rank programs.
    `neutral` names a reduction to which the tensor adds nothing.
    """

    __slots__ = ("depth", "facts", "flaw", "is_stack", "lost", "neutral", "tiles", "type", "unsure")

    def __init__(self, type_: TensorType, facts: Facts | None = None, sources: Iterable[AbstractValue] = ()) -> None:
        self.type = type_
        self.facts = facts or {}
        self.tiles: Sequence[tuple[Box, AbstractValue]] = ()
        self.depth = 0  # of its tiles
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
    def about(value: Value, sources: Iterable[AbstractValue] = ()) -> AbstractValue:
        """No facts yet about a value that is computed from `sources`."""
        known = AbstractValue(element_type(value), sources=sources)
        known.is_stack = isinstance(value.type, StackType)
        return known

    @property
    def empty(self) -> bool:
        """Whether there is nothing to know. A stack of empty tensors still has a depth."""
        return 0 in self.type.shape and not self.is_stack

    @property
    def number(self) -> Scale | None:
        """The finite number that the tensor holds everywhere, if that is known."""
        return next((share for _, share in self.facts.get(ONE, ()) if not isinstance(share, Partial)), None)

    def add(self, node: Node, place: Place, share: Share | None) -> None:
        if share is None:
            return
        if share == 0:
            node = ONE
        fact = ((), share) if node in CONSTANTS else (place, share)
        listed = self.facts.setdefault(node, [])
        if fact in listed:
            return
        if listed and isinstance(share, Partial):
            self.unsure = True  # the search among several readings is bounded
            if len(listed) >= _MOST_READINGS:
                return
        listed.append(fact)

    def copy_facts(self, other: AbstractValue) -> None:
        self.facts = {node: list(facts) for node, facts in other.facts.items()}
        self.tiles, self.depth, self.neutral = other.tiles, other.depth, other.neutral
        self.unsure |= other.unsure

    def set_tiles(self, tiles: Sequence[tuple[Box, AbstractValue]]) -> None:
        depth = max((tile.depth + 1 for _, tile in tiles), default=0)
        if depth > _DEEPEST_TILES:
            self.unsure = True
        else:
            self.tiles, self.depth = tiles, depth

    def of(self, ref: Ref) -> list[Fact]:
        """The facts that make this tensor a box of a value of the whole program, with shares of that value."""
        if len(self.type.shape) != len(ref.type.shape):
            return []
        if ref.node not in CONSTANTS and ref.node in self.facts:
            shares = [(place, divide_share(share, ref.scale)) for place, share in self.facts[ref.node]]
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


def constant_tensor(type_: TensorType, number: Number) -> AbstractValue:
    known = AbstractValue(type_)
    node, scale = constant(number, type_.dtype)
    known.add(node, (), scale)
    return known


def literal_tensor(literal: Literal, user: Op | None) -> AbstractValue:
    known = AbstractValue(literal.tensor)
    node, scale = literal_value(literal, user)
    known.add(node, (), scale)
    return known


def meet(first: Place, second: Place) -> Place | None:
    """The place that is both, if there is one."""
    if any(a != b for a, b in zip(first, second) if a and b):
        return None
    return tuple([a or b for a, b in zip(first, second)])


def scale_tensor(known: AbstractValue, factor: Scale) -> AbstractValue:
    if factor == 1:
        return known
    result = AbstractValue(known.type, sources=[known])
    for node, facts in known.facts.items():
        if node in CONSTANTS and node is not ONE:
            continue
        for place, share in facts:
            product = multiply_share(share, factor)
            if node is not ONE or isinstance(product, Partial) or is_exact(known.type.dtype, product):
                result.add(node, place, product)
    result.set_tiles([(box, scale_tensor(tile, factor)) for box, tile in known.tiles])
    return result


def at_member(known: AbstractValue, where: Mapping[str, int]) -> AbstractValue:
    """What is known of that member of a class whose coordinates are `where`."""
    result, shares = AbstractValue(known.type, sources=[known]), dict[Partial, Partial]()
    for node, facts in known.facts.items():
        result.facts[node] = [(substitute(place, where), share_at(share, where, shares)) for place, share in facts]
    result.set_tiles([(substitute(box, where), at_member(tile, where)) for box, tile in known.tiles])
    result.neutral = known.neutral
    return result


def slice_tensor(known: AbstractValue, box: Box) -> AbstractValue:
    """A box of the tensor."""
    if box == full_box(known.type.shape):
        return known
    type_ = known.type.reshaped(extent(box))
    if not known.facts and known.tiles:
        shared = [(tile, tile_box, overlap(box, tile_box)) for tile_box, tile in known.tiles]
        return assemble_tiles(
            type_,
            [
                (relative_box(part, box), slice_tensor(tile, relative_box(part, at)))
                for tile, at, part in shared
                if part
            ],
        )
    result = AbstractValue(type_, sources=[known])
    result.neutral = known.neutral
    for node, facts in known.facts.items():
        for place, share in facts:
            moved = tuple([span and (span[0] + start, span[0] + stop) for span, (start, stop) in zip(place, box)])
            result.add(node, moved, share)
    return result


def assemble_tiles(type_: TensorType, parts: Sequence[tuple[Box, AbstractValue]]) -> AbstractValue:
    """The tensor that `parts` fill exactly once."""
    parts = [(box, part) for box, part in parts if not part.empty]
    if any(part.type.dtype != type_.dtype for _, part in parts):
        return AbstractValue(type_)
    if len(parts) == 1:
        return parts[0][1]
    result = AbstractValue(type_, sources=[part for _, part in parts])
    if not parts:
        return result
    (box, first), *others = parts
    for node, facts in first.facts.items():
        for own_place, share in facts:
            place = _widen_place(own_place, box, type_.shape, node)
            for tile in others:
                place = None if place is None else _agree_with_tile(place, share, tile, type_.shape, node)
            if place is not None:
                result.add(node, place, share)
    if len({part.neutral for _, part in parts}) == 1:
        result.neutral = parts[0][1].neutral
    if not result.facts:
        result.set_tiles(parts)
    return result


def _agree_with_tile(
    place: Place, share: Share, tile: tuple[Box, AbstractValue], shape: Shape, node: Node
) -> Place | None:
    """Narrows where a tensor of `shape` lies in the node to a place that a fact about its tile bears out."""
    box, known = tile
    for at, its_share in known.facts.get(node, ()):
        implied = _widen_place(at, box, shape, node) if its_share == share else None
        if implied is not None and (both := meet(place, implied)) is not None:
            return both
    return None


def concat_tensors(type_: TensorType, parts: Sequence[AbstractValue], axis: int) -> AbstractValue:
    boxes = boxes_along(type_, [part.type.shape[axis] for part in parts], axis)
    return assemble_tiles(type_, list(zip(boxes, parts)))


def boxes_along(outer: TensorType, sizes: Sequence[int], axis: int) -> list[Box]:
    """Where shards of these sizes lie in a tensor that they fill, one after the other."""
    edges = [0, *accumulate(sizes)]
    return [with_span(full_box(outer.shape), axis, span) for span in pairwise(edges)]


def _widen_place(place: Place, box: Box, shape: Shape, node: Node) -> Place | None:
    """Where a tensor of `shape` lies in the node, if its `box` lies at `place`."""
    spans: list[Span | None] = []
    for span, (start, _), size, limit in zip(place, box, shape, node.shape):
        corner = span[0] - start if span else 0
        if corner < 0 or corner + size > limit:
            return None
        spans.append((corner, corner + size) if span or size == limit else None)
    return tuple(spans)


def is_exact(dtype: str, number: Share | None) -> bool:
    """Whether arithmetic on constants gives that number, and has not wrapped round, overflowed or underflowed."""
    if not isinstance(number, int | Fraction):
        return dtypes.is_float(dtype)
    return dtypes.in_normal_range(number, dtype)
