"""What is known of a local tensor.

A fact says: "this tensor is these elements of that global node, at that share". The elements are an index map. Nearly
always they are a box, which is kept as that, since boxes are quicker to match. A span of None says that the node is
the same all along that dimension, so that the tensor is its box wherever the box is put.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from ircli.ir import Box, IndexMap, Literal, Number, Op, Shape, StackType, TensorType, Value, dtypes
from ircli.ir.boxes import Span
from ircli.ir.index_maps import strides_of
from ircli.verify.proof.partial_sums import Partial, Scale, Share, divide_share, multiply_share, share_at
from ircli.verify.proof.reference import CONSTANTS, ONE, Node, Ref, constant, element_type, literal_value
from ircli.verify.proof.traps import Guards
from ircli.verify.symmetry.affine import NotUniform, substitute

Place = tuple[Span | None, ...]
Fact = tuple[Place, Share]  # a constant has the place ()
Facts = dict[Node, list[Fact]]
Mapped = tuple[Node, IndexMap, Share]
Power = tuple[Mapped, int]

_DEEPEST_TILES = 200  # tiles of tiles, which are followed by recursion
_MOST_NODES = 32  # that one tensor is known to be; each sum of a tensor with itself adds one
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


class Rescaled(NamedTuple):
    """The `base` times powers of `factors`, or the logarithm of that. The lemma of the online softmax makes these."""

    base: AbstractValue
    factors: Mapping[Mapped, int]
    is_logarithm: bool = False


class AbstractValue:
    """All the facts about one local tensor; it may be several global values at once.

    `facts` has the boxes, and `maps` the others. A tensor that is no part of any one node may still be `tiles` that
    are, or the `reshaped` of such a tensor, or a sum whose `addends` are; those are worked out only if they are needed.
    `lost` is the first step that gave no fact.
    After a `flaw`, the facts are those that would hold without it: they explain a fault, and prove nothing.
    With `unsure`, facts that show a fault may not be all that holds, so they do not refute the rank programs.
    `neutral` names a reduction to which the tensor adds nothing.
    """

    maps: Sequence[Mapped] = ()
    tiles: Sequence[tuple[Box, AbstractValue]] = ()
    reshaped: AbstractValue | None = None
    addends: Callable[[], Sequence[AbstractValue]] | None = None
    rescaled: Rescaled | None = None
    depth = 0  # of the tiles, or of the views of a sum, that lie inside each other
    neutral = ""
    routed: object = None  # its part in sending rows to experts; see `routing`
    lost: Step | None = None
    made_by: Step | None = None  # kept where a lemma may follow it back: masks, indices, tensors without facts
    flaw: Flaw | None = None
    unsure = is_stack = is_complete = False

    def __init__(self, type_: TensorType, facts: Facts | None = None, sources: Iterable[AbstractValue] = ()) -> None:
        self.type = type_
        self.facts = facts or {}
        for source in sources:
            if source.flaw and not self.flaw:
                self.flaw = source.flaw
            if source.unsure:
                self.unsure = True
            if source.lost and not (self.lost or self.facts or source.facts):
                self.lost = source.lost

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
    def is_known(self) -> bool:
        """Whether there is a fact about each of its elements."""
        if self.facts or self.maps or self.neutral:
            return True
        tiles = (self.reshaped or self).tiles
        return bool(tiles) and all(tile.is_known for _, tile in tiles)

    @property
    def number(self) -> Scale | None:
        """The finite number that the tensor holds everywhere, if that is known."""
        facts = self.facts.get(ONE)
        return next((share for _, share in facts if not isinstance(share, Partial)), None) if facts else None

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

    def add_map(self, node: Node, elements: IndexMap, share: Share | None) -> None:
        if share is None or share == 0 or node in CONSTANTS:
            self.add(node, (), share)
        elif (box := _as_box(elements, self.type.shape, node.shape)) is not None:
            self.add(node, box, share)
        elif (node, elements, share) not in self.maps and len(self.maps) < _MOST_READINGS:
            self.maps = [*self.maps, (node, elements, share)]

    def forget_oldest(self) -> None:
        """Keeps the facts about the last nodes, which later ops are the likeliest to read."""
        if len(self.facts) > _MOST_NODES:
            for node in set(list(self.facts)[:-_MOST_NODES]) - CONSTANTS:
                del self.facts[node]
            self.unsure = True

    def list_maps(self) -> list[Mapped]:
        """All facts but those about constants, as index maps."""
        boxes = ((node, *fact) for node, facts in self.facts.items() if node not in CONSTANTS for fact in facts)
        return [
            *((node, _as_map(place, self.type.shape, node.shape), share) for node, place, share in boxes),
            *self.maps,
        ]

    def copy_facts(self, other: AbstractValue) -> None:
        self.facts = {node: list(facts) for node, facts in other.facts.items()}
        self.maps, self.tiles, self.reshaped, self.addends = other.maps, other.tiles, other.reshaped, other.addends
        self.depth, self.neutral, self.rescaled = other.depth, other.neutral, other.rescaled
        self.unsure |= other.unsure

    def learn(self, other: AbstractValue) -> None:
        """Adds what is known of an equal tensor of the same shape."""
        for node, facts in other.facts.items():
            for place, share in facts:
                self.add(node, place, share)
        for mapped in other.maps:
            self.add_map(*mapped)
        if (other.tiles or other.reshaped) and (not (self.tiles or self.reshaped) or not self.is_known):
            self.tiles, self.reshaped = other.tiles, other.reshaped
        self.addends, self.depth = self.addends or other.addends, max(self.depth, other.depth)
        self.rescaled = self.rescaled or other.rescaled
        self.flaw, self.neutral, self.unsure = (
            self.flaw or other.flaw,
            self.neutral or other.neutral,
            self.unsure or other.unsure,
        )

    def set_tiles(self, tiles: Sequence[tuple[Box, AbstractValue]]) -> None:
        depth = max((tile.depth + 1 for _, tile in tiles), default=0)
        if depth > _DEEPEST_TILES:
            self.unsure = True
        elif tiles:
            self.tiles, self.depth = tiles, depth

    def set_rescaled(self, base: AbstractValue, powers: Iterable[Power], is_logarithm: bool = False) -> None:
        """Where the factors cancel, the tensor is its base."""
        totals: dict[Mapped, int] = {}
        for factor, power in powers:
            totals[factor] = totals.get(factor, 0) + power
        factors = {factor: power for factor, power in totals.items() if power}
        if not is_logarithm and (not factors or base.number == 0):
            self.learn(base)
        elif base.is_known:
            self.rescaled = Rescaled(base, factors, is_logarithm)

    def follow_addends(self, source: AbstractValue, change: Callable[[AbstractValue], AbstractValue]) -> None:
        """This tensor is a linear `change` of the source, and so the sum of the changed addends."""
        if (addends := source.addends) and source.depth < _DEEPEST_TILES:
            self.addends, self.depth = lambda: list(map(change, addends())), max(self.depth, source.depth + 1)

    def follow_parts(self, source: AbstractValue, change: Callable[[AbstractValue], AbstractValue]) -> None:
        """As `follow_addends`, for a change that leaves each element in its place, and so each tile too."""
        if source.tiles:
            self.set_tiles([(box, change(tile)) for box, tile in source.tiles])
        if source.reshaped:
            self.reshaped, self.depth = change(source.reshaped), source.depth
        self.follow_addends(source, change)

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


@cache
def _as_map(place: Place, local: Shape, shape: Shape) -> IndexMap:
    strides = strides_of(shape)
    offset = sum(span[0] * stride for span, stride in zip(place, strides) if span)
    return IndexMap.of(offset, [(size, stride if span else 0) for span, size, stride in zip(place, local, strides)])


@cache
def _as_box(elements: IndexMap, local: Shape, shape: Shape) -> Box | None:
    with suppress(NotUniform):
        taken = elements.by_dimension(local, shape) if 0 not in local else None
        if taken is not None and all(each.is_contiguous for each in taken):
            return tuple([(each.offset, each.offset + size) for each, size in zip(taken, local)])
    return None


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
    for node, elements, share in known.maps:
        result.add_map(node, elements, multiply_share(share, factor))
    if known.rescaled and not known.rescaled.is_logarithm:
        result.set_rescaled(scale_tensor(known.rescaled.base, factor), known.rescaled.factors.items())
    result.follow_parts(known, lambda part: scale_tensor(part, factor))
    return result


def at_member(known: AbstractValue, where: Mapping[str, int]) -> AbstractValue:
    """What is known of that member of a class whose coordinates are `where`."""
    result = AbstractValue(known.type, sources=[known])
    for node, facts in known.facts.items():
        result.facts[node] = [(substitute(place, where), share_at(share, where)) for place, share in facts]
    for node, elements, share in known.maps:
        result.add_map(node, IndexMap(*substitute(elements, where)), share_at(share, where))
    if known.rescaled:
        base, factors, is_logarithm = known.rescaled
        powers = [
            ((node, IndexMap(*substitute(rows, where)), share_at(share, where)), power)
            for (node, rows, share), power in factors.items()
        ]
        result.set_rescaled(at_member(base, where), powers, is_logarithm)
    result.follow_parts(known, lambda part: at_member(part, where))
    result.tiles = [(substitute(box, where), tile) for box, tile in result.tiles]
    result.neutral = known.neutral
    return result


def is_exact(dtype: str, number: Share | None) -> bool:
    """Whether arithmetic on constants gives that number, and has not wrapped round, overflowed or underflowed."""
    if not isinstance(number, int | Fraction):
        return dtypes.is_float(dtype)
    return dtypes.in_normal_range(number, dtype)
