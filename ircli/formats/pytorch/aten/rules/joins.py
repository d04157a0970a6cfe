"""Operators that copy elements into a new arrangement: joining, repeating, padding and reversing."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ircli.formats.pytorch.aten.memory import write_through
from ircli.formats.pytorch.aten.parts import axis_of, replace_slice
from ircli.formats.pytorch.aten.promotion import convert_number
from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.pytorch.aten.rules.views import diagonal, flatten, unsqueeze
from ircli.formats.unsupported import Unsupported
from ircli.ir import Number, Sym, dtypes
from ircli.ops import shape as ops
from ircli.ops.elementwise import not_equal
from ircli.ops.lib import images
from ircli.ops.lib.padding import pad_or_crop
from ircli.ops.lib.shapes import Ints, concat_nonempty, insert_axis, repeat_elements, reshape_once, slice_axis, tile
from ircli.support.limits import check_part_count


@lowering("cat", "concat", "concatenate")
def cat(tensors: Sequence[Sym], dim: int = 0) -> Sym:
    dtype = dtypes.promote(*(x.dtype for x in tensors))
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]  # an empty list fits any shape
    return concat_nonempty([x.astype(dtype) for x in parts], dim % parts[0].ndim)


@lowering("_chunk_cat")
def chunk_cat(tensors: Sequence[Sym], dim: int, num_chunks: int) -> Sym:
    """Row i holds chunk i of each tensor, which is padded with zeros until its chunks are equal."""
    axis, rows = axis_of(tensors[0], dim), []
    for x in tensors:
        x = pad_or_crop(x, [(0, -x.shape[axis] % num_chunks), *[(0, 0)] * (x.ndim - axis - 1)])
        rows.append(reshape_once(x, (*x.shape[:axis], num_chunks, prod(x.shape[axis:]) // num_chunks)))
    return cat(rows, axis + 1)


lowering("stack")(lambda tensors, dim=0: cat([unsqueeze(x, dim) for x in tensors], dim))
lowering("repeat")(lambda x, repeats: tile(x, repeats))
lowering("tile")(lambda x, dims: tile(x, dims))


@lowering("repeat_interleave.self_int")
def repeat_interleave(x: Sym, repeats: int, dim: int | None = None, output_size: int | None = None) -> Sym:
    x = flatten(x) if dim is None else x
    return repeat_elements(x, repeats, axis_of(x, dim or 0))


lowering("flip")(lambda x, dims: ops.flip(x, axis=dims) if x.ndim and dims else x)
lowering("roll")(lambda x, shifts, dims=(): ops.roll(x, shift=shifts, axis=dims or None))


@lowering("slice_scatter")
def slice_scatter(
    x: Sym, src: Sym, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Sym:
    return replace_slice(x, src.astype(x.dtype), axis_of(x, dim), start, end, step)


@lowering("select_scatter")
def select_scatter(x: Sym, src: Sym, dim: int, index: int) -> Sym:
    index %= x.shape[dim]
    return slice_scatter(x, insert_axis(src, axis_of(x, dim)), dim, index, index + 1)


@lowering("diagonal_scatter")
def diagonal_scatter(x: Sym, src: Sym, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Sym:
    return write_through(x, lambda base: diagonal(base, offset, dim1, dim2), src.astype(x.dtype))


@lowering("diff")
def diff(x: Sym, n: int = 1, dim: int = -1, prepend: Sym | None = None, append: Sym | None = None) -> Sym:
    axis = axis_of(x, dim)
    x = cat([part for part in (prepend, x, append) if part], axis) if n else x
    for _ in range(check_part_count(n)):
        later, earlier = slice_axis(x, axis, 1), slice_axis(x, axis, stop=-1)
        x = not_equal(later, earlier) if x.dtype == "bool" else later - earlier
    return x


@lowering("pad")
def pad_(x: Sym, pad: Ints, mode: str = "constant", value: Number | None = None) -> Sym:
    """`pad` holds a pair for each dimension from the last one back."""
    if mode == "circular" and min(pad, default=0) < 0:
        raise Unsupported("in circular mode with a negative width")
    fill = (value or 0) if dtypes.is_float(x.dtype) else convert_number(value or 0, x.dtype)
    return pad_or_crop(x, list(zip(pad[::2], pad[1::2]))[::-1], mode, fill)


lowering("constant_pad_nd")(lambda x, pad, value=0: pad_(x, pad, value=value))
lowering(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(lambda x, padding: pad_(x, padding, "reflect"))
lowering(*(f"replication_pad{n}d" for n in (1, 2, 3)))(lambda x, padding: pad_(x, padding, "replicate"))
lowering("pixel_shuffle")(lambda x, upscale_factor: images.pixel_shuffle(x, upscale_factor))
lowering("pixel_unshuffle")(lambda x, downscale_factor: images.pixel_unshuffle(x, downscale_factor))
