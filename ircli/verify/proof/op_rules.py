"""Derives the facts about an op's results from those about its operands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod

from ircli.ir import Literal, Op, Value, dtypes, rule_of, trace
from ircli.ir.boxes import Span, full_box, with_span
from ircli.ops import elementwise
from ircli.ops.shape import concat, slice_, split, split_bounds
from ircli.verify.proof.factor_match import Placing, Side, placings
from ircli.verify.proof.facts import (
    NEUTRAL,
    Flaw,
    Known,
    Step,
    constant_tensor,
    cut,
    joined_along,
    literal_tensor,
    reduced,
    scaled,
)
from ircli.verify.proof.halo import add_stitched
from ircli.verify.proof.partial_sums import Scale, Share, Terms, is_linear, terms, times
from ircli.verify.proof.reference import CONSTANTS, ONE, Meaning, Recipe, element_type, is_constant, scaling
from ircli.verify.proof.traps import may_stop, runs_too
from ircli.verify.symmetry.affine import NotUniform, names_in

_ACCUMULATES = {elementwise.add: "sum", elementwise.maximum: "max", elementwise.minimum: "min"}


def derive(meaning: Meaning, step: Step, hazards: list[Step]) -> list[Known]:
    """An op may be one of the whole program's, on shards; and it may be the rank's own scaling, cutting or summing.

    A step that may stop its rank where the whole program goes on is added to `hazards`.
    """
    op, operands = step.op, step.operands
    results = [Known.about(value, operands) for value in op.results]
    if all(result.empty for result in results) and not _may_stop_here(step):
        return results
    own = _own_work(meaning, op, operands) if results else []
    for result, known in zip(results, own):
        result.facts = {node: list(facts) for node, facts in known.facts.items()}
        result.tiles, result.neutral = known.tiles, known.neutral
        result.unsure |= known.unsure
    recipes = list(_candidates(meaning, op, operands))
    matched = [recipe for recipe in recipes if _match(recipe, step, results)]
    if not matched and op.kind.expansion and not op.kind.selects:
        return _through_decomposition(meaning, step, hazards)
    if op.kind is concat:
        add_stitched(meaning, results[0], operands, op.attrs["axis"])
    if _may_stop_here(step) and not any(runs_too(recipe.guards, step.guards) for recipe in matched):
        hazards.append(step)
    if not any(result.facts or result.tiles or result.neutral for result in results):
        for recipe in recipes:
            if _match(recipe, step, results, forgiving=True):
                break
    for result in results:
        result.lost = None if result.facts else result.lost or step
    return results


def _may_stop_here(step: Step) -> bool:
    """Indices come last, and where there are none, none is out of range."""
    return may_stop(step.op) and not any(known.empty for known in step.operands[-1:])


def read(scope: Mapping[Value, Known], values: Iterable[Value], reader: Op | None = None) -> list[Known]:
    return [literal_tensor(value, reader) if isinstance(value, Literal) else scope[value] for value in values]


def _through_decomposition(meaning: Meaning, step: Step, hazards: list[Step]) -> list[Known]:
    inside = trace(step.op.kind, tuple([value.type.bare for value in step.op.operands]), step.op.attrs)
    scope = dict(zip(inside.args, step.operands))
    for op in inside.ops:
        part = Step(step.rank, op, read(scope, op.operands, op), step.within or step, step.guards)
        scope.update(zip(op.results, derive(meaning, part, hazards)))
    return read(scope, inside.yields)


def _own_work(meaning: Meaning, op: Op, operands: Sequence[Known]) -> list[Known]:
    """What holds of the results whatever the whole program is."""
    kind, attrs, type_ = op.kind, op.attrs, element_type(op.results[0])
    if is_constant(op):
        return [constant_tensor(type_, attrs["value"])]
    if factor := scaling(op, [known.number for known in operands]):
        index, scale = factor
        # A factor beyond the dtype's range overflows or underflows on ordinary numbers.
        is_safe = scale == 1 or scale in meaning.factors or dtypes.in_normal_range(scale, type_.dtype)
        return [scaled(operands[index], scale)] if is_safe else []
    if kind is split or (kind is slice_ and attrs["step"] == 1):
        axis, box = attrs["axis"], full_box(operands[0].type.shape)
        size = box[axis][1]
        spans = split_bounds(size, attrs["sections"]) if kind is split else [_sliced(op, size)]
        return [cut(operands[0], with_span(box, axis, span)) for span in spans]
    if kind is concat:
        return [joined_along(type_, operands, attrs["axis"])]
    if kind in _ACCUMULATES and type_.dtype != "bool" and all(known.type is type_ for known in operands):
        return [reduced(operands, _ACCUMULATES[kind])]
    return _of_nothing(op, operands)


def _sliced(op: Op, size: int) -> Span:
    """What a slice takes of a dimension. Bounds that are symbols must lie inside it for all coordinates."""
    start, stop = bounds = op.attrs["start"], op.attrs["stop"]
    if not names_in(bounds):
        taken = range(size)[start:stop]
        return taken.start, taken.start + len(taken)
    if None in bounds or start < 0 or stop > size or stop - start != op.results[0].shape[op.attrs["axis"]]:
        raise NotUniform
    return bounds


def _of_nothing(op: Op, operands: Sequence[Known]) -> list[Known]:
    """A reduction over no elements is neutral, and a linear op on zeros gives zeros."""
    if (op.kind.expansion and not op.kind.selects) or not any(known.empty or known.number == 0 for known in operands):
        return []
    rule = rule_of(op)
    if any(rule.sizes[factor] == 0 for factor in rule.reduced):
        results = [Known(element_type(value)) for value in op.results]
        if rule.reduction in ("sum", "prod"):
            results = [constant_tensor(result.type, NEUTRAL[rule.reduction]) for result in results]
        for result in results:
            result.neutral = rule.reduction
        return results
    zero = [known.empty or known.number == 0 for known in operands]
    not_finite = any(node in known.facts for known in operands for node in CONSTANTS - {ONE})
    by_zero = op.kind is elementwise.divide and zero[1]
    if not not_finite and not by_zero and any(all(zero[index] for index in group) for group in rule.linear):
        return [constant_tensor(element_type(value), 0) for value in op.results]
    return []


def _candidates(meaning: Meaning, op: Op, operands: Sequence[Known]) -> Iterable[Recipe]:
    """The whole program's ops of this kind that read the operand which the fewest do. Zeros fit any addend."""
    telling = [(i, known) for i, known in enumerate(operands) if not known.empty]
    telling = [(i, known) for i, known in telling if known.number != 0] or telling
    if not telling:
        return meaning.readers.get((op.kind, 0, None), ())
    lists = ([meaning.readers.get((op.kind, i, node), ()) for node in known.facts] for i, known in telling)
    return (recipe for listed in min(lists, key=lambda lists: sum(map(len, lists))) for recipe in listed)


def _match(recipe: Recipe, step: Step, results: Sequence[Known], forgiving: bool = False) -> bool:
    """Adds the facts that follow if the step is the recipe on shards.

    When `forgiving`, operands at a wrong share are taken to be right, and the results remember that flaw.
    """
    op, operands = step.op, step.operands
    if len(operands) != len(recipe.operands) or len(results) != len(recipe.results):
        return False
    choices = [known.of(ref) for known, ref in zip(operands, recipe.operands)]
    if not all(choices) or any(known.type.dtype != ref.type.dtype for known, ref in zip(results, recipe.results)):
        return False
    whole_side = Side(recipe.op.attrs, tuple([ref.type.shape for ref in (*recipe.operands, *recipe.results)]))
    local_side = Side(op.attrs, tuple([known.type.shape for known in (*operands, *results)]))
    matched = False
    for facts in product(*choices):
        shares = [share for _, share in facts]
        if forgiving and (0 in shares or all(share == 1 for share in shares)):
            continue
        for placing in placings(op.kind, recipe.rule, whole_side, local_side, tuple([place for place, _ in facts])):
            share = _result_share(recipe, operands, [1] * len(shares) if forgiving else shares, placing)
            if share is None:
                continue
            matched = True
            if isinstance(share, Terms):
                recipe.covered[step.rank] = placing.covered
                if placing.covered != full_box(placing.extents):
                    recipe.taken_in[step.rank] = step.shown
            for result, ref, place in zip(results, recipe.results, placing.results):
                result.add(ref.node, place, times(share, ref.scale))
                if forgiving:
                    index = max(range(len(shares)), key=lambda i: (isinstance(shares[i], Terms), shares[i] != 1))
                    result.flaw = result.flaw or Flaw(step, index, shares[index], recipe.number)
    return matched


def _result_share(recipe: Recipe, operands: Sequence[Known], shares: Sequence[Share], placing: Placing) -> Share | None:
    """The op's linearity says how the operands' shares pass through it; the range that it covers does the rest."""
    rule = recipe.rule
    off = [index for index, share in enumerate(shares) if share != 1]
    covers_all = placing.covered == full_box(placing.extents)
    if rule.reduction != "sum":
        if off or not placing.weight:
            return None
        count = placing.weight if rule.reduction == "prod" else 1
        return terms((recipe, ()), rule.reduction, placing.extents, [(placing.covered, (count,))])
    if not off and covers_all:
        return placing.weight
    if not all(is_linear(shares[index]) for index in off):
        return None
    if (passage := _passage(recipe, shares, off)) is None:
        return None
    group, scale = passage[0], passage[1] * placing.weight
    parts = tuple(shares[index] for index in group) or (1,)
    if len(operands) == 1 and not placing.extents:  # the one way through the op needs no record
        return times(parts[0], scale)
    return times(terms((recipe, group), "sum", placing.extents, [(placing.covered, parts)]), scale)


def _passage(recipe: Recipe, shares: Sequence[Share], off: Sequence[int]) -> tuple[tuple[int, ...], Scale] | None:
    """The operands whose shares pass through the op as addends, and the factor that the other shares make.

    `off` are the operands whose share is not 1. None says that the op is not linear in those.
    """
    linear = recipe.rule.linear
    if all((index,) in linear for index in off):  # a product: numbers come out in front, and one factor may be terms
        group = tuple(index for index in off if isinstance(shares[index], Terms))
        numbers = [share for index in off if not isinstance(share := shares[index], Terms)]
        return (group, prod(numbers)) if len(group) <= 1 else None
    group = next((group for group in linear if set(off) <= set(group)), ())
    counted = tuple(index for index in group if recipe.operands[index].scale and recipe.operands[index].type.size)
    return (counted, 1) if group else None
