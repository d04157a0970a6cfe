"""Finds the mesh behind tilings, and the axes of a mesh that a tiling shards by.

A position in a mesh is a number in a mixed radix. A tiling fits an order of devices if each of its coordinates is made
of digits of that number. Tilings share a mesh if the strides at which their digits begin and end divide each other.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from ircli.formats.stablehlo.shardings.tilings import Tiling
from ircli.ir import Mesh


class _Digit(NamedTuple):
    weight: int  # in the coordinate
    stride: int  # in the position
    size: int


def _find_digits(coordinates: list[int]) -> list[_Digit] | None:
    """The digits of a position that make up its coordinate, major first."""
    digits, rebuilt = [], [0]
    while (stride := len(rebuilt)) < len(coordinates):
        weight, size = coordinates[stride], 2
        while size * stride < len(coordinates) and coordinates[size * stride] == size * weight:
            size += 1
        rebuilt = [step * weight + minor for step in range(size) for minor in rebuilt]
        if weight:
            digits.append(_Digit(weight, stride, size))
    return sorted(digits, reverse=True) if rebuilt == coordinates else None


def _fit_order(tiling: Tiling, order: Sequence[int]) -> list[list[_Digit]] | None:
    if set(order) != set(tiling.devices):
        return None
    found = [_find_digits([index[device] for device in order]) for index in tiling.coordinates()]
    return None if None in found else [digits or [] for digits in found]


def _add_bounds(bounds: set[int], dims: list[list[_Digit]]) -> set[int] | None:
    """`bounds` and the strides at which the digits begin and end, if each of these divides the next."""
    more = bounds | {digit.stride * factor for digits in dims for digit in digits for factor in (1, digit.size)}
    return None if any(major % minor for minor, major in pairwise(sorted(more))) else more


def fit_mesh(tiling: Tiling, mesh: Mesh) -> list[list[str]] | None:
    """The axes, or parts of axes, that give each of the tiling's coordinates. None if the mesh has no such axes."""
    dims = _fit_order(tiling, mesh.grid)
    if dims is None or not _add_bounds({axis.stride for axis in mesh.axes}, dims):
        return None

    def overlap(digit: _Digit) -> list[str]:
        parts = []
        for axis in mesh.axes:
            end = axis.stride * axis.size
            low, high = max(axis.stride, digit.stride), min(end, digit.stride * digit.size)
            if low < high:
                parts.append(str(axis.split(end // high)[1].split(high // low)[0]))
        return parts

    return [[part for digit in digits for part in overlap(digit)] for digits in dims]


def derive_mesh(tilings: Collection[Tiling], devices: Collection[int]) -> tuple[dict[str, int], list[int]]:
    """The sizes and the order of devices of a mesh that fits as many of these tilings as is easily found.

    Devices stay in the order of their numbers if that serves. Otherwise they are sorted by their coordinates in all
    tilings, which recovers a permuted mesh up to the order of its axes, and fits at least the first tiling.
    """
    tilings = [tiling for tiling in tilings if set(tiling.devices) == set(devices)]
    indices = [index for tiling in tilings for index in tiling.coordinates()]
    finest_first = sorted(indices, key=lambda index: -max(index.values()))

    def sort_devices(keys: list[dict[int, int]]) -> list[int]:
        return sorted(devices, key=lambda device: ([index[device] for index in keys], device))

    def attempt(order: list[int]) -> tuple[int, set[int], list[int]]:
        fitted, bounds = 0, {1, len(order)}
        for tiling in tilings:
            dims = _fit_order(tiling, order)
            if dims is not None and (more := _add_bounds(bounds, dims)):
                fitted, bounds = fitted + 1, more
        return fitted, bounds, order

    _, bounds, order = max(
        (attempt(sort_devices(keys)) for keys in ([], indices, finest_first)), key=lambda found: found[0]
    )
    sizes = [major // minor for major, minor in pairwise(sorted(bounds, reverse=True))]
    return {f"axis{index}": size for index, size in enumerate(sizes)}, order
