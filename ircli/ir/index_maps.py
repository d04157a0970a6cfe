"""Index maps: which elements of one tensor another holds, where no box can say it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from ircli.ir.boxes import Box, Shape, Span

Dims = tuple[tuple[int, int], ...]


def strides_of(shape: Shape) -> Shape:
    """Those of row-major order."""
    return tuple([prod(shape[dim + 1 :]) for dim in range(len(shape))])


def unravel(index: int, shape: Shape) -> Shape:
    """The first dimension takes what is left, so an index beyond the tensor shows."""
    place = []
    for size in shape[:0:-1]:
        place.append(index % size)
        index //= size
    return (index, *place[::-1]) if shape else ()


def split_range(span: Span, shape: Shape) -> list[Box]:
    """The boxes that make up a range of the flattened tensor, in order."""
    boxes, (start, stop), strides = [], span, strides_of(shape)
    while start < stop and shape:
        dim = next(dim for dim, unit in enumerate(strides) if start % unit == 0 and start + unit <= stop)
        corner = unravel(start, shape)
        count = min((stop - start) // strides[dim], shape[dim] - corner[dim])
        spans = [(at, at + 1) for at in corner[:dim]]
        boxes.append((*spans, (corner[dim], corner[dim] + count), *((0, size) for size in shape[dim + 1 :])))
        start += count * strides[dim]
    return boxes if shape else [()]


class IndexMap(NamedTuple):
    """The elements `offset + i0 * stride0 + i1 * stride1 + ...` of a flattened tensor. The last `i` runs fastest.

    `dims` has a size and a stride for each `i`. The holder's own shape is no part of the map, so a reshape leaves it
    as it is. A stride of 0 repeats elements. In a class of ranks, `offset` may be a symbol.
    """

    offset: int
    dims: Dims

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

    @staticmethod
    def of_all(size: int) -> IndexMap:
        return IndexMap.of(0, [(size, 1)])

    @property
    def reach(self) -> int:
        """The distance from its first element to its last."""
        return sum((size - 1) * stride for size, stride in self.dims)

    @property
    def is_contiguous(self) -> bool:
        return not self.dims or (len(self.dims) == 1 and self.dims[0][1] == 1)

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

    def split(self, shape: Shape) -> list[Dims] | None:
        """Its `dims` for each dimension of a holder of that shape, if none of those cuts across one."""
        rest, parts = list(self.dims), []
        for length in reversed(shape):
            own: Dims = ()
            while length > 1:
                size, stride = rest.pop()
                taken = min(size, length)
                if size % taken or length % taken:
                    return None
                rest += [(size // taken, stride * taken)] * (size > taken)
                own, length = ((taken, stride), *own), length // taken
            parts.append(own)
        return parts[::-1]

    def align(self, shape: Shape) -> tuple[Shape, list[tuple[int, Shape]]] | None:
        """The same in a tensor's own coordinates: the first element's, and a size and a step for each `i`.

        None if it runs over the end of a row, and that does not happen at regular places.
        """
        steps: list[tuple[int, Shape]] = []
        for size, stride in reversed(self.dims):
            while size > 1:
                step = unravel(stride, shape)
                fitting = min((-(-length // each) for each, length in zip(step, shape) if each), default=size)
                count = min(size, fitting)
                if count < 2 or size % count:
                    return None
                steps.append((count, step))
                size, stride = size // count, stride * count
        corner = unravel(self.offset, shape)
        for dim, (start, length) in enumerate(zip(corner, shape)):
            if start < 0 or start + sum((size - 1) * step[dim] for size, step in steps) >= length:
                return None
        return corner, steps[::-1]

    def through(self, inner: IndexMap) -> IndexMap | None:
        """Where these elements of a tensor lie, if that tensor is the `inner` elements of another."""
        if len(inner.dims) <= 1:
            unit = inner.dims[0][1] if inner.dims else 0
            return IndexMap.of(inner.offset + self.offset * unit, [(size, step * unit) for size, step in self.dims])
        if self.offset == 0 and self.is_contiguous and self.size == inner.size:
            return inner
        sizes, strides = zip(*inner.dims)
        if (aligned := self.align(sizes)) is None:
            return None
        offset = inner.offset + sum(map(mul, aligned[0], strides))
        return IndexMap.of(offset, [(size, sum(map(mul, step, strides))) for size, step in aligned[1]])

    def by_dimension(self, local: Shape, shape: Shape) -> list[IndexMap] | None:
        """The indices that each dimension of the holder takes of the same dimension of the tensor, if that says all."""
        parts = self.split(local) if len(local) == len(shape) else None
        if parts is None:
            return None
        taken = []
        for dims, start, length, unit in zip(parts, unravel(self.offset, shape), shape, strides_of(shape)):
            taken.append(IndexMap.of(start, [(size, stride // unit) for size, stride in dims]))
            if any(stride % unit or not stride for _, stride in dims) or start + taken[-1].reach >= length:
                return None
        return taken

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
