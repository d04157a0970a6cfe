"""The vocabulary-parallel loss: no rank picks a logit for an ignored label, and the loss is zeroed there."""

from __future__ import annotations

from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING

from ircli.ir import Op
from ircli.ops.elementwise import multiply, where
from ircli.verify.proof.canonical import piecewise
from ircli.verify.proof.canonical.equalities import Equalities
from ircli.verify.proof.canonical.index_functions import BY_IDS, DEEPEST, IndexFunction
from ircli.verify.proof.canonical.loop_nests import lay_inside, nest_of_elements
from ircli.verify.proof.facts import AbstractValue, Mapped, Step
from ircli.verify.proof.lemmas.lookups import keeps_values, may_be_infinite, read_indexed
from ircli.verify.proof.lemmas.table import Results, blank_results, lemma
from ircli.verify.proof.partial_sums import Partial, Scale, multiply_share
from ircli.verify.proof.reference import ReferenceOp
from ircli.verify.proof.views import broadcast_map, broadcast_tensor
from ircli.verify.symmetry.affine import NotUniform

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver


@lemma("ignored labels", where, multiply, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """A masked look-up that lacks the terms of some labels is right wherever the label is another.

    So is what views and linear pointwise ops make of it. If both sides then zero the same labels, and those that lack
    a term are among them, the results are equal.
    """
    equalities = deriver.equalities
    if not equalities.functions.has_terms:
        return None
    (result,) = blank_results(step)
    with suppress(NotUniform):
        for operand, kept in equalities.functions.list_masks(step.op, step.operands):
            known = broadcast_tensor(step.operands[operand], result.type.shape)
            for mapped in equalities.list_rooted(known) if keeps_values(result.type.dtype, known.type.dtype) else ():
                for theirs in equalities.list_uses(mapped[0]):
                    if theirs.op.kind in (where, multiply):
                        _match_masks(equalities, step.op, mapped, kept, theirs, result)
    return [result] if result.is_known else None


def _match_masks(
    equalities: Equalities, op: Op, mapped: Mapped, kept: IndexFunction, theirs: ReferenceOp, result: AbstractValue
) -> None:
    (node, elements, _), (made,) = mapped, theirs.results
    if not keeps_values(result.type.dtype, made.type.dtype):
        return
    for operand, other in equalities.functions.list_masks(theirs.op, list(map(equalities.value_of, theirs.operands))):
        ref = theirs.operands[operand]
        root = equalities.root_of(ref)
        if root.node is not node or other.ids is not kept.ids or not keeps_values(made.type.dtype, ref.type.dtype):
            continue
        if piecewise.list_spans(other.function) != piecewise.list_spans(kept.function):
            continue
        if multiply in (op.kind, theirs.op.kind) and may_be_infinite(node):
            continue
        # Only where a look-up lacks terms is a product taken for a `where`: elsewhere that may guard a logarithm.
        if op.kind is not theirs.op.kind and not isinstance(mapped[2], Partial):
            continue
        spread = broadcast_map(ref.type.shape, made.type.shape).through(root.elements)
        outer = spread and nest_of_elements(made.type.shape, [spread, other.elements])
        inner = nest_of_elements(result.type.shape, [elements, kept.elements])
        found = inner and outer and lay_inside(inner, outer)
        if found and (share := _share_where_kept(equalities, mapped, kept)):
            result.add_map(made.node, found[0], multiply_share(share, 1 / Fraction(root.scale)))


def _share_where_kept(equalities: Equalities, mapped: Mapped, kept: IndexFunction, depth: int = 0) -> Scale | None:
    """The one multiple of a root that some terms of it are, at the elements whose ids are kept."""
    node, elements, share = mapped
    if not isinstance(share, Partial):
        return share
    terms, maker = share.reduction, node.maker
    if maker is None or terms.source is not maker or depth >= DEEPEST:
        return None
    if terms.variant == BY_IDS:
        lookup = read_indexed(equalities, maker)
        if lookup is None or not lookup.reads(elements, kept):
            return None
        counts: set[object] = set()
        for start, stop in piecewise.list_places(kept.function, lookup.domain):
            met = [(min(stop, high) - max(start, low), part) for ((low, high),), (part,) in share.cells]
            counts |= {part for length, part in met if length > 0}
            counts |= {0} if sum(length for length, _ in met if length > 0) < stop - start else set()
    elif maker.op.kind.is_pointwise and terms.kind == "sum" and isinstance(terms.variant, tuple) and not terms.extents:
        ((_, parts),), counts = share.cells, set()
        for index, part in zip(terms.variant, parts):  # the operands that it is linear in
            ref = maker.operands[index]
            root, view = equalities.root_of(ref), elements.through(broadcast_map(ref.type.shape, node.shape))
            if not isinstance(part, Partial):
                counts.add(part)
            elif (below := view and view.through(root.elements)) and root.scale:
                counts.add(_share_where_kept(equalities, (root.node, below, part), kept, depth + 1))
            else:
                return None
    else:
        return None
    count = counts.pop() if len(counts) == 1 else None
    return count * share.scale if isinstance(count, int | Fraction) else None
