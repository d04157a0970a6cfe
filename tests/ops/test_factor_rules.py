"""Every factor rule holds against its op: pieces computed apart make up the whole."""

from itertools import combinations, product
from math import prod

import numpy as np
from ops.examples import COMPUTING, Applied, evaluate, over_examples

from ircli.ir import Site, dtypes, rule_of
from ircli.ir.boxes import cut, extent

COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
WITH_RULES = [kind for kind in COMPUTING if kind.factor_rule]


def cuts_of(rule, factor):
    """Ways to cut one factor, each as a number of pieces per factor."""
    size = rule.sizes[factor]
    if not any(factor in dim for dim in rule.compound):
        return [{factor: count} for count in {2, 3, size + 1}]
    # Within a compound dimension the cut must be exact, and all more major factors cut down to single indices.
    major, unseen = set(), [factor]
    while unseen:
        minor = unseen.pop()
        unseen += [other for dim in rule.compound if minor in dim for other in dim[: dim.index(minor)]]
        major.update(unseen)
    if major & rule.whole:
        return []
    singles = {other: rule.sizes[other] for other in major}
    return [{**singles, factor: count} for count in range(2, size + 1) if size % count == 0]


def all_cuts(rule):
    each = [cuts_of(rule, factor) for factor in range(len(rule.sizes)) if factor not in rule.whole]
    each = [cuts for cuts in each if cuts]
    pairs = [{**second[0], **first[0]} for first, second in combinations(each, 2)]
    return [counts for cuts in each for counts in cuts] + [counts for counts in pairs if contiguous(rule, counts)]


def contiguous(rule, counts):
    majors = (major for dim in rule.compound for at, minor in enumerate(dim) if minor in counts for major in dim[:at])
    return all(counts.get(major, 1) == rule.sizes[major] for major in majors)


def box_of(rule, dims, shape, spans):
    box = []
    for factors, size in zip(dims, shape, strict=True):
        start, length = 0, 1 if factors else size
        assert not factors or prod(rule.sizes[factor] for factor in factors) == size
        for factor in factors:
            low, high = spans.get(factor, (0, rule.sizes[factor]))
            start, length = start * rule.sizes[factor] + low, length * (high - low)
        box.append((start, start + length))
    return tuple(box)


def part(x, box):
    return x[(*(slice(*span) for span in box), ...)] if isinstance(x, np.ndarray) else x


def from_pieces(op, operands, counts):
    rule = rule_of(op)
    shapes = tuple(value.shape for value in op.operands)
    found = [{} for _ in op.results]
    for indices in product(*map(range, counts.values())):
        spans = {factor: cut((0, rule.sizes[factor]), counts[factor], at) for factor, at in zip(counts, indices)}
        ins = tuple(box_of(rule, dims, shape, spans) for dims, shape in zip(rule.operands, shapes))
        outs = tuple(box_of(rule, dims, value.shape, spans) for dims, value in zip(rule.results, op.results))
        local = op.kind.local_rule(Site(shapes, ins, outs), **op.attrs) if op.kind.local_rule else {}
        results = evaluate(op.kind, list(map(part, operands, ins)), {**op.attrs, **local})
        for boxes, box, result in zip(found, outs, results, strict=True):
            assert result.shape == extent(box)
            boxes[box] = COMBINE[rule.reduction](boxes[box], result) if box in boxes else result
    wholes = [np.full(value.shape, np.nan) for value in op.results]
    for tensor, boxes in zip(wholes, found):
        for box, result in boxes.items():
            part(tensor, box)[...] = result
    return wholes


@over_examples(WITH_RULES)
def test_pieces_make_the_whole(kind, example):
    operands = example.draw()
    applied = Applied(kind, operands, example.attrs)
    expected = applied.run(widen=True)
    for counts in all_cuts(rule_of(applied.op)):
        for got, whole in zip(from_pieces(applied.op, operands, counts), expected, strict=True):
            np.testing.assert_allclose(got, whole.astype(float), atol=1e-12, err_msg=f"cut as {counts}")


@over_examples(WITH_RULES)
def test_linear_groups_are_linear(kind, example):
    """A sum can be pending on tensors of numbers, but neither on a literal nor on truth values."""
    first, second = example.draw(0), example.draw(1)
    applied = Applied(kind, first, example.attrs)
    for group in rule_of(applied.op).linear:
        if not all(isinstance(first[at], np.ndarray) and first[at].dtype != bool for at in group):
            continue
        weights = (1.5, -0.25) if all(dtypes.is_float(applied.op.operands[at].dtype) for at in group) else (2, -1)
        other = [second[at] if at in group else x for at, x in enumerate(first)]
        mixed = [
            np.asarray(weights[0] * x + weights[1] * other[at]) if at in group else x for at, x in enumerate(first)
        ]
        for got, *terms in zip(*(evaluate(kind, xs, example.attrs) for xs in (mixed, first, other))):
            expected = sum(weight * term.astype(float) for weight, term in zip(weights, terms))
            np.testing.assert_allclose(got, expected, atol=1e-6, err_msg=f"operands {group}")


@over_examples(WITH_RULES)
def test_strips_make_the_results(kind, example):
    operands = example.draw()
    applied = Applied(kind, operands, example.attrs)
    seam = rule_of(applied.op).seam
    for strips, expected in zip(seam.strips, applied.run(), strict=True) if seam else ():
        parts = [
            np.full_like(expected, seam.fill).take(range(stop), seam.axis)
            if operand is None
            else operands[operand].take(range(start, stop), seam.axis)
            for operand, start, stop in strips
        ]
        np.testing.assert_array_equal(np.concatenate(parts, seam.axis), expected)
