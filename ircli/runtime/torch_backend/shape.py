"""Kernels that make tensors, or rearrange their elements."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ircli.ir import Number, Shape
from ircli.ops import creation
from ircli.ops import shape as ops
from ircli.runtime.arrays import convert_array, make_scalar, number_to_array
from ircli.runtime.numpy_backend.shape import lay_out_padding, split
from ircli.runtime.torch_backend.tensors import from_array, kernel, promote_tensors

_HOST = torch.device("cpu")  # the caller moves what a kernel returns to the rank's device

kernel(creation.full)(lambda shape, value, dtype: from_array(make_scalar(value, dtype), _HOST).expand(shape))
kernel(creation.arange)(lambda size, offset, dtype: torch.arange(offset, offset + size))
kernel(creation.constant)(
    lambda values, shape, dtype: from_array(convert_array(np.array(values), dtype), _HOST).reshape(shape)
)
kernel(ops.reshape)(lambda x, shape: x.reshape(shape))
kernel(ops.transpose)(lambda x, axes: x.permute(tuple(reversed(range(x.ndim))) if axes is None else axes))
kernel(ops.broadcast_to)(lambda x, shape: x.expand(shape))
kernel(ops.concat)(lambda *xs, axis: torch.cat(promote_tensors(*xs), axis))
kernel(ops.split)(split)  # it only slices, which tensors do as arrays do
kernel(ops.flip)(lambda x, axis: x.flip(axis))


@kernel(ops.slice_)
def slice_(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    taken = range(x.shape[axis])[start:stop:step]
    rising = taken if step > 0 else taken[::-1]  # torch takes no negative step
    y = x[(slice(None),) * axis + (slice(rising[0], rising[-1] + 1, rising.step) if rising else slice(0),)]
    return y if step > 0 else y.flip(axis)


@kernel(ops.roll)
def roll(x: Tensor, shift: Shape, axis: Shape | None) -> Tensor:
    if axis is None:
        return x.reshape(-1).roll(sum(shift)).reshape(x.shape)
    return x.roll(np.broadcast_to(shift, len(axis)).tolist(), axis) if axis else x


@kernel(ops.pad)
def pad(x: Tensor, widths: ops.Pairs, value: Number, interior: Shape | None) -> Tensor:
    shape, places = lay_out_padding(tuple(x.shape), widths, interior)
    fill = from_array(number_to_array(value), x.device).to(x.dtype)
    y = fill.expand(shape).clone(memory_format=torch.contiguous_format)
    y[places] = x
    return y
