"""Look-ups by index, and their transposes."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from ircli.ops import indexing as ops
from ircli.ops.shape import resize_dim
from ircli.runtime.torch_backend.tensors import kernel, upcast_tensor
from ircli.support.errors import InputError


def _local(ids: Tensor, size: int, offset: int | None) -> Tensor:
    """The indices counted from `offset`. Those that another rank holds become `size`: one past the end."""
    local = ids.long() - (offset or 0)
    outside = (local < 0) | (local >= size)
    if offset is None and outside.any():
        raise InputError(f"index {int(ids[outside][0])} is outside a dimension of {size}", hint="indices count from 0")
    return torch.where(outside, size, local)


def _with_zeros(x: Tensor, axis: int, offset: int | None) -> Tensor:
    return x if offset is None else torch.cat([x, x.new_zeros(resize_dim(tuple(x.shape), axis, 1))], axis)


@kernel(ops.embedding)
def embedding(table: Tensor, ids: Tensor, offset: int | None) -> Tensor:
    rows = _with_zeros(table, 0, offset).index_select(0, _local(ids, len(table), offset).reshape(-1))
    return rows.reshape(ids.shape + table.shape[1:])


@kernel(ops.take_along_axis)
def take_along_axis(x: Tensor, ids: Tensor, axis: int, offset: int | None) -> Tensor:
    ids, x = _local(ids, x.shape[axis], offset), _with_zeros(x, axis, offset)
    shape = tuple(torch.Size(m if n == 1 else n for n, m in zip(resize_dim(tuple(x.shape), axis, 1), ids.shape)))
    return x.expand(resize_dim(shape, axis, x.shape[axis])).gather(axis, ids.expand(shape))


@kernel(ops.segment_sum)
def segment_sum(x: Tensor, ids: Tensor, size: int, offset: int | None) -> Tensor:
    row = x.shape[ids.ndim :]
    rows = x.reshape(ids.numel(), prod(row))
    return sum_along_axis(rows, ids.reshape(ids.numel(), 1), 0, size, offset).reshape(size, *row)


@kernel(ops.sum_along_axis)
def sum_along_axis(x: Tensor, ids: Tensor, axis: int, size: int, offset: int | None) -> Tensor:
    x = upcast_tensor(x)
    y = x.new_zeros(resize_dim(tuple(x.shape), axis, size + 1))
    return y.scatter_add_(axis, _local(ids, size, offset).expand(x.shape), x).narrow(axis, 0, size)


kernel(ops.argsort)(lambda x, axis, descending: upcast_tensor(x).argsort(dim=axis, descending=descending, stable=True))
