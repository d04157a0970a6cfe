"""Derives the facts about an op's results from those about its operands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import prod
from string import ascii_letters
from typing import NamedTuple

from ircli.ir import Attrs, Box, Literal, Op, Value, dtypes, rule_of, trace
from ircli.ir.boxes import Span, full_box, with_span
from ircli.ops import elementwise
from ircli.ops.contraction import einsum, subscripts
from ircli.ops.shape import concat, slice_, split, split_bounds
from ircli.verify.proof.factor_match import Placing, Side, placings
from ircli.verify.proof.facts import (
    AbstractValue,
    Flaw,
    Step,
    concat_tensors,
    constant_tensor,
    literal_tensor,
    scale_tensor,
    slice_tensor,
)
from ircli.verify.proof.halo import add_halo_facts
from ircli.verify.proof.partial_sums import Partial, Scale, Share, is_linear, multiply_share
from ircli.verify.proof.reductions import NEUTRAL, reduce_tensors
from ircli.verify.proof.reference import CONSTANTS, ONE, Reference, ReferenceOp, element_type, is_constant, scaling
from ircli.verify.proof.traps import may_trap, runs_too
from ircli.verify.symmetry.affine import NotUniform, names_in

_ACCUMULATES = {elementwise.add: "sum", elementwise.maximum: "max", elementwise.minimum: "min"}


class Coverage(NamedTuple):
    """For messages: the box of a reduced range that a rank took, and the op in which it took less than all."""

    boxes: dict[tuple[ReferenceOp, int], Box]
    ops: dict[tuple[ReferenceOp, int], Op]


class Deriver:
    """`traps` are the steps that may stop their rank where the whole program goes on."""

    def __init__(self, reference: Reference, coverage: Coverage) -> None:
        self.reference, self.coverage = reference, coverage
        self.traps: list[Step] = []

    def derive(self, step: Step) -> list[AbstractValue]:
        """An op may be one of the whole program's, on shards; it may also be the rank's own scaling, slicing or sum."""
        op, operands = step.op, step.operands
        results = [AbstractValue.about(value, operands) for value in op.results]
        if all(result.empty for result in results) and not _may_trap_here(step):
            return results
        if results:
            for result, known in zip(results, _own_work(self.reference, op, operands)):
                result.copy_facts(known)
        candidates = list(_candidates(self.reference, op, operands))
        matched = [theirs for theirs in candidates if self._match(theirs, step, results)]
        if not matched and op.kind.expansion and not op.kind.selects:
            return self._derive_by_decomposition(step)
        if op.kind is concat:
            add_halo_facts(self.reference, results[0], operands, op.attrs["axis"])
        if _may_trap_here(step) and not any(runs_too(theirs.guards, step.guards) for theirs in matched):
            self.traps.append(step)
        self._explain_no_facts(step, results, candidates)
        return results

    def _explain_no_facts(
        self, step: Step, results: Sequence[AbstractValue], candidates: Sequence[ReferenceOp]
    ) -> None:
        if not any(result.facts or result.tiles or result.neutral for result in results):
            for theirs in candidates:
                if self._match_but_for_shares(theirs, step, results):
                    break
        for result in results:
            result.lost = None if result.facts else result.lost or step

    def _derive_by_decomposition(self, step: Step) -> list[AbstractValue]:
        if names_in(tuple(step.op.attrs.values())):  # ops are built from numbers, not from symbols
            raise NotUniform
        inside = trace(step.op.kind, tuple([value.type.bare for value in step.op.operands]), step.op.attrs)
        scope = dict(zip(inside.args, step.operands))
        for op in inside.ops:
            part = Step(step.rank, op, read(scope, op.operands, op), step.within or step, step.guards)
            scope.update(zip(op.results, self.derive(part)))
        return read(scope, inside.yields)

    def _match(self, theirs: ReferenceOp, step: Step, results: Sequence[AbstractValue]) -> bool:
        """Adds the facts that follow if the step is the reference op on shards."""
        matched = False
        for shares, placing in _readings(theirs, step, results):
            matched |= self._add_facts(theirs, step, results, shares, placing)
        return matched

    def _match_but_for_shares(self, theirs: ReferenceOp, step: Step, results: Sequence[AbstractValue]) -> bool:
        """As `_match`, but operands at a wrong share are taken to be right, and the results remember that flaw."""
        matched = False
        for shares, placing in _readings(theirs, step, results):
            if 0 in shares or all(share == 1 for share in shares):
                continue
            if self._add_facts(theirs, step, results, [1] * len(shares), placing):
                matched = True
                index = max(range(len(shares)), key=lambda i: (isinstance(shares[i], Partial), shares[i] != 1))
                for result in results:
                    result.flaw = result.flaw or Flaw(step, index, shares[index], theirs.number)
        return matched

    def _add_facts(
        self,
        theirs: ReferenceOp,
        step: Step,
        results: Sequence[AbstractValue],
        shares: Sequence[Share],
        placing: Placing,
    ) -> bool:
        share = _result_share(self.reference, theirs, shares, placing)
        if share is None:
            return False
        if isinstance(share, Partial):
            self.coverage.boxes[theirs, step.rank] = placing.covered
            if placing.covered != full_box(placing.extents):
                self.coverage.ops[theirs, step.rank] = step.shown
        for result, ref, place in zip(results, theirs.results, placing.results):
            result.add(ref.node, place, multiply_share(share, ref.scale))
        return True


def _may_trap_here(step: Step) -> bool:
    """Indices come last, and where there are none, none is out of range."""
    return may_trap(step.op) and not any(known.empty for known in step.operands[-1:])


def read(scope: Mapping[Value, AbstractValue], values: Iterable[Value], user: Op | None = None) -> list[AbstractValue]:
    return [literal_tensor(value, user) if isinstance(value, Literal) else scope[value] for value in values]


def _own_work(reference: Reference, op: Op, operands: Sequence[AbstractValue]) -> list[AbstractValue]:
    """What holds of the results whatever the whole program is."""
    kind, attrs, type_ = op.kind, op.attrs, element_type(op.results[0])
    if is_constant(op):
        return [constant_tensor(type_, attrs["value"])]
    if factor := scaling(op, [known.number for known in operands]):
        index, scale = factor
        # A factor beyond the dtype's range overflows or underflows on ordinary numbers.
        is_safe = scale == 1 or scale in reference.factors or dtypes.in_normal_range(scale, type_.dtype)
        return [scale_tensor(operands[index], scale)] if is_safe else []
    if kind is split or (kind is slice_ and attrs["step"] == 1):
        axis, box = attrs["axis"], full_box(operands[0].type.shape)
        size = box[axis][1]
        spans = split_bounds(size, attrs["sections"]) if kind is split else [_slice_span(op, size)]
        return [slice_tensor(operands[0], with_span(box, axis, span)) for span in spans]
    if kind is concat:
        return [concat_tensors(type_, operands, attrs["axis"])]
    if kind in _ACCUMULATES and type_.dtype != "bool" and all(known.type is type_ for known in operands):
        return [reduce_tensors(operands, _ACCUMULATES[kind])]
    return _from_zeros_and_empties(op, operands)


def _slice_span(op: Op, size: int) -> Span:
    """What a slice takes of a dimension. Bounds that are symbols must lie inside it for all coordinates."""
    start, stop = bounds = op.attrs["start"], op.attrs["stop"]
    if not names_in(bounds):
        taken = range(size)[start:stop]
        return taken.start, taken.start + len(taken)
    if None in bounds or start < 0 or stop > size or stop - start != op.results[0].shape[op.attrs["axis"]]:
        raise NotUniform
    return bounds


def _from_zeros_and_empties(op: Op, operands: Sequence[AbstractValue]) -> list[AbstractValue]:
    """A reduction over no elements is neutral, and a linear op on zeros gives zeros."""
    zero = [known.empty or known.number == 0 for known in operands]
    if not any(zero) or (op.kind.expansion and not op.kind.selects):
        return []
    rule = rule_of(op)
    if any(rule.sizes[factor] == 0 for factor in rule.reduced):
        return [_neutral_tensor(value, rule.reduction) for value in op.results]
    not_finite = any(node in known.facts for known in operands for node in CONSTANTS - {ONE})
    if not_finite or (op.kind is elementwise.divide and zero[1]):  # 0 * inf and 0 / 0 are no zeros
        return []
    if any(all(zero[index] for index in group) for group in rule.linear):
        return [constant_tensor(element_type(value), 0) for value in op.results]
    return []


def _neutral_tensor(value: Value, reduction: str) -> AbstractValue:
    type_ = element_type(value)
    known = constant_tensor(type_, NEUTRAL[reduction]) if reduction in ("sum", "prod") else AbstractValue(type_)
    known.neutral = reduction
    return known


def _candidates(reference: Reference, op: Op, operands: Sequence[AbstractValue]) -> Iterable[ReferenceOp]:
    """The whole program's ops of this kind that read the operand which the fewest do. Zeros fit any addend."""
    telling = [(i, known) for i, known in enumerate(operands) if not known.empty]
    telling = [(i, known) for i, known in telling if known.number != 0] or telling
    if not telling:
        return reference.users_by_kind.get((op.kind, 0, None), ())
    lists = ([reference.users_by_kind.get((op.kind, i, node), ()) for node in known.facts] for i, known in telling)
    return (theirs for listed in min(lists, key=lambda lists: sum(map(len, lists))) for theirs in listed)


def _readings(
    theirs: ReferenceOp, step: Step, results: Sequence[AbstractValue]
) -> Iterator[tuple[list[Share], Placing]]:
    """Each way in which the step is the reference op on shards, with the shares of its operands."""
    op, operands = step.op, step.operands
    if len(operands) != len(theirs.operands) or len(results) != len(theirs.results):
        return
    choices = [known.of(ref) for known, ref in zip(operands, theirs.operands)]
    if not all(choices) or any(known.type.dtype != ref.type.dtype for known, ref in zip(results, theirs.results)):
        return
    global_side = Side(
        _canonical_attrs(theirs.op), tuple([ref.type.shape for ref in (*theirs.operands, *theirs.results)])
    )
    local_side = Side(_canonical_attrs(op), tuple([known.type.shape for known in (*operands, *results)]))
    for facts in product(*choices):
        for placing in placings(op.kind, theirs.rule, global_side, local_side, tuple([place for place, _ in facts])):
            yield [share for _, share in facts], placing


def _canonical_attrs(op: Op) -> Attrs:
    """Equations that differ only in their letters, or in a `...`, are one."""
    if op.kind is not einsum:
        return op.attrs
    return _rename_letters(op.attrs["equation"], tuple([len(value.shape) for value in op.operands]))


@cache
def _rename_letters(equation: str, ndims: tuple[int, ...]) -> Attrs:
    terms, result = subscripts(equation, ndims)
    letters = dict(zip(map(ord, dict.fromkeys("".join(terms))), ascii_letters))
    return Attrs(equation=f"{','.join(terms)}->{result}".translate(letters))


def _result_share(reference: Reference, theirs: ReferenceOp, shares: Sequence[Share], placing: Placing) -> Share | None:
    """The op's linearity says how the operands' shares pass through it; the range that it covers does the rest."""
    rule = theirs.rule
    off = [index for index, share in enumerate(shares) if share != 1]
    covers_all = placing.covered == full_box(placing.extents)
    if rule.reduction != "sum":
        if off or not placing.weight:
            return None
        count = placing.weight if rule.reduction == "prod" else 1
        return reference.reduction(theirs, (), rule.reduction, placing.extents).share([(placing.covered, (count,))])
    if not off and covers_all:
        return placing.weight
    if not all(is_linear(shares[index]) for index in off):
        return None
    if (passage := _passage(theirs, shares, off)) is None:
        return None
    group, scale = passage[0], passage[1] * placing.weight
    parts = tuple(shares[index] for index in group) or (1,)
    if len(shares) == 1 and not placing.extents:  # the one way through the op needs no record
        return multiply_share(parts[0], scale)
    reduction = reference.reduction(theirs, group, "sum", placing.extents)
    return multiply_share(reduction.share([(placing.covered, parts)]), scale)


def _passage(theirs: ReferenceOp, shares: Sequence[Share], off: Sequence[int]) -> tuple[tuple[int, ...], Scale] | None:
    """The operands whose shares pass through the op as addends, and the factor that the other shares make.

    `off` are the operands whose share is not 1. None says that the op is not linear in those.
    """
    linear = theirs.rule.linear
    if all((index,) in linear for index in off):  # a product: numbers come out in front, and one factor may be terms
        group = tuple(index for index in off if isinstance(shares[index], Partial))
        numbers = [share for index in off if not isinstance(share := shares[index], Partial)]
        return (group, prod(numbers)) if len(group) <= 1 else None
    group = next((group for group in linear if set(off) <= set(group)), ())
    counted = tuple(index for index in group if theirs.operands[index].scale and theirs.operands[index].type.size)
    return (counted, 1) if group else None
