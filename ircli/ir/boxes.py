"""Boxes: the indices of a tensor that one rank holds, as a start and a stop per dimension."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import combinations, groupby, pairwise
from math import prod
from operator import itemgetter

Shape = tuple[int, ...]
Span = tuple[int, int]
Box = tuple[Span, ...]


def shard_span(span: Span, shards: int, index: int) -> Span:
    """Shard `index` of a span. Shards have ceil(n/k) elements; the last ones are shorter or empty."""
    start, stop = span
    length = -((start - stop) // shards)
    return min(start + index * length, stop), min(start + (index + 1) * length, stop)


@cache
def full_box(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def with_span(box: Box, axis: int, span: Span) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return prod(stop - start for start, stop in box)


def overlap(first: Box, second: Box) -> Box | None:
    """The indices in both boxes, or None if there are none."""
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second))
    return box if all(start < stop for start, stop in box) else None


def any_overlap(boxes: Iterable[Box]) -> bool:
    """Shards lie on a grid, so a dimension at a time sets them apart, and few pairs are left to compare."""
    groups = [[box for box in boxes if volume(box)]]
    for dim in range(len(groups[0][0]) if groups[0] else 0):
        spans = sorted({box[dim] for group in groups for box in group})
        if all(stop <= start for (_, stop), (start, _) in pairwise(spans)):
            span_of = itemgetter(dim)
            groups = [[*run] for group in groups for _, run in groupby(sorted(group, key=span_of), span_of)]
    return any(overlap(*pair) is not None for group in groups for pair in combinations(group, 2))


def relative_box(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple((start - base, stop - base) for (start, stop), (base, _) in zip(box, outer))


def fits(box: Box, shape: Shape) -> bool:
    return len(box) == len(shape) and all(0 <= start <= stop <= n for (start, stop), n in zip(box, shape))


def format_box(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"
