"""Seams: dimensions along which an op only lays stretches of its operands end to end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ircli.ir.boxes import Span


class Strip(NamedTuple):
    """The indices from `start` to `stop` of an operand or, without one, that many of the seam's `fill`."""

    operand: int | None
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Seam(NamedTuple):
    """Each result is its `strips`, joined along `axis`. All tensors agree in dtype, and in their other dimensions."""

    axis: int
    strips: tuple[tuple[Strip, ...], ...]
    fill: float = 0

    def length(self, result: int) -> int:
        return sum(strip.length for strip in self.strips[result])

    def within(self, result: int, span: Span) -> Iterator[tuple[int, Strip]]:
        """What makes up a span of a result, each strip with its distance from the span's start."""
        at = 0
        for operand, start, stop in self.strips[result]:
            first, last = max(at, span[0]), min(at + stop - start, span[1])
            if first < last:
                yield first - span[0], Strip(operand, start + first - at, start + last - at)
            at += stop - start
