"""Ways to vary the inputs of a trial."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, product
from typing import Literal, NamedTuple

import numpy as np

from ircli.analysis.input_domains import demands_of
from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import Box, Number, Program, dtypes
from ircli.ir.boxes import full_box, volume
from ircli.ir.ports import shard_of, tied_names
from ircli.runtime.arrays import Array, box_slices, convert_array, dtype_of, is_float
from ircli.verify.numeric.trial import Inputs

_MOST_SHARDS = 8
_MOST_SWEEPS = 32
_SPREAD = 0.125  # of a fill of floats, so that it makes no ties
_UP = (3, 10, 100, 1e3, 1e5, 1e8, 1e12, 1e20, 1e38, 1e40)
_DOWN = (0.1, 1e-3, 1e-6, 1e-10, 1e-15, 1e-30, 0)


class Ray(NamedTuple):
    """Inputs that vary with one amount: `names`, or a `box` of one, are scaled by it or filled with it."""

    kind: Literal["grow", "shrink", "fill"]
    names: tuple[str, ...]
    box: Box | None = None
    sign: int = 1

    def at(self, inputs: Inputs, amount: float) -> Inputs:
        return {**inputs, **{name: self._vary(inputs[name], amount * self.sign) for name in self.names}}

    def _vary(self, x: Array, amount: float) -> Array:
        varied = x.astype(np.float64)
        part = varied[box_slices(self.box or full_box(x.shape))]
        if self.kind != "fill":
            part *= amount
        elif is_float(x) and part.size > 1:
            part[...] = amount * (1 + _SPREAD * np.random.default_rng(0).random(part.shape))
        else:
            part[...] = amount
        return fit(varied, x)


def fit(numbers: Array, like: Array) -> Array:
    """The nearest numbers that an input of that dtype can hold. Only what is infinite already stays so."""
    dtype = dtype_of(like)
    if dtype == "bool":
        return np.asarray(numbers > 0.5)
    if dtypes.is_float(dtype):
        largest = dtypes.FLOAT_FORMATS[dtype].largest
        return convert_array(np.where(np.isfinite(numbers), numbers.clip(-largest, largest), numbers), dtype)
    low, high = dtypes.limits(dtype)
    return np.asarray(np.rint(numbers).clip(max(low, -(2**40)), min(high, 2**40)), numpy_dtype(dtype))


def halfway(first: Inputs, second: Inputs) -> Inputs | None:
    """None if the two are neighbours already."""
    middle = {
        name: x if x is second[name] else fit((x.astype(np.float64) + second[name].astype(np.float64)) / 2, x)
        for name, x in first.items()
    }
    is_new = all(any(not np.array_equal(middle[name], x) for name, x in end.items()) for end in (first, second))
    return middle if is_new else None


def with_one_element_of(first: Inputs, second: Inputs) -> Inputs:
    """`second`, but as in `first` at the first place where each tensor differs."""
    mixed = dict(second)
    for name, x in first.items():
        if x is not second[name] and len(places := np.flatnonzero(x != second[name])):
            mixed[name] = second[name].copy()
            mixed[name].flat[places[0]] = x.flat[places[0]]
    return mixed


class Variations:
    """Knows the inputs of a whole program, and the shards in which ranks hold them."""

    def __init__(self, reference: Program, ranks: Sequence[Program], edges: Iterable[int]) -> None:
        self._tied, self._edges = tied_names([reference]), sorted(set(edges))
        self._entries = {entry.name: entry for entry in reference.inputs if entry.value.tensor.size}
        self._floats = sum(filter(self._are_floats, self._group_names(self._entries)), ())
        demands = demands_of(reference)
        self._bounds = {name: bound for name in self._entries if (bound := demands[self._tied[name][0]].below)}
        self._markers = {name: demands[self._tied[name][0]].markers for name in self._entries}
        self._shards: dict[tuple[str, ...], dict[Box, None]] = {}
        for entry in (entry for program in ranks for entry in program.inputs if entry.name in self._tied):
            if volume(box := shard_of(entry).box):
                self._shards.setdefault(self._tied[entry.name], {})[box] = None

    @property
    def indices(self) -> frozenset[str]:
        return frozenset(self._bounds)

    def _group_names(self, names: Collection[str]) -> list[tuple[str, ...]]:
        """For each tensor among `names`, all its names in the whole program. Data comes before parameters."""
        groups = {self._tied[name]: None for name in sorted(names) if name in self._tied}
        found = [own for group in groups if (own := tuple(name for name in group if name in self._entries))]
        return sorted(found, key=lambda own: self._entries[own[0]].param)

    def _are_floats(self, names: tuple[str, ...]) -> bool:
        return dtypes.is_float(self._entries[names[0]].value.dtype)

    def _boxes(self, names: tuple[str, ...]) -> list[Box]:
        boxes = list(self._shards.get(self._tied[names[0]], ())) or [full_box(self._entries[names[0]].value.shape)]
        return boxes if len(boxes) <= _MOST_SHARDS else [*boxes[: _MOST_SHARDS - 1], boxes[-1]]

    def rays(self, names: Collection[str]) -> Iterator[Ray]:
        """The inputs together, then each, then one element of each shard, and then each shard."""
        tensors = self._group_names(names)
        floats = sum(filter(self._are_floats, tensors), ())
        for group in dict.fromkeys(filter(None, [floats, *tensors])):
            yield from self._rays_through(group, None)
        for group in tensors:
            for box in self._boxes(group):
                element = tuple((start, start + 1) for start, _ in box)
                yield from (Ray("fill", group, element, sign) for sign in (1, -1) if element)
        for group in tensors:
            for box in self._boxes(group):
                if box != full_box(self._entries[group[0]].value.shape):
                    yield from self._rays_through(group, box)

    def _rays_through(self, names: tuple[str, ...], box: Box | None) -> Iterator[Ray]:
        yield from (Ray("fill", names, box, sign) for sign in (1, -1))
        if self._are_floats(names):
            yield from (Ray("grow", names, box), Ray("shrink", names, box))

    def amounts(self, ray: Ray, bounds: Iterable[float], non_finite: bool) -> Sequence[float]:
        """From near to far. `bounds` are constants at which something is known to happen."""
        if ray.kind != "fill":
            return _UP if ray.kind == "grow" else _DOWN
        dtype = self._entries[ray.names[0]].value.dtype
        sizes = {abs(bound) for bound in bounds}
        if dtypes.is_float(dtype):
            return [*sorted({*_UP, *sizes, *(2 * size for size in sizes)}), *(math.inf, math.nan) * non_finite]
        last_index = [self._bounds[name] - 1 for name in ray.names if name in self._bounds]
        whole_numbers = {0, 1, *_UP, *last_index, *self._edges, *sizes, *(size + 1 for size in sizes)}
        low, high = dtypes.limits(dtype)
        return sorted({min(amount, 2**40, high if ray.sign > 0 else -low) for amount in whole_numbers})

    def broad(
        self, inputs: Inputs, constants: Collection[Number], unshared: Collection[Number], narrow: Collection[str]
    ) -> Iterator[Inputs]:
        """Inputs of other magnitudes, the most telling first. They need no particular op to aim at."""
        tensors = self._group_names(self._entries)
        integers = [group for group in tensors if dtypes.is_integer(self._entries[group[0]].value.dtype)]
        if self._floats:
            yield from self._other_floats(inputs, constants, unshared)
        yield from self._other_integers(inputs, integers, unshared)
        yield from self._near_limits(inputs, integers, narrow)
        for group in tensors:  # a shard may have no label that counts
            fills = (0, 1) if self._entries[group[0]].value.dtype == "bool" else sorted(self._markers[group[0]])
            for box, number in product(dict.fromkeys([*self._boxes(group), None]), fills):
                yield Ray("fill", group, box).at(inputs, number)
        for number in range(_MOST_SHARDS):  # a maximum hides all shards but one
            for scale in (8, -8, 1 / 8):
                varied = inputs
                for group in filter(self._are_floats, tensors):
                    if 1 < len(boxes := self._boxes(group)) > number:
                        varied = Ray("grow", group, boxes[number]).at(varied, scale)
                if varied is not inputs:
                    yield varied

    def _other_floats(
        self, inputs: Inputs, constants: Collection[Number], unshared: Collection[Number]
    ) -> Iterator[Inputs]:
        # An `eps` shows beside numbers as small as itself, or beside their squares.
        small = sorted((number for number in constants if 0 < number < 1e-3), key=lambda n: (n not in unshared, n))
        scales = (4, 1 / 64, *(scale for number in small[:3] for scale in (number, number**0.5)))
        yield from (Ray("grow", self._floats).at(inputs, scale) for scale in scales)
        # Numbers of one sign show a zero that takes part in a maximum, and those beyond a constant its stand-in.
        for size in (1, *sorted(2 * number for number in unshared if 10 <= number <= 1000)[:3]):
            yield from (Ray("fill", self._floats, sign=sign).at(inputs, size) for sign in (-1, 1))
        for step, offset in ((0.5, 0), (1, 0.5), (0.5, 0.25), (0.25, 0.125)):  # ties, and halves to be rounded
            on_grid = {name: np.rint(inputs[name].astype(np.float64) / step) * step + offset for name in self._floats}
            yield {**inputs, **{name: fit(x, inputs[name]) for name, x in on_grid.items()}}

    def across_f16(self, inputs: Inputs) -> Iterator[Inputs]:
        """Floats of one sign, so that no partial sum is larger than its total, from zero to the end of f16's range."""
        yield inputs
        if self._floats:
            yield from (Ray("fill", self._floats).at(inputs, size) for size in (0, 1e-3, 1, 100, 300, 1e4, 4e4))

    def beyond_exp(self, inputs: Inputs) -> Iterator[Inputs]:
        """Floats whose exponential, or that of their differences, no f32 holds."""
        yield from (Ray(kind, self._floats).at(inputs, 200) for kind in ("grow", "fill"))

    def _other_integers(
        self, inputs: Inputs, integers: Sequence[tuple[str, ...]], unshared: Collection[Number]
    ) -> Iterator[Inputs]:
        if not integers:
            return
        yield from self._other_counts(inputs, [group for group in integers if group[0] not in self._bounds])
        written = [int(number) for number in unshared if float(number).is_integer() and number < 2**31]
        near = sorted({number + step for number in (*self._edges, *written) for step in (-1, 0, 1)} - {-1})
        for number in near[: 4 * _MOST_SWEEPS]:
            varied = inputs
            for group in integers:
                varied = Ray("fill", group).at(varied, min(number, self._bounds.get(group[0], math.inf) - 1))
            yield varied
        for group in (group for group in integers if group[0] in self._bounds):
            x, bound = inputs[group[0]], self._bounds[group[0]]
            yield from (Ray("fill", group).at(inputs, number) for number in (0, bound - 1))
            for first in islice(range(0, bound, x.size), _MOST_SWEEPS):
                yield {**inputs, **dict.fromkeys(group, fit((first + np.arange(x.size).reshape(x.shape)) % bound, x))}

    def _other_counts(self, inputs: Inputs, counts: Sequence[tuple[str, ...]]) -> Iterator[Inputs]:
        """Other ranges, for integers that index nothing."""
        if not counts:
            return
        rng = np.random.default_rng(0)
        for low, high in ((0, 40), (0, 1000), (-1000, 1000)):
            drawn = {group: fit(rng.uniform(low, high, (x := inputs[group[0]]).shape), x) for group in counts}
            yield {**inputs, **{name: tensor for group, tensor in drawn.items() for name in group}}

    def _near_limits(
        self, inputs: Inputs, integers: Sequence[tuple[str, ...]], narrow: Collection[str]
    ) -> Iterator[Inputs]:
        """Numbers that a narrow dtype holds, and of which it does not hold a sum or a product."""
        counts = sum((group for group in integers if group[0] not in self._bounds), ())
        small = {dtype for name in counts if dtypes.WIDTH[dtype := self._entries[name].value.dtype] <= 2}
        for dtype in sorted({*narrow, *small}):
            names = self._floats if dtypes.is_float(dtype) else counts
            largest = dtypes.FLOAT_FORMATS[dtype].largest if dtypes.is_float(dtype) else dtypes.limits(dtype)[1]
            if names:
                yield from (Ray("fill", names).at(inputs, fraction * largest) for fraction in (0.1, 0.2, 0.4, 0.8))
