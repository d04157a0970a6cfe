"""What the whole program's own views, casts, joins and sums say of a fact: that the tensor is other nodes too.

A *root* is a node that is no view of another. Both sides' facts meet there. Nothing here is worked out until an op has
failed to match as it is written.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from ircli.ir import Box, IndexMap, Number, Op, TensorType, dtypes
from ircli.ir.boxes import Span, full_box
from ircli.ir.rewriting.folding import Elements, fold
from ircli.ops.elementwise import add, cast, subtract
from ircli.ops.shape import concat, pad, padding
from ircli.verify.proof.canonical.index_functions import IndexFunctions
from ircli.verify.proof.canonical.loop_nests import lay_inside, nest_of_elements
from ircli.verify.proof.canonical.sums import Sums
from ircli.verify.proof.factor_match import Placing
from ircli.verify.proof.facts import AbstractValue, Mapped, is_exact, scale_tensor
from ircli.verify.proof.partial_sums import Partial, Scale, Share, divide_share, multiply_share
from ircli.verify.proof.reference import CONSTANTS, ONE, Node, Ref, Reference, ReferenceOp, constant, scaling
from ircli.verify.proof.views import (
    VIEWS,
    boxes_along,
    concat_tensors,
    elements_of,
    find_tiling,
    merge_tiles,
    pad_tensor,
    tile_of,
    view_tensor,
)
from ircli.verify.symmetry.affine import NotUniform

if TYPE_CHECKING:
    from ircli.support.errors import Location
    from ircli.verify.proof.lemmas.identities import Identity, Types

_MOST_FACTS = 64  # that are followed further, of one tensor
_DEEPEST = 30  # tiles of tiles that are looked into
_SHALLOW, _MOST_DEEP_LOOKS = 3, 64  # below that nesting, the looks for one tensor could multiply


class Root(NamedTuple):
    """A value is `scale` times these `elements` of the `node`."""

    node: Node
    elements: IndexMap
    scale: Scale


def fold_constants(op: Op, numbers: Sequence[Scale | None]) -> tuple[Node, Scale] | None:
    """The result of a pointwise op on tensors that each hold one number."""
    if not op.kind.is_pointwise or None in numbers:
        return None
    given: list[Number] = [(float if dtypes.is_float(x.dtype) else int)(n or 0) for x, n in zip(op.operands, numbers)]
    result = op.results[0].tensor.bare
    folded = fold(op.kind, [Elements(x.tensor.bare, (n,)) for x, n in zip(op.operands, given)], op.attrs, result)
    return folded and constant(folded.numbers[0], result.dtype)


def holds(wide: str, narrow: str) -> bool:
    """Whether one float dtype has every number of another."""
    if not (wide in dtypes.FLOAT_FORMATS and narrow in dtypes.FLOAT_FORMATS):
        return False
    ours, theirs = dtypes.FLOAT_FORMATS[wide], dtypes.FLOAT_FORMATS[narrow]
    return ours.digits >= theirs.digits and ours.largest >= theirs.largest


def list_widths(op: Op) -> list[Span]:
    """What a pad adds before and after each dimension. There are none if it does more, or its value wraps round."""
    (x,), value = op.operands, op.attrs["value"]
    added = padding(len(x.shape), op.attrs["widths"], op.attrs["interior"])
    is_plain = all(before >= 0 and after >= 0 and not between for before, after, between in added)
    is_held = not dtypes.is_integer(x.dtype) or dtypes.in_normal_range(value, x.dtype)
    return [(before, after) for before, after, _ in added] if is_plain and is_held else []


def locate(elements: IndexMap, within: IndexMap) -> IndexMap | None:
    """Where some elements of a node lie in a view of that node."""
    ours, theirs = (nest_of_elements((each.size,), [each]) for each in (elements, within))
    found = ours and theirs and lay_inside(ours, theirs)
    return found[0] if found else None


class Equalities:
    def __init__(self, reference: Reference) -> None:
        self.reference, self.sums = reference, Sums(self)
        self.functions = IndexFunctions(self)
        self.identities: dict[tuple[Identity, Types], Location | None] = {}  # of plug-ins, where first used
        self.placed: dict[Hashable, list[Placing]] = {}  # for `match_boxes`
        self._roots: dict[Node, Root] = {}
        self._views: dict[Node, list[Node]] = {}
        self._joins: dict[Node, AbstractValue] = {}
        self._nesting = 0  # of the tiles that are being looked into; a tile may turn out to be a join again
        self._deep_looks = 0

    def root_of(self, ref: Ref) -> Root:
        root = self.find_root(ref.node)
        is_scaled = root.node in CONSTANTS and ref.scale != 1
        if is_scaled and not (root.node is ONE and is_exact(ref.type.dtype, root.scale * ref.scale)):
            return Root(ref.node, IndexMap.of_all(ref.type.size), ref.scale)  # its multiple is another constant
        elements = IndexMap.of(0, [(ref.type.size, 0)]) if root.node in CONSTANTS else root.elements
        return Root(root.node, elements, root.scale * ref.scale)

    def find_root(self, node: Node) -> Root:
        ahead = [node]
        while ahead:
            maker = (current := ahead[-1]).maker
            operands = [ref.node for ref in maker.operands] if maker and self._may_derive(maker) else []
            if unknown := [each for each in operands if each not in self._roots]:
                ahead += unknown
            elif ahead.pop() not in self._roots:
                own = Root(current, IndexMap.of_all(prod(current.shape)), 1)
                self._roots[current] = (maker and operands and self._derive_root(current, maker)) or own
        return self._roots[node]

    @staticmethod
    def _may_derive(maker: ReferenceOp) -> bool:
        return (maker.op.kind in VIEWS or maker.op.kind.is_pointwise) and all(x.type.size for x in maker.results)

    def _derive_root(self, node: Node, maker: ReferenceOp) -> Root | None:
        op, roots = maker.op, list(map(self.root_of, maker.operands))
        numbers = [root.scale if root.node is ONE else None for root in roots]
        if op.kind in VIEWS:
            # The terms of a selection go by the index that is read, so repeated elements have different ones.
            repeats = roots[0].node not in CONSTANTS and any(not stride for _, stride in roots[0].elements.dims)
            if op.kind.selects and repeats:
                return None
            own = elements_of(op, [ref.node for ref in maker.results].index(node))
            elements = own and own.through(roots[0].elements)
            return roots[0]._replace(elements=elements) if elements else None
        if folded := fold_constants(op, numbers):
            return Root(folded[0], roots[0].elements, folded[1])
        if op.kind is cast and all(dtypes.is_float(x.dtype) for x in (*op.operands, *op.results)):
            return roots[0] if roots[0].node not in CONSTANTS else None
        if op.kind is add or op.kind is subtract:
            kept = [
                index
                for index in (0, 1)
                if numbers[1 - index] == 0 and op.operands[index].type.bare is maker.results[0].type
            ]
            sign = -1 if op.kind is subtract and kept == [1] else 1
            return (
                roots[kept[0]]._replace(scale=roots[kept[0]].scale * sign)
                if kept and roots[kept[0]].node not in CONSTANTS
                else None
            )
        if (scaled := scaling(op, numbers)) and scaled[1] and roots[scaled[0]].node not in CONSTANTS:
            return roots[scaled[0]]._replace(scale=roots[scaled[0]].scale * scaled[1])
        return None

    def list_views(self, root: Node) -> list[Node]:
        """The root, and all the nodes that have it as theirs."""
        if root not in self._views:
            views = self._views[root] = [root]
            for node in views:
                made = (ref.node for theirs in self.reference.uses.get(node, ()) for ref in theirs.results)
                views += [x for x in dict.fromkeys(made) if self.find_root(x).node is root and x not in views]
        return self._views[root]

    def list_uses(self, root: Node) -> list[ReferenceOp]:
        return list(dict.fromkeys(x for node in self.list_views(root) for x in self.reference.uses.get(node, ())))

    def value_of(self, ref: Ref) -> AbstractValue:
        """A value of the whole program, as a rank would know it."""
        known = AbstractValue(ref.type)
        if ref.type.size:
            known.add_map(*self.root_of(ref))
        return known

    def list_rooted(self, known: AbstractValue) -> list[Mapped]:
        self.complete(known)
        return [mapped for mapped in known.list_maps() if self.find_root(mapped[0]).node is mapped[0]]

    def list_within(self, known: AbstractValue, ref: Ref) -> Iterator[tuple[IndexMap, Share]]:
        """The elements of a value of the whole program that the tensor is, each with its share of that value."""
        root = self.root_of(ref)
        for node, elements, share in self.list_rooted(known):
            with suppress(NotUniform):
                inside = locate(elements, root.elements) if node is root.node else None
                if inside is not None and (own := divide_share(share, root.scale)) is not None:
                    yield inside, own

    def complete(self, known: AbstractValue) -> None:
        """Adds the facts about roots: the tensor's own, their parts, and the joins that they are part of."""
        if known.is_complete or known.is_stack or known.empty:
            return
        known.is_complete = True
        with suppress(NotUniform):
            self._follow_facts(known)
            if known.addends and not any(not isinstance(share, Partial) for *_, share in known.list_maps()):
                self.sums.resolve(known)
            if (tiled := known.reshaped or known).tiles and self.may_look(known.depth):
                with self.look_into_tiles():
                    for _, tile in tiled.tiles:
                        self.complete(tile)
                    merge_tiles(known, tiled.tiles, self._bears_out)
            self._follow_facts(known)
        known.lost = None if known.facts or known.maps else known.lost

    def may_look(self, depth: int) -> bool:
        return depth + self._nesting < _DEEPEST and (self._nesting < _SHALLOW or self._deep_looks < _MOST_DEEP_LOOKS)

    @contextmanager
    def look_into_tiles(self) -> Iterator[None]:
        self._deep_looks = self._deep_looks + (self._nesting >= _SHALLOW) if self._nesting else 0
        self._nesting += 1
        try:
            yield
        finally:
            self._nesting -= 1

    def _follow_facts(self, known: AbstractValue) -> None:
        seen: set[Mapped] = set()
        while len(seen) < _MOST_FACTS and (new := [each for each in known.list_maps() if each not in seen]):
            for mapped in new:
                seen.add(mapped)
                known.learn(self.descend(mapped, known.type))
                for joined in self._ascend(mapped):
                    known.add_map(*joined)

    def descend(self, mapped: Mapped, type_: TensorType) -> AbstractValue:
        """The same one level down: from a view to its root, or from a join to its parts.

        A term of a join has a share of each part, which it would lose on the way down.
        """
        node, elements, share = mapped
        root = self.find_root(node)
        if root.node is not node:
            source = AbstractValue(type_.reshaped(node.shape))
            if root.node not in CONSTANTS:
                source.add_map(root.node, root.elements, multiply_share(share, root.scale))
            elif not isinstance(share, Partial):  # a multiple of a constant may wrap round, or be another infinity
                source.add(root.node, (), root.scale)
                source = scale_tensor(source, share)
            return view_tensor(source, elements, type_.shape)
        if isinstance(share, Partial) or (parts := self._find_parts(node)) is None or parts.type.dtype != type_.dtype:
            return AbstractValue(type_)
        return scale_tensor(view_tensor(parts, elements, type_.shape), share)

    def _find_parts(self, node: Node) -> AbstractValue | None:
        maker = node.maker
        if node not in self._joins and maker and _list_places(maker):
            parts, attrs = list(map(self.value_of, maker.operands)), maker.op.attrs
            is_concat, type_ = maker.op.kind is concat, maker.results[0].type
            joined = (
                concat_tensors(type_, parts, attrs["axis"])
                if is_concat
                else pad_tensor(parts[0], list_widths(maker.op), attrs["value"])
            )
            self._joins[node] = joined
        return self._joins.get(node)

    def _ascend(self, mapped: Mapped) -> Iterator[Mapped]:
        """The joins that these elements of a root are part of."""
        node, elements, share = mapped
        for theirs in self.list_uses(node) if self.find_root(node).node is node else ():
            for ref, box in zip(theirs.operands, _list_places(theirs)):
                root, joined = self.root_of(ref), theirs.results[0].node
                if root.node is node and ref.type.size and (inside := locate(elements, root.elements)):
                    place, own = inside.through(IndexMap.of_box(joined.shape, box)), divide_share(share, root.scale)
                    if place is not None and own is not None:
                        yield joined, place, own
            if theirs.op.kind is add and all(ref.type is theirs.results[0].type for ref in theirs.operands):
                for ref, other in (theirs.operands, theirs.operands[::-1]):
                    if ref.node is node and ref.scale == 1 and self._is_padding(other.node, elements):
                        yield theirs.results[0].node, elements, share

    def _is_padding(self, node: Node, elements: IndexMap) -> bool:
        """Whether pads have put zeros there. The gradients of slices are joined by adding such pads."""
        maker, type_ = node.maker, TensorType((elements.size,), node.dtype)
        if maker and maker.op.kind is add and all(ref.type is maker.results[0].type for ref in maker.operands):
            *_, last = maker.operands  # a long sum ends at its first other addend
            return bool(last.node.maker and last.node.maker.op.kind is pad) and all(
                self._is_padding(ref.node, elements) for ref in maker.operands
            )
        return bool(maker and maker.op.kind is pad) and self.descend((node, elements, 1), type_).number == 0

    def _bears_out(self, tile: AbstractValue, mapped: Mapped) -> bool:
        return mapped in tile.list_maps() or self.are_equal(tile, self.descend(mapped, tile.type))

    def are_equal(self, ours: AbstractValue, theirs: AbstractValue) -> bool:
        """Whether two tensors of one shape are known to be equal, element by element."""
        if ours.empty:
            return True
        first, second = self.list_rooted(ours), self.list_rooted(theirs)
        if ours.number is not None and theirs.number is not None:
            return _are_same(ours.number, theirs.number)
        if (CONSTANTS - {ONE}).intersection(ours.facts, theirs.facts):
            return True
        if any(a[:2] == b[:2] and _are_same(a[2], b[2]) for a in first for b in second):
            return True
        tiling = find_tiling([ours, theirs])
        if tiling is None or not self.may_look(max(ours.depth, theirs.depth)):
            return False
        frame, boxes = tiling
        with self.look_into_tiles():
            return all(self.are_equal(tile_of(ours, frame, box), tile_of(theirs, frame, box)) for box in boxes)


def _are_same(first: object, second: object) -> bool:
    """Only complete values count: two terms that are alike are still no value."""
    if not (isinstance(first, int | Fraction) and isinstance(second, int | Fraction)):
        return False
    return first == second or (second != 0 and divide_share(first, second) == 1)


def _list_places(theirs: ReferenceOp) -> list[Box]:
    """Where a join puts each operand."""
    op = theirs.op
    if op.kind not in (concat, pad) or any(ref.type.dtype != theirs.results[0].type.dtype for ref in theirs.operands):
        return []
    if op.kind is concat:
        axis = op.attrs["axis"]
        return boxes_along(theirs.results[0].type, [ref.type.shape[axis] for ref in theirs.operands], axis)
    spans = list(zip(list_widths(op), full_box(theirs.operands[0].type.shape)))
    return [tuple((before, before + size) for (before, _), (_, size) in spans)] if spans else []
