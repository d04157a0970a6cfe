"""Reads masks and indices, on either side, as piecewise affine functions of one integer node: the ids.

These are no facts, so they hinder no other rule. They are worked out backwards, and only if a lemma asks.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from ircli.ir import IndexMap, Op, OpDef, dtypes
from ircli.ops import elementwise as ops
from ircli.verify.proof.canonical import piecewise
from ircli.verify.proof.canonical.piecewise import Piecewise
from ircli.verify.proof.facts import AbstractValue
from ircli.verify.proof.reference import CONSTANTS, Node, Ref
from ircli.verify.proof.views import VIEWS, broadcast_map, elements_of

if TYPE_CHECKING:
    from ircli.verify.proof.canonical.equalities import Equalities

BY_IDS = "by ids"  # the variant of a look-up's sum that has a term for each value of an id
DEEPEST = 40  # ops that are followed back
_MOST_PIECES = 64
_EXACT_IN_FLOATS = 256  # every float dtype holds the integers up to this

# On integers of any size. The result's dtype is applied afterwards.
_RULES: dict[OpDef, Callable[..., int]] = {
    **dict.fromkeys((ops.cast, ops.identity, ops.stop_gradient), operator.pos),
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.negative: operator.neg,
    ops.maximum: max,
    ops.minimum: min,
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.greater: operator.gt,
    ops.greater_equal: operator.ge,
    ops.equal: operator.eq,
    ops.not_equal: operator.ne,
    ops.where: lambda condition, x, y: x if condition else y,
    **dict.fromkeys((ops.logical_and, ops.bitwise_and), lambda x, y: bool(x and y)),
    **dict.fromkeys((ops.logical_or, ops.bitwise_or), lambda x, y: bool(x or y)),
    **dict.fromkeys((ops.logical_xor, ops.bitwise_xor), lambda x, y: bool(x) != bool(y)),
    **dict.fromkeys((ops.logical_not, ops.invert), operator.not_),
}
_BITWISE = (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.invert)


class IndexFunction(NamedTuple):
    """Each element of a tensor is the `function` of the one in its place among these `elements` of `ids`."""

    ids: Node
    elements: IndexMap
    function: Piecewise

    def viewed(self, view: IndexMap | None) -> IndexFunction | None:
        elements = view and view.through(self.elements)
        return elements and self._replace(elements=elements)


class Mask(NamedTuple):
    """An op that gives its `operand` where the ids are in the set `kept`, and 0 elsewhere."""

    operand: int
    kept: IndexFunction


class IndexFunctions:
    """`has_terms` says that some rank has terms of a sum `BY_IDS`."""

    def __init__(self, equalities: Equalities) -> None:
        self._equalities = equalities
        self._of_nodes: dict[Node, IndexFunction | None] = {}
        self._of_tensors: dict[AbstractValue, list[IndexFunction]] = {}
        self.has_terms = False

    def of_ref(self, ref: Ref, depth: int = 0) -> IndexFunction | None:
        node, elements, scale = self._equalities.root_of(ref)
        own = self._of_root(node, depth) if scale == 1 and ref.type.size else None
        return own and own.viewed(elements)

    def _of_root(self, node: Node, depth: int) -> IndexFunction | None:
        """An integer that is no function of other ids is ids itself."""
        if node not in self._of_nodes:
            found, maker = None, node.maker
            if maker and maker.op.kind in _RULES and depth < DEEPEST:
                numbers = [self._equalities.value_of(ref).number for ref in maker.operands]
                operands = [list(filter(None, [self.of_ref(ref, depth + 1)])) for ref in maker.operands]
                found = next(_apply(maker.op, numbers, operands), None)
            if found is None and node not in CONSTANTS and dtypes.is_integer(node.dtype):
                elements = self._equalities.find_root(node).elements
                found = IndexFunction(node, elements, piecewise.identity(node.dtype))
            self._of_nodes[node] = found
        return self._of_nodes[node]

    def of_tensor(self, known: AbstractValue, depth: int = 0) -> list[IndexFunction]:
        if known not in self._of_tensors:
            roots = (
                (self._of_root(node, 0), x) for node, x, share in self._equalities.list_rooted(known) if share == 1
            )
            found = [own and own.viewed(elements) for own, elements in roots]
            if not any(found) and (step := known.made_by) and len(step.op.results) == 1 and depth < DEEPEST:
                if step.op.kind in VIEWS:
                    found = [own.viewed(elements_of(step.op)) for own in self.of_tensor(step.operands[0], depth + 1)]
                elif step.op.kind in _RULES:
                    operands = [self.of_tensor(x, depth + 1) for x in step.operands]
                    found = list(_apply(step.op, [x.number for x in step.operands], operands))
            self._of_tensors[known] = list(filter(None, found))
        return self._of_tensors[known]

    def list_masks(self, op: Op, operands: Sequence[AbstractValue]) -> Iterator[Mask]:
        """The ways in which the op zeroes one operand by the ids: by `where`, or by a product with zeros and ones."""
        if op.kind is ops.where:
            choices = [(0, index) for index in (1, 2) if operands[3 - index].number == 0]
        else:
            choices = [(0, 1), (1, 0)] if op.kind is ops.multiply else []
        for mask, index in choices if choices and op.results[0].tensor.size else ():
            for own in self.of_tensor(operands[mask]):
                kept = piecewise.combine(operator.not_ if index == 2 else bool, own.function)
                is_mask = op.kind is ops.where or _is_within(own.function, 0, 2)
                view = broadcast_map(operands[mask].type.shape, op.results[0].shape)
                if is_mask and (spread := own._replace(function=kept).viewed(view)):
                    yield Mask(index, spread)


def _apply(op: Op, numbers: Sequence[object], operands: Sequence[list[IndexFunction]]) -> Iterator[IndexFunction]:
    """All operands that are not whole numbers must be functions of the same elements of the same ids."""
    fixed = [int(x) if isinstance(x, int | Fraction) and x.denominator == 1 else None for x in numbers]
    varying = {}
    for index, (value, listed) in enumerate(zip(op.operands, operands)):
        if fixed[index] is None:
            viewed = (own.viewed(broadcast_map(value.shape, op.results[0].shape)) for own in listed)
            varying[index] = {(own.ids, own.elements): own.function for own in viewed if own}
    for place, first in next(iter(varying.values()), {}).items():
        if all(place in each for each in varying.values()):
            given = [varying[i][place] if x is None else piecewise.constant_like(first, x) for i, x in enumerate(fixed)]
            if (function := _evaluate(op, given)) and len(function) <= _MOST_PIECES:
                yield IndexFunction(*place, function)


def _evaluate(op: Op, operands: Sequence[Piecewise]) -> Piecewise | None:
    """The dtype in which operands meet must hold them exactly."""
    kind, dtype, skipped = op.kind, op.results[0].dtype, int(op.kind is ops.where)
    common = dtypes.promote(*(value.dtype for value in op.operands[skipped:]))
    if not all(_is_held(x, common) for x in operands[skipped:]) or (kind in _BITWISE and dtype != "bool"):
        return None
    if kind is ops.multiply and not any(all(piece.slope == 0 for piece in x) for x in operands):
        return None
    result = piecewise.combine(_RULES[kind], *operands)
    if dtype == "bool":
        return piecewise.combine(bool, result)
    if dtypes.is_float(dtype) or dtypes.is_float(common):
        return result if _is_held(result, dtype) else None
    return piecewise.wrap(result, dtype)


def _is_held(function: Piecewise, dtype: str) -> bool:
    lowest, highest = (-_EXACT_IN_FLOATS, _EXACT_IN_FLOATS) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    return _is_within(function, int(lowest), int(highest) + 1)


def _is_within(function: Piecewise, start: int, stop: int) -> bool:
    return all(start <= piece.at(x) < stop for piece in function for x in (piece.start, piece.stop - 1))
