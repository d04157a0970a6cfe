"""Keeps the elements of tensors as files, each under its digest, so that equal ones are kept once."""

from __future__ import annotations

import os
from hashlib import blake2b
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ircli.capture.observations import Placement, Snapshot
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.tensors import Window, has_storage
from ircli.capture.pytorch.widening import unwatched, widen
from ircli.ir import Term
from ircli.ops.elementwise import identity

_LARGEST_DATA = 1 << 24  # elements. Of more, such as a whole corpus, only a sample is told apart


def local_of(tensor: Tensor) -> Tensor:
    """The plain tensor inside a DTensor or its like."""
    while type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        tensor = next(each for each in inner if isinstance(each, Tensor))
    return tensor


def has_elements(tensor: Tensor) -> bool:
    """FSDP frees the storage of a parameter that is not gathered."""
    with torch._C.DisableTorchFunction():
        local = local_of(tensor)
        return not local.is_meta and (
            not has_storage(local) or Window.of(local).stop <= local.untyped_storage().nbytes()
        )


def to_array(tensor: Tensor) -> Any:
    """Floats are f64, and a complex number is a pair."""
    tensor = tensor.detach().to_dense().resolve_conj()
    tensor = widen(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    return torch._C.TensorBase.numpy(tensor.double() if tensor.is_floating_point() else tensor, force=True)


def digest_of(array: Any) -> str:
    digest = blake2b(f"{array.dtype}{array.shape}".encode(), digest_size=12)
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class Snapshots:
    def __init__(self, folder: str, memory: Memory) -> None:
        self._folder, self._memory = folder, memory
        self._placements: dict[Any, Placement] = {}

    def name_value(self, tensor: Tensor) -> str:
        with torch._C.DisableTorchFunction():
            return self._memory.read(local_of(tensor), type_only=True).value.name

    def give_own_value(self, tensor: Tensor) -> None:
        """Copies of a tensor are one value so far, but each parameter is to be an input."""
        with torch._C.DisableTorchFunction():
            if not self._memory.is_in_use(local := local_of(tensor)):
                self._memory.write(local, identity(self._memory.read(local)))

    def take(self, tensor: Tensor) -> Snapshot:
        if hasattr(local := getattr(tensor, "_local_tensor", tensor), "trigger_wait"):
            local.trigger_wait()
        with unwatched():
            array = to_array(local_of(tensor))
            placement = self._place(tensor) if hasattr(tensor, "placements") else None
            return Snapshot(self.keep(array), array.shape, self.name_value(tensor), placement)

    def take_data(self, tensor: Tensor, value: str, keeps: bool = True) -> Snapshot:
        with unwatched():
            if tensor.numel() > _LARGEST_DATA:
                sample = tensor[tuple(slice(None, None, size // 64 + 1) for size in tensor.shape)]
                return Snapshot(digest_of(to_array(sample)) + "-sample", tuple(tensor.shape), value)
            array = to_array(tensor)
            return Snapshot(self.keep(array) if keeps else digest_of(array), array.shape, value)

    def keep(self, array: Any) -> str:
        digest = digest_of(array)
        if not os.path.exists(path := os.path.join(self._folder, f"{digest}.npy")):
            np.save(own := f"{path}.{os.getpid()}.npy", array)
            os.replace(own, path)
        return digest

    def load(self, digest: str) -> Tensor:
        return torch.from_numpy(np.load(os.path.join(self._folder, f"{digest}.npy")))

    def _place(self, tensor: Any) -> Placement:
        """The indices are sharded as the tensor is."""
        mesh, shape = tensor.device_mesh, tuple(tensor.shape)
        if (key := (mesh, tensor.placements, shape)) not in self._placements:
            indices, coordinates = torch.arange(prod(shape)).view(shape), mesh.get_coordinate()
            group: list[Any] = list(coordinates or ())
            reduce = ""
            for dim, placement in enumerate(tensor.placements if coordinates else ()):
                if placement.is_partial():
                    group[dim], reduce = slice(None), placement.reduce_op
                elif not placement.is_replicate():
                    shards, _ = placement._split_tensor(indices, mesh.size(dim), with_padding=False, contiguous=True)
                    indices = shards[coordinates[dim]]
            ranks = tuple(map(int, to_array(mesh.mesh[tuple(group)]).ravel())) if reduce else ()
            term = Term(reduce, ranks.index(mesh.get_rank()), len(ranks)) if len(ranks) > 1 else None
            self._placements[key] = Placement(shape, self.keep(to_array(indices)), term, ranks)
        return self._placements[key]
