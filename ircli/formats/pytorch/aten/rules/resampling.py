"""Resizing images: interpolation and adaptive pooling, one dimension at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from ircli.formats.pytorch.aten.history import without_known_gradient
from ircli.formats.pytorch.aten.parts import Ints, reshaped, taken
from ircli.formats.pytorch.aten.promotion import single, widened
from ircli.formats.pytorch.aten.registry import Call, Unsupported, lowering
from ircli.ir import Sym, dtypes
from ircli.ops.creation import constant
from ircli.ops.reduction import mean
from ircli.ops.shape import resize_dim
from ircli.support.limits import check_table_length

Taps = Sequence[tuple[int, float]]  # the indices that one element of a result reads, each with its weight
Factors = Sequence[float] | None
_OTHER_NEIGHBOURS = "at these sizes PyTorch's backward pass picks other neighbours than its forward pass; choose others"


def _resampled(x: Sym, axis: int, rows: Sequence[Taps]) -> Sym:
    count = max(map(len, rows))
    taps: list[tuple[int, float]] = []
    for *others, (last, weight) in rows:  # a short row repeats its last tap: a weight of 0 would make NaN of inf
        taps += [*others, *[(last, weight / (count - len(others)))] * (count - len(others))]
    ids = [min(max(index, 0), x.shape[axis] - 1) for index, _ in taps]
    y = taken(x, x.builder.call(constant, values=ids, shape=[len(ids)], dtype="i64"), axis)
    if count == 1:
        return y
    if not dtypes.is_float(x.dtype):
        raise Unsupported("on integers")
    y = widened(reshaped(y, (*x.shape[:axis], len(rows), count, *x.shape[axis + 1 :])))
    shape = (len(rows), count, *[1] * (x.ndim - axis - 1))
    return (y * x.builder.call(constant, values=[w for _, w in taps], shape=shape, dtype=y.dtype)).sum([axis + 1])


def _source(index: int, step: float, align_corners: bool) -> float:
    return index * step if align_corners else (index + 0.5) * step - 0.5


def _linear(index: int, step: float, align_corners: bool) -> Taps:
    left, t = divmod(max(_source(index, step, align_corners), 0.0), 1)
    return [(int(left), 1 - t), (int(left) + 1, t)]


def _cubic(index: int, step: float, align_corners: bool) -> Taps:
    """Keys' cubic convolution kernel, with a = -0.75."""

    def weight(d: float) -> float:
        return (1.25 * d - 2.25) * d * d + 1 if d <= 1 else -0.75 * (d - 1) * (d - 2) ** 2

    left, t = divmod(_source(index, step, align_corners), 1)
    return [(int(left) + tap, weight(abs(t - tap))) for tap in (-1, 0, 1, 2)]


def _resized(x: Sym, output_size: Ints | None, scale_factors: Factors) -> Iterator[tuple[int, int, int, float | None]]:
    """Each axis that changes, with its old size, its new one, and the factor if one is given."""
    for dim, old in enumerate(x.shape[2:]):
        factor = scale_factors[dim] if scale_factors else None
        new = output_size[dim] if output_size else int(old * (factor or 1))
        if new != old:
            yield dim + 2, old, check_table_length(new), factor
        elif factor not in (None, 1):
            raise Unsupported("with a scale factor that leaves a size as it is")  # its kernels disagree there


def _interpolation(taps: Callable[[int, float, bool], Taps], *names: str) -> None:
    @lowering(*(f"{name}.vec" for name in names))
    def _(x: Sym, output_size: Ints | None, scale_factors: Factors, align_corners: bool = False) -> Sym:
        y = x
        for axis, old, new, factor in _resized(x, output_size, scale_factors):
            step = (old - 1) / max(new - 1, 1) if align_corners else 1 / factor if factor else old / new
            y = _resampled(y, axis, [taps(i, step, align_corners) for i in range(new)])
        return y.astype(x.dtype)


def _takes_short_cuts(call: Call) -> bool:
    """Whether PyTorch picks the CPU kernel that serves small images, and many channels that lie last in memory."""
    meta, sizes = call.arguments["x"].meta, call.result.type.shape[2:]
    channels_last = meta.strides is not None and meta.strides[1] == 1 and meta.type.shape[1] > 3
    return (len(sizes) > 1 and channels_last) or (len(sizes) == 2 and sum(sizes) <= 128)


def _nearest(exact: bool, *names: str) -> None:
    """Rounding can decide which neighbour is the nearest, so this rounds as each of PyTorch's kernels does."""

    def with_short_cuts(old: int, new: int, step: float) -> list[int]:
        if new == 2 * old and not exact:
            return [i // 2 for i in range(new)]
        return [min(math.floor(single((i + exact / 2) * single(step))), old - 1) for i in range(new)]

    def plain(old: int, new: int, step: float, rounded: Callable[[float], float]) -> list[int]:
        places = [rounded(step) * (i + exact / 2) for i in range(new)]
        places = [max(rounded(place - 0.5), 0) + 0.5 if exact else place for place in places]
        return [min(math.floor(single(place)), old - 1) for place in places]

    @lowering(*(f"{name}.vec" for name in names))
    def _(x: Sym, output_size: Ints | None, scale_factors: Factors, *, call: Call) -> Sym:
        y = x
        for axis, old, new, factor in _resized(x, output_size, scale_factors):
            step = 1 / factor if factor else old / new
            ids = backward = with_short_cuts(old, new, step)
            if not _takes_short_cuts(call):
                ids = plain(old, new, step, float if x.dtype == "f64" else single)
            if ids != backward:
                y = without_known_gradient(y, _OTHER_NEIGHBOURS)
            y = _resampled(y, axis, [[(index, 1.0)] for index in ids])
        return y


_nearest(False, *(f"upsample_nearest{n}d" for n in (1, 2, 3)))
_nearest(True, *(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)))
_interpolation(_linear, "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
_interpolation(_cubic, "upsample_bicubic2d")


@lowering(*(f"{prefix}adaptive_avg_pool{n}d" for prefix in ("", "_") for n in (1, 2, 3)))
def adaptive_avg_pool(x: Sym, output_size: Ints, *, call: Call) -> Sym:
    sizes = dict(enumerate(output_size, x.ndim - len(output_size)))
    y = mean(x, axis=whole, keepdims=True) if (whole := [axis for axis in sizes if sizes[axis] == 1]) else x
    for axis, new in sizes.items():
        old = y.shape[axis]
        if old % new:
            check_table_length(old + new)
            spans = [range(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]
            y = _resampled(y, axis, [[(index, 1 / len(span)) for index in span] for span in spans])
        elif old != new:
            y = mean(
                reshaped(y, (*resize_dim(y.shape, axis, new)[: axis + 1], old // new, *y.shape[axis + 1 :])),
                axis=axis + 1,
            )
    return y.astype(call.dtype)
