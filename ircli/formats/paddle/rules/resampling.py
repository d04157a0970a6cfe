"""Interpolation. It is separable: along each dimension, a result is a weighted sum of a few fixed elements."""

from __future__ import annotations

import math
from functools import reduce

from ircli.formats.paddle.folding import Numbers, single, tensor_of
from ircli.formats.paddle.registry import Ints, lowers, require
from ircli.formats.paddle.rules.indexing import take_fixed
from ircli.formats.paddle.rules.shape import along, channel_dim
from ircli.ir import Sym, dtypes
from ircli.ops.elementwise import add
from ircli.support.limits import check_table_length

Taps = list[tuple[int, float]]  # indices and their weights

_METHODS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


def _cubic(distance: float) -> float:
    """Keys' kernel with a = -0.75."""
    if distance <= 1:
        return (1.25 * distance - 2.25) * distance**2 + 1
    return -0.75 * (((distance - 5) * distance + 8) * distance - 4)


def _taps(index: int, ratio: float, method: str, align_corners: bool, align_mode: int) -> Taps:
    if method == "nearest":  # f32 rounding decides which element is the nearest
        return [(int(single(ratio * index) + 0.5 * align_corners), 1.0)]
    centred = not align_corners and (align_mode == 0 or method == "bicubic")
    source = ratio * (index + 0.5) - 0.5 if centred else ratio * index
    low = math.floor(source)
    if method == "bicubic":
        return [(tap, _cubic(abs(source - tap))) for tap in range(low - 1, low + 3)]
    return [(low, low + 1 - source), (low + 1, source - low)]


def _resampled(x: Sym, dim: int, taps: list[Taps]) -> Sym:
    terms = []
    for column in zip(*taps):
        weights = [weight for _, weight in column]
        if any(weights):
            taken = take_fixed(x, [min(max(index, 0), x.shape[dim] - 1) for index, _ in column], dim)
            factors = along(tensor_of(x.builder, weights, (len(weights),), x.dtype), dim, x.ndim)
            terms.append(taken if set(weights) == {1} else taken * factors)
    return reduce(add, terms)


@lowers(" ".join(f"{method}_interp" for method in _METHODS), "x, out_size, size_tensor, scale_tensor, g")
def _interpolate(
    x: Sym,
    out_size: Ints | None,
    size_tensor: Ints | None,
    scale_tensor: Numbers | None,
    *,
    data_format: str,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: Numbers,
    interp_method: str,
    align_corners: bool,
    align_mode: int,
) -> Sym:
    require(interp_method in _METHODS, f"method {interp_method!r}")
    require(interp_method == "nearest" or dtypes.is_float(x.dtype), "weighted sums of integers")
    dims = [dim for dim in range(1, x.ndim) if dim != channel_dim(data_format, x.ndim)]
    scales = () if size_tensor else scale_tensor or scale
    scales = scales * len(dims) if len(scales) == 1 else scales
    scaled = [int(single(x.shape[dim] * single(factor))) for dim, factor in zip(dims, scales)]
    sizes = size_tensor or out_size or scaled or (out_d, out_h, out_w)[-len(dims) :]
    require(min(sizes) > 0, f"sizes {list(sizes)}")
    if [x.shape[dim] for dim in dims] == list(sizes):
        return x
    for position, (dim, size) in enumerate(zip(dims, sizes, strict=True)):
        if size == 1 and interp_method in ("bilinear", "bicubic"):  # these two kernels then start at the corner
            ratio = 0.0
        elif align_corners:
            ratio = (x.shape[dim] - 1) / max(size - 1, 1)
        else:
            ratio = 1 / single(scales[position]) if scales else x.shape[dim] / size
        taps = [
            _taps(index, single(ratio), interp_method, align_corners, align_mode)
            for index in range(check_table_length(size))
        ]
        x = _resampled(x, dim, taps)
    return x
