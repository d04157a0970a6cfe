"""Ops that mix positions along a dimension, written so that they work on blocks of it: one block for each rank.

Sliding windows need each block with its halo. A choice of the largest elements needs the best of each block.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from ircli.ir import Number, OpDef, Shape, Sym
from ircli.ops.convolution import add_windows, conv, fold, fold_padded, per_dim, take_windows, unfold, unfold_padded
from ircli.ops.creation import arange
from ircli.ops.indexing import take_along_axis, top_k
from ircli.ops.lib.shapes import align_vector, merge_axes, move_axes, slice_axis, split_axis
from ircli.ops.reduction import argmax, argmin, max_, min_, reduced_shape
from ircli.ops.shape import Pairs, join_slices, pad

T = TypeVar("T")
_NO_PADDING: Pairs = ((0, 0),)


class _Slide(NamedTuple):
    """How windows move along one dimension. `before` and `after` are its padding."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @staticmethod
    def along(dim: int, count: int, size: Shape, padding: Pairs, stride: Shape, dilation: Shape) -> _Slide:
        size, stride, dilation = (per_dim(values, count) for values in (size, stride, dilation))
        return _Slide(size[dim], stride[dim], dilation[dim], *per_dim(padding, count)[dim])

    def reach(self, positions: int) -> int:
        return (positions - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def positions(self, length: int) -> int:
        return (self.before + length + self.after - self.reach(1)) // self.stride + 1

    def is_wider_than_its_way(self, positions: int) -> bool:
        return (self.size - 1) * self.dilation > (positions - 1) * self.stride

    def cut(self, x: Sym, along: int, count: int, positions: int, value: Number = 0) -> Sym:
        """For each of `count` blocks of that many positions, all that its windows read."""
        starts = [block * positions * self.stride - self.before for block in range(count)]
        return _join(x, along, starts, [self.reach(positions)] * count, value)


def _join(x: Sym, axis: int, starts: Sequence[int], lengths: Sequence[int], value: Number = 0) -> Sym:
    if [0, *accumulate(lengths)] == [*starts, x.shape[axis]]:
        return x
    return join_slices(x, axis=axis, starts=starts, lengths=lengths, value=value)


def _replace(values: Sequence[T], count: int, dim: int, value: T) -> tuple[T, ...]:
    return tuple(value if index == dim else each for index, each in enumerate(per_dim(values, count)))


def _stack(x: Sym, along: int, count: int, into: int) -> Sym:
    """The blocks of dimension `along` become the major part of the earlier dimension `into`."""
    return merge_axes(move_axes(split_axis(x, along, (count, -1)), [along], [into]), into, into + 2)


def _unstack(x: Sym, along: int, count: int, into: int) -> Sym:
    return merge_axes(move_axes(split_axis(x, into, (count, -1)), [into], [along]), along, along + 2)


def _pad_along(x: Sym, axis: int, before: int, length: int) -> Sym:
    widths = [(before, length - before - size) if dim == axis else (0, 0) for dim, size in enumerate(x.shape)]
    return pad(x, widths=widths) if length > x.shape[axis] else x


@conv.in_blocks
def _(along: int, count: int, x: Sym, w: Sym, padding: Pairs, groups: int, **sliding: Shape) -> list[Sym] | None:
    """Blocks of positions are more rows of the batch. A weight's gradient has a window as large as the image, whose
    blocks are more channels to sum over."""
    if along < 2:
        return None
    slide = _Slide.along(along - 2, x.ndim - 2, w.shape[2:], padding, **sliding)
    positions = slide.positions(x.shape[along])
    attrs = {"padding": _replace(padding, x.ndim - 2, along - 2, (0, 0)), "groups": groups, **sliding}
    if not slide.is_wider_than_its_way(positions):
        blocks = _stack(slide.cut(x, along, count, -(-positions // count)), along, count, 0)
        return [slice_axis(_unstack(conv(blocks, w, **attrs), along, count, 0), along, stop=positions)]
    if slide.size % count:
        return None
    taps = slide._replace(size=positions, stride=slide.dilation, dilation=slide.stride)
    blocks = _stack(taps.cut(x, along, count, slide.size // count), along, count, 1)
    if groups == 1:
        return [conv(blocks, _stack(w, along, count, 1), **attrs)]
    terms = conv(blocks, _stack(w, along, count, 0), **attrs | {"groups": count * groups})
    return [split_axis(terms, 1, (count, -1)).sum([1])]


@unfold.in_blocks
@unfold_padded.in_blocks
def _(
    along: int, count: int, x: Sym, size: Shape, padding: Pairs = _NO_PADDING, value: Number = 0, **sliding: Shape
) -> list[Sym] | None:
    if along < 2:
        return None
    slide = _Slide.along(along - 2, x.ndim - 2, size, padding, **sliding)
    positions = slide.positions(x.shape[along])
    if slide.is_wider_than_its_way(positions):
        return None
    blocks = _stack(slide.cut(x, along, count, -(-positions // count), value), along, count, 1)
    windows = take_windows(blocks, _replace(padding, x.ndim - 2, along - 2, (0, 0)), value, size=size, **sliding)
    return [slice_axis(_unstack(windows, along, count, 1), along, stop=positions)]


@fold.in_blocks
@fold_padded.in_blocks
def _(along: int, count: int, x: Sym, space: Shape, padding: Pairs = _NO_PADDING, **sliding: Shape) -> list[Sym] | None:
    """Each block folds its own windows, and then adds what the others have folded into its part of the result."""
    dim, dims = along - 2, len(space)
    if not 0 <= dim < dims or not all(space):
        return None
    slide = _Slide.along(dim, dims, x.shape[-dims:], padding, **sliding)
    positions = max(-(-x.shape[along] // count), -(-space[dim] // (count * slide.stride)))
    reach, part = slide.reach(positions), positions * slide.stride
    blocks = _stack(_pad_along(x, along, 0, count * positions), along, count, 1)
    inner = _replace(space, dims, dim, reach)
    folded = _unstack(
        add_windows(blocks, _replace(padding, dims, dim, (0, 0)), space=inner, **sliding), along, count, 1
    )
    # For the block so many further on: where this block's part begins in it, and the span that the two share.
    corners = {away: slide.before - away * part for away in range(1 - count, count)}
    spans = {away: (max(at, 0), min(at + part, reach)) for away, at in corners.items() if -part < at < reach}
    if not spans:
        return None
    starts = [(block + away) * reach + start for block in range(count) for away, (start, _) in spans.items()]
    lengths = [stop - start for start, stop in spans.values()]
    joined = split_axis(_join(folded, along, starts, lengths * count), along, (count, -1))
    first, *others = (
        _pad_along(slice_axis(joined, along + 1, end - (stop - start), end), along + 1, start - corners[away], part)
        for (away, (start, stop)), end in zip(spans.items(), accumulate(lengths))
    )
    return [slice_axis(merge_axes(sum(others, first), along, along + 2), along, stop=space[dim])]


def _pick(within: Sym, chosen: Sym, axis: int, length: int) -> Sym:
    """The indices of the `chosen` candidates. `within` has each one's index in its block, whose number is at `axis`."""
    count = within.shape[axis]
    dtype = "i32" if count * length < 2**31 else "i64"  # these travel
    firsts = align_vector(within.builder.call(arange, size=count, dtype=dtype) * length, axis, within.ndim)
    return take_along_axis(merge_axes(within.astype(dtype) + firsts, axis, axis + 2), chosen, axis=axis).astype("i64")


@top_k.in_blocks
def _(along: int, count: int, x: Sym, k: int, axis: int, largest: bool) -> list[Sym] | None:
    """Equal candidates stand in the order of their indices, so ties fall as they do in x."""
    length, uneven = divmod(x.shape[along], count)
    if along != axis or uneven or not 0 < 2 * k < length:
        return None
    best, within = top_k.call([split_axis(x, axis, (count, length))], k=k, axis=axis + 1, largest=largest)
    values, chosen = top_k.call([merge_axes(best, axis, axis + 2)], k=k, axis=axis, largest=largest)
    return [values, _pick(within, chosen, axis, length)]


def _position_in_blocks(
    position: OpDef, extreme: OpDef, along: int, count: int, x: Sym, axis: Shape, **attrs: Any
) -> list[Sym] | None:
    length, uneven = divmod(x.shape[along], count)
    if axis != (along,) or uneven or length <= 2:
        return None
    blocks = split_axis(x, along, (count, length))
    chosen = position(extreme(blocks, axis=along + 1), axis=along, keepdims=True)
    found = _pick(position(blocks, axis=along + 1, keepdims=True), chosen, along, length)
    return [found.reshape(reduced_shape(x.shape, axis, **attrs))]


argmax.in_blocks(partial(_position_in_blocks, argmax, max_))
argmin.in_blocks(partial(_position_in_blocks, argmin, min_))
