"""Finds the softmaxes of the whole program, whether they are one op or written out."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ircli.ir import IndexMap, OpDef, Shape, dtypes
from ircli.ir.index_maps import strides_of
from ircli.ops import elementwise as ops
from ircli.ops.contraction import einsum, matmul
from ircli.ops.reduction import max_, sum_
from ircli.ops.shape import concat
from ircli.verify.proof.canonical.equalities import Equalities
from ircli.verify.proof.reference import CONSTANTS, ONE, Node, Ref, Reference, ReferenceOp
from ircli.verify.proof.views import VIEWS, broadcast_tensor

_KEEP_FINITE = (*VIEWS, concat, ops.add, ops.subtract, ops.multiply, ops.where, ops.cast, ops.maximum, ops.minimum)
_MAKE_FINITE = (matmul, einsum, ops.tanh)


class Softmax(NamedTuple):
    """`shifted` is the scores less their `maximum`, and `weights` is its `exponentials` over their `total`.

    `rows` gives each score's place in the maximum and the total, and `columns` its place in the reduced `extents`.
    """

    maximum: Node
    shifted: Node
    exponentials: Node
    total: Node
    weights: Node | None
    rows: IndexMap
    columns: IndexMap
    extents: Shape
    is_finite: bool


_FOUND: WeakKeyDictionary[Reference, dict[Node, Softmax]] = WeakKeyDictionary()


def find_softmaxes(equalities: Equalities) -> dict[Node, Softmax]:
    """Each is listed under its maximum, its shifted scores, its exponentials and its total."""
    reference = equalities.reference
    if reference not in _FOUND:
        found = (_find_softmax(equalities, theirs) for theirs in reference.users_by_kind.get((ops.exp, 0, None), ()))
        _FOUND[reference] = {
            node: each for each in found if each for node in (each.maximum, each.shifted, each.exponentials, each.total)
        }
    return _FOUND[reference]


def _find_softmax(equalities: Equalities, exp: ReferenceOp) -> Softmax | None:
    exponentials, shifted = exp.results[0].node, equalities.root_of(exp.operands[0]).node
    shape, shift = exponentials.shape, shifted.maker
    if not shift or shift.op.kind is not ops.subtract or 0 in shape or shifted.shape != shape:
        return None
    scores, maximum = shift.operands[0], equalities.root_of(shift.operands[1]).node
    peak = maximum.maker
    if not peak or peak.op.kind is not max_ or not dtypes.is_float(maximum.dtype):
        return None
    axes, everything = peak.op.attrs["axis"], IndexMap.of_all(exp.results[0].type.size)
    rows = _project(shape, [dim for dim in range(len(shape)) if dim not in axes])

    def is_spread(ref: Ref, node: Node, elements: IndexMap) -> bool:
        return (node, elements, 1) in broadcast_tensor(equalities.value_of(ref), shape).list_maps()

    def list_readers(kind: OpDef) -> list[ReferenceOp]:
        uses = (x for x in equalities.list_uses(exponentials) if x.op.kind is kind)
        return [
            x for x in uses if x.operands[0].type.shape == shape and is_spread(x.operands[0], exponentials, everything)
        ]

    if not (
        scores.type.shape == peak.operands[0].type.shape == shape
        and equalities.root_of(scores) == equalities.root_of(peak.operands[0])
        and is_spread(shift.operands[1], maximum, rows)
        and is_spread(exp.operands[0], shifted, everything)
    ):
        return None
    totals = [x.results[0].node for x in list_readers(sum_) if set(x.op.attrs["axis"]) == set(axes)]
    if not totals:
        return None
    quotients = [x for x in list_readers(ops.divide) if x.results[0].type.shape == shape]
    pairs = ((total, x.results[0].node) for total in totals for x in quotients if is_spread(x.operands[1], total, rows))
    total, weights = next(pairs, (totals[0], None))
    extents = tuple(shape[dim] for dim in sorted(axes))
    return Softmax(
        maximum, shifted, exponentials, total, weights, rows, _project(shape, axes), extents, _is_finite(scores)
    )


def _project(shape: Shape, kept: Collection[int]) -> IndexMap:
    """Where each element of a tensor lies in one that has only the `kept` dimensions."""
    strides = strides_of(tuple(size if dim in kept else 1 for dim, size in enumerate(shape)))
    return IndexMap.of(0, [(size, strides[dim] if dim in kept else 0) for dim, size in enumerate(shape)])


def _is_finite(scores: Ref) -> bool:
    """Whether no mask can have put -inf among the scores, since the inputs or the last product that made them.

    A constant that is near the end of a dtype's range on the way may become -inf, and counts as that.
    """
    refs, seen = [scores], {scores}
    for node, _, _ in refs:
        kind = node.maker.op.kind if node.maker else None
        if node in CONSTANTS - {ONE}:
            return False
        if node.op is None or not dtypes.is_float(node.dtype) or kind in _MAKE_FINITE:  # inputs and ONE have no op
            continue
        if not node.maker or kind not in _KEEP_FINITE:
            return False
        refs += [ref for ref in node.maker.operands if ref not in seen]
        seen.update(node.maker.operands)
    formats = [dtypes.FLOAT_FORMATS[ref.type.dtype] for ref in refs if ref.type.dtype in dtypes.FLOAT_FORMATS]
    return max(ref.scale**2 for ref in refs) <= min(each.largest for each in formats)
