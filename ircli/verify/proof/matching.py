"""Finds the ops of the whole program that a rank's op computes a shard of, and the share of it that comes out."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, product
from math import inf, prod
from string import ascii_letters
from typing import NamedTuple

from ircli.ir import Attrs, Op
from ircli.ir.signatures import signature_of
from ircli.ops.contraction import einsum, subscripts
from ircli.verify.proof.factor_match import Placing, Side, placings
from ircli.verify.proof.facts import AbstractValue, Place, Step
from ircli.verify.proof.partial_sums import Partial, Scale, Share, is_linear, multiply_share
from ircli.verify.proof.reference import ONE, Reference, ReferenceOp, element_type


class Match(NamedTuple):
    """A step is `theirs` on shards, if its operands' `shares` allow it. Those are in the order of that op's."""

    theirs: ReferenceOp
    shares: Sequence[Share]
    placing: Placing
    is_swapped: bool = False


def find_candidates(reference: Reference, op: Op, operands: Sequence[AbstractValue]) -> Iterable[ReferenceOp]:
    """The whole program's ops of this kind that read the operand which the fewest do. Zeros fit any addend."""
    telling = [i for i, known in enumerate(operands) if not known.empty]
    telling = [i for i in telling if ONE not in operands[i].facts or operands[i].number != 0] or telling
    users = reference.users_by_kind
    fewest: Sequence[Sequence[ReferenceOp]] = [] if telling else [users.get((op.kind, 0, None), ())]
    least = inf
    for index in telling:
        lists = [users.get((op.kind, index, node), ()) for node in operands[index].facts]
        if (count := sum(map(len, lists))) < least:
            fewest, least = lists, count
    return chain.from_iterable(fewest)


def match_boxes(theirs: ReferenceOp, step: Step, placed: dict[Hashable, list[Placing]]) -> Iterator[Match]:
    """Each way in which the step is that very op, on boxes of its operands. `placed` remembers those of like ops."""
    if len(step.operands) == len(theirs.operands):
        choices = [known.of(ref) for known, ref in zip(step.operands, theirs.operands)]
        for facts in product(*choices):
            places, shares = zip(*facts) if facts else ((), ())
            key = signature_of(theirs.op), signature_of(step.op), places, *[known.type for known in step.operands]
            if key not in placed:
                placed[key] = place_op(theirs, step, places)
            for placing in placed[key]:
                yield Match(theirs, shares, placing)


def place_op(theirs: ReferenceOp, step: Step, places: tuple[Place, ...]) -> list[Placing]:
    op, results = step.op, list(map(element_type, step.op.results))
    if [type_.dtype for type_ in results] != [ref.type.dtype for ref in theirs.results]:
        return []
    global_side = Side(_canonical_attrs(theirs.op), tuple([x.type.shape for x in (*theirs.operands, *theirs.results)]))
    shapes = (*(known.type.shape for known in step.operands), *(type_.shape for type_ in results))
    return placings(op.kind, theirs.rule, global_side, Side(_canonical_attrs(op), shapes), places)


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


def result_share(reference: Reference, theirs: ReferenceOp, shares: Sequence[Share], placing: Placing) -> Share | None:
    """The op's linearity says how the operands' shares pass through it; the range that it covers does the rest."""
    rule = theirs.rule
    off = [index for index, share in enumerate(shares) if share != 1]
    if rule.reduction != "sum":
        if off or not placing.weight:
            return None
        count = placing.weight if rule.reduction == "prod" else 1
        return reference.reduction(theirs, (), rule.reduction, placing.extents).share(
            [(box, (count,)) for box in placing.covered]
        )
    if not off and placing.covers_all:
        return placing.weight
    if not all(is_linear(shares[index]) for index in off):
        return None
    if (passage := _passage(theirs, shares, off)) is None:
        return None
    group, scale = passage[0], passage[1] * placing.weight
    parts = tuple(shares[index] for index in group) or (1,)
    if len(shares) == 1 and (
        not placing.extents or (theirs.op.kind.is_view and placing.covers_all)
    ):  # the one way through the op needs no record
        return multiply_share(parts[0], scale)
    reduction = reference.reduction(theirs, group, "sum", placing.extents)
    return multiply_share(reduction.share([(box, parts) for box in placing.covered]), scale)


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
