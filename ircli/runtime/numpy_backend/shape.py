"""Kernels that make tensors, or rearrange their elements."""

from __future__ import annotations

import numpy as np

from ircli.ir import Number, Shape
from ircli.ops import creation
from ircli.ops import shape as ops
from ircli.runtime.arrays import Array, convert_array, dtype_of, make_scalar, promote_arrays
from ircli.runtime.kernels import kernel


def _along(x: Array, axis: int, taken: slice) -> Array:
    return x[(slice(None),) * axis + (taken,)]


kernel(creation.full)(lambda shape, value, dtype: np.broadcast_to(make_scalar(value, dtype), shape))
kernel(creation.arange)(lambda size, offset, dtype: convert_array(np.arange(offset, offset + size), dtype))
kernel(creation.constant)(lambda values, shape, dtype: convert_array(np.array(values), dtype).reshape(shape))
kernel(ops.reshape)(lambda x, shape: x.reshape(shape))
kernel(ops.transpose)(lambda x, axes: x.transpose(axes))
kernel(ops.broadcast_to)(lambda x, shape: np.broadcast_to(x, shape))
kernel(ops.concat)(lambda *xs, axis: np.concatenate(promote_arrays(*xs), axis))
kernel(ops.slice_)(lambda x, axis, start, stop, step: _along(x, axis, slice(start, stop, step)))
kernel(ops.flip)(lambda x, axis: np.flip(x, axis))
kernel(ops.roll)(lambda x, shift, axis: x if axis == () else np.roll(x, shift, axis))


@kernel(ops.split)
def split(x: Array, sections: int | Shape, axis: int) -> list[Array]:
    return [_along(x, axis, slice(*bounds)) for bounds in ops.split_bounds(x.shape[axis], sections)]


def lay_out_padding(inner: Shape, widths: ops.Pairs, interior: Shape | None) -> tuple[Shape, tuple[slice, ...]]:
    """The shape of a padded tensor, and where the operand lies in it."""
    shape, places = [], []
    for size, (before, after, between) in zip(inner, ops.padding(len(inner), widths, interior)):
        stop = before + size + max(size - 1, 0) * between
        shape.append(stop + after)
        places.append(slice(before, stop, between + 1))
    return tuple(shape), tuple(places)


@kernel(ops.pad)
def pad(x: Array, widths: ops.Pairs, value: Number, interior: Shape | None) -> Array:
    shape, places = lay_out_padding(x.shape, widths, interior)
    y = np.full(shape, make_scalar(value, dtype_of(x)))
    y[places] = x
    return y
