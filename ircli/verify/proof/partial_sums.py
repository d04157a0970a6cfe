"""Shares: how much of a global value a rank holds, at each index that it holds.

A number c says "c times the value". A `Partial` says "these terms of the reduction that makes it". Shares add up
as the tensors do, so a reduction over ranks is complete exactly when its members' shares total 1.

Partials nest once for each linear op that they flow through, so nothing here recurses on Python's stack.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise, product
from math import prod

from ircli.ir import Box, Shape
from ircli.ir.boxes import full_box, overlap, volume
from ircli.support.recursion import recurse
from ircli.verify.symmetry.affine import substitute

Scale = int | Fraction
Cell = tuple[Box, tuple["Share", ...]]


class Partial:
    """Part of a reduction, times `scale`. Equal partials are one object.

    Each cell is a box of the reduced range, with the share that it has there of each addend. For `max` and `min`
    the one number in a cell only says that it is covered, and for `prod` how often.
    """

    __slots__ = ("at_members", "cells", "reduction", "scale", "totals")

    def __init__(self, reduction: Reduction, cells: tuple[Cell, ...], scale: Scale) -> None:
        self.reduction, self.cells, self.scale = reduction, cells, scale
        # A partial lies inside those of all later layers, so what is worked out of it stays with it.
        self.at_members: dict[Hashable, Partial] = {}
        self.totals: dict[Hashable, tuple[Share | None, bool]] = {}


Share = Scale | Partial
_Totalling = Generator[tuple[Share, ...], Share | None, Share | None]


class Reduction:
    """One reduction of the reference, over a range of shape `extents`. `source` is where it arises, for messages."""

    def __init__(self, source: object, kind: str, extents: Shape, variant: object = ()) -> None:
        self.source, self.kind, self.extents, self.variant = source, kind, extents, variant
        self._partials: dict[tuple[tuple[Cell, ...], Scale], Partial] = {}
        self.sums: dict[tuple[Share, ...], Share] = {}  # which every stage of like layers needs again

    def partial(self, cells: tuple[Cell, ...], scale: Scale) -> Partial:
        return self._partials.setdefault((cells, scale), Partial(self, cells, scale))

    def is_covered_by(self, cells: Sequence[Cell]) -> bool:
        return sum(volume(box) for box, _ in cells) == prod(self.extents)

    def share(self, cells: Sequence[Cell]) -> Share:
        """The share made of cells that do not overlap. If it is the same everywhere, it is a number."""
        parts = {part for _, each in cells for part in each}
        if len(parts) == 1 and not isinstance(part := parts.pop(), Partial):
            if self.kind == "sum" and part == 0:
                return 0
            if (self.kind == "sum" or part == 1) and self.is_covered_by(cells):
                return part
        return self.partial(tuple(cells), 1)


def to_fraction(number: float) -> Scale:
    """A finite number as a fraction. One that is the nearest float to a simple fraction, like 1/3, is that.

    Any other is its shortest decimal, so that 5e-07 is half of 1e-06.
    """
    if number == int(number):
        return int(number)
    simple = Fraction(number).limit_denominator(1 << 20)
    return simple if float(simple) == number else Fraction(repr(number))


def is_linear(share: Share) -> bool:
    return not isinstance(share, Partial) or share.reduction.kind == "sum"


def multiply_share(share: Share, scale: Scale) -> Share | None:
    """None if a scaled term is no term of the scaled value, as for a product."""
    if scale == 1:
        return share
    if not isinstance(share, Partial):
        return _round_to_one(share * scale)
    if share.reduction.kind != "sum":
        return None
    return share.reduction.partial(share.cells, share.scale * scale) if scale else 0


def _round_to_one(number: Scale) -> Scale:
    """Constants that were folded into each other, as 1 / sqrt(8) is, are right only to the last digits of an f64."""
    return 1 if number.denominator >> 40 and 0 < number < 2 and abs(float(number - 1)) < 2.0**-49 else number


def divide_share(share: Share, scale: Scale) -> Share | None:
    return share if scale == 1 else multiply_share(share, 1 / Fraction(scale))


def have_a_term_in_common(first: Share, second: Share) -> bool:
    return recurse(_have_a_term_in_common, (first, second), {})


def _have_a_term_in_common(pair: tuple[Share, Share]) -> Generator[tuple[Share, Share], bool, bool]:
    first, second = pair
    if not isinstance(first, Partial) or not isinstance(second, Partial) or first.reduction is not second.reduction:
        return first != 0 and second != 0
    for (box, parts), (other, others) in product(first.cells, second.cells):
        if overlap(box, other) is not None:
            for inner in zip(parts, others):
                if (yield inner):
                    return True
    return False


def total_shares(shares: Sequence[Share], kind: str = "sum") -> Share | None:
    """The share of the reduction of several tensors, or None if that is no share of the value."""
    partials = [share for share in shares if isinstance(share, Partial)]
    if kind == "sum":
        return recurse(_sum_shares, tuple(shares), {})
    if not partials:
        return 1 if kind != "prod" and set(shares) == {1} else None
    reduction = partials[0].reduction
    if len(partials) < len(shares) or reduction.kind != kind or any(p.reduction is not reduction for p in partials):
        return None
    cells: list[Cell] = []
    for box, pile in _overlay([cell for partial in partials for cell in partial.cells]):
        count = total_shares([covered for (covered,) in pile]) if kind == "prod" else 1
        assert count is not None, "these are numbers"
        cells.append((box, (count,)))
    return reduction.share(_merge_neighbours(cells))


def _sum_shares(shares: tuple[Share, ...]) -> _Totalling:
    partials = [share for share in shares if isinstance(share, Partial)]
    rest = sum(share for share in shares if not isinstance(share, Partial))
    if not partials:
        return rest
    reduction = partials[0].reduction
    if reduction.kind != "sum" or any(partial.reduction is not reduction for partial in partials):
        return None
    if len(partials) == 1 and not rest:
        return partials[0]
    if shares in reduction.sums:
        return reduction.sums[shares]
    cells: list[Cell] = []
    for partial in partials:
        for box, parts in partial.cells:
            scaled = [share for part in parts if (share := multiply_share(part, partial.scale)) is not None]
            if len(scaled) < len(parts):
                return None
            cells.append((box, tuple(scaled)))
    if rest:
        cells.append((full_box(reduction.extents), (rest,) * len(cells[0][1])))
    summed: list[Cell] = []
    for box, pile in _overlay(cells):
        totals = []
        for addends in zip(*pile, strict=True):
            if (total := (yield addends)) is None:
                return None
            totals.append(total)
        summed.append((box, tuple(totals)))
    return reduction.sums.setdefault(shares, reduction.share(_merge_neighbours(summed)))


def _overlay(cells: Sequence[Cell]) -> list[tuple[Box, list[tuple[Share, ...]]]]:
    """Splits the range along every edge of every cell, and lists what lies on each box."""
    edges = [sorted({edge for span in spans for edge in span}) for spans in zip(*(box for box, _ in cells))]
    places = [{edge: place for place, edge in enumerate(along)} for along in edges]
    piles: dict[Box, list[tuple[Share, ...]]] = {}
    for box, parts in cells:
        spans = (along[place[start] : place[stop] + 1] for along, place, (start, stop) in zip(edges, places, box))
        for inner in product(*map(pairwise, spans)):
            piles.setdefault(inner, []).append(parts)
    return sorted(piles.items())


def _merge_neighbours(cells: Sequence[Cell]) -> list[Cell]:
    """Neighbours in the list become one cell, if they are alike and make a box together."""
    merged: list[Cell] = []
    for box, parts in cells:
        while merged and merged[-1][1] == parts:
            last = merged[-1][0]
            apart = [dim for dim, span in enumerate(box) if span != last[dim]]
            if len(apart) != 1 or last[dim := apart[0]][1] != box[dim][0]:
                break
            box = (*box[:dim], (merged.pop()[0][dim][0], box[dim][1]), *box[dim + 1 :])
        merged.append((box, parts))
    return merged


def share_at(share: Share, where: Mapping[str, int]) -> Share:
    """The share of that member of a class whose coordinates are `where`."""

    def at_member(partial: Partial) -> Generator[Partial, Partial, Partial]:
        if key in partial.at_members:
            return partial.at_members[key]
        cells: list[Cell] = []
        for box, parts in partial.cells:
            own: list[Share] = []
            for part in parts:
                own.append((yield part) if isinstance(part, Partial) else part)
            cells.append((substitute(box, where), tuple(own)))
        return partial.at_members.setdefault(key, partial.reduction.partial(tuple(cells), partial.scale))

    key = tuple(where.items())
    return recurse(at_member, share, {}) if isinstance(share, Partial) else share
