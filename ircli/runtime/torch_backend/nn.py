"""Fused activations, sliding windows and dropout."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from ircli.ir import Shape
from ircli.ops import convolution, elementwise, nn
from ircli.runtime.arrays import FLOATS
from ircli.runtime.torch_backend.elementwise import on_floats
from ircli.runtime.torch_backend.tensors import kernel, upcast_tensor

kernel(elementwise.gelu, FLOATS)(on_floats(torch.nn.functional.gelu))
kernel(elementwise.silu, FLOATS)(on_floats(torch.nn.functional.silu))
kernel(nn.softmax, FLOATS)(on_floats(lambda x, axis: x.softmax(axis)))
kernel(nn.log_softmax, FLOATS)(on_floats(lambda x, axis: x.log_softmax(axis)))


@kernel(convolution.unfold)
def unfold(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Tensor:
    windows = zip(*(convolution.per_dim(values, x.ndim - 2) for values in (size, stride, dilation)))
    for dim, (taps, step, gap) in enumerate(windows, 2):
        x = x.unfold(dim, (taps - 1) * gap + 1, step)[..., ::gap]
    return x


@kernel(convolution.fold)
def fold(x: Tensor, space: Shape, stride: Shape, dilation: Shape) -> Tensor:
    count, x = len(space), upcast_tensor(x)
    stride, dilation = convolution.per_dim(stride, count), convolution.per_dim(dilation, count)
    y = x.new_zeros((*x.shape[:2], *space))
    for tap in product(*map(range, x.shape[-count:])):
        reached = (slice(k * d, k * d + n * s, s) for k, d, n, s in zip(tap, dilation, x.shape[2:-count], stride))
        y[(slice(None), slice(None), *reached)] += x[(..., *tap)]
    return y


def _wrap_to_i64(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """A shift that brings in zeros: the 64 bits are held in a signed integer."""
    return (bits >> count) & (2 ** (64 - count) - 1)


def _hash(key: Tensor, counter: Tensor) -> Tensor:
    """SplitMix64, bit for bit as the numpy kernel has it."""
    bits = key + (counter.long() + 1) * _wrap_to_i64(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift_right(bits, 30)) * _wrap_to_i64(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _wrap_to_i64(0x94D049BB133111EB)
    return bits ^ _shift_right(bits, 31)


@kernel(nn.dropout, FLOATS)
def dropout(x: Tensor, *step: Tensor, rate: float, seed: int, offset: Shape | None, within: Shape | None) -> Tensor:
    zero = flat = torch.zeros((), dtype=torch.int64, device=x.device)
    for size, start, global_size in zip(x.shape, offset or (0,) * x.ndim, within or x.shape):
        flat = flat[..., None] * global_size + torch.arange(start, start + size, device=x.device)
    key = _hash(_hash(zero, zero + _wrap_to_i64(seed)), step[0] if step else zero)
    return torch.where(_shift_right(_hash(key, flat), 11) >= int(rate * 2**53), upcast_tensor(x) / (1 - rate), 0)
