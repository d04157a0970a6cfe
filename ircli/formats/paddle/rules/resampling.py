"""Interpolation, with the source positions of Paddle's kernels."""

from __future__ import annotations

from ircli.formats.paddle.folding import tensor_of
from ircli.formats.paddle.registry import Ints, lowers, require
from ircli.formats.paddle.rules.shape import channel_dim
from ircli.ir import Sym, dtypes
from ircli.ir.dtypes import round_to_f32
from ircli.ir.rewriting.folding import Numbers
from ircli.ops.lib.indexing import take_slices
from ircli.ops.lib.resampling import Taps, cubic_taps, linear_taps
from ircli.ops.lib.shapes import align_vector
from ircli.support.limits import check_table_length

_METHODS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


def _taps(index: int, ratio: float, method: str, align_corners: bool, align_mode: int) -> Taps:
    if method == "nearest":  # f32 rounding decides which element is the nearest
        return [(int(round_to_f32(ratio * index) + (0.5 if align_corners else 0.0)), 1.0)]
    centred = not align_corners and (align_mode == 0 or method == "bicubic")
    source = ratio * (index + 0.5) - 0.5 if centred else ratio * index
    return cubic_taps(source) if method == "bicubic" else linear_taps(source)


def _sum_taps(x: Sym, dim: int, rows: list[Taps]) -> Sym:
    """A term for each tap that has a weight in some row, in the dtype of x."""
    terms = []
    for column in zip(*rows):
        positions, weights = zip(*((min(max(index, 0), x.shape[dim] - 1), weight) for index, weight in column))
        if any(weights):
            taken = x
            if positions != tuple(range(len(rows))) or len(rows) != x.shape[dim]:
                ids = tensor_of(x.builder, positions, (len(rows), *(1,) * (x.ndim - dim - 1)), "i64")
                taken = take_slices(x, ids, dim)
            factors = align_vector(tensor_of(x.builder, weights, (len(rows),), x.dtype), dim, x.ndim)
            terms.append(taken if set(weights) == {1} else taken * factors)
    return sum(terms[1:], terms[0])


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
    scaled = [int(round_to_f32(x.shape[dim] * round_to_f32(factor))) for dim, factor in zip(dims, scales)]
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
            ratio = 1 / round_to_f32(scales[position]) if scales else x.shape[dim] / size
        indices = range(check_table_length(size))
        x = _sum_taps(
            x, dim, [_taps(i, round_to_f32(ratio), interp_method, align_corners, align_mode) for i in indices]
        )
    return x
