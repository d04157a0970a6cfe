"""Look-ups in a shard of a table, as people write them: shift the ids, make them safe, look up, and zero the rest."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite
from typing import TYPE_CHECKING, NamedTuple

from ircli.ir import Attrs, IndexMap, Op, Shape, dtypes, rule_of
from ircli.ops.elementwise import cast, divide, multiply, where
from ircli.ops.indexing import embedding, local_offset, segment_sum, sum_along_axis, take_along_axis
from ircli.ops.shape import pad
from ircli.verify.proof.canonical import piecewise
from ircli.verify.proof.canonical.equalities import Equalities, holds, locate
from ircli.verify.proof.canonical.index_functions import BY_IDS, DEEPEST, IndexFunction
from ircli.verify.proof.canonical.loop_nests import lay_inside, nest_of_op
from ircli.verify.proof.canonical.piecewise import Piecewise
from ircli.verify.proof.facts import AbstractValue, Step
from ircli.verify.proof.lemmas.table import Results, blank_results, lemma
from ircli.verify.proof.partial_sums import Partial, Scale, divide_share, multiply_share
from ircli.verify.proof.reference import CONSTANTS, ONE, Node, ReferenceOp, scaling
from ircli.verify.proof.traps import runs_too
from ircli.verify.proof.views import VIEWS, broadcast_map, broadcast_tensor, elements_of
from ircli.verify.symmetry.affine import names_in

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver

_LOOKUPS, _SCATTERS = (embedding, take_along_axis), (segment_sum, sum_along_axis)


class Indexed(NamedTuple):
    """An op of the whole program. It stops unless all the ids of its `indices` are in the `domain`."""

    theirs: ReferenceOp
    indices: IndexFunction
    domain: Piecewise

    def reads(self, elements: IndexMap, other: IndexFunction) -> bool:
        """Whether these elements of a look-up's result go by the same ids as `other` does."""
        spread = self.indices.viewed(_spread_indices(self.theirs.op, self.theirs.results[0].type.shape))
        own = spread and spread.viewed(elements)
        return own is not None and own[:2] == other[:2]


class _Rows(NamedTuple):
    """A tensor is `scale` times these `elements` of a look-up, wherever the ids are in the set `right`."""

    lookup: Indexed
    elements: IndexMap
    scale: Scale
    right: Piecewise


def read_indexed(equalities: Equalities, theirs: ReferenceOp) -> Indexed | None:
    indices = equalities.functions.of_ref(theirs.operands[1]) if theirs.op.attrs["offset"] is None else None
    if indices is None or not all(ref.type.size for ref in (*theirs.operands, *theirs.results)):
        return None
    return Indexed(theirs, indices, piecewise.lies_in(indices.function, 0, _count_rows(theirs.op)))


def _count_rows(op: Op) -> int:
    return int(op.attrs["size"] if op.kind in _SCATTERS else op.operands[0].shape[op.attrs.get("axis", 0)])


def _spread_indices(op: Op, shape: Shape) -> IndexMap:
    """Which index each of the elements that are looked up, or scattered, goes by."""
    own = op.operands[1].shape
    return broadcast_map(own + (1,) * (len(shape) - len(own)), shape)


def keeps_values(dtype: str, source: str) -> bool:
    return dtype == source != "bool" or holds(dtype, source)


def may_be_infinite(node: Node) -> bool:
    """Whether the program itself may put an infinity or a NaN there, of which no product makes 0."""
    ahead, seen = [node], {node}
    while ahead:
        if (current := ahead.pop()) in CONSTANTS and current is not ONE:
            return True
        if maker := current.maker:
            kind = maker.op.kind
            if kind is divide or (kind is pad and not isfinite(maker.op.attrs["value"])):
                return True
            if kind.is_pointwise or kind.rearranges or kind.looks_up or kind in (*VIEWS, pad):
                ahead += (new := {ref.node for ref in maker.operands} - seen)
                seen |= new
    return False


def _match_lookup(equalities: Equalities, step: Step) -> Iterator[_Rows]:
    """Ours reads a range of the rows of their table by the same ids, and stops only if theirs does."""
    op, (table, indices) = step.op, step.operands
    if op.attrs["offset"] is not None or table.empty or indices.empty:
        return
    shapes = [value.shape for value in (*op.operands, *op.results)]
    for node, elements, share in equalities.list_rooted(table):
        for theirs in equalities.list_uses(node):
            if theirs.op.kind not in _LOOKUPS or not runs_too(theirs.guards, step.guards):
                continue
            root, lookup = equalities.root_of(theirs.operands[0]), read_indexed(equalities, theirs)
            if not lookup or root.node is not node or not keeps_values(table.type.dtype, theirs.results[0].type.dtype):
                continue
            if (scale := divide_share(share, root.scale)) is None or isinstance(scale, Partial):
                continue
            whole = [ref.type.shape for ref in (*theirs.operands, *theirs.results)]
            outer = nest_of_op(theirs.rule, whole, [root.elements, lookup.indices.elements])
            for own in equalities.functions.of_tensor(indices):
                inner = own.ids is lookup.indices.ids and nest_of_op(rule_of(op), shapes, [elements, own.elements])
                found = lay_inside(inner, outer) if inner and outer else None
                if not found or not found[1].is_contiguous or names_in(start := found[1].offset):
                    continue
                if piecewise.is_subset(lookup.domain, piecewise.lies_in(own.function, 0, _count_rows(op))):
                    right = piecewise.agreement(own.function, lookup.indices.function, start)
                    yield _Rows(lookup, found[0], scale, right)


def _list_rows(equalities: Equalities, known: AbstractValue, depth: int = 0) -> Iterator[_Rows]:
    """Follows a tensor back to a look-up, through views, scales and casts that widen."""
    for node, elements, share in equalities.list_rooted(known):
        if node.maker and node.maker.op.kind in _LOOKUPS and (lookup := read_indexed(equalities, node.maker)):
            yield from [] if isinstance(share, Partial) else [_Rows(lookup, elements, share, lookup.domain)]
    if (step := known.made_by) is None or len(step.op.results) != 1 or depth >= DEEPEST:
        return
    op, dtype = step.op, known.type.dtype
    if op.kind in _LOOKUPS:
        yield from _match_lookup(equalities, step)
    elif op.kind in VIEWS and (view := elements_of(op)):
        for rows in _list_rows(equalities, step.operands[0], depth + 1):
            if viewed := view.through(rows.elements):
                yield rows._replace(elements=viewed)
    elif op.kind is cast and holds(dtype, op.operands[0].dtype):
        yield from _list_rows(equalities, step.operands[0], depth + 1)
    elif op.kind.is_pointwise and (scaled := scaling(op, [x.number for x in step.operands])):
        for rows in _list_rows(equalities, step.operands[scaled[0]], depth + 1):
            if dtypes.in_normal_range(scaled[1], dtype):
                yield rows._replace(scale=rows.scale * scaled[1])


@lemma("safe look-up", *_LOOKUPS)
def _(step: Step, deriver: Deriver) -> Results:
    """What comparisons, logic, shifts and clamps make of ids is an exact function of them, wrap-round included.

    The whole program stops unless each id names a row. If the rank's index is in range for all such ids, the rank
    stops only where one device does. If it also names the same row, the two look-ups are one.
    """
    (result,) = blank_results(step)
    for lookup, elements, scale, right in _match_lookup(deriver.equalities, step):
        deriver.stop_only_with(lookup.theirs)
        if piecewise.is_subset(lookup.domain, right):
            result.add_map(lookup.theirs.results[0].node, elements, scale)
    return [result]


@lemma("masked look-up", where, multiply)
def _(step: Step, deriver: Deriver) -> Results:
    """A look-up is a sum with a term for each value of an id: the row where the id has that value, and 0 elsewhere.

    A rank that finds the right row for each id that its mask keeps, and zeroes the rest, has just those terms.
    A product with the mask zeroes too, unless the program itself may put an infinity in the table.
    """
    (result,), equalities = blank_results(step), deriver.equalities
    for index, known in enumerate(step.operands):
        view = broadcast_map(known.type.shape, result.type.shape)
        for rows in _list_rows(equalities, known) if keeps_values(result.type.dtype, known.type.dtype) else ():
            lookup, elements = rows.lookup, view.through(rows.elements)
            theirs, _, domain = lookup
            if elements is None or not runs_too(theirs.guards, step.guards):
                continue
            if step.op.kind is multiply and may_be_infinite(theirs.operands[0].node):
                continue
            for operand, kept in equalities.functions.list_masks(step.op, step.operands):
                if operand != index or not lookup.reads(elements, kept):
                    continue
                if piecewise.is_subset(piecewise.intersect(kept.function, domain), rows.right):
                    count = sum(stop - start for start, stop in piecewise.list_spans(domain))
                    terms = deriver.reference.reduction(theirs, BY_IDS, "sum", (count,))
                    equalities.functions.has_terms = True
                    cells = [((span,), (1,)) for span in piecewise.list_places(kept.function, domain)]
                    share = multiply_share(terms.share(cells), rows.scale) if cells else 0
                    result.add_map(theirs.results[0].node, elements, share)
    return [result]


@lemma("masked scatter", *_SCATTERS)
def _(step: Step, deriver: Deriver) -> Results:
    """The gradient of a masked look-up. Zeros add nothing, whichever row of the shard they are sent to.

    So if the mask keeps just the ids of a range of rows, and each goes to its row, the result is that range.
    """
    op, (addends, indices), equalities = step.op, step.operands, deriver.equalities
    results, masking = blank_results(step), addends.made_by
    if masking is None or op.attrs["offset"] is not None or addends.empty:
        return None
    spread = _spread_indices(op, addends.type.shape)
    for operand, kept in equalities.functions.list_masks(masking.op, masking.operands):
        source = broadcast_tensor(masking.operands[operand], addends.type.shape)
        roots = [node for node, *_ in equalities.list_rooted(source)]
        if source.type.dtype != addends.type.dtype or (
            masking.op.kind is multiply and any(map(may_be_infinite, roots))
        ):
            continue
        owns = [x for x in equalities.functions.of_tensor(indices) if (y := x.viewed(spread)) and y[:2] == kept[:2]]
        for theirs in dict.fromkeys(x for node in roots for x in equalities.list_uses(node) if x.op.kind is op.kind):
            scatter = runs_too(theirs.guards, step.guards) and read_indexed(equalities, theirs)
            for own in owns:
                if scatter and (plain := _unmask_scatter(step, source, own, kept.function, scatter)):
                    for match in deriver.list_matches(plain):
                        if match.theirs is theirs:
                            deriver.add_facts(match, step, results)
    return results


def _unmask_scatter(
    step: Step, source: AbstractValue, own: IndexFunction, kept: Piecewise, scatter: Indexed
) -> Step | None:
    """The step with the same result that has their indices, and an `offset` in place of the mask."""
    (theirs, (ids, elements, function), domain), size = scatter, _count_rows(step.op)
    if own.ids is not ids or not (spans := piecewise.list_spans(kept := piecewise.intersect(kept, domain))):
        return None
    first = spans[0][0]
    start = piecewise.piece_at(function, first).at(first) - piecewise.piece_at(own.function, first).at(first)
    needs = [
        (domain, piecewise.lies_in(own.function, 0, size)),
        (kept, piecewise.agreement(own.function, function, start)),
        (piecewise.lies_in(function, start, start + size), kept),
    ]
    place = locate(own.elements, elements)
    if place is None or start < 0 or not all(piecewise.is_subset(*pair) for pair in needs):
        return None
    indices, ref = AbstractValue(step.operands[1].type), theirs.operands[1]
    indices.add_map(ref.node, place, ref.scale)
    attrs = Attrs(step.op.attrs | local_offset((start, start + size), _count_rows(theirs.op), None))
    return step._replace(op=step.op.replace(attrs=attrs), operands=[source, indices])
