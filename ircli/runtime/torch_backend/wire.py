"""Tensors as torch.distributed can carry them: in fresh, contiguous buffers of the few dtypes that it knows."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ircli.ir import Shape

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.int16: torch.int32,
    torch.bool: torch.uint8,
}
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}

Kind = tuple[Shape, torch.dtype]


def kind_of(x: Tensor) -> Kind:
    return tuple(x.shape), x.dtype


def nbytes(kinds: Sequence[Kind]) -> int:
    return sum(prod(shape) * dtype.itemsize for shape, dtype in kinds)


def _flat_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(-1)


def pack_tensors(xs: Sequence[Tensor]) -> Tensor:
    """The bytes of the tensors. What is only moved travels so, whatever its dtype."""
    return torch.cat([_flat_copy(x).view(torch.uint8) for x in xs])


def unpack_tensors(buffer: Tensor, kinds: Sequence[Kind]) -> list[Tensor]:
    parts = buffer[: nbytes(kinds)].split([nbytes([kind]) for kind in kinds])
    return [_flat_copy(part).view(dtype).view(shape) for part, (shape, dtype) in zip(parts, kinds)]


def as_terms(x: Tensor, reduction: str) -> Tensor:
    """x, flat, in a dtype that the libraries reduce as the simulator does.

    Halves accumulate in f32. Gloo's max and min lose NaN, so floats travel as integers of the same order, where
    NaN is the extreme that wins.
    """
    terms = x.to(_WIDER.get(x.dtype, x.dtype)).reshape(-1)
    if reduction not in ("max", "min") or not x.is_floating_point():
        return terms
    limits = torch.iinfo(_BITS[terms.dtype])
    ordered = _mirror_negatives(terms.view(_BITS[terms.dtype]))
    return torch.where(terms.isnan(), limits.max if reduction == "max" else limits.min, ordered)


def from_terms(total: Tensor, reduction: str, count: int, kind: Kind) -> Tensor:
    """The result, from the reduction of what `as_terms` gave on `count` ranks."""
    shape, dtype = kind
    if dtype.is_floating_point and not total.is_floating_point():
        total = _mirror_negatives(total).view(_WIDER.get(dtype, dtype))
    return (total / count if reduction == "avg" else total).to(dtype).view(shape)


def _mirror_negatives(bits: Tensor) -> Tensor:
    """Turns a sign and a magnitude into two's complement order, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
