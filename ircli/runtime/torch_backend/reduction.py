"""Reductions, scans and matrix products."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from ircli.ir import Shape
from ircli.ops import contraction
from ircli.ops import reduction as ops
from ircli.runtime.arrays import FLOATS
from ircli.runtime.kernels import Kernel
from ircli.runtime.torch_backend.tensors import kernel, limits_of, promote_tensors, upcast_tensor


def _over_axes(reduce: Kernel) -> Kernel:
    """`reduce` gets the axes as one last dimension: torch reads an empty list of them as all."""

    def reduce_axes(x: Tensor, axis: Shape, keepdims: bool) -> Tensor:
        kept = [dim for dim in range(x.ndim) if dim not in axis]
        flat = x.permute((*kept, *axis)).reshape(*(x.shape[dim] for dim in kept), prod(x.shape[dim] for dim in axis))
        return reduce(upcast_tensor(flat)).reshape(ops.reduced_shape(tuple(x.shape), axis, keepdims))

    return reduce_axes


def _cast_bools(x: Tensor) -> Tensor:
    return x.byte() if x.dtype is torch.bool else x


kernel(ops.sum_)(_over_axes(lambda x: x.sum(-1)))
kernel(ops.prod_)(_over_axes(lambda x: x.prod(-1)))
kernel(ops.max_)(_over_axes(lambda x: x.amax(-1) if x.shape[-1] else x.new_full(x.shape[:-1], limits_of(x)[0])))
kernel(ops.min_)(_over_axes(lambda x: x.amin(-1) if x.shape[-1] else x.new_full(x.shape[:-1], limits_of(x)[1])))
kernel(ops.argmax)(_over_axes(lambda x: _cast_bools(x).argmax(-1)))
kernel(ops.argmin)(_over_axes(lambda x: _cast_bools(x).argmin(-1)))
kernel(ops.cumsum)(lambda x, axis: upcast_tensor(x.reshape(-1) if axis is None else x).cumsum(axis or 0))

# GPUs do not multiply matrices of integers, so those are left to numpy.
kernel(contraction.matmul, FLOATS)(lambda x, y: torch.matmul(*promote_tensors(x, y)))


@kernel(contraction.einsum, FLOATS)
def einsum(*xs: Tensor, equation: str) -> Tensor:
    subscripts, result = contraction.subscripts(equation, tuple(x.ndim for x in xs))
    numbers = {letter: number for number, letter in enumerate(dict.fromkeys("".join(subscripts)))}
    terms = [
        part for x, letters in zip(promote_tensors(*xs), subscripts) for part in (x, [numbers[c] for c in letters])
    ]
    return torch.einsum(*terms, [numbers[letter] for letter in result])
