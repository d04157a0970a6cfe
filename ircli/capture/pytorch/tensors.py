"""What ircli makes of a PyTorch tensor: its type, the elements of its storage that it shows, and its bytes."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import torch

from ircli.formats.pytorch.aten import Meta
from ircli.ir import IndexMap, Shape, TensorType
from ircli.ir.dtypes import LONG_NAMES

DTYPES = {getattr(torch, long): short for short, long in LONG_NAMES.items()}
_BY_WIDTH = {1: "u8", 2: "i16", 4: "i32", 8: "i64"}


def type_of(tensor: torch.Tensor) -> TensorType:
    """A dtype that ircli lacks is recorded as one of its width, and a complex number as a pair."""
    shape = tuple(map(int, tensor.shape))
    if tensor.is_complex():
        return TensorType((*shape, 2), DTYPES[tensor.dtype.to_real()])
    return TensorType(shape, DTYPES.get(tensor.dtype) or _BY_WIDTH[tensor.element_size()])


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(tensor.layout is torch.strided and not tensor.is_nested)


def list_tensors(tree: Any) -> list[torch.Tensor]:
    """Every operator passes here twice, for which PyTorch's `tree_leaves` is too slow."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    entries = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [tensor for entry in entries for tensor in list_tensors(entry)]


class Window(NamedTuple):
    """The elements of a storage that a tensor shows. They lie between the bytes `start` and `stop`."""

    type: TensorType
    dtype: torch.dtype
    strides: Shape
    start: int
    stop: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Window:
        shape, width = tensor.shape, tensor.element_size()
        strides = tuple(map(int, tensor.stride()))
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1 if prod(shape) else 0
        start = int(tensor.storage_offset()) * width
        return Window(type_of(tensor), tensor.dtype, strides, start, start + int(reach) * width)

    @property
    def meta(self) -> Meta:
        return Meta(self.type, self.strides, self.start // self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether it shows every element between its ends, once."""
        return self._is_packed(sorted(zip(self.strides, self.type.shape)))

    @property
    def is_contiguous(self) -> bool:
        return self._is_packed(list(zip(self.strides, self.type.shape))[::-1])

    @property
    def order(self) -> list[int]:
        """Its dimensions as they lie in memory."""
        dims = range(self.type.ndim)
        return list(dims) if self.is_contiguous else sorted(dims, key=lambda dim: -self.strides[dim])

    def span(self, start: int, stop: int) -> Window:
        """The vector of its dtype between two bytes."""
        size = (stop - start) // self.dtype.itemsize
        return Window(self.type.reshaped((size,)), self.dtype, (1,), start, stop)

    def within(self, outer: Window) -> IndexMap:
        """Its distinct elements in a dense window, both in the order of memory."""
        dims = [(self.type.shape[dim], self.strides[dim]) for dim in self.order if self.strides[dim]]
        return IndexMap.of((self.start - outer.start) // self.dtype.itemsize, dims)

    def on(self, storage: Any) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(storage, self.start // self.dtype.itemsize, self.type.shape, self.strides)

    def overlaps(self, other: Window) -> bool:
        """False only if they share no element."""
        return max(self.start, other.start) < min(self.stop, other.stop)

    def covers(self, other: Window) -> bool:
        """True only if this shows every element of the other."""
        return self == other or (self.start <= other.start and other.stop <= self.stop and self.is_dense)

    @staticmethod
    def _is_packed(dimensions: list[tuple[int, int]]) -> bool:
        expected = 1
        for stride, size in dimensions:
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True
