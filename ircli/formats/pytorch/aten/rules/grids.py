"""Sampling an image at the points of a grid."""

from __future__ import annotations

from itertools import product

from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.pytorch.aten.rules.views import unbind
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ops.elementwise import abs_, floor, logical_and, remainder, round_, where
from ircli.ops.indexing import take_along_axis
from ircli.ops.lib.elementwise import hardtanh
from ircli.ops.lib.shapes import reshape_once
from ircli.ops.nn import upcast_half

_MODES = ("bilinear", "nearest", "bicubic")
_EDGES = ("zeros", "border", "reflection")


def _position(coordinate: Sym, size: int, edge: str, align_corners: bool) -> Sym:
    """A coordinate from -1 to 1, in pixels."""
    low, span = (0.0, size - 1.0) if align_corners else (-0.5, float(size))
    place = (coordinate + 1.0) * (span / 2)
    if edge == "reflection" and span:
        place = span - abs_(remainder(place, 2 * span) - span)
    return place + low if edge == "zeros" else hardtanh(place + low, 0, size - 1)


def _neighbours(position: Sym, mode: str) -> list[tuple[Sym, Sym]]:
    """Pixels with their weights."""
    if mode == "nearest":
        return [(round_(position), position.full_like(1.0))]
    left = floor(position)
    return [(left, left + 1.0 - position), (left + 1.0, position - left)]


@lowering("grid_sampler", "grid_sampler_2d")
def grid_sampler(x: Sym, grid: Sym, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Sym:
    mode, edge = _MODES[interpolation_mode], _EDGES[padding_mode]
    if mode == "bicubic" or x.ndim != 4:
        raise Unsupported("in bicubic mode or in three dimensions")
    batch, channels, height, width = x.shape
    pixels = reshape_once(x, (batch, channels, height * width))
    points = unbind(reshape_once(upcast_half(grid), (batch, 1, grid.shape[1] * grid.shape[2], 2)), -1)
    across, down = (_neighbours(_position(p, n, edge, align_corners), mode) for p, n in zip(points, (width, height)))
    terms = []
    for (column, weight_across), (row, weight_down) in product(across, down):
        inside = logical_and(logical_and(column >= 0, column < width), logical_and(row >= 0, row < height))
        ids = where(inside, row.astype("i64") * width + column.astype("i64"), 0)
        terms.append(where(inside, take_along_axis(pixels, ids, axis=2), 0.0) * (weight_across * weight_down))
    return reshape_once(sum(terms[1:], terms[0]), (batch, channels, *grid.shape[1:3])).astype(x.dtype)
