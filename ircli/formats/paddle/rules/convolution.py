"""Convolutions, plain and transposed, and their sliding windows."""

from __future__ import annotations

from ircli.formats.paddle.registry import Ints, lowers, require
from ircli.formats.paddle.rules.shape import channel_dim, from_format, to_format
from ircli.ir import Sym
from ircli.ops.convolution import conv, conv_transpose
from ircli.ops.lib import images
from ircli.ops.lib.shapes import align_vector
from ircli.ops.shape import Pairs


def padding_of(space: Ints, size: Ints, strides: Ints, paddings: Ints, algorithm: str) -> Pairs:
    """Before and after each spatial dimension. Paddle lists one number for each, or two."""
    require(algorithm in ("EXPLICIT", "SAME", "VALID"), f"padding {algorithm!r}")
    if algorithm == "EXPLICIT":
        both = paddings if len(paddings) == 2 * len(space) else tuple(width for width in paddings for _ in range(2))
        require(len(both) == 2 * len(space), f"paddings {list(paddings)}")
        return tuple(zip(both[::2], both[1::2]))
    missing = (max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in zip(space, size, strides, strict=True))
    return tuple((total // 2, total - total // 2) if algorithm == "SAME" else (0, 0) for total in missing)


@lowers("conv2d conv3d depthwise_conv2d", "x, w, g")
@lowers("depthwise_conv2d_bias depthwise_conv3d_bias", "x, w, bias, g")
def _conv(
    x: Sym,
    w: Sym,
    bias: Sym | None,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Sym:
    x = from_format(x, data_format)
    padding = padding_of(x.shape[2:], w.shape[2:], strides, paddings, padding_algorithm)
    dilation = 1 if padding_algorithm == "SAME" else dilations
    y = to_format(conv(x, w, stride=strides, dilation=dilation, padding=padding, groups=groups), data_format)
    return y + align_vector(bias, channel_dim(data_format, y.ndim), y.ndim) if bias else y


@lowers("conv2d_transpose depthwise_conv2d_transpose", "x, w, g, output_size")
@lowers("conv3d_transpose", "x, w, g")
def _conv_transpose(
    x: Sym,
    w: Sym,
    output_size: Ints = (),
    *,
    strides: Ints,
    paddings: Ints,
    output_padding: Ints = (),
    padding_algorithm: str,
    groups: int,
    dilations: Ints,
    data_format: str,
) -> Sym:
    x = from_format(x, data_format)
    space, size = x.shape[2:], w.shape[2:]
    padding = padding_of(space, size, strides, paddings, padding_algorithm)
    dilation = (1,) * len(size) if padding_algorithm == "SAME" else dilations
    extra = output_padding or (0,)
    if output_size:
        dims = zip(output_size, space, size, strides, dilation, padding, strict=True)
        extra = tuple(wanted - ((n - 1) * s + (k - 1) * d + 1 - sum(crop)) for wanted, n, k, s, d, crop in dims)
    y = conv_transpose(x, w, stride=strides, dilation=dilation, padding=padding, groups=groups, extra=extra)
    return to_format(y, data_format)


@lowers("unfold", "x, g")
def _unfold(x: Sym, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Sym:
    top, left, bottom, right = paddings
    return images.im2col(x, kernel_sizes, strides, dilations, [(top, bottom), (left, right)])


@lowers("fold", "x, g")
def _fold(x: Sym, *, output_sizes: Ints, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Sym:
    top, left, bottom, right = paddings
    return images.col2im(x, output_sizes, kernel_sizes, strides, dilations, [(top, bottom), (left, right)])
