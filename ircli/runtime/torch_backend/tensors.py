"""How the IR's dtypes apply to torch tensors. A u32 is held in an i64, since torch computes little on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import OpDef, dtypes
from ircli.ir.dtypes import HALVES
from ircli.runtime import kernels
from ircli.runtime.arrays import Array

ALL = tuple(dtypes.LONG_NAMES)
INTEGERS = tuple(filter(dtypes.is_integer, ALL))

DTYPES = {short: getattr(torch, long) for short, long in dtypes.LONG_NAMES.items()} | {"u32": torch.int64}
_NAMES = {held: short for short, held in DTYPES.items() if short != "u32"}


def kernel(op: OpDef | str, on: Iterable[str] = ALL) -> Callable[[kernels.K], kernels.K]:
    return kernels.kernel(op, "torch", dtypes=on)


def from_array(array: Array, device: torch.device) -> Tensor:
    """Always a copy: torch takes neither read-only arrays nor negative strides."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(array, order="C").view(np.int16)).view(torch.bfloat16).to(device)
    held = np.int64 if array.dtype in (np.uint32, np.uint64) else array.dtype
    return torch.from_numpy(np.array(array, held, order="C")).to(device)


def to_array(x: Tensor) -> Array:
    if x.dtype is torch.bfloat16:
        return np.asarray(x.cpu().view(torch.int16).numpy()).view(numpy_dtype("bf16"))
    return np.asarray(x.cpu().numpy())


def cast(x: Tensor, dtype: str) -> Tensor:
    return x.to(torch.int64) & 0xFFFFFFFF if dtype == "u32" else x.to(DTYPES[dtype])


def limits_of(x: Tensor) -> tuple[float, float]:
    return dtypes.limits(_NAMES[x.dtype])


def promote_tensors(*xs: Tensor) -> list[Tensor]:
    """The tensors in the dtype that arithmetic on them uses: their common one, but f32 for the halves."""
    dtype = _arithmetic_dtype(*[x.dtype for x in xs])
    return [x.to(dtype) for x in xs]


@cache
def _arithmetic_dtype(*given: torch.dtype) -> torch.dtype:
    dtype = dtypes.promote(*map(_NAMES.__getitem__, given))
    return DTYPES["f32" if dtype in HALVES else dtype]


def upcast_tensor(x: Tensor) -> Tensor:
    return promote_tensors(x)[0]
