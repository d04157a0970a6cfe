"""Finds the elements of a local tensor in a whole one, by their values. One that is not found gets -1."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ircli.ir import IndexMap, Shape
from ircli.runtime.arrays import Array

_MOST_PLACES = 64
_LOOK_AHEAD = 64
_MORE_THAN_EXPONENTS = 2099


def narrow(x: Array) -> Array:
    """Values are compared in f32, which hides the rounding of f64."""
    return x.astype(np.float32) + np.float32(0) if x.dtype.kind == "f" else x


def is_constant(x: Array) -> bool:
    return bool(x.size == 0 or (x == x.flat[0]).all())


def index_along(shape: Shape, axis: int, taken: Array) -> Array:
    """The flat indices of some slices of a tensor."""
    indices = np.arange(int(np.prod(shape))).reshape(shape).take(taken, axis)
    return np.where(np.expand_dims(taken < 0, tuple(dim for dim in range(len(shape)) if dim != axis)), -1, indices)


def find_places(local: Array, whole: Array) -> Iterator[Array]:
    """The ways in which a tensor is a box of another, or slices of it in any order, perhaps padded or transposed."""
    local, whole = narrow(local), narrow(whole)
    if local.size == whole.size and np.array_equal(local.ravel(), whole.ravel()):
        yield np.arange(whole.size).reshape(local.shape)
    elif local.ndim == whole.ndim and local.size and (whole == local.flat[0]).any():
        places = list(islice(_find_upright(local, whole), _MOST_PLACES))
        if not places and local.ndim == 2:
            places = [place.T for place in islice(_find_upright(local.T, whole), _MOST_PLACES)]
        yield from places


def _find_upright(local: Array, whole: Array) -> Iterator[Array]:
    differing = [axis for axis in range(local.ndim) if local.shape[axis] != whole.shape[axis]]
    if len(differing) > 1:
        for corner in np.argwhere(whole == local.flat[0])[: 16 * _MOST_PLACES]:
            box = tuple(slice(start, start + size) for start, size in zip(corner, local.shape))
            if np.array_equal(whole[box], local):
                yield np.arange(whole.size).reshape(whole.shape)[box]
        return
    for axis in differing or range(local.ndim):
        for taken in _find_slices(np.moveaxis(local, axis, 0), np.moveaxis(whole, axis, 0)):
            yield index_along(whole.shape, axis, taken)


def _find_slices(local: Array, whole: Array) -> Iterator[Array]:
    """Slices that repeat are taken to lie side by side, and first where even shards would."""
    places: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, each in enumerate(whole):
        places[each.tobytes()].append(index)
    options, count = [places.get(each.tobytes(), []) for each in local], len(local)
    starts = [start for start in options[0] if np.array_equal(whole[start : start + count], local)]
    rest = len(whole) % count  # what a last, padded shard has
    if rest and np.array_equal(whole[-rest:], local[:rest]) and is_constant(local[rest:]):
        starts.append(len(whole) - rest)
    for start in sorted(
        starts, key=lambda start: (start % count != 0, start % count and start + count != len(whole), start)
    ):
        stretch = np.arange(start, start + count)
        yield np.where(stretch < len(whole), stretch, -1)
    if starts or not options[0]:
        return
    taken: list[int] = []
    for each in options:
        follows = bool(taken) and taken[-1] >= 0 and taken[-1] + 1 in each
        is_padding = bool(taken) and taken[-1] in (-1, len(whole) - 1) and len(each) != 1
        if not (follows or is_padding or len(each) == 1):
            return
        taken.append(taken[-1] + 1 if follows else -1 if is_padding else each[0])
    if len(set(taken) - {-1}) == count - taken.count(-1):
        yield np.array(taken)


def join_keys(values: Array, more: Array | None, digits: int) -> Array:
    """One integer for each value and so many binary digits of what else is known of it."""
    keys = narrow(values).view(np.uint32).astype(np.uint64) << np.uint64(32)
    if more is None:
        return keys
    mantissa, exponent = np.frexp(more)
    mixed = np.rint(np.ldexp(mantissa, digits)).astype(np.int64) * _MORE_THAN_EXPONENTS + exponent
    keys |= mixed.astype(np.uint32)
    return keys


class Haystack:
    """The keys of several tensors, one after another. `edges` are where each begins, and where the last ends."""

    def __init__(self, keys: Array, edges: Array) -> None:
        self._keys, self._edges = keys, edges
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]

    def find_all(self, key: int) -> Array:
        return self._order[np.searchsorted(self._sorted, key) : np.searchsorted(self._sorted, key, "right")]

    def find_runs(self, keys: Array, found: Array, may_begin: Array) -> None:
        """Adds to `found` the stretches of a flat buffer that are stretches of just one place."""
        first = np.searchsorted(self._sorted, keys).clip(max=len(self._sorted) - 1)
        anchors = np.flatnonzero((self._sorted[first] == keys) & may_begin & (found < 0))
        at = 0
        for _ in range(max(4096, len(keys) // 16)):  # with more, the buffer is no join of stretches
            if at >= len(anchors):
                return
            position = anchors[at]
            places, seen = self._narrow_down(keys, position)
            if len(places) == 1:
                seen = self._extend(keys, found, position, places[0])
            at = int(np.searchsorted(anchors, position + seen))

    def _narrow_down(self, keys: Array, position: int) -> tuple[Array, int]:
        """The places at which the longest stretch from here on lies, and its length."""
        places, seen = self.find_all(keys[position]), 1
        ends = self._edges[np.searchsorted(self._edges, places, "right")]
        while len(places) > 1 and seen < _LOOK_AHEAD and position + seen < len(keys):
            goes_on = (places + seen < ends) & (self._keys.take(places + seen, mode="clip") == keys[position + seen])
            if not goes_on.any():
                break
            places, ends, seen = places[goes_on], ends[goes_on], seen + 1
        return places, seen

    def _extend(self, keys: Array, found: Array, position: int, place: int) -> int:
        """Follows a match both ways within its tensor, and gives its length from `position` on."""
        tensor = np.searchsorted(self._edges, place, "right")
        start, stop = self._edges[tensor - 1 : tensor + 1]
        ahead = _count_equal(keys[position:], self._keys[place:stop], found[position:])
        behind = _count_equal(keys[:position][::-1], self._keys[start:place][::-1], found[:position][::-1])
        found[position - behind : position + ahead] = np.arange(place - behind, place + ahead)
        return ahead


def _count_equal(first: Array, second: Array, found: Array) -> int:
    """How many leading elements are equal, and not yet found."""
    count, length = 16, min(len(first), len(second))
    while True:
        count = min(8 * count, length)
        stops = (first[:count] != second[:count]) | (found[:count] >= 0)
        if stops.any() or count == length:
            return int(stops.argmax()) if stops.any() else count


def fit_index_map(indices: Array) -> IndexMap:
    """The map of as many of the first indices as one can state."""
    offset, dims, starts = int(indices[0]), list[tuple[int, int]](), indices
    while len(starts) > 1 and (stride := int(starts[1] - starts[0])) > 0:
        breaks = np.flatnonzero(np.diff(starts) != stride)
        size = int(breaks[0]) + 1 if len(breaks) else len(starts)
        if not IndexMap.of(0, [(size, stride), *dims]).fits((1 << 62,)):
            break
        dims.insert(0, (size, stride))
        rows = starts[: len(starts) // size * size].reshape(-1, size)
        is_alike = (np.diff(rows) == stride).all(axis=1)
        starts = rows[: len(rows) if is_alike.all() else is_alike.argmin(), 0]
    return IndexMap.of(offset, dims)
