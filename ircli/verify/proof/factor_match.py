"""Holds a rank's op against an op of the whole program by the factor rule: which shard of it does it compute?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

from ircli.ir import Attrs, Box, IndexMap, OpDef, Rule, Shape, Site
from ircli.ir.attrs import freeze
from ircli.ir.boxes import Span, full_box
from ircli.ir.factors import Dims
from ircli.verify.proof.facts import Place
from ircli.verify.proof.partial_sums import Scale

Starts = dict[int, int]  # by factor; one that is absent may start anywhere


class Side(NamedTuple):
    """An op's attributes, and the shapes of its operands and then of its results."""

    attrs: Attrs
    shapes: tuple[Shape, ...]


class Placing(NamedTuple):
    """Where the results lie, and the boxes of the reduced range that they cover.

    Where the operands are the same all along a reduced factor, the box spans it, and `weight` has the part covered.
    Results that are not all reduced over the same factors have a placing `each`.
    """

    results: tuple[Place | IndexMap, ...]
    extents: Shape
    covered: tuple[Box, ...]
    weight: Scale
    each: tuple[Placing, ...] = ()

    @property
    def covers_all(self) -> bool:
        return self.covered == (full_box(self.extents),)


@cache
def placings(kind: OpDef, rule: Rule, reference: Side, local: Side, places: tuple[Place, ...]) -> list[Placing]:
    """Every shard of the reference op that the local one computes, if its operands lie at `places`."""
    lengths: dict[int, int] = {}
    starts: Starts = {}
    anywhere = [(None,) * len(dims) for dims in rule.results]
    tensors = zip(rule.operands + rule.results, reference.shapes, local.shapes, (*places, *anywhere), strict=True)
    for dims, shape, local_shape, place in tensors:
        if len(shape) != len(local_shape):
            return []
        for factors, size, length, span in zip(dims, shape, local_shape, place):
            spans = _factor_spans([rule.sizes[factor] for factor in factors], size, length, span)
            if spans is None:
                return []
            for factor, (start, part) in zip(factors, spans):
                if lengths.setdefault(factor, part) != part or (factor in rule.whole and part != rule.sizes[factor]):
                    return []
                if start is not None and starts.setdefault(factor, start) != start:
                    return []
    geometry = _Geometry(kind, rule, reference, lengths)
    return [
        geometry.placing(found)
        for fixed in geometry.complete_starts(starts, local)
        for found in geometry.align_starts(fixed)
    ]


def _factor_spans(
    sizes: Sequence[int], size: int, length: int, span: Span | None
) -> list[tuple[int | None, int]] | None:
    """The start and length in each factor of a dimension, or None if the span is no box of the factors."""
    start = 0 if length == size else span[0] if span else None
    if length > size or (not sizes and length != size):
        return None
    if len(sizes) <= 1:
        return [(start, length)] * len(sizes)
    if not length:
        return None
    spans: list[tuple[int | None, int]] = []
    for factor_size in reversed(sizes):
        if length % factor_size == 0 and (start or 0) % factor_size == 0:
            spans.append((0, factor_size))
            length //= factor_size
        elif (start or 0) % factor_size + length <= factor_size:
            spans.append((start and start % factor_size, length))
            length = 1
        else:
            return None
        start = start and start // factor_size
    return spans[::-1]


class _Geometry:
    def __init__(self, kind: OpDef, rule: Rule, reference: Side, lengths: dict[int, int]) -> None:
        self.kind, self.rule, self.reference, self.lengths = kind, rule, reference, lengths

    def place(self, dims: Dims, shape: Shape, starts: Starts) -> Place:
        spans: list[Span | None] = []
        for factors, size in zip(dims, shape):
            start, length = 0, prod(self.lengths[factor] for factor in factors) if factors else size
            for factor in factors:
                start = start * self.rule.sizes[factor] + starts.get(factor, 0)
            spans.append((start, start + length) if all(factor in starts for factor in factors) else None)
        return tuple(spans)

    def attrs_at(self, starts: Starts) -> Attrs:
        """The attributes with which a rank computes the shard that starts there."""
        kind, rule, (attrs, shapes) = self.kind, self.rule, self.reference
        if kind.local_rule is None:
            return attrs
        starts = dict.fromkeys(self.lengths, 0) | starts
        places = [self.place(dims, shape, starts) for dims, shape in zip(rule.operands + rule.results, shapes)]
        boxes, count = tuple(tuple(filter(None, place)) for place in places), len(rule.operands)
        site = Site(shapes[:count], boxes[:count], boxes[count:])
        return Attrs(attrs | {name: freeze(value) for name, value in kind.local_rule(site, **attrs).items()})

    def complete_starts(self, starts: Starts, local: Side) -> Iterator[Starts]:
        """`starts`, completed wherever the op depends on position: the local `offset` then tells where it is."""
        attrs, here = local.attrs, self.attrs_at(starts)
        if "shape" in attrs and self.kind.local_rule:  # one size may have been written as -1
            attrs = Attrs(attrs | {"shape": local.shapes[-1]})
        slack = {f: self.rule.sizes[f] - length for f, length in self.lengths.items() if f not in starts}
        telling = [f for f in slack if any(self.attrs_at(starts | {f: start}) != here for start in (1, slack[f]))]
        offsets = {a - b for a in _offsets(attrs) for b in _offsets(self.reference.attrs)}
        for chosen in product(
            *([start for start in sorted(offsets, key=repr) if 0 <= start <= slack[f]] for f in telling)
        ):
            fixed = starts | dict(zip(telling, chosen))
            if self.attrs_at(fixed) == attrs:
                yield fixed

    def align_starts(self, starts: Starts) -> Iterator[Starts]:
        """A result's dimension of several factors lies anywhere, or at a start. Between the two, all starts count."""
        mixed = {
            factor: range(0, self.rule.sizes[factor] - self.lengths[factor] + 1, self.lengths[factor])
            for dims in self.rule.results
            for factors in dims
            if any(factor in starts for factor in factors)
            for factor in factors
            if factor not in starts
        }
        for chosen in product(*mixed.values()):
            yield starts | dict(zip(mixed, chosen))

    def placing(self, starts: Starts) -> Placing:
        rule = self.rule
        common = self.placing_over(rule.reduced, starts)
        if all(over == rule.reduced for over in rule.reduced_in):
            return common
        return common._replace(each=tuple(self.placing_over(over, starts) for over in rule.reduced_in))

    def placing_over(self, over: frozenset[int], starts: Starts) -> Placing:
        rule, lengths = self.rule, self.lengths
        shapes = self.reference.shapes[len(rule.operands) :]
        reduced = [factor for factor in sorted(over) if rule.sizes[factor]]
        covered = tuple((starts[f], starts[f] + lengths[f]) if f in starts else (0, rule.sizes[f]) for f in reduced)
        weight = prod(Fraction(lengths[f], rule.sizes[f]) for f in reduced if f not in starts or not lengths[f])
        results = tuple(self.place(dims, shape, starts) for dims, shape in zip(rule.results, shapes))
        return Placing(results, tuple(rule.sizes[factor] for factor in reduced), (covered,), weight)


def _offsets(attrs: Attrs) -> tuple[int, ...]:
    offset = attrs.get("offset") or 0
    return (0, *offset) if isinstance(offset, tuple) else (0, offset)
