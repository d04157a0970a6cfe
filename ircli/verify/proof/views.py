"""What slicing, joining and rearranging make of facts. It is all arithmetic on indices, whatever the sizes are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, product
from math import prod
from operator import mul

from ircli.ir import Box, IndexMap, Number, Op, Shape, TensorType
from ircli.ir.boxes import Span, extent, full_box, overlap, relative_box, volume, with_span
from ircli.ir.index_maps import Dims, split_range, strides_of
from ircli.ir.ports import contains
from ircli.ops import shape as ops
from ircli.verify.proof.facts import AbstractValue, Mapped, Place, constant_tensor, meet
from ircli.verify.proof.partial_sums import Share
from ircli.verify.proof.reference import CONSTANTS, Node
from ircli.verify.symmetry.affine import NotUniform, names_in

Tiles = Sequence[tuple[Box, AbstractValue]]
VIEWS = (ops.reshape, ops.transpose, ops.broadcast_to, ops.slice_, ops.split)
_MOST_TILES = 4096  # of one view


def elements_of(op: Op, index: int = 0) -> IndexMap | None:
    """Which elements of its operand a result of one of the `VIEWS` is."""
    shape, result, attrs = op.operands[0].shape, op.results[index].shape, op.attrs
    strides = strides_of(shape)
    if op.kind is ops.reshape:
        return IndexMap.of_all(op.results[0].tensor.size)
    if op.kind is ops.transpose:
        return IndexMap.of(0, [(shape[dim], strides[dim]) for dim in attrs["axes"] or range(len(shape))[::-1]])
    if op.kind is ops.broadcast_to:
        kept = [stride if size > 1 else 0 for size, stride in zip(shape, strides)]
        return IndexMap.of(0, zip(result, [0] * (len(result) - len(shape)) + kept))
    axis, step = attrs["axis"], attrs.get("step", 1)
    if op.kind is ops.split:
        start = ops.split_bounds(shape[axis], attrs["sections"])[index][0]
    elif step > 0:
        start = slice_span(op)[0]
    else:
        return None
    steps = [stride * step if dim == axis else stride for dim, stride in enumerate(strides)]
    return IndexMap.of(start * strides[axis], zip(result, steps))


def slice_span(op: Op) -> Span:
    """The first index that a slice takes, and that plus their number. Symbols must lie inside for all coordinates."""
    start, stop, axis, step = (op.attrs[name] for name in ("start", "stop", "axis", "step"))
    size, count = op.operands[0].shape[axis], op.results[0].shape[axis]
    if not names_in((start, stop)):
        start = range(size)[start:stop].start
    elif (
        start is None
        or start < 0
        or (stop is not None and not 0 <= stop <= size)
        or not (count - 1) * step < (size if stop is None else stop) - start <= count * step
    ):
        raise NotUniform
    return start, start + count


def slice_tensor(known: AbstractValue, box: Box) -> AbstractValue:
    """A box of the tensor."""
    shape = known.type.shape
    if box == full_box(shape):
        return known
    type_ = known.type.reshaped(extent(box))
    if known.maps or known.reshaped or known.rescaled:
        return view_tensor(known, IndexMap.of_box(shape, box), type_.shape)
    if not known.facts and known.tiles:
        shared = [(tile, tile_box, overlap(box, tile_box)) for tile_box, tile in known.tiles]
        parts = [(relative_box(x, box), slice_tensor(tile, relative_box(x, at))) for tile, at, x in shared if x]
        return assemble_tiles(type_, parts)
    result = AbstractValue(type_, sources=[known])
    result.neutral = known.neutral
    for node, facts in known.facts.items():
        for place, share in facts:
            moved = tuple([span and (span[0] + start, span[0] + stop) for span, (start, stop) in zip(place, box)])
            result.add(node, moved, share)
    result.follow_addends(known, lambda addend: slice_tensor(addend, box))
    return result


def view_tensor(known: AbstractValue, elements: IndexMap, shape: Shape) -> AbstractValue:
    """Any elements of the tensor, in a shape."""
    if shape == known.type.shape and elements == IndexMap.of_all(known.type.size):
        return known
    result = AbstractValue(known.type.reshaped(shape), sources=[known])
    if result.empty or known.empty:
        return result
    result.neutral, maps = known.neutral, known.list_maps()
    for node in CONSTANTS.intersection(known.facts):
        result.facts[node] = list(known.facts[node])
    for node, inner, share in maps:
        with suppress(NotUniform):
            if (composed := elements.through(inner)) is not None:
                result.add_map(node, composed, share)
    if not (result.facts or result.maps):
        with suppress(NotUniform):
            tiled = known.reshaped or known
            if tiled.tiles:
                result.learn(_view_tiles(tiled, elements, shape))
            elif maps and elements.is_contiguous:
                result.learn(_view_range(known, tuple(size for size, _ in maps[0][1].dims), elements, shape))
    if known.rescaled:
        base, factors, is_logarithm = known.rescaled
        with suppress(NotUniform):
            powers = [
                ((node, x, share), n) for (node, rows, share), n in factors.items() if (x := elements.through(rows))
            ]
            if len(powers) == len(factors):
                result.set_rescaled(view_tensor(base, elements, shape), powers, is_logarithm)
    result.follow_addends(known, lambda addend: view_tensor(addend, elements, shape))
    result.lost = None if result.facts or result.maps else result.lost
    return result


def broadcast_map(own: Shape, shape: Shape) -> IndexMap:
    kept = [stride if size > 1 else 0 for size, stride in zip(own, strides_of(own))]
    return IndexMap.of(0, zip(shape, [0] * (len(shape) - len(own)) + kept))


def broadcast_tensor(known: AbstractValue, shape: Shape) -> AbstractValue:
    return view_tensor(known, broadcast_map(known.type.shape, shape), shape)


def reshape_tensor(known: AbstractValue, shape: Shape) -> AbstractValue:
    if shape == known.type.shape or known.facts or known.maps or not (known.tiles or known.reshaped):
        return view_tensor(known, IndexMap.of_all(known.type.size), shape)
    tiled = known.reshaped or known
    if shape == tiled.type.shape:
        return tiled
    result = AbstractValue(known.type.reshaped(shape), sources=[known])
    result.reshaped, result.depth, result.neutral = tiled, tiled.depth + 1, known.neutral
    return result


def _view_range(known: AbstractValue, frame: Shape, elements: IndexMap, shape: Shape) -> AbstractValue:
    """A range of a flattened tensor is a few boxes of it, one after the other."""
    if names_in(elements.offset):
        raise NotUniform
    boxes = split_range((elements.offset, elements.offset + elements.size), frame)
    if len(boxes) < 2:
        return AbstractValue(known.type.reshaped(shape))
    parts = [view_tensor(known, IndexMap.of_box(frame, box), (volume(box),)) for box in boxes]
    return reshape_tensor(concat_tensors(known.type.reshaped((elements.size,)), parts, 0), shape)


def _view_tiles(known: AbstractValue, elements: IndexMap, shape: Shape) -> AbstractValue:
    """The view's own indices are cut in two until each box of them lies in one tile."""
    frame = known.type.shape
    if elements == IndexMap.of_all(known.type.size):
        return reshape_tensor(known, shape) if not (known.facts or known.maps) else _tiles_alone(known, shape)
    if (aligned := elements.align(frame)) is None:
        is_range = elements.is_contiguous
        return _view_range(known, frame, elements, shape) if is_range else AbstractValue(known.type.reshaped(shape))
    corner, sizes, steps = aligned[0], tuple(size for size, _ in aligned[1]), [step for _, step in aligned[1]]
    parts: list[tuple[Box, AbstractValue]] = []
    ahead = [full_box(sizes)]
    while ahead:
        if len(parts) > _MOST_TILES:
            return AbstractValue(known.type.reshaped(shape))
        box = ahead.pop()
        first, last = (
            [start + sum(index * step[dim] for index, step in zip(indices, steps)) for dim, start in enumerate(corner)]
            for indices in ([start for start, _ in box], [stop - 1 for _, stop in box])
        )
        at, tile = next((at, tile) for at, tile in known.tiles if contains(at, first))
        dim = next((dim for dim, (_, stop) in enumerate(at) if last[dim] >= stop), None)
        if dim is None:
            strides = strides_of(extent(at))
            offset = sum((index - start) * stride for index, (start, _), stride in zip(first, at, strides))
            inside = IndexMap.of(offset, [(size, sum(map(mul, x, strides))) for size, x in zip(extent(box), steps)])
            parts.append((box, view_tensor(tile, inside, extent(box))))
            continue
        axis = max((axis for axis, size in enumerate(extent(box)) if size > 1), key=lambda axis: steps[axis][dim])
        (start, stop), beyond = box[axis], last[dim] - at[dim][1] + 1
        middle = max(start + 1, stop + -beyond // steps[axis][dim])
        ahead += [with_span(box, axis, (middle, stop)), with_span(box, axis, (start, middle))]
    return reshape_tensor(assemble_tiles(known.type.reshaped(sizes), parts), shape)


def _tiles_alone(known: AbstractValue, shape: Shape) -> AbstractValue:
    tiled = AbstractValue(known.type, sources=[known])
    tiled.set_tiles(known.tiles)
    return reshape_tensor(tiled, shape)


def find_tiling(tensors: Sequence[AbstractValue]) -> tuple[Shape, list[Box]] | None:
    """The tiles of the first of some tensors of one size that has any, with the shape that they are boxes of."""
    tiled = next((each for known in tensors if (each := known.reshaped or known).tiles), None)
    return (tiled.type.shape, [box for box, _ in tiled.tiles]) if tiled else None


def tile_of(known: AbstractValue, frame: Shape, box: Box) -> AbstractValue:
    tiled = known.reshaped or known
    if tiled.type.shape == frame and (tile := next((tile for at, tile in tiled.tiles if at == box), None)):
        return tile
    if known.type.shape == frame:
        return slice_tensor(known, box)
    return view_tensor(known, IndexMap.of_box(frame, box), extent(box))


def pad_tensor(known: AbstractValue, widths: Sequence[Span], value: Number) -> AbstractValue:
    for axis, sides in enumerate(widths):
        shapes = [
            ops.resize_dim(known.type.shape, axis, size) for size in (*sides, sum(sides) + known.type.shape[axis])
        ]
        before, after, type_ = map(known.type.reshaped, shapes)
        known = concat_tensors(type_, [constant_tensor(before, value), known, constant_tensor(after, value)], axis)
    return known


def merge_tiles(result: AbstractValue, tiles: Tiles, bears_out: Callable[[AbstractValue, Mapped], bool]) -> None:
    """Adds the maps that go on from one tile's through all the others. A guess counts once each tile bears it out."""
    frame = (result.reshaped or result).type.shape
    corner_first = sorted(tiles, key=lambda each: any(start != 0 for start, _ in each[0]))  # others follow that one
    box, anchor = next(((box, tile) for box, tile in corner_first if tile.list_maps()), tiles[0])
    for node, own, share in anchor.list_maps():
        guesses: dict[IndexMap, None] = {}
        with suppress(NotUniform):
            guesses = dict.fromkeys(_guess_maps(frame, box, (node, own, share), tiles))
        for guess in guesses:
            with suppress(NotUniform):
                if guess.offset < 0 or guess.offset + guess.reach >= volume(full_box(node.shape)):
                    continue
                maps = ((tile, IndexMap.of_box(frame, at).through(guess)) for at, tile in tiles)
                if all(part is not None and bears_out(tile, (node, part, share)) for tile, part in maps):
                    result.add_map(node, guess, share)
                    break


def _guess_maps(frame: Shape, box: Box, anchor: Mapped, tiles: Tiles) -> Iterator[IndexMap]:
    """A range of the node; or along each dimension the tile's own stride, or the distances to the next tiles."""
    node, own, share = anchor
    yield IndexMap.of(own.offset - IndexMap.of_box(frame, box).offset, [(volume(full_box(frame)), 1)])
    options: list[list[tuple[int, Dims]]] = []
    for axis, (dims, (start, stop), length) in enumerate(zip(own.split(extent(box)) or (), box, frame)):
        size = stop - start
        options.append([(0, dims)] if size == length else [])
        if size < length and dims and not (length % (inner := size // dims[0][0]) or start % inner):
            options[-1].append((start // inner * dims[0][1], ((length // inner, dims[0][1]), *dims[1:])))
        following = (tile for at, tile in tiles if at[axis][0] == stop and with_span(at, axis, box[axis]) == box)
        for other, its, its_share in (mapped for tile in following for mapped in tile.list_maps()):
            distance = its.offset - own.offset
            if other is node and its_share == share and type(distance) is int and distance >= 0 and not length % size:
                options[-1].append((start // size * distance, ((length // size, distance), *dims)))
        if start == 0 and length > 2 * size and len(steps := _find_steps(box, axis, anchor, tiles)) > 1:
            options[-1] += [(0, (*steps, *dims))] if prod(count for count, _ in steps) * size == length else []
    for chosen in product(*options) if len(options) == len(frame) else ():
        yield IndexMap.of(own.offset - sum(back for back, _ in chosen), [dim for _, dims in chosen for dim in dims])


def _find_steps(box: Box, axis: int, anchor: Mapped, tiles: Tiles) -> Dims:
    """The counts and distances, major first, at which like tiles follow the first along a dimension."""
    (node, own, _), size = anchor, box[axis][1]
    line = {at[axis]: tile for at, tile in tiles if with_span(at, axis, box[axis]) == box}
    distances, steps = list[int](), list[tuple[int, int]]()
    for index in range(len(line)):
        tile = line.get((index * size, (index + 1) * size))
        distance = next((x.offset - own.offset for y, x, _ in tile.list_maps() if y is node), None) if tile else None
        if type(distance) is not int or distance < 0:
            return ()
        distances.append(distance)
    while len(distances) > 1:
        count = next((i for i, each in enumerate(distances) if i > 1 and each != i * distances[1]), len(distances))
        steps.append((count, distances[1]))
        distances = distances[::count]
    return tuple(reversed(steps))


def assemble_tiles(type_: TensorType, parts: Sequence[tuple[Box, AbstractValue]]) -> AbstractValue:
    """The tensor that `parts` fill exactly once."""
    parts = [(box, part) for box, part in parts if not part.empty]
    if any(part.type.dtype != type_.dtype for _, part in parts):
        return AbstractValue(type_)
    if len(parts) == 1:
        return parts[0][1]
    result = AbstractValue(type_, sources=[part for _, part in parts])
    if not parts:
        return result
    (box, first), *others = parts
    for node, facts in first.facts.items():
        for own_place, share in facts:
            place = _widen_place(own_place, box, type_.shape, node)
            for tile in others:
                place = None if place is None else _agree_with_tile(place, share, tile, type_.shape, node)
            if place is not None:
                result.add(node, place, share)
    if len({part.neutral for _, part in parts}) == 1:
        result.neutral = parts[0][1].neutral
    if not result.facts:
        merge_tiles(result, parts, lambda tile, mapped: mapped in tile.list_maps())
    if not (result.facts or result.maps):
        result.set_tiles(parts)
    return result


def _agree_with_tile(
    place: Place, share: Share, tile: tuple[Box, AbstractValue], shape: Shape, node: Node
) -> Place | None:
    """Narrows where a tensor of `shape` lies in the node to a place that a fact about its tile bears out."""
    box, known = tile
    for at, its_share in known.facts.get(node, ()):
        implied = _widen_place(at, box, shape, node) if its_share == share else None
        if implied is not None and (both := meet(place, implied)) is not None:
            return both
    return None


def concat_tensors(type_: TensorType, parts: Sequence[AbstractValue], axis: int) -> AbstractValue:
    boxes = boxes_along(type_, [part.type.shape[axis] for part in parts], axis)
    return assemble_tiles(type_, list(zip(boxes, parts)))


def boxes_along(outer: TensorType, sizes: Sequence[int], axis: int) -> list[Box]:
    """Where shards of these sizes lie in a tensor that they fill, one after the other."""
    edges = [0, *accumulate(sizes)]
    return [with_span(full_box(outer.shape), axis, span) for span in pairwise(edges)]


def _widen_place(place: Place, box: Box, shape: Shape, node: Node) -> Place | None:
    """Where a tensor of `shape` lies in the node, if its `box` lies at `place`."""
    spans: list[Span | None] = []
    for span, (start, _), size, limit in zip(place, box, shape, node.shape):
        corner = span[0] - start if span else 0
        if corner < 0 or corner + size > limit:
            return None
        spans.append((corner, corner + size) if span or size == limit else None)
    return tuple(spans)
