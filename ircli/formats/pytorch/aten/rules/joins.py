"""Operators that copy elements into a new arrangement: joining, repeating, padding and reversing."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.formats.pytorch.aten.memory import written_through
from ircli.formats.pytorch.aten.parts import Ints, axis_of, joined, reshaped, sliced, with_axis, with_slice
from ircli.formats.pytorch.aten.promotion import held
from ircli.formats.pytorch.aten.registry import Call, Unsupported, lowering
from ircli.formats.pytorch.aten.rules.views import diagonal, flatten, unsqueeze
from ircli.ir import Number, Sym, dtypes
from ircli.ops import shape as ops
from ircli.ops.elementwise import not_equal
from ircli.support.limits import check_part_count


@lowering("cat", "concat", "concatenate")
def cat(tensors: Sequence[Sym], dim: int = 0) -> Sym:
    dtype = dtypes.promote(*(x.dtype for x in tensors))
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]  # an empty list fits any shape
    return joined([x.astype(dtype) for x in parts], dim % parts[0].ndim)


lowering("stack")(lambda tensors, dim=0: cat([unsqueeze(x, dim) for x in tensors], dim))


def _stretched(x: Sym, outer: Ints, inner: Ints) -> Sym:
    """Along each dimension, every element `inner` times in a row, and all of that `outer` times."""
    triples = list(zip(outer, x.shape, inner))
    small = [n for a, size, b in triples for n in (*[1] * (a != 1), size, *[1] * (b != 1))]
    large = [n for a, size, b in triples for n in (*[a] * (a != 1), size, *[b] * (b != 1))]
    return reshaped(reshaped(x, small).broadcast_to(large), (a * size * b for a, size, b in triples))


@lowering("repeat")
def repeat(x: Sym, repeats: Ints) -> Sym:
    x = reshaped(x, (1,) * (len(repeats) - x.ndim) + x.shape)
    return _stretched(x, repeats, [1] * x.ndim)


lowering("tile")(lambda x, dims: repeat(x, [1] * (x.ndim - len(dims)) + dims))


@lowering("repeat_interleave.self_int")
def repeat_interleave(x: Sym, repeats: int, dim: int | None = None, output_size: int | None = None) -> Sym:
    x = flatten(x) if dim is None else x
    ones = (1,) * x.ndim
    return _stretched(x, ones, ops.resize_dim(ones, axis_of(x, dim or 0), repeats))


lowering("flip")(lambda x, dims: ops.flip(x, axis=dims) if x.ndim and dims else x)
lowering("roll")(lambda x, shifts, dims=(): ops.roll(x, shift=shifts, axis=dims or None))


@lowering("slice_scatter")
def slice_scatter(
    x: Sym, src: Sym, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Sym:
    return with_slice(x, src.astype(x.dtype), axis_of(x, dim), start, end, step)


@lowering("select_scatter")
def select_scatter(x: Sym, src: Sym, dim: int, index: int) -> Sym:
    index %= x.shape[dim]
    return slice_scatter(x, with_axis(src, axis_of(x, dim)), dim, index, index + 1)


@lowering("diagonal_scatter")
def diagonal_scatter(x: Sym, src: Sym, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Sym:
    return written_through(x, lambda base: diagonal(base, offset, dim1, dim2), src.astype(x.dtype))


@lowering("diff")
def diff(x: Sym, n: int = 1, dim: int = -1, prepend: Sym | None = None, append: Sym | None = None) -> Sym:
    axis = axis_of(x, dim)
    x = cat([part for part in (prepend, x, append) if part], axis) if n else x
    for _ in range(check_part_count(n)):
        later, earlier = sliced(x, axis, 1), sliced(x, axis, stop=-1)
        x = not_equal(later, earlier) if x.dtype == "bool" else later - earlier
    return x


def _margins(x: Sym, axis: int, before: int, after: int, mode: str) -> tuple[Sym, Sym]:
    size = x.shape[axis]
    if mode == "circular":
        return sliced(x, axis, size - before), sliced(x, axis, stop=after)
    if mode == "reflect":
        first, last = sliced(x, axis, 1, before + 1), sliced(x, axis, size - after - 1, size - 1)
        return ops.flip(first, axis=axis), ops.flip(last, axis=axis)
    first, last = sliced(x, axis, stop=1), sliced(x, axis, size - 1)
    return first.broadcast_to(ops.resize_dim(x.shape, axis, before)), last.broadcast_to(
        ops.resize_dim(x.shape, axis, after)
    )


@lowering("pad")
def padded(x: Sym, pad: Ints, mode: str = "constant", value: Number | None = None) -> Sym:
    """`pad` holds a pair for each dimension from the last one back. A negative width cuts."""
    pairs = [*[(0, 0)] * (x.ndim - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2])))]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode == "circular" and widths != pairs:
        raise Unsupported("in circular mode with a negative width")
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            if before or after:
                first, last = _margins(x, axis, before, after, mode)
                x = joined([first, x, last], axis)
    elif any(map(any, widths)):
        x = ops.pad(x, widths=widths, value=(value or 0) if dtypes.is_float(x.dtype) else held(value or 0, x.dtype))
    for axis, (before, after) in enumerate(pairs):
        x = sliced(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


lowering("constant_pad_nd")(lambda x, pad, value=0: padded(x, pad, value=value))
lowering(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(lambda x, padding: padded(x, padding, "reflect"))
lowering(*(f"replication_pad{n}d" for n in (1, 2, 3)))(lambda x, padding: padded(x, padding, "replicate"))


@lowering("pixel_shuffle")
def pixel_shuffle(x: Sym, upscale_factor: int, *, call: Call) -> Sym:
    *batch, channels, height, width = x.shape
    blocks = reshaped(x, (*batch, channels // upscale_factor**2, upscale_factor, upscale_factor, height, width))
    order = [*range(len(batch)), *(len(batch) + axis for axis in (0, 3, 1, 4, 2))]
    return reshaped(blocks.transpose(order), call.result.type.shape)


@lowering("pixel_unshuffle")
def pixel_unshuffle(x: Sym, downscale_factor: int, *, call: Call) -> Sym:
    *batch, height, width = x.shape
    factor = downscale_factor
    blocks = reshaped(x, (*batch, height // factor, factor, width // factor, factor))
    order = [*range(len(batch)), *(len(batch) + axis for axis in (1, 3, 0, 2))]
    return reshaped(blocks.transpose(order), call.result.type.shape)
