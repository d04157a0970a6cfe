"""Convolution and pooling over [batch, channels, *space], built on sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from ircli.ir import Factors, IllFormed, Number, OpDef, Shape, Site, Sym, TensorType, dtypes
from ircli.ir.attrs import BOOL, NUMBER, PAIRS, POSITIVE, SIZES, STEPS
from ircli.ir.factors import Dim, Label
from ircli.ops.contraction import einsum
from ircli.ops.creation import full
from ircli.ops.indexing import take_along_axis
from ircli.ops.reduction import argmax, mean
from ircli.ops.shape import Pairs, pad, slice_

T = TypeVar("T")
_SLIDING = {"stride": STEPS(1), "dilation": STEPS(1)}
_POOLING = {"size": STEPS, "stride": STEPS(None), "padding": PAIRS(0)}


def per_dim(values: Sequence[T], count: int) -> tuple[T, ...]:
    """One value per spatial dimension; a single one serves for all."""
    if count < 1:
        raise IllFormed("needs a batch, a channel and at least one spatial dimension")
    if len(values) not in (1, count):
        raise IllFormed(f"{list(values)} needs one entry, or one for each of the {count} spatial dimensions")
    return tuple(values) * (count // len(values))


def _positions(space: Shape, size: Shape, stride: Shape, dilation: Shape) -> Shape:
    size, stride, dilation = (per_dim(values, len(space)) for values in (size, stride, dilation))
    reach = [(k - 1) * d + 1 for k, d in zip(size, dilation)]
    if any(n < r for n, r in zip(space, reach)):
        raise IllFormed(f"a window that reaches over {reach} does not fit into {list(space)}")
    return tuple((n - r) // s + 1 for n, r, s in zip(space, reach, stride))


def _batch_and_channels(y: TensorType, x: TensorType, linear: bool = True, **attrs: Any) -> Factors:
    ins, outs = (["n", "c", *[None] * (tensor.ndim - 2)] for tensor in (x, y))
    return Factors([ins], [outs], [[0]] if linear else ())


unfold = OpDef(
    "unfold",
    "x",
    "The sliding windows of x, as [batch, channels, *positions, *size].",
    {"size": STEPS, **_SLIDING},
)
unfold.factors(_batch_and_channels)
unfold.gradient(lambda g, y, x, size, **sliding: fold(g, space=x.shape[2:], **sliding))


@unfold.types
def _(x: TensorType, size: Shape, **sliding: Shape) -> TensorType:
    return x.reshaped(x.shape[:2] + _positions(x.shape[2:], size, **sliding) + per_dim(size, x.ndim - 2))


fold: OpDef = OpDef(
    "fold",
    "x",
    "Windows added back into [batch, channels, *space]: the transpose of unfold.",
    {"space": SIZES, **_SLIDING},
)
fold.factors(_batch_and_channels)
fold.gradient(lambda g, y, x, space, **sliding: unfold(g, size=x.shape[y.ndim :], **sliding))


@fold.types
def _(x: TensorType, space: Shape, **sliding: Shape) -> TensorType:
    count = len(space)
    if x.ndim != 2 + 2 * count or x.shape[2:-count] != _positions(space, x.shape[-count:], **sliding):
        raise IllFormed(f"x is not the windows of a space of {list(space)}")
    return x.reshaped(x.shape[:2] + space)


def _pad_space(x: Sym, padding: Pairs, value: Number = 0) -> Sym:
    widths = per_dim(padding, x.ndim - 2)
    return pad(x, widths=[(0, 0), (0, 0), *widths], value=value) if any(map(any, widths)) else x


def _crop_space(x: Sym, padding: Pairs) -> Sym:
    for dim, (before, after) in enumerate(per_dim(padding, x.ndim - 2), 2):
        x = slice_(x, axis=dim, start=before, stop=x.shape[dim] - after) if before or after else x
    return x


# Padding as an op of its own would move the bounds of the shards, and more than the halos would travel.
unfold_padded = OpDef(
    "unfold_padded",
    "x",
    "As unfold, of x padded with `value`.",
    {**unfold.attrs, "padding": PAIRS(0), "value": NUMBER(0)},
    gives_way=True,
)
unfold_padded.factors(lambda y, x, value, **attrs: _batch_and_channels(y, x, linear=value == 0))
unfold_padded.decomposition(lambda x, padding, value, **attrs: unfold(_pad_space(x, padding, value), **attrs))
unfold_padded.gradient(lambda g, y, x, size, value, **attrs: fold_padded(g, space=x.shape[2:], **attrs))

fold_padded: OpDef = OpDef(
    "fold_padded",
    "x",
    "As fold, into `space` with `padding` around it, which is then dropped: the transpose of unfold_padded.",
    {**fold.attrs, "padding": PAIRS(0)},
    gives_way=True,
)
fold_padded.factors(_batch_and_channels)
fold_padded.gradient(lambda g, y, x, space, **attrs: unfold_padded(g, size=x.shape[y.ndim :], **attrs))


@fold_padded.decomposition
def _(x: Sym, space: Shape, padding: Pairs, **sliding: Shape) -> Sym:
    padded = [size + sum(widths) for size, widths in zip(space, per_dim(padding, len(space)))]
    return _crop_space(fold(x, space=padded, **sliding), padding)


def take_windows(x: Sym, padding: Pairs, value: Number = 0, **attrs: Shape) -> Sym:
    return unfold_padded(x, padding=padding, value=value, **attrs) if any(map(any, padding)) else unfold(x, **attrs)


def add_windows(x: Sym, padding: Pairs, **attrs: Shape) -> Sym:
    return fold_padded(x, padding=padding, **attrs) if any(map(any, padding)) else fold(x, **attrs)


def _split_groups(x: Sym, axis: int, groups: int) -> Sym:
    """Dimension `axis` split into groups and their members. One group needs no dimension."""
    if x.shape[axis] % groups:
        raise IllFormed(f"{x.shape[axis]} channels do not make {groups} groups")
    return x if groups == 1 else x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _letters(x: Sym, w: Sym, groups: int) -> tuple[str, str, str]:
    if x.ndim != w.ndim or not 3 <= x.ndim <= 5:
        raise IllFormed("x and w need two leading dimensions and the same one to three spatial ones")
    return "g" if groups > 1 else "", "xyz"[: x.ndim - 2], "uvw"[: x.ndim - 2]


def _convolution_factors(y: TensorType, x: TensorType, groups: int, transposed: bool) -> Factors:
    space: list[Dim] = [None] * (x.ndim - 2)
    sizes: dict[Label, int] = {"g": groups, "c": x.shape[1] // groups, "o": y.shape[1] // groups}
    ins: Dim = "c" if groups == 1 else ("g", "c")
    outs: Dim = "o" if groups == 1 else ("g", "o")
    weight: list[Dim] = [ins, "o"] if transposed else [outs, "c"]
    operands: list[list[Dim]] = [["n", ins, *space], [*weight, *space]]
    unsharded = "co" if x.shape[1] else "gco"  # a rank tells its groups by its channels
    return Factors(operands, [["n", outs, *space]], [[0], [1]], sizes=sizes, whole=unsharded if groups > 1 else "")


def _local_groups(site: Site, groups: int, **attrs: Any) -> dict[str, Any]:
    (start, stop), channels = site.operands[0][1], site.shapes[0][1]
    return {"groups": groups * (stop - start) // channels} if groups > 1 and channels else {}


conv = OpDef(
    "conv",
    "x, w",
    "The cross-correlation of x with w, which is [out channels, in channels / groups, *size].",
    {**_SLIDING, "padding": PAIRS(0), "groups": POSITIVE(1)},
)
conv.factors(lambda y, x, w, groups, **attrs: _convolution_factors(y, x, groups, transposed=False))
conv.flops(lambda y, x, w, **attrs: 2 * y.size * math.prod(w.shape[1:]))
conv.local(_local_groups)


@conv.decomposition
def _(x: Sym, w: Sym, padding: Pairs, groups: int, **sliding: Shape) -> Sym:
    g, positions, window = _letters(x, w, groups)
    if x.shape[1] != w.shape[1] * groups:
        raise IllFormed(f"x has {x.shape[1]} channels, but w takes {w.shape[1] * groups}")
    windows = take_windows(x, padding, 0, size=w.shape[2:], **sliding)
    equation = f"n{g}c{positions}{window},{g}oc{window}->n{g}o{positions}"
    y = einsum(_split_groups(windows, 1, groups), _split_groups(w, 0, groups), equation=equation)
    return y.reshape((x.shape[0], w.shape[0], *windows.shape[2 : x.ndim]))


conv_transpose = OpDef(
    "conv_transpose",
    "x, w",
    "The transpose of conv; w is [in channels, out channels / groups, *size]. `extra` lengthens the result.",
    {**conv.attrs, "extra": SIZES(0)},
)
conv_transpose.factors(lambda y, x, w, groups, **attrs: _convolution_factors(y, x, groups, transposed=True))
conv_transpose.flops(lambda y, x, w, **attrs: 2 * x.size * math.prod(w.shape[1:]))
conv_transpose.local(_local_groups)


@conv_transpose.decomposition
def _(x: Sym, w: Sym, stride: Shape, dilation: Shape, padding: Pairs, groups: int, extra: Shape) -> Sym:
    g, positions, window = _letters(x, w, groups)
    if x.shape[1] != w.shape[0]:
        raise IllFormed(f"x has {x.shape[1]} channels, but w takes {w.shape[0]}")
    count = x.ndim - 2
    equation = f"n{g}c{positions},{g}co{window}->n{g}o{positions}{window}"
    windows = einsum(_split_groups(x, 1, groups), _split_groups(w, 0, groups), equation=equation)
    windows = windows.reshape((x.shape[0], w.shape[1] * groups, *x.shape[2:], *w.shape[2:]))
    steps = zip(x.shape[2:], w.shape[2:], per_dim(stride, count), per_dim(dilation, count))
    reached, extra = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in steps], per_dim(extra, count)
    space = tuple(n + more - sum(widths) for n, more, widths in zip(reached, extra, per_dim(padding, count)))
    if min(space) > 0 and all(more < s for more, s in zip(extra, per_dim(stride, count))):
        return add_windows(windows, padding, space=space, stride=stride, dilation=dilation)
    y = fold(windows, space=reached, stride=stride, dilation=dilation)
    return _crop_space(_pad_space(y, tuple((0, more) for more in extra)), padding)


max_pool = OpDef(
    "max_pool",
    "x",
    "The largest element of each window. `stride` defaults to `size`.",
    {**_POOLING, "dilation": STEPS(1)},
)
max_pool.factors(lambda y, x, **attrs: _batch_and_channels(y, x, linear=False))


@max_pool.decomposition
def _(x: Sym, size: Shape, stride: Shape | None, padding: Pairs, dilation: Shape) -> Sym:
    if not dtypes.is_float(x.dtype):
        raise IllFormed("takes floats")
    windows = take_windows(x, padding, -math.inf, size=size, stride=stride or size, dilation=dilation)
    shape = windows.shape[: x.ndim]
    flat = windows.reshape((*shape, math.prod(windows.shape[x.ndim :])))
    # Choosing by index gives all of the gradient to the first of equal elements, as the frameworks do.
    return take_along_axis(flat, argmax(flat, axis=-1, keepdims=True), axis=-1).reshape(shape)


avg_pool = OpDef(
    "avg_pool",
    "x",
    "The average of each window. `stride` defaults to `size`.",
    {**_POOLING, "count_padding": BOOL(True)},
)
avg_pool.factors(_batch_and_channels)


@avg_pool.decomposition
def _(x: Sym, size: Shape, stride: Shape | None, padding: Pairs, count_padding: bool) -> Sym:
    def average(tensor: Sym) -> Sym:
        windows = take_windows(tensor, padding, size=size, stride=stride or size)
        return mean(windows, axis=tuple(range(x.ndim, windows.ndim)))

    y = average(x)
    if count_padding or not any(map(any, padding)):
        return y
    return y / average(x.builder.call(full, shape=(1, 1, *x.shape[2:]), value=1, dtype=y.dtype))
