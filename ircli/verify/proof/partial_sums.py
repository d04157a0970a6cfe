"""Shares: how much of a global value a rank holds, at each index that it holds.

A number c says "c times the value". `Terms` says "these parts of the reduction that makes it". Shares add up
as the tensors do, so a reduction over ranks is complete exactly when its members' shares total 1.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise, product
from math import prod

from ircli.ir import Box, Shape
from ircli.ir.boxes import full_box, overlap
from ircli.verify.symmetry.affine import substitute

Scale = int | Fraction
Cell = tuple[Box, tuple["Share", ...]]


class Terms:
    """Part of one reduction, which `tag` identifies. It runs over a range of shape `extents`.

    Each cell is a box of that range, with the share that it has there of each addend. For `max` and `min` the
    one number in a cell only says that it is covered, and for `prod` how often. Terms are interned.
    """

    __slots__ = ("cells", "extents", "kind", "scale", "tag")

    def __init__(self, tag: Hashable, kind: str, extents: Shape, cells: tuple[Cell, ...], scale: Scale) -> None:
        self.tag, self.kind, self.extents, self.cells, self.scale = tag, kind, extents, cells, scale


Share = Scale | Terms
_terms = lru_cache(maxsize=None)(Terms)


def forget() -> None:
    """Frees what one proof has interned."""
    _terms.cache_clear()


def exact(number: float) -> Scale:
    """A finite number as a fraction. One that is the nearest float to a simple fraction, like 1/3, is that."""
    if number == int(number):
        return int(number)
    simple = Fraction(number).limit_denominator(1 << 20)
    return simple if float(simple) == number else Fraction(number)


def is_linear(share: Share) -> bool:
    return not isinstance(share, Terms) or share.kind == "sum"


def times(share: Share, scale: Scale) -> Share | None:
    """None if a scaled term is no term of the scaled value, as for a product."""
    if scale == 1:
        return share
    if not isinstance(share, Terms):
        return share * scale
    if share.kind != "sum":
        return None
    return _terms(share.tag, "sum", share.extents, share.cells, share.scale * scale) if scale else 0


def over(share: Share, scale: Scale) -> Share | None:
    return share if scale == 1 else times(share, 1 / Fraction(scale))


def terms(tag: Hashable, kind: str, extents: Shape, cells: Sequence[Cell]) -> Share:
    """The share made of cells that do not overlap. If it is the same everywhere, it is a number."""
    covered = sum(prod(stop - start for start, stop in box) for box, _ in cells) == prod(extents)
    parts = {part for _, each in cells for part in each}
    part = parts.pop() if len(parts) == 1 else None
    if isinstance(part, Scale) and ((covered or part == 0) if kind == "sum" else (covered and part == 1)):
        return part
    return _terms(tag, kind, extents, tuple(cells), 1)


def have_a_term_in_common(first: Share, second: Share) -> bool:
    if not isinstance(first, Terms) or not isinstance(second, Terms) or first.tag != second.tag:
        return first != 0 and second != 0
    return any(
        overlap(box, other) is not None and any(map(have_a_term_in_common, parts, others))
        for (box, parts), (other, others) in product(first.cells, second.cells)
    )


def total(shares: Sequence[Share], kind: str = "sum") -> Share | None:
    """The share of the reduction of several tensors, or None if that is no share of the value."""
    return _total(tuple(shares), kind, {})


def _total(shares: tuple[Share, ...], kind: str, known: dict[tuple[Share, ...], Share | None]) -> Share | None:
    structured = [share for share in shares if isinstance(share, Terms)]
    numbers = [share for share in shares if not isinstance(share, Terms)]
    if any(share.tag != structured[0].tag or share.kind != kind for share in structured):
        return None
    if kind != "sum" and numbers:
        return 1 if kind != "prod" and set(numbers) == {1} else None
    if not structured:
        return sum(numbers)
    if len(structured) == 1 and not any(numbers):
        return structured[0]
    if shares not in known:
        known[shares] = _overlay(structured, sum(numbers), known)
    return known[shares]


def _overlay(shares: Sequence[Terms], rest: Scale, known: dict[tuple[Share, ...], Share | None]) -> Share | None:
    """Cuts the range along every edge of every cell, and totals what lies on each shard."""
    first = shares[0]
    cells = [(box, [times(part, share.scale) for part in parts]) for share in shares for box, parts in share.cells]
    if rest:
        cells.append((full_box(first.extents), [rest] * len(cells[0][1])))
    edges = [sorted({edge for box, _ in cells for edge in box[dim]}) for dim in range(len(first.extents))]
    places = [{edge: place for place, edge in enumerate(along)} for along in edges]
    piles: dict[Box, list[list[Share | None]]] = {}
    for box, parts in cells:
        spans = (along[place[start] : place[stop] + 1] for along, place, (start, stop) in zip(edges, places, box))
        for shard in product(*map(pairwise, spans)):
            piles.setdefault(shard, []).append(parts)
    summed = []
    for shard, pile in sorted(piles.items()):
        totals = []
        for column in zip(*pile, strict=True):
            addends = tuple([part for part in column if part is not None])
            added = 1 if first.kind in ("max", "min") else _total(addends, "sum", known)
            if added is None or len(addends) < len(column):
                return None
            totals.append(added)
        summed.append((shard, tuple(totals)))
    return terms(first.tag, first.kind, first.extents, _merged(summed))


def _merged(cells: Sequence[Cell]) -> list[Cell]:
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


def share_at(share: Share, where: Mapping[str, int], known: dict[Terms, Share]) -> Share:
    """The share of that member of a class whose coordinates are `where`."""
    if not isinstance(share, Terms):
        return share
    if share not in known:
        cells = [
            (substitute(box, where), tuple([share_at(p, where, known) for p in parts])) for box, parts in share.cells
        ]
        known[share] = _terms(share.tag, share.kind, share.extents, tuple(cells), share.scale)
    return known[share]
