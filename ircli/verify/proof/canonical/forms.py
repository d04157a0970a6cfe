"""Matches a rank's op with one of the whole program that is written in another form, or reads other views."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product, starmap, zip_longest

from ircli.ir import Attrs, IndexMap, Op, Shape, rule_of
from ircli.ir.boxes import Span
from ircli.ir.factors import Dims
from ircli.ir.index_maps import strides_of
from ircli.ir.op_rules import depends_on_place
from ircli.ops import reduction
from ircli.ops.attention import attention, attention_grad, is_causal_self_attention, key_dims, stripe_positions
from ircli.ops.contraction import einsum, matmul
from ircli.verify.proof.canonical.equalities import Equalities, holds, locate
from ircli.verify.proof.canonical.loop_nests import cover, lay_inside, nest_of_op
from ircli.verify.proof.factor_match import Placing
from ircli.verify.proof.facts import AbstractValue, Place, Step
from ircli.verify.proof.matching import Match, find_candidates, match_boxes, place_op
from ircli.verify.proof.partial_sums import Share, divide_share
from ircli.verify.proof.reference import CONSTANTS, Ref, ReferenceOp
from ircli.verify.symmetry.affine import NotUniform

_MOST_CHOICES = 64  # of facts about the operands, for one op of the whole program
_KEYS = -1  # stands for a factor in the dimensions that count attention's keys, which have none
_Choice = tuple[IndexMap | None, Share]


def _form_of(op: Op) -> Hashable:
    """Ops of one form differ only in their loops. None says that the loops do not tell what an op computes."""
    if op.kind in (matmul, einsum) and len(op.operands) == 2:
        return "product"
    if op.kind in (reduction.sum_, reduction.max_, reduction.min_, reduction.prod_):
        return op.kind
    return (op.kind, op.attrs) if op.kind.is_pointwise and not op.kind.expansion else None


def match_forms(equalities: Equalities, step: Step) -> list[Match]:
    op, operands, form = step.op, step.operands, _form_of(step.op)
    candidates = find_candidates(equalities.reference, op, operands)
    matches = [match for theirs in candidates for match in match_boxes(theirs, step, equalities.placed)]
    if any(known.is_stack or known.empty for known in operands) or op.regions:
        return matches
    roots = [(known, equalities.list_rooted(known)) for known in operands]
    if not all(rooted or known.facts for known, rooted in roots):  # another operand may have a use in every layer
        return matches
    telling = [rooted for known, rooted in roots if rooted and known.number is None]
    uses = ({x: None for node, *_ in rooted for x in equalities.list_uses(node)} for rooted in telling)
    for theirs in min(uses, key=len, default={}):
        with suppress(NotUniform):
            if len(theirs.operands) != len(operands) or not all(ref.type.size for ref in theirs.operands):
                continue
            if form is not None and form == _form_of(theirs.op):
                for is_swapped in (False, True)[: 1 + (form == "product" or op.kind.commutes)]:
                    matches += _match_loops(equalities, theirs, step, is_swapped)
            elif theirs.op.kind is op.kind:
                is_striped = op.kind in (attention, attention_grad) and op.attrs["stripes"] > theirs.op.attrs["stripes"]
                matches += (_match_stripes if is_striped else _match_dimensions)(equalities, theirs, step)
    return matches


def _list_choices(equalities: Equalities, known: AbstractValue, ref: Ref) -> list[_Choice]:
    """The operand's elements of the root of theirs, each with its share of their operand. A constant has none."""
    node, _, scale = equalities.root_of(ref)
    if node in CONSTANTS:
        return [(None, share) for _, share in known.of(Ref(node, scale, known.type))]
    shares = ((x, divide_share(share, scale)) for root, x, share in equalities.list_rooted(known) if root is node)
    return [(elements, share) for elements, share in shares if share is not None]


def _match_loops(equalities: Equalities, theirs: ReferenceOp, step: Step, is_swapped: bool) -> Iterator[Match]:
    (result,), (ref,), order = step.op.results, theirs.results, slice(None, None, -1 if is_swapped else 1)
    if result.dtype != ref.type.dtype and not holds(result.dtype, ref.type.dtype):
        return
    choices = [_list_choices(equalities, *pair) for pair in zip(step.operands[order], theirs.operands)]
    roots = [None if root.node in CONSTANTS else root.elements for root in map(equalities.root_of, theirs.operands)]
    shapes, rule = [x.type.shape for x in (*theirs.operands, ref)], theirs.rule
    outer = nest_of_op(rule, shapes, roots) if all(choices) else None
    for chosen in islice(product(*choices), _MOST_CHOICES) if outer else ():
        own_shapes = [*(known.type.shape for known in step.operands), result.shape]
        inner = nest_of_op(rule_of(step.op), own_shapes, [elements for elements, _ in chosen][order])
        if inner and is_swapped:
            loops = [loop._replace(strides=loop.strides[::-1]) for loop in inner.loops]
            inner = inner._replace(offsets=inner.offsets[::-1], loops=loops)
        found = inner and outer and lay_inside(inner, outer)
        if found and (covered := cover(found[1], tuple(rule.sizes[factor] for factor in sorted(rule.reduced)))):
            yield Match(theirs, [share for _, share in chosen], Placing((found[0],), *covered, 1), is_swapped)


def _match_dimensions(equalities: Equalities, theirs: ReferenceOp, step: Step) -> Iterator[Match]:
    """Any other op must have their dimensions. It may take each at strides, if it does not depend on the place."""
    choices = [list(_list_by_dimension(equalities, *pair)) for pair in zip(step.operands, theirs.operands)]
    for chosen in islice(product(*choices), _MOST_CHOICES):
        taken, shares = [each for each, _ in chosen], [share for _, share in chosen]
        strided = _find_strided(theirs, taken)
        if strided is None:
            continue
        at_start, at_end = (
            place_op(theirs, step, _stand_in(theirs, step, taken, is_last)) for is_last in (False, True)
        )
        for placing in at_start if at_end else ():
            if found := _with_strides(theirs, placing, strided, step, theirs.rule.results) if strided else placing:
                yield Match(theirs, shares, found)


def _match_stripes(equalities: Equalities, theirs: ReferenceOp, step: Step) -> Iterator[Match]:
    """An attention with `stripes` is the plain one if each query and key lies where its position says."""
    op, rule, count = step.op, theirs.rule, len(step.operands)
    (row,), first = rule.operands[0][-2], op.attrs["offset"]
    rows, length = step.operands[0].type.shape[-2], rule.sizes[row]
    taken_of = {
        row: stripe_positions(first, rows, length, op.attrs["stripes"]),
        _KEYS: stripe_positions(0, length, length, op.attrs["stripes"]),
    }
    strided = {factor: indices for factor, indices in taken_of.items() if indices}
    if len(strided) < 2 or not is_causal_self_attention(theirs.op):
        return
    labelled = [
        tuple((_KEYS,) if dim == key else factors for dim, factors in enumerate(dims))
        for dims, key in zip(rule.operands + rule.results, key_dims(theirs.op))
    ]
    plain = step._replace(op=op.replace(attrs=Attrs(op.attrs | {"stripes": 1})))
    in_order = {row: (first, first + rows), _KEYS: (0, length)}

    def span(factors: tuple[int, ...], indices: IndexMap | None) -> Span | None:
        return in_order[factors[0]] if factors and factors[0] in in_order else indices and _span_of(indices)

    choices = [list(_list_by_dimension(equalities, *pair)) for pair in zip(step.operands, theirs.operands)]
    for chosen in islice(product(*choices), _MOST_CHOICES):
        operands = [list(zip_longest(dims, each or ())) for dims, (each, _) in zip(labelled, chosen)]
        if all(_lies_at(factors, x, strided) for dims in operands for factors, x in dims if x):
            for placing in place_op(theirs, plain, tuple(tuple(starmap(span, dims)) for dims in operands)):
                if found := _with_strides(theirs, placing, strided, step, labelled[count:]):
                    yield Match(theirs, [share for _, share in chosen], found)


def _span_of(indices: IndexMap) -> Span:
    return indices.offset, indices.offset + indices.size


def _lies_at(factors: tuple[int, ...], indices: IndexMap, strided: dict[int, IndexMap]) -> bool:
    return strided[factors[0]] == indices if factors and factors[0] in strided else indices.is_contiguous


def _list_by_dimension(
    equalities: Equalities, known: AbstractValue, ref: Ref
) -> Iterator[tuple[list[IndexMap] | None, Share]]:
    for elements, share in (
        _list_choices(equalities, known, ref) if len(known.type.shape) == len(ref.type.shape) else ()
    ):
        if elements is None:
            yield None, share
        elif (inside := locate(elements, equalities.root_of(ref).elements)) is not None:
            taken = inside.by_dimension(known.type.shape, ref.type.shape)
            yield from [] if taken is None else [(taken, share)]


def _find_strided(theirs: ReferenceOp, taken: Sequence[list[IndexMap] | None]) -> dict[int, IndexMap] | None:
    """The factors that are taken at strides. All operands must agree on them."""
    dims = [pair for dims, each in zip(theirs.rule.operands, taken) for pair in zip(dims, each or ())]
    strided = {factors[0]: indices for factors, indices in dims if len(factors) == 1 and not indices.is_contiguous}
    is_plain = strided.keys().isdisjoint(factor for factors in theirs.rule.compound for factor in factors)
    # A dimension that is all there, in another order, lies at both ends at once.
    permuted = {factor for factor, indices in strided.items() if indices.size >= theirs.rule.sizes[factor]}
    if any(factor in theirs.rule.whole or depends_on_place(theirs.op, factor) for factor in permuted):
        return None
    agree = all(_lies_at(factors, indices, strided) for factors, indices in dims)
    return strided if is_plain and agree else None


def _stand_in(
    theirs: ReferenceOp, step: Step, taken: Sequence[list[IndexMap] | None], is_last: bool
) -> tuple[Place, ...]:
    """Boxes in place of strides, at one end of each dimension. An op that depends on the place fits only one end."""

    def span(indices: IndexMap, length: int) -> Span:
        start = indices.offset if indices.is_contiguous else (length - indices.size) * is_last
        return start, start + indices.size

    return tuple(
        (None,) * len(ref.type.shape) if each is None else tuple(map(span, each, ref.type.shape))
        for each, ref in zip(taken, theirs.operands)
    )


def _with_strides(
    theirs: ReferenceOp, placing: Placing, strided: dict[int, IndexMap], step: Step, result_dims: Sequence[Dims]
) -> Placing | None:
    def flatten(dims: Sequence[tuple[int, ...]], spans: Sequence[Span | None], shape: Shape, local: Shape) -> IndexMap:
        offset, steps = 0, list[tuple[int, int]]()
        for factors, span, unit, size in zip(dims, spans, strides_of(shape), local):
            own = IndexMap(span[0], ((size, 1),)) if span else IndexMap(0, ((size, 0),))
            own = strided.get(factors[0], own) if factors else own
            offset, steps = offset + own.offset * unit, steps + [(count, stride * unit) for count, stride in own.dims]
        return IndexMap.of(offset, steps)

    def spread(own: Placing, over: frozenset[int]) -> Placing | None:
        (box,), reduced = own.covered, [(factor,) for factor in sorted(over)]
        covered = cover(flatten(reduced, box, own.extents, tuple(b - a for a, b in box)), own.extents)
        return covered and Placing(results, *covered, own.weight)

    places = zip(result_dims, placing.results, theirs.results, step.op.results)
    results = tuple(flatten(dims, place, ref.type.shape, value.shape) for dims, place, ref, value in places)  # type: ignore[arg-type]
    common = spread(placing, theirs.rule.reduced)
    each = tuple(filter(None, map(spread, placing.each, theirs.rule.reduced_in)))
    return common._replace(each=each) if common and len(each) == len(placing.each) else None
