"""Interpolation and adaptive pooling. Along each axis in turn, a result is a weighted sum of a few fixed elements."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import IllFormed, Sym, dtypes
from ircli.ops.creation import constant
from ircli.ops.lib.indexing import take_positions
from ircli.ops.lib.shapes import Ints, split_axis
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import mean
from ircli.support.limits import check_table_length

Taps = Sequence[tuple[int, float]]  # the indices that one element of a result reads, each with its weight


def linear_taps(source: float) -> Taps:
    left, t = divmod(source, 1)
    return [(int(left), 1 - t), (int(left) + 1, t)]


def cubic_taps(source: float) -> Taps:
    """Keys' cubic convolution kernel, with a = -0.75."""

    def weight(d: float) -> float:
        return (1.25 * d - 2.25) * d * d + 1 if d <= 1 else -0.75 * (d - 1) * (d - 2) ** 2

    left, t = divmod(source, 1)
    return [(int(left) + tap, weight(abs(t - tap))) for tap in (-1, 0, 1, 2)]


def resample(x: Sym, axis: int, rows: Sequence[Taps]) -> Sym:
    """The weights of a row sum to 1, and an index outside x reads its edge. Sums are in f32 at least, and stay so."""
    count = max(map(len, rows))
    taps: list[tuple[int, float]] = []
    for *others, (last, weight) in rows:  # a short row repeats its last tap: a weight of 0 would make NaN of inf
        taps += [*others, *[(last, weight / (count - len(others)))] * (count - len(others))]
    y = take_positions(x, [min(max(index, 0), x.shape[axis] - 1) for index, _ in taps], axis)
    if count == 1:
        return y
    if not dtypes.is_float(x.dtype):
        raise IllFormed("ircli takes no weighted sums of integers")
    y = upcast_half(split_axis(y, axis, (len(rows), count)))
    shape = (len(rows), count, *[1] * (x.ndim - axis - 1))
    return (y * x.builder.call(constant, values=[w for _, w in taps], shape=shape, dtype=y.dtype)).sum([axis + 1])


def adaptive_windows(old: int, new: int) -> list[range]:
    check_table_length(old + new)
    return [range(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]


def adaptive_avg_pool(x: Sym, output_size: Ints) -> Sym:
    """`output_size` has the sizes of the last axes."""
    sizes = dict(enumerate(output_size, x.ndim - len(output_size)))
    reduced = [axis for axis, new in sizes.items() if new == 1]
    y = mean(x, axis=reduced, keepdims=True) if reduced else x
    for axis, new in sizes.items():
        old = y.shape[axis]
        if old % new:
            y = resample(y, axis, [[(i, 1 / len(window)) for i in window] for window in adaptive_windows(old, new)])
        elif old != new:
            y = mean(split_axis(y, axis, (new, -1)), axis=axis + 1)
    return y.astype(x.dtype)
