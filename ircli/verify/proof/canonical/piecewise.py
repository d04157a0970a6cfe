"""Piecewise affine functions of one integer. They are exact, whatever the range is. A set is one that is 0 or 1."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import combinations, pairwise
from typing import NamedTuple

from ircli.ir import dtypes
from ircli.ir.boxes import Span

_MOST_WRAPS = 2  # along one piece


class Piece(NamedTuple):
    start: int
    stop: int
    slope: int
    base: int

    def at(self, point: int) -> int:
        return self.base + self.slope * point

    def crossings(self, level: int) -> tuple[int, ...]:
        """The points at which it may pass from below the level to on it, or from there to above it, or back."""
        point = (level - self.base) // self.slope if self.slope else self.start - 1
        return tuple(each for each in (point, point + 1) if self.start < each < self.stop)


Piecewise = tuple[Piece, ...]  # in order, and without gaps


def identity(dtype: str) -> Piecewise:
    lowest, highest = map(int, dtypes.limits(dtype))
    return (Piece(lowest, highest + 1, 1, 0),)


def constant_like(function: Piecewise, number: int) -> Piecewise:
    return (Piece(function[0].start, function[-1].stop, 0, number),)


def piece_at(function: Piecewise, point: int) -> Piece:
    return next(piece for piece in function if point < piece.stop)


def combine(rule: Callable[..., int], *functions: Piecewise) -> Piecewise:
    """The rule must be affine wherever no operand changes its sign, and no two change their order."""
    edges = sorted({functions[0][-1].stop, *(piece.start for function in functions for piece in function)})
    pieces = []
    for start, stop in pairwise(edges):
        lines = [piece_at(function, start)._replace(start=start, stop=stop) for function in functions]
        gaps = [Piece(start, stop, a.slope - b.slope, a.base - b.base) for a, b in combinations(lines, 2)]
        cuts = {start, stop, *(point for line in (*lines, *gaps) for point in line.crossings(0))}
        for low, high in pairwise(sorted(cuts)):
            first, second = (int(rule(*(line.at(x) for line in lines))) for x in (low, min(low + 1, high - 1)))
            pieces.append(Piece(low, high, second - first, first - (second - first) * low))
    return _merge(pieces)


def _merge(pieces: Iterable[Piece]) -> Piecewise:
    merged: list[Piece] = []
    for piece in pieces:
        if merged and all(merged[-1].at(x) == piece.at(x) for x in (piece.start, piece.stop - 1)):
            piece = merged.pop()._replace(stop=piece.stop)
        merged.append(piece)
    return tuple(merged)


def wrap(function: Piecewise, dtype: str) -> Piecewise | None:
    """What an integer dtype makes of the values. None says that they wrap round too often."""
    lowest, beyond, *_ = identity(dtype)[0]
    period, pieces = beyond - lowest, []
    for piece in function:
        first, last = sorted((piece.at(x) - lowest) // period for x in (piece.start, piece.stop - 1))
        if last - first > _MOST_WRAPS:
            return None
        cuts = {x for turn in range(first, last) for x in piece.crossings(beyond + turn * period)}
        for low, high in pairwise(sorted({piece.start, piece.stop, *cuts})):
            pieces.append(Piece(low, high, piece.slope, piece.base - (piece.at(low) - lowest) // period * period))
    return _merge(pieces)


def lies_in(function: Piecewise, start: int, stop: int) -> Piecewise:
    """The set on which its values are in a range."""
    return combine(lambda x, low, high: low <= x < high, function, *(constant_like(function, x) for x in (start, stop)))


def agreement(first: Piecewise, second: Piecewise, shift: int = 0) -> Piecewise:
    """The set on which the first, plus `shift`, is the second."""
    return combine(lambda x, y: x == y, combine(lambda x: x + shift, first), second)


def intersect(first: Piecewise, second: Piecewise) -> Piecewise:
    return combine(lambda x, y: x and y, first, second)


def is_subset(part: Piecewise, whole: Piecewise) -> bool:
    return not list_spans(combine(lambda x, y: x and not y, part, whole))


def list_spans(members: Piecewise) -> list[Span]:
    return [(piece.start, piece.stop) for piece in combine(bool, members) if piece.base]


def list_places(members: Piecewise, within: Piecewise) -> list[Span]:
    """The places of a set's members among those of `within`, which are numbered from 0."""
    spans = list_spans(within)

    def place(point: int) -> int:
        return sum(min(stop, point) - start for start, stop in spans if start < point)

    return [(place(start), place(stop)) for start, stop in list_spans(intersect(members, within))]
