"""An op as a nest of loops, each of which steps through every operand at some stride.

Two ops that read the same elements in the same combinations are one, however their operands are shaped or transposed.
So a rank's op is a shard of the whole program's if its loops can be laid inside that op's.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from math import prod
from operator import mul
from typing import NamedTuple

from ircli.ir import Box, IndexMap, Rule, Shape
from ircli.ir.boxes import Span
from ircli.ir.index_maps import Dims, split_range, strides_of

_MOST_BOXES = 64  # beyond that, strided coverage is stated in a finer shape of the range


class Loop(NamedTuple):
    """`target` is its stride in the flattened result or, if it `reduces`, in the flattened range that is reduced."""

    size: int
    strides: Shape
    target: int
    reduces: bool = False


class Nest(NamedTuple):
    """Loops that do not reduce come in the order of the result's elements."""

    offsets: Shape
    loops: Sequence[Loop]


def nest_of_elements(shape: Shape, maps: Sequence[IndexMap]) -> Nest | None:
    """That of a pointwise op whose operands all have its shape."""
    return _build_nest(
        [(size, unit, False) for size, unit in zip(shape, strides_of(shape))], maps, [x.split(shape) for x in maps]
    )


def nest_of_op(rule: Rule, shapes: Sequence[Shape], maps: Sequence[IndexMap | None]) -> Nest | None:
    """`shapes` end with the one result's. A constant operand has no map. No dimension may need to be whole."""
    tensors = list(zip((*rule.operands, *rule.results), shapes))
    if any(len(factors) != 1 and size != 1 for dims, shape in tensors for factors, size in zip(dims, shape)):
        return None
    reduced = sorted(rule.reduced)
    units = {factors[0]: unit for factors, unit in zip(rule.results[0], strides_of(shapes[-1])) if factors}
    units |= dict(zip(reduced, strides_of(tuple(rule.sizes[factor] for factor in reduced))))
    given, by_factor = [], list[list[Dims] | None]()
    for (dims, shape), elements in zip(tensors, maps):
        if elements is not None:
            parts, labels = elements.split(shape), [factors[0] for factors in dims if factors]
            if parts is None or len(set(labels)) < len(labels):
                return None
            own = {factors[0]: part for factors, part in zip(dims, parts) if factors}
            given.append(elements)
            by_factor.append([own.get(factor, ((rule.sizes[factor], 0),)) for factor in units])
    return _build_nest([(rule.sizes[f], unit, f in rule.reduced) for f, unit in units.items()], given, by_factor)


def _build_nest(
    factors: Sequence[tuple[int, int, bool]], maps: Sequence[IndexMap], by_factor: Sequence[Sequence[Dims] | None]
) -> Nest | None:
    """A factor is split wherever one operand's stride changes along it."""
    operands, loops = [each for each in by_factor if each is not None], []
    if len(operands) < len(by_factor):
        return None
    for index, (size, unit, reduces) in enumerate(factors):
        inner_first = [each[index][::-1] for each in operands]
        units = [list(accumulate((length for length, _ in dims), mul, initial=1)) for dims in inner_first]
        edges = sorted({1, size, *(edge for each in units for edge in each)})
        for low, high in reversed(list(pairwise(edges))):
            if high % low:
                return None
            strides = [
                next(stride * (low // start) for (_, stride), start, stop in zip(dims, own, own[1:]) if low < stop)
                for dims, own in zip(inner_first, units)
            ]
            loops.append(Loop(high // low, tuple(strides), unit * low, reduces))
    return Nest(tuple(each.offset for each in maps), loops)


def _merge_loops(loops: Sequence[Loop]) -> list[Loop]:
    merged: list[Loop] = []
    for loop in loops:
        outer = merged[-1] if merged else None
        whole = (*(stride * loop.size for stride in loop.strides), loop.target * loop.size, loop.reduces)
        if outer and (*outer.strides, outer.target, outer.reduces) == whole:
            merged[-1] = loop._replace(size=outer.size * loop.size)
        else:
            merged.append(loop)
    return merged


def lay_inside(ours: Nest, theirs: Nest) -> tuple[IndexMap, IndexMap] | None:
    """Which elements of their result ours is, and which of the range that they reduce it covers.

    Along a loop that moves in no operand, their result is the same everywhere, so that ours may lie at its start.
    """
    if any(loop.reduces and not any(loop.strides) for loop in (*ours.loops, *theirs.loops)):
        return None
    loops = [loop for loop in _merge_loops(theirs.loops) if any(loop.strides)]
    starts = _find_starts(loops, [own - other for own, other in zip(ours.offsets, theirs.offsets)])
    if starts is None:
        return None
    reach, dims = [0] * len(loops), (list[tuple[int, int]](), list[tuple[int, int]]())
    for size, strides, _, reduces in reversed(_merge_loops(ours.loops)):
        if not any(strides):
            dims[0].append((size, 0))
        while size > 1 and any(strides):
            steps = [(step, i) for i, x in enumerate(loops) if x.reduces == reduces and (step := _step(strides, x))]
            if not steps:
                return None
            step, index = min(steps)
            count = min(size, -(-loops[index].size // step))
            if size % count:
                return None
            dims[reduces].append((count, step * loops[index].target))
            reach[index] += (count - 1) * step
            size, strides = size // count, tuple(stride * count for stride in strides)
    if any(start < 0 or start + far >= loop.size for start, far, loop in zip(starts, reach, loops)):
        return None
    offsets = [sum(start * x.target for start, x in zip(starts, loops) if x.reduces == side) for side in (False, True)]
    return IndexMap.of(offsets[0], dims[0][::-1]), IndexMap.of(offsets[1], dims[1][::-1])


def _step(strides: Shape, loop: Loop) -> int:
    """How many steps of the loop make these strides, or 0."""
    step = max(strides) // max(loop.strides)
    return step if step < loop.size and strides == tuple(step * stride for stride in loop.strides) else 0


def _find_starts(loops: Sequence[Loop], distances: Sequence[int]) -> list[int] | None:
    """The indices at which the loops have moved each operand so far."""
    starts: dict[int, int] = {}
    for operand, rest in enumerate(distances):
        rest -= sum(start * loops[index].strides[operand] for index, start in starts.items())
        for index, loop in sorted(enumerate(loops), key=lambda pair: -pair[1].strides[operand]):
            if index not in starts and (stride := loop.strides[operand]):
                starts[index], rest = rest // stride, rest % stride
        if rest != 0:
            return None
    return [starts[index] for index in range(len(loops))]


def cover(elements: IndexMap, extents: Shape) -> tuple[Shape, tuple[Box, ...]] | None:
    """The elements of a reduced range as boxes, with the shape that they are boxes of. None may count twice."""
    elements = IndexMap.of(elements.offset, sorted(elements.dims, key=lambda dim: -dim[1]))
    if not elements.fits(extents):
        return None
    if (spans := _list_spans(elements, extents)) is not None:
        return extents, tuple(product(*spans))
    if elements.is_contiguous and type(elements.offset) is int:
        return extents, tuple(split_range((elements.offset, elements.offset + elements.size), extents))
    edges = [prod(extents), *(stride for _, stride in elements.dims), 1]
    finer = tuple(outer // inner for outer, inner in pairwise(edges))
    spans = _list_spans(elements, finer) if prod(finer) == prod(extents) else None
    return None if spans is None else (finer, tuple(product(*spans)))


def _list_spans(elements: IndexMap, shape: Shape) -> list[list[Span]] | None:
    """The ranges that they take of each dimension, if these are few and every combination is taken."""
    aligned = elements.align(shape)
    if aligned is None or any(sum(map(bool, step)) > 1 for _, step in aligned[1]):
        return None
    corner, steps = aligned
    taken = [IndexMap.of(start, [(n, x[dim]) for n, x in steps if x[dim]]) for dim, start in enumerate(corner)]
    if prod(size for each in taken for size, stride in each.dims if stride > 1) > _MOST_BOXES:
        return None
    return [list(each.runs()) for each in taken]
