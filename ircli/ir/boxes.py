"""Boxes: the indices of a tensor that one rank holds, as a start and a stop per dimension."""

from __future__ import annotations

from functools import cache
from math import prod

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


def relative_box(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple((start - base, stop - base) for (start, stop), (base, _) in zip(box, outer))


def fits(box: Box, shape: Shape) -> bool:
    return len(box) == len(shape) and all(0 <= start <= stop <= n for (start, stop), n in zip(box, shape))


def format_box(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"
