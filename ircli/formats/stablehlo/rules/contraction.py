"""Matrix products and convolutions."""

from __future__ import annotations

import re
from collections.abc import Callable
from string import ascii_letters

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.arithmetic import convert_dtype
from ircli.formats.stablehlo.rules.arranging import arrange_dims, pad_edges
from ircli.formats.unsupported import Unsupported
from ircli.ir import IllFormed, Shape, Sym, dtypes
from ircli.ops.contraction import einsum
from ircli.ops.convolution import conv, conv_transpose
from ircli.ops.shape import flip


def _accumulate_product(op: Use, product: Callable[[Sym, Sym], Sym], x: Sym, y: Sym) -> Sym:
    """A result that is wider than the operands asks for sums of that width."""
    dtype = dtypes.promote(x.dtype, y.dtype, op.dtype)
    dtype = "i32" if dtype == "bool" else dtype
    return convert_dtype(product(x.astype(dtype), y.astype(dtype)), op.dtype)


def _einsum(op: Use, x: Sym, y: Sym, equation: str) -> Sym:
    return _accumulate_product(op, lambda x, y: einsum(x, y, equation=equation), x, y)


@lowering("stablehlo.dot_general")
def _(op: Use, x: Sym, y: Sym) -> Sym:
    numbers = op.with_attrs(op.attr("dot_dimension_numbers"))
    left, right = list(ascii_letters[: x.ndim]), list(ascii_letters[x.ndim : x.ndim + y.ndim])
    shared: dict[str, list[str]] = {"batching": [], "contracting": []}
    for role, letters in shared.items():
        ours, theirs = numbers.dims(f"lhs_{role}_dimensions", x.ndim), numbers.dims(f"rhs_{role}_dimensions", y.ndim)
        for i, j in zip(ours, theirs, strict=True):
            if x.shape[i] != y.shape[j]:
                raise IllFormed(f"{role} dimensions have the sizes {x.shape[i]} and {y.shape[j]}")
            right[j] = left[i]
            letters.append(left[i])
    free = [letter for letter in left + right if letter not in shared["batching"] + shared["contracting"]]
    return _einsum(op, x, y, f"{''.join(left)},{''.join(right)}->{''.join(shared['batching'] + free)}")


lowering("stablehlo.dot")(lambda op, x, y: _accumulate_product(op, Sym.__matmul__, x, y))


def _regroup_channels(x: Sym, groups: int, transposed: bool = False) -> Sym:
    """[groups * a, b, ...] as [a, groups * b, ...] or, `transposed`, as [groups * b, a, ...]."""
    a, b, *space = x.shape
    rest = range(3, x.ndim + 1)
    if groups == 1:
        return x.transpose((1, 0, *range(2, x.ndim))) if transposed else x
    x = x.reshape((groups, a // groups, b, *space))
    if transposed:
        return x.transpose((0, 2, 1, *rest)).reshape((groups * b, a // groups, *space))
    return x.transpose((1, 0, 2, *rest)).reshape((a // groups, groups * b, *space))


@lowering("stablehlo.convolution")
def convolution(op: Use, x: Sym, w: Sym) -> Sym:
    x_dims, w_dims, y_dims = (
        re.findall(r"\w+", order) for order in re.findall(r"(?s)\[.*?\]", op.attr("dimension_numbers"))
    )
    if not (x.type.size and w.type.size) and op.written.result_types[0].static:
        return op.builder.fill(0, op.shape, op.dtype)
    if x.ndim > 5:
        raise Unsupported("over more than three dimensions")
    space = [str(dim) for dim in range(max(x.ndim - 2, 1))]  # ircli's has at least one
    ones, zeros = (1,) * len(space), (0, 0) * len(space)
    x, w = arrange_dims(x, x_dims, ["b", "f", *space]), arrange_dims(w, w_dims, ["o", "i", *space])
    # A group of the batch meets one group of output features, just as a group of features does.
    batch_groups = op.attr("batch_group_count")
    x, groups = _regroup_channels(x, batch_groups), batch_groups * op.attr("feature_group_count")
    stride, spread, dilation = (op.ints(key, ()) or ones for key in ("window_strides", "lhs_dilation", "rhs_dilation"))
    padding = op.ints("padding", ()) or zeros
    low, high = padding[::2], padding[1::2]
    reversed_ = [bool(flag) for flag in op.ints("window_reversal", ()) or zeros[::2]]

    def flip_window(w: Sym, flags: list[bool]) -> Sym:
        axes = [axis for axis, flag in enumerate(flags, 2) if flag and w.shape[axis] > 1]
        return flip(w, axis=axes) if axes else w

    def convolve_directly(x: Sym, w: Sym) -> Sym:
        crops = min(padding) < 0  # `conv` only adds elements
        before, after = ((0, 0, *(side if crops else zeros[::2])) for side in (low, high))
        x = pad_edges(x, 0, before, after, (0, 0, *(step - 1 for step in spread)))
        widths = 0 if crops else list(zip(low, high))
        return conv(x, flip_window(w, reversed_), stride=stride, dilation=dilation, padding=widths, groups=groups)

    def convolve_transposed(x: Sym, w: Sym) -> Sym:
        """Multiplies none of the zeros between the elements of x."""
        w = _regroup_channels(flip_window(w, [not flag for flag in reversed_]), groups, transposed=True)

        def beyond_the_reach(side: Shape) -> Shape:
            return tuple(width - (k - 1) * d for width, k, d in zip(side, w.shape[2:], dilation, strict=True))

        before, after = beyond_the_reach(low), beyond_the_reach(high)
        sliding = {"stride": spread, "dilation": dilation, "groups": groups}
        if max(before) > 0:  # conv_transpose adds nothing in front, and a crop may reach into what is added
            return pad_edges(conv_transpose(x, w, **sliding), 0, (0, 0, *before), (0, 0, *after))
        cropped = [(-a, max(-b, 0)) for a, b in zip(before, after)]
        return conv_transpose(x, w, padding=cropped, extra=[max(b, 0) for b in after], **sliding)

    convolve = convolve_transposed if spread != ones == stride and x.type.size else convolve_directly
    y = _accumulate_product(op, convolve, x, w)
    return arrange_dims(y, ["b", "f", *space], y_dims)
