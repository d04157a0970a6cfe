"""What holds of a rank's op whatever the whole program is. These come first, and are cheap."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ircli.ir import Value, dtypes, rule_of
from ircli.ir.boxes import full_box, with_span
from ircli.ops import elementwise
from ircli.ops.creation import full
from ircli.ops.shape import concat, slice_, split, split_bounds
from ircli.verify.proof.canonical.sums import are_alike
from ircli.verify.proof.facts import AbstractValue, Step, constant_tensor, scale_tensor
from ircli.verify.proof.lemmas.table import Results, lemma
from ircli.verify.proof.reductions import NEUTRAL, reduce_tensors
from ircli.verify.proof.reference import CONSTANTS, ONE, element_type, is_constant, may_scale, scaling
from ircli.verify.proof.views import broadcast_tensor, concat_tensors, slice_span, slice_tensor

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver

_ACCUMULATES = {elementwise.add: "sum", elementwise.maximum: "max", elementwise.minimum: "min"}


@lemma("constant", full, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """A filled tensor is the number that its dtype makes of the value."""
    op = step.op
    return [constant_tensor(element_type(op.results[0]), op.attrs["value"])] if is_constant(op) else None


@lemma("scaling", when=may_scale, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """A copy, a negation, or a product or quotient with a constant changes only the scale.

    So a scale may stand anywhere among linear ops. One beyond the dtype's range would overflow, and does not count.
    """
    if (factor := scaling(step.op, [known.number for known in step.operands])) is None:
        return None
    (index, scale), type_ = factor, element_type(step.op.results[0])
    is_safe = scale == 1 or scale in deriver.reference.factors or dtypes.in_normal_range(scale, type_.dtype)
    return [scale_tensor(step.operands[index], scale) if is_safe else AbstractValue(type_)]


@lemma("choice", elementwise.where, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """Under a constant condition, such as a test of the rank's index, a `where` is the side that it chooses."""
    (condition, *sides), type_ = step.operands, element_type(step.op.results[0])
    if condition.number is None:
        return None
    chosen = sides[not condition.number]
    if chosen.number == 0:
        return [constant_tensor(type_, 0)]
    return [broadcast_tensor(chosen, type_.shape)] if chosen.type.dtype == type_.dtype else None


@lemma("slice", slice_, split, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """A range of a box is a box."""
    op, (known,) = step.op, step.operands
    if op.kind is slice_ and op.attrs["step"] != 1:
        return None
    axis, box = op.attrs["axis"], full_box(known.type.shape)
    spans = split_bounds(box[axis][1], op.attrs["sections"]) if op.kind is split else [slice_span(op)]
    return [slice_tensor(known, with_span(box, axis, span)) for span in spans]


@lemma("join", concat, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """Parts of one value that go on from each other are a larger part of it. Other parts stay tiles, as in a bucket."""
    return [concat_tensors(element_type(step.op.results[0]), step.operands, step.op.attrs["axis"])]


@lemma("accumulation", *_ACCUMULATES, elementwise.subtract, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """A sum, maximum or minimum of the same elements of one value adds up their shares, as a collective does.

    A sum that is not complete keeps its addends.
    """
    kind, (first, second), type_ = step.op.kind, step.operands, element_type(step.op.results[0])
    if kind in _ACCUMULATES and type_.dtype != "bool" and first.type is second.type is type_:
        return [reduce_tensors(step.operands, _ACCUMULATES[kind])]
    if kind in (elementwise.add, elementwise.subtract) and not first.number == second.number == 0:
        result = AbstractValue(type_)
        result.addends = list_addends(step)
        return [result]
    return None


def list_addends(step: Step) -> Callable[[], list[AbstractValue]] | None:
    """Those of a sum or a difference, each in its shape and with its sign."""
    type_, signs = element_type(step.op.results[0]), (1, -1 if step.op.kind is elementwise.subtract else 1)
    if type_.dtype == "bool" or not all(
        x.number is not None or are_alike(x.type.dtype, type_.dtype) for x in step.operands
    ):
        return None
    return lambda: [scale_tensor(broadcast_tensor(x, type_.shape), sign) for x, sign in zip(step.operands, signs)]


@lemma("zeros", when=lambda kind: kind.selects or not kind.expansion, is_first=True)
def _(step: Step, deriver: Deriver) -> Results:
    """A reduction of no elements is neutral, and a linear op on zeros gives zeros, unless it divides by one."""
    op, operands = step.op, step.operands
    zero = [known.empty or known.number == 0 for known in operands]
    if not any(zero):
        return None
    rule = rule_of(op)
    if any(rule.sizes[factor] == 0 for factor in rule.reduced):
        return [_neutral_tensor(value, rule.reduction) for value in op.results]
    not_finite = any(node in known.facts for known in operands for node in CONSTANTS - {ONE})
    if not_finite or (op.kind is elementwise.divide and zero[1]):
        return None
    if any(all(zero[index] for index in group) for group in rule.linear):
        return [constant_tensor(element_type(value), 0) for value in op.results]
    return None


def _neutral_tensor(value: Value, reduction: str) -> AbstractValue:
    type_ = element_type(value)
    known = constant_tensor(type_, NEUTRAL[reduction]) if reduction in ("sum", "prod") else AbstractValue(type_)
    known.neutral = reduction
    return known
