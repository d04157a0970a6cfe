"""Algebra of sums, constants, scales and maxima."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from math import prod
from typing import TYPE_CHECKING

from ircli.ir import dtypes
from ircli.ops import elementwise as ops
from ircli.ops.reduction import sum_
from ircli.verify.proof.canonical.equalities import fold_constants
from ircli.verify.proof.facts import AbstractValue, Step, constant_tensor, scale_tensor
from ircli.verify.proof.lemmas.own_work import list_addends
from ircli.verify.proof.lemmas.table import Results, blank_results, lemma
from ircli.verify.proof.partial_sums import Partial, Share
from ircli.verify.proof.reductions import reduce_tensors
from ircli.verify.proof.reference import Node, Ref, ReferenceOp

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver

_DEEPEST_SUM = 4  # so many additions may lie between an addend and its sum

# The operands with which an op never falls.
_RISING = {
    **dict.fromkeys((ops.add, ops.maximum, ops.minimum), (0, 1)),
    **dict.fromkeys((ops.subtract, ops.greater, ops.greater_equal, ops.exp, ops.tanh, ops.sigmoid, ops.erf), (0,)),
    **dict.fromkeys((ops.less, ops.less_equal), (1,)),
}


@lemma("folding", when=lambda kind: kind.is_pointwise)
def _(step: Step, deriver: Deriver) -> Results:
    """A pointwise op on constants is the constant that its fold rule gives, on either side."""
    results = blank_results(step)
    if folded := fold_constants(step.op, [known.number for known in step.operands]):
        results[0].add(folded[0], (), folded[1])
    return results


@lemma("sum in any order", ops.add, ops.subtract)
def _(step: Step, deriver: Deriver) -> Results:
    """Addition commutes and associates, on one rank and over ranks, so a sum is known by its addends.

    Like addends are added up first. So a term may be added on one rank alone, before the others are reduced.
    """
    (result,) = blank_results(step)
    result.addends = list_addends(step)
    deriver.equalities.complete(result)
    return [result]


@lemma("term of an addend", ops.add)
def _(step: Step, deriver: Deriver) -> Results:
    """A term of an addend, plus zero, is a term of the sum. So terms may be added in any order, and stay partial."""
    (result,), terms = blank_results(step), step.operands
    if result.type.dtype == "bool" or any(x.type is not result.type or x.number is not None for x in terms):
        return None
    if not any(isinstance(share, Partial) for x in terms for facts in x.facts.values() for _, share in facts):
        return None
    zero = constant_tensor(result.type, 0)

    def add_zero(term: AbstractValue) -> AbstractValue:
        (term,) = deriver.derive(step._replace(operands=[zero, term]))
        return deriver.derive(step._replace(operands=[term, zero]))[0]

    for _ in range(_DEEPEST_SUM):
        first, second = terms = list(map(add_zero, terms))
        if not first.facts.keys().isdisjoint(second.facts):
            return [reduce_tensors(terms, "sum")]
    return None


@lemma("scaled divisor", ops.divide)
def _(step: Step, deriver: Deriver) -> Results:
    """x / (c y) is (x / y) / c."""
    return divide_scaled(step, deriver, lambda share: share)


def divide_scaled(step: Step, deriver: Deriver, settle: Callable[[Share], Share]) -> Results:
    """`settle` may turn a divisor's partial share into a number. In f16 another scale may overflow."""
    (result,) = blank_results(step)
    for match in deriver.list_matches(step) if result.type.dtype != "f16" else ():
        dividend, divisor = match.shares[0], settle(match.shares[1])
        if _may_wrap(deriver, match.theirs.operands[1], match.shares[1]) and step.operands[1].number is None:
            continue
        if divisor and not isinstance(divisor, Partial) and dtypes.in_normal_range(divisor, result.type.dtype):
            deriver.add_facts(match._replace(shares=[dividend, 1]), step, own := blank_results(step))
            result.learn(scale_tensor(own[0], 1 / Fraction(divisor)))
    return [result]


@lemma("rising function", *_RISING)
def _(step: Step, deriver: Deriver) -> Results:
    """If f never falls, f(max(a, b)) is max(f(a), f(b)). So f of a partial maximum is a partial maximum of f.

    The same holds of a minimum. Integers that are added may wrap round, and do not count.
    """
    results, kind = blank_results(step), step.op.kind
    may_wrap = kind in (ops.add, ops.subtract) and not dtypes.is_float(results[0].type.dtype)
    for match in () if may_wrap else deriver.list_matches(step):
        off = [index for index, share in enumerate(match.shares) if share != 1]
        share = match.shares[off[0]] if len(off) == 1 and off[0] in _RISING[kind] else None
        if isinstance(share, Partial) and (inner := share.reduction).kind in ("max", "min"):
            outer = deriver.reference.reduction(match.theirs, (inner, off[0]), inner.kind, inner.extents)
            deriver.add_facts(match, step, results, outer.partial(share.cells, 1))
    return results


@lemma("count", ops.cast)
def _(step: Step, deriver: Deriver) -> Results:
    """A count of truth values cannot wrap round, so a cast to a float is linear in it."""
    results = blank_results(step)
    for match in deriver.list_matches(step) if dtypes.is_float(results[0].type.dtype) else ():
        (share,) = match.shares
        if isinstance(share, Partial) and is_count(share) and not _may_wrap(deriver, match.theirs.operands[0], share):
            deriver.add_facts(match, step, results, share)
    return results


def _may_wrap(deriver: Deriver, ref: Ref, share: Share) -> bool:
    """Whether a tensor at that share of a value may be off by a multiple of its dtype's range."""
    if dtypes.is_float(ref.type.dtype) or share == 1:
        return False
    if not isinstance(share, Partial) or not is_count(share):
        return True
    node, _, scale = deriver.equalities.root_of(ref)  # terms also pass through a negation, or a running sum
    return node.maker is not share.reduction.source or scale != 1


def is_count(share: Partial) -> bool:
    """Whether it is some of the terms of a sum of truth values, each once, in a dtype that holds them all."""
    source = share.reduction.source
    if not (isinstance(source, ReferenceOp) and source.op.kind is sum_ and _is_mask(source.operands[0].node)):
        return False
    fits = prod(share.reduction.extents) <= dtypes.limits(source.results[0].type.dtype)[1]
    return fits and share.scale > 0 and all(parts == (1,) for _, parts in share.cells)


def _is_mask(node: Node) -> bool:
    while (maker := node.maker) and (maker.op.kind is ops.cast or maker.op.kind.is_view) and node.dtype != "bool":
        node, scale, _ = maker.operands[0]
        if scale != 1:
            return False
    return node.dtype == "bool"
