"""The online softmax: blocks of a row are shifted by their own maxima, and rescaled as larger ones are met.

A `Rescaled` tensor has two kinds of factor, each a fact about a softmax's rows. A partial maximum l stands for
exp(M - l), where M is the whole maximum. A share of the total stands for itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import TYPE_CHECKING

from ircli.ir import Box, IndexMap, TensorType, dtypes, rule_of
from ircli.ir.boxes import overlap, volume
from ircli.ops import elementwise as ops
from ircli.ops.contraction import einsum, matmul
from ircli.ops.reduction import sum_
from ircli.verify.proof.canonical.equalities import Equalities, holds
from ircli.verify.proof.canonical.loop_nests import cover, nest_of_op
from ircli.verify.proof.canonical.softmaxes import Softmax, find_softmaxes
from ircli.verify.proof.facts import AbstractValue, Mapped, Power, Rescaled, Step, constant_tensor, scale_tensor
from ircli.verify.proof.lemmas.table import Results, blank_results, lemma
from ircli.verify.proof.partial_sums import Partial, Scale, Share
from ircli.verify.proof.reference import ONE, Node, constant, element_type
from ircli.verify.proof.views import broadcast_tensor

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver

_MINUS_INFINITY = constant(-inf, "f32")[0]


@lemma("start of a running value", ops.add, ops.maximum)
def _(step: Step, deriver: Deriver) -> Results:
    """0 + x is x, and so is the maximum of -inf and x."""
    type_ = element_type(step.op.results[0])
    for start, other in (step.operands, step.operands[::-1]):
        is_neutral = start.number == 0 if step.op.kind is ops.add else _MINUS_INFINITY in start.facts
        if is_neutral and other.type.dtype == type_.dtype:
            return [broadcast_tensor(other, type_.shape)]
    return None


@lemma("online softmax", ops.subtract, ops.exp, ops.multiply, ops.divide, ops.cast, sum_, einsum, matmul)
def _(step: Step, deriver: Deriver) -> Results:
    """With M the maximum of a row and l that of a block, exp(x - l) is exp(x - M) times exp(M - l).

    That factor is the same all along the row, so it passes through sums and products, and exp(l - m) exchanges it for
    that of a larger maximum m. Likewise exp(x - M) is the softmax times the row's total, so the division may come after
    the product with v. Terms add up if their factors are equal, and a value counts once all factors have cancelled.

    No exponent may be positive, and a divisor must be a total that is at least 1, so floats stay in range. Scores that
    the program may mask with -inf do not count: a block of nothing else gives NaN. Inputs are taken to be finite.
    """
    (result,), kind = blank_results(step), step.op.kind
    if not dtypes.is_float(result.type.dtype) or not find_softmaxes(deriver.equalities):
        return None
    if kind is ops.subtract:
        result.rescaled = _shift_scores(step, deriver) or _shift_maximum(step, deriver.equalities)
    elif kind is ops.exp:
        if (exponent := step.operands[0].rescaled) and exponent.is_logarithm:
            result.set_rescaled(exponent.base, exponent.factors.items())
    elif found := _apply_row_factor(step, deriver.equalities) or _pass_factors(step, deriver):
        result.set_rescaled(*found)
        if result.rescaled and (weights := _as_weights(deriver.equalities, result.rescaled.base)):
            other = AbstractValue(result.type)
            other.set_rescaled(weights[0], [*weights[1], *result.rescaled.factors.items()])
            return [other if other.is_known else result]
    return [result]


def _shift_scores(step: Step, deriver: Deriver) -> Rescaled | None:
    """x - l, where the partial maximum l has taken in every score of x."""
    softmaxes = find_softmaxes(deriver.equalities)
    for match in deriver.list_matches(step):
        shifted = match.theirs.results[0].node
        if not (softmax := softmaxes.get(shifted)) or shifted is not softmax.shifted or not softmax.is_finite:
            continue
        own, share = match.shares
        if own != 1 or not isinstance(share, Partial) or not _is_plain(share, softmax.maximum):
            continue
        deriver.add_facts(match._replace(shares=[1, 1]), step, whole := blank_results(step))
        for _, elements, _ in whole[0].list_maps():
            rows, columns = elements.through(softmax.rows), elements.through(softmax.columns)
            if rows is None or columns is None:
                continue
            taken = cover(IndexMap.of(columns.offset, [dim for dim in columns.dims if dim[1]]), softmax.extents)
            if taken and taken[0] == share.reduction.extents and _lie_within(taken[1], share):
                base = _tensor_of(whole[0].type, [(softmax.exponentials, elements, 1)])
                return Rescaled(base, {(softmax.maximum, rows, share): 1}, is_logarithm=True)
    return None


def _shift_maximum(step: Step, equalities: Equalities) -> Rescaled | None:
    """l - m, where the maximum m has taken in all that l has. A running maximum may start at -inf."""
    type_ = element_type(step.op.results[0])
    old, new = (broadcast_tensor(known, type_.shape) for known in step.operands)
    for softmax, (node, rows, share) in _list_softmax_facts(equalities, new):
        if node is not softmax.maximum or not softmax.is_finite or not _is_plain(share, node):
            continue
        if _MINUS_INFINITY in old.facts:
            return Rescaled(constant_tensor(type_, 0), {}, is_logarithm=True)
        for other, its_rows, smaller in equalities.list_rooted(old):
            if (other, its_rows) == (node, rows) and _is_plain(smaller, node) and _is_part(smaller, share):
                powers = {(node, rows, smaller): -1} | ({} if share == 1 else {(node, rows, share): 1})
                return Rescaled(constant_tensor(type_, 1), {} if smaller == share else powers, is_logarithm=True)
    return None


def _apply_row_factor(step: Step, equalities: Equalities) -> tuple[AbstractValue, list[Power]] | None:
    """A product with a tensor that is all factors, or a quotient by a total."""
    kind, type_ = step.op.kind, element_type(step.op.results[0])
    if kind not in (ops.multiply, ops.divide):
        return None
    operands = [_split_factors(broadcast_tensor(known, type_.shape)) for known in step.operands]
    # A total stays the base where it can, since only bases are added up.
    if kind is ops.multiply:
        operands.sort(key=lambda x: (x.base.number is not None, _find_total(equalities, x.base) is not None))
    first, second = operands
    scale: Scale | None = second.base.number if kind is ops.multiply and second.factors else None
    powers = list(second.factors.items())
    if scale is None:
        total = _find_total(equalities, second.base)
        if total is None or (kind is ops.divide and not _is_at_least_one(*total, powers)):
            return None
        scale, sign = 1, -1 if kind is ops.divide else 1
        powers = [(factor, sign * power) for factor, power in (*powers, (total[1], 1))]
    base = _tensor_of(type_, first.base.list_maps() if dtypes.is_float(first.base.type.dtype) else ())
    base.add(ONE, (), first.base.number)
    return scale_tensor(base, scale), [*first.factors.items(), *powers]


def _pass_factors(step: Step, deriver: Deriver) -> tuple[AbstractValue, list[Power]] | None:
    """An op that is linear in an operand passes on its factors, if they are the same along all that it reduces."""
    op, type_ = step.op, element_type(step.op.results[0])
    if op.kind is ops.divide or type_.dtype == "f16":  # a sum that is not yet divided may overflow an f16
        return None
    shapes = [*(known.type.shape for known in step.operands), type_.shape]
    for index, known in enumerate(step.operands):
        base, factors, _ = _split_factors(known)
        found = (base, list(factors.items())) if factors else _as_weights(deriver.equalities, known)
        if found is None or (base.number is not None and not holds(type_.dtype, base.type.dtype)):
            continue
        moved: list[Power] = []
        for (node, rows, share), power in found[1]:
            nest = nest_of_op(rule_of(op), shapes, [rows if i == index else None for i in range(len(step.operands))])
            if nest is None or any(loop.reduces and loop.strides[0] for loop in nest.loops):
                return None
            kept = [(loop.size, loop.strides[0]) for loop in nest.loops if not loop.reduces]
            moved.append(((node, IndexMap.of(rows.offset, kept), share), power))
        (inner,) = deriver.derive(
            step._replace(operands=[*step.operands[:index], found[0], *step.operands[index + 1 :]])
        )
        base, factors, _ = _split_factors(inner)
        return None if inner.flaw else (base, [*moved, *factors.items()])
    return None


def _as_weights(equalities: Equalities, known: AbstractValue) -> tuple[AbstractValue, list[Power]] | None:
    """The exponentials are the weights times the total."""
    for softmax, (node, elements, share) in _list_softmax_facts(equalities, known):
        rows = elements.through(softmax.rows) if node is softmax.exponentials else None
        if rows is not None and softmax.weights and not isinstance(share, Partial):
            return _tensor_of(known.type, [(softmax.weights, elements, share)]), [((softmax.total, rows, 1), 1)]
    return None


def _find_total(equalities: Equalities, known: AbstractValue) -> tuple[Softmax, Mapped] | None:
    facts = _list_softmax_facts(equalities, known)
    return next(((each, fact) for each, fact in facts if fact[0] is each.total and _is_plain(fact[2], fact[0])), None)


def _is_at_least_one(softmax: Softmax, total: Mapped, powers: Sequence[Power]) -> bool:
    """A total is, if one of its terms is that of the very score by which it is shifted."""
    if len(powers) != 1:
        return not powers and total[2] == 1
    (((node, rows, share), power),) = powers
    return (node, rows, power) == (softmax.maximum, total[1], 1) and _is_part(share, total[2])


def _split_factors(known: AbstractValue) -> Rescaled:
    return known.rescaled if known.rescaled and not known.rescaled.is_logarithm else Rescaled(known, {})


def _list_softmax_facts(equalities: Equalities, known: AbstractValue) -> Iterator[tuple[Softmax, Mapped]]:
    softmaxes = find_softmaxes(equalities)
    return ((softmaxes[fact[0]], fact) for fact in equalities.list_rooted(known) if fact[0] in softmaxes)


def _tensor_of(type_: TensorType, maps: Iterable[Mapped]) -> AbstractValue:
    known = AbstractValue(type_)
    for mapped in maps:
        known.add_map(*mapped)
    return known


def _is_plain(share: Share, node: Node) -> bool:
    """Whether it is the node's own reduction over some columns, each once. Such a share says what the value is."""
    if not isinstance(share, Partial):
        return share == 1
    return share.reduction.source is node.maker and share.scale == 1 and all(parts == (1,) for _, parts in share.cells)


def _is_part(inner: Share, outer: Share) -> bool:
    """Whether one plain share has no column that another lacks."""
    if not isinstance(outer, Partial):
        return True
    if not isinstance(inner, Partial) or inner.reduction.extents != outer.reduction.extents:
        return False
    return _lie_within([box for box, _ in inner.cells], outer)


def _lie_within(boxes: Iterable[Box], share: Partial) -> bool:
    def count_shared(box: Box) -> int:
        return sum(volume(both) for cell, _ in share.cells if (both := overlap(box, cell)) is not None)

    return all(count_shared(box) == volume(box) for box in boxes)
