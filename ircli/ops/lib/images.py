"""Moving the pixels of images between space and channels. Channels come before height and width."""

from __future__ import annotations

from math import prod

from ircli.ir import Sym
from ircli.ops.convolution import fold, unfold
from ircli.ops.lib.padding import Widths, pad_or_crop
from ircli.ops.lib.shapes import Ints, move_axes, reshape_once


def im2col(x: Sym, size: Ints, stride: Ints, dilation: Ints, padding: Widths) -> Sym:
    """A column for each sliding window of a batch of images."""
    windows = move_axes(unfold(pad_or_crop(x, padding), size=size, stride=stride, dilation=dilation), [2, 3], [4, 5])
    return reshape_once(windows, (x.shape[0], prod(windows.shape[1:4]), prod(windows.shape[4:])))


def col2im(x: Sym, output_size: Ints, size: Ints, stride: Ints, dilation: Ints, padding: Widths) -> Sym:
    """The transpose of `im2col`."""
    space = [n + before + after for n, (before, after) in zip(output_size, padding)]
    positions = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(space, size, stride, dilation)]
    windows = reshape_once(x, (x.shape[0], x.shape[1] // prod(size), *size, *positions))
    padded = fold(move_axes(windows, [2, 3], [4, 5]), space=space, stride=stride, dilation=dilation)
    return pad_or_crop(padded, [(-before, -after) for before, after in padding])


def pixel_shuffle(x: Sym, factor: int) -> Sym:
    *batch, channels, height, width = x.shape
    blocks = reshape_once(x, (*batch, channels // factor**2, factor, factor, height, width))
    blocks = move_axes(blocks, [x.ndim - 2, x.ndim - 1], [x.ndim - 1, x.ndim + 1])
    return reshape_once(blocks, (*batch, channels // factor**2, height * factor, width * factor))


def pixel_unshuffle(x: Sym, factor: int) -> Sym:
    *batch, channels, height, width = x.shape
    blocks = reshape_once(x, (*batch, channels, height // factor, factor, width // factor, factor))
    blocks = move_axes(blocks, [x.ndim - 1, x.ndim + 1], [x.ndim - 2, x.ndim - 1])
    return reshape_once(blocks, (*batch, channels * factor**2, height // factor, width // factor))
