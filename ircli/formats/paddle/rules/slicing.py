"""Reading and writing slices, and padding."""

from __future__ import annotations

from collections.abc import Iterable

from ircli.formats.paddle.folding import as_dtype, tensor_of
from ircli.formats.paddle.registry import Ints, dim_of, lowers, require
from ircli.formats.paddle.rules.shape import channel_dim
from ircli.ir import Number, Sym
from ircli.ir.rewriting.folding import Numbers
from ircli.ops.elementwise import where
from ircli.ops.indexing import update_slice
from ircli.ops.lib.padding import PAD_MODES, pad_or_crop
from ircli.ops.shape import flip, pad, slice_

Region = list[range]  # the indices that are taken along each dimension


def _region(x: Sym, axes: Ints, starts: Ints, ends: Ints, steps: Ints, single: Ints = ()) -> Region:
    region = [range(size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        require(step > 0 or end != -1, "a backward slice that ends at -1, which Paddle's versions read differently")
        # Paddle writes the index -1 as the slice from -1 to 0.
        last = axis in single and (start, end) == (-1, 0)
        region[axis] = region[axis][start : None if last else end : step]
    return region


def _read_region(x: Sym, region: Region) -> Sym:
    for dim, taken in enumerate(region):
        if taken != range(x.shape[dim]):
            taken = taken or range(0)
            x = slice_(x, axis=dim, start=taken.start, stop=None if taken.stop < 0 else taken.stop, step=taken.step)
    return x


def _drop_dims(shape: Iterable[int], axes: Ints) -> Ints:
    sizes = tuple(shape)
    dims = {dim_of(axis, len(sizes)) for axis in axes}
    return tuple(size for dim, size in enumerate(sizes) if dim not in dims)


@lowers("slice", "x, g, starts, ends", ignores="infer_flags")
def _slice(x: Sym, starts: Ints, ends: Ints, *, axes: Ints, decrease_axis: Ints = ()) -> Sym:
    y = _read_region(x, _region(x, axes, starts, ends, (1,) * len(axes), decrease_axis))
    return y.reshape(_drop_dims(y.shape, decrease_axis))


@lowers("strided_slice", "x, g, starts, ends, strides", ignores="infer_flags")
def _strided_slice(x: Sym, starts: Ints, ends: Ints, strides: Ints, *, axes: Ints) -> Sym:
    return _read_region(x, _region(x, axes, starts, ends, strides))


def _pad_region(x: Sym, region: Region, shape: Ints) -> Sym:
    """The transpose of `_read_region`: zeros of `shape`, with x in the region."""
    backwards = [dim for dim, taken in enumerate(region) if taken.step < 0]
    widths = [(min(taken), size - max(taken) - 1) for taken, size in zip(region, shape)]
    interior = [abs(taken.step) - 1 for taken in region]
    return pad(flip(x, axis=backwards) if backwards else x, widths=widths, interior=interior if any(interior) else None)


def _fit_to_region(value: Sym, region: Region, decrease_axes: Ints, none_axes: Ints) -> Sym:
    """The value, broadcast as Python's indexing sees the region, in the region's own shape."""
    shape = list(_drop_dims(map(len, region), decrease_axes))
    for axis in none_axes:
        shape.insert(axis - sum(dim < axis for dim in decrease_axes), 1)
    spare = max(value.ndim - len(shape), 0)
    return value.reshape(value.shape[spare:]).broadcast_to(shape).reshape(map(len, region))


@lowers("set_value_with_tensor", "value, g, starts, ends, steps")
def _set_tensor(
    x: Sym, value: Sym, starts: Ints, ends: Ints, steps: Ints, *, axes: Ints, decrease_axes: Ints, none_axes: Ints
) -> Sym:
    region = _region(x, axes, starts, ends, steps, decrease_axes)
    if not all(region):
        return x
    value = _fit_to_region(value, region, decrease_axes, none_axes).astype(x.dtype)
    cut = [dim for dim, taken in enumerate(region) if taken != range(x.shape[dim])]
    if len(cut) == 1 and region[cut[0]].step == 1:
        return update_slice(x, value, axis=cut[0], start=region[cut[0]].start)
    inside = _pad_region(tensor_of(x.builder, [True], (), "bool").broadcast_to(value.shape), region, x.shape)
    return where(inside, _pad_region(value, region, x.shape), x)


@lowers("set_value", "g, starts, ends, steps")
def _set_value(
    x: Sym,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Ints,
    decrease_axes: Ints,
    none_axes: Ints,
    shape: Ints,
    values: Numbers,
) -> Sym:
    value = tensor_of(x.builder, values, shape, x.dtype)
    return _set_tensor(x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes)


@lowers("pad", "x, g, pad_value")
def _pad(x: Sym, pad_value: Number, *, paddings: Ints) -> Sym:
    require(len(paddings) == 2 * x.ndim, f"{len(paddings)} paddings")
    return pad_or_crop(x, list(zip(paddings[::2], paddings[1::2])), value=as_dtype(pad_value, x.dtype))


@lowers("pad3d", "x, g, paddings")
def _pad3d(x: Sym, paddings: Ints, *, mode: str, pad_value: Number, data_format: str) -> Sym:
    require(x.ndim == 5 and mode in PAD_MODES, f"mode {mode!r} in {x.ndim} dimensions")
    left, right, top, bottom, front, back = paddings
    widths = [(0, 0), (front, back), (top, bottom), (left, right)]
    widths.insert(channel_dim(data_format, 5), (0, 0))
    return pad_or_crop(x, widths, mode, as_dtype(pad_value, x.dtype) if mode == "constant" else 0)
