"""Convolution, pooling and sliding windows. PyTorch lets all of them go without a batch dimension."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ircli.formats.pytorch.aten.parts import fill_tensor
from ircli.formats.pytorch.aten.registry import lowering
from ircli.ir import Shape, Sym
from ircli.ops import convolution as ops
from ircli.ops.elementwise import floor_divide, maximum, not_equal, remainder, where
from ircli.ops.lib import images
from ircli.ops.lib.creation import iota
from ircli.ops.lib.shapes import Ints, align_vector, drop_axes, insert_axis
from ircli.ops.reduction import argmax, max_
from ircli.ops.shape import Pairs, pad

Sizes = int | Ints


def _per_dim(values: Sizes, count: int) -> Shape:
    return ops.per_dim([values] if isinstance(values, int) else values, count)


def _apply_batched(x: Sym, count: int, apply: Callable[[Sym], Sym]) -> Sym:
    return apply(x) if x.ndim == count + 2 else drop_axes(apply(insert_axis(x, 0)), [0])


@lowering("convolution", "conv1d", "conv2d", "conv3d")
def convolution(
    x: Sym,
    weight: Sym,
    bias: Sym | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Sym:
    count = weight.ndim - 2
    if isinstance(padding, str):
        lost = [(k - 1) * d if padding == "same" else 0 for k, d in zip(weight.shape[2:], _per_dim(dilation, count))]
        widths = [(n // 2, n - n // 2) for n in lost]
    else:
        widths = [(n, n) for n in _per_dim(padding, count)]
    attrs = {"stride": stride, "padding": widths, "dilation": dilation, "groups": groups}
    op, attrs = (ops.conv_transpose, {**attrs, "extra": output_padding}) if transposed else (ops.conv, attrs)
    y = _apply_batched(x, count, lambda batch: op(batch, weight, **attrs))
    return y + align_vector(bias, 0, count + 1) if bias else y


lowering("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")(partial(convolution, transposed=True))


class _Windows:
    """Where a pooling's windows lie. `ceil_mode` adds a last one that hangs over the end, hence `widths`."""

    def __init__(self, space: Shape, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> None:
        self.space = space
        self.size, self.stride, self.padding, self.dilation = (
            _per_dim(values, len(space)) for values in (size, stride or size, padding, dilation)
        )
        self.overhang = []
        for n, k, s, p, d in zip(space, self.size, self.stride, self.padding, self.dilation):
            last = n + 2 * p - (k - 1) * d - 1  # where the last window that fits could start
            more = -last % s
            self.overhang.append(more if ceil and last + more < n + p else 0)
        self.widths: Pairs = tuple((p, p + more) for p, more in zip(self.padding, self.overhang))

    def find_maxima(self, x: Sym) -> Sym:
        return ops.max_pool(x, size=self.size, stride=self.stride, padding=self.widths, dilation=self.dilation)

    def locate_maxima(self, x: Sym) -> Sym:
        """As an index into the flattened space."""
        wide = pad(x, widths=[(0, 0), (0, 0), *self.widths], value=-math.inf)
        windows = ops.unfold(wide, size=self.size, stride=self.stride, dilation=self.dilation)
        shape = windows.shape[: x.ndim]
        windows = windows.reshape((*shape, math.prod(self.size)))
        last_nan = max_(where(not_equal(windows, windows), iota(x.builder, windows.shape, x.ndim), -1), axis=-1)
        chosen = where(last_nan < 0, argmax(windows, axis=-1), last_nan)
        flat = fill_tensor(x.builder, (), 0, "i64")
        for dim, n in enumerate(self.space):
            tap = remainder(floor_divide(chosen, math.prod(self.size[dim + 1 :])), self.size[dim])
            start = iota(x.builder, shape, dim + 2) * self.stride[dim] - self.padding[dim]
            place = start + tap * self.dilation[dim]  # in the padding only if the window holds nothing but -inf
            flat = flat * n + maximum(place, remainder(place, self.dilation[dim]))
        return flat

    def average(self, x: Sym, count_padding: bool, divisor: int | None) -> Sym:
        sliding = {"size": self.size, "stride": self.stride}
        y = ops.avg_pool(x, padding=self.widths, count_padding=count_padding or bool(divisor), **sliding)
        if divisor:
            return y * (math.prod(self.size) / divisor)
        if not count_padding or not any(self.overhang):
            return y
        counted = fill_tensor(x.builder, (1, 1, *(n + 2 * p for n, p in zip(self.space, self.padding))), 1, x.dtype)
        return y / ops.avg_pool(counted, padding=[(0, more) for more in self.overhang], **sliding)


def max_pool(
    x: Sym,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    count: int,
) -> tuple[Sym, Sym]:
    windows = _Windows(x.shape[-count:], kernel_size, stride, padding, dilation, ceil_mode)
    return _apply_batched(x, count, windows.find_maxima), _apply_batched(x, count, windows.locate_maxima)


def avg_pool(
    x: Sym,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    count: int,
) -> Sym:
    windows = _Windows(x.shape[-count:], kernel_size, stride, padding, 1, ceil_mode)
    return _apply_batched(x, count, lambda batch: windows.average(batch, count_include_pad, divisor_override))


for _count in (1, 2, 3):
    lowering(f"max_pool{_count}d", f"max_pool{_count}d_with_indices")(partial(max_pool, count=_count))
    lowering(f"avg_pool{_count}d")(partial(avg_pool, count=_count))


@lowering("im2col")
def im2col(x: Sym, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Sym:
    widths = [(n, n) for n in _per_dim(padding, 2)]
    return _apply_batched(x, 2, lambda batch: images.im2col(batch, kernel_size, stride, dilation, widths))


@lowering("col2im")
def col2im(x: Sym, output_size: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Sym:
    space, size, stride, dilation = (_per_dim(values, 2) for values in (output_size, kernel_size, stride, dilation))
    widths = [(n, n) for n in _per_dim(padding, 2)]
    return _apply_batched(x, 1, lambda batch: images.col2im(batch, space, size, stride, dilation, widths))
