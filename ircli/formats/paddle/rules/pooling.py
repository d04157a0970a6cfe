"""Pooling: fixed, adaptive and global."""

from __future__ import annotations

import math

from ircli.formats.paddle.registry import Ints, lowers, require
from ircli.formats.paddle.rules.convolution import padding_of
from ircli.formats.paddle.rules.shape import from_format, to_format
from ircli.ir import Sym, dtypes
from ircli.ops.convolution import avg_pool, max_pool
from ircli.ops.elementwise import logical_or, where
from ircli.ops.lib.creation import iota
from ircli.ops.lib.indexing import take_positions
from ircli.ops.lib.resampling import adaptive_avg_pool, adaptive_windows
from ircli.ops.lib.shapes import align_vector
from ircli.ops.shape import Pairs, pad

_LOWEST_F32 = -dtypes.FLOAT_FORMATS["f32"].largest


def _adaptive_max_pool(x: Sym, counts: Ints) -> Sym:
    """Where windows overlap or differ in size, they are first laid side by side, each filled up to one size."""
    size = []
    for dim, (n, count) in enumerate(zip(x.shape[2:], counts, strict=True), 2):
        windows = adaptive_windows(n, count)
        width = max(map(len, windows))
        x = take_positions(x, [min(window.start + i, window[-1]) for window in windows for i in range(width)], dim)
        size.append(width)
    return max_pool(x, size=size)


def _extend_padding(x: Sym, size: Ints, strides: Ints, padding: Pairs, ceil_mode: bool) -> Pairs:
    """The padding that makes room for an incomplete window: the last in `ceil_mode`, or one larger than x."""
    roomy = []
    for n, k, s, (before, after) in zip(x.shape[2:], size, strides, padding, strict=True):
        spare = n + before + after - k
        steps = int((spare + (s - 1 if ceil_mode else 0)) / s)  # Paddle rounds towards zero
        roomy.append((before, after + max(steps * s - spare, 0)))
    return tuple(roomy)


def _pool_fixed(x: Sym, size: Ints, strides: Ints, padding: Pairs, exclusive: bool, largest: bool) -> Sym:
    """Paddle's maximum of padding alone is the lowest f32. Its average is 0, but 0 / 0 right beside x."""
    if largest:
        y = max_pool(x, size=size, stride=strides, padding=padding)
    else:
        y = _avg_pool(x, size, strides, padding, exclusive)
    for dim, (k, s, (before, _)) in enumerate(zip(size, strides, padding), 2):
        low, high = 1 - k, x.shape[dim] - 1  # the starts of the windows that reach x
        if not largest:
            low, high = low - 1, high + 1 + (0 if exclusive else before)
        if -before < low or (y.shape[dim] - 1) * s - before > high:
            starts = align_vector(iota(x.builder, (y.shape[dim],)) * s - before, dim, y.ndim)
            y = where(logical_or(starts < low, starts > high), _LOWEST_F32 if largest else 0.0, y)
    return y


def _avg_pool(x: Sym, size: Ints, strides: Ints, padding: Pairs, exclusive: bool) -> Sym:
    if not exclusive:  # Paddle then counts as much padding after a dimension as there is before it, and no more
        counted = [(before, min(before, after)) for before, after in padding]
        if tuple(counted) == padding:
            return avg_pool(x, size=size, stride=strides, padding=padding)
        x = pad(x, widths=[(0, 0), (0, 0), *counted])
        padding = tuple((0, max(after - before, 0)) for before, after in padding)
    return avg_pool(x, size=size, stride=strides, padding=padding, count_padding=False)


@lowers("pool2d", "x, _, g, kernel_size")
@lowers("pool3d", "x, _, g")
def _pool(
    x: Sym,
    kernel_size: Ints,
    *,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str = "EXPLICIT",
) -> Sym:
    require(pooling_type in ("max", "avg"), f"pooling_type {pooling_type!r}")
    x, largest = from_format(x, data_format), pooling_type == "max"
    if global_pooling or adaptive:
        counts = (1,) * (x.ndim - 2) if global_pooling else kernel_size
        y = _adaptive_max_pool(x, counts) if largest else adaptive_avg_pool(x, counts)
    else:
        padding = padding_of(x.shape[2:], kernel_size, strides, paddings, padding_algorithm)
        padding = _extend_padding(x, kernel_size, strides, padding, ceil_mode)
        y = _pool_fixed(x, kernel_size, strides, padding, exclusive, largest)
    return to_format(y, data_format)


@lowers("lp_pool2d", "x, _, g", ignores="exclusive pooling_type")
def _lp_pool(
    x: Sym,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool,
    data_format: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
    norm_type: float,
) -> Sym:
    require(not global_pooling and not adaptive and math.isfinite(norm_type), "adaptive windows or an infinite norm")
    x = from_format(x, data_format)
    padding = padding_of(x.shape[2:], kernel_size, strides, paddings, padding_algorithm)
    padding = _extend_padding(x, kernel_size, strides, padding, ceil_mode)
    total = avg_pool(x**norm_type, size=kernel_size, stride=strides, padding=padding) * float(math.prod(kernel_size))
    return to_format(total ** (1 / norm_type), data_format)


@lowers("max_pool2d_with_index max_pool3d_with_index", "x, _, g")
def _max_pool_with_index(
    x: Sym, *, kernel_size: Ints, strides: Ints, paddings: Ints, global_pooling: bool, adaptive: bool, ceil_mode: bool
) -> tuple[Sym, None]:
    """Adaptive max pooling exports as this op, with the indices unread."""
    y = _pool(
        x,
        kernel_size,
        strides=strides,
        paddings=paddings,
        ceil_mode=ceil_mode,
        pooling_type="max",
        global_pooling=global_pooling,
        adaptive=adaptive,
    )
    return y, None
