"""Index maps: which elements of one tensor another holds, where no box can say it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from ircli.ir.boxes import Box, Shape, Span


def strides_of(shape: Shape) -> Shape:
    """Those of row-major order."""
    return tuple([prod(shape[dim + 1 :]) for dim in range(len(shape))])


class IndexMap(NamedTuple):
    """The elements `offset + i0 * stride0 + i1 * stride1 + ...` of a flattened tensor. The last `i` runs fastest.

    `dims` has a size and a stride for each `i`. The holder's own shape is no part of the map, so a reshape leaves it
    as it is. In a class of ranks, `offset` may be a symbol.
    """

    offset: int
    dims: tuple[tuple[int, int], ...]

    @staticmethod
    def of(offset: int, dims: Iterable[tuple[int, int]]) -> IndexMap:
        """With as few `dims` as can be, so that equal maps are equal tuples."""
        merged: list[tuple[int, int]] = []
        for size, stride in dims:
            if size == 0:
                return IndexMap(0, ((0, 1),))
            if size > 1:
                outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
                merged.append((outer * size, stride))
        return IndexMap(offset, tuple(merged))

    @staticmethod
    def of_box(shape: Shape, box: Box) -> IndexMap:
        strides = strides_of(shape)
        offset = sum(start * stride for (start, _), stride in zip(box, strides))
        return IndexMap.of(offset, [(stop - start, stride) for (start, stop), stride in zip(box, strides)])

    @property
    def size(self) -> int:
        return prod(size for size, _ in self.dims)

    def fits(self, shape: Shape) -> bool:
        """Whether it names elements of such a tensor, and each only once: every stride passes all smaller ones."""
        reach = 0
        for stride, size in sorted((stride, size) for size, stride in self.dims if size > 1):
            if stride <= reach:
                return False
            reach += (size - 1) * stride
        return not self.size or 0 <= self.offset < prod(shape) - reach

    def runs(self) -> Iterator[Span]:
        """The ranges of the flattened tensor that it covers."""
        length = next((size for size, stride in self.dims if stride == 1), 1)
        steps = [range(0, size * stride, stride) for size, stride in self.dims if stride != 1]
        for corner in product(*steps) if length else ():
            start = self.offset + sum(corner)
            yield start, start + length

    def to_slices(self, shape: Shape) -> tuple[range, ...] | None:
        """The slice of each dimension that takes the same elements in the same order, if there are such."""
        slices, rest = [], list(self.dims)
        for length, unit in reversed(list(zip(shape, strides_of(shape)))):
            start, count, step = self.offset // unit % length, 1, 1
            if rest and rest[-1][1] < length * unit:
                size, stride = rest.pop()
                if stride < unit or stride % unit:
                    return None
                count, step = size, stride // unit
                if start + (size - 1) * step >= length:  # it goes on in the next dimension
                    count = length // step
                    if length % step or start >= step or size % count:
                        return None
                    rest.append((size // count, length * unit))
            slices.append(range(start, start + (count - 1) * step + 1, step))
        return None if rest else tuple(reversed(slices))

    def __str__(self) -> str:
        return f"from {self.offset}" + "".join(f", {size} by {stride}" for size, stride in self.dims)


def find_gap(wanted: Iterable[Span], held: Iterable[Span]) -> Span | None:
    """The start of the first wanted range that the held ones leave uncovered."""
    ahead, reach = sorted(held, reverse=True), 0
    for start, stop in sorted(wanted):
        reach = max(reach, start)
        while ahead and ahead[-1][0] <= reach:
            reach = max(reach, ahead.pop()[1])
        if reach < stop:
            return reach, min(stop, ahead[-1][0]) if ahead else stop
    return None
