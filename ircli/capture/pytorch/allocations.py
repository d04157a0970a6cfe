"""When a script takes and gives back its device's memory, and what for.

A storage lives for as long as PyTorch keeps it: autograd and the script's variables hold it past its last use, and
FSDP empties one that is still in use. Its role may show only later, so roles are settled at the end.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ircli.capture.pytorch.accelerator.placement import CPU, known_device, process
from ircli.capture.pytorch.tensors import has_storage, list_tensors, type_of
from ircli.ir import Builder, Op, Origin, TensorType
from ircli.ops.device import allocate, free

COLLECTIVE = "collective"
# These only add up, scale, convert or move what they are given.
_PASSES_ON = re.compile(rf"{COLLECTIVE}|\w*(copy|cat|clone|stack|pad)\w*|(_foreach_)?(add|div)_?")


@dataclass(eq=False)
class _Storage:
    number: int
    type: TensorType  # of the first tensor in it
    nbytes: int = 0
    role: str | None = None
    is_on_host: bool = True
    is_made_by_optimizer: bool = False


class _Resize(NamedTuple):
    """It comes before the op whose index is `place`."""

    place: int
    origin: Origin
    storage: _Storage
    nbytes: int


class _Flow(NamedTuple):
    sources: list[_Storage]
    targets: list[_Storage]


class Allocations:
    """Those of one thread, whose ops are in `builder`."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._storages = WeakIdKeyDictionary()
        self._count = 0
        self._resizes: list[_Resize] = []
        self._flows: list[_Flow] = []
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_call(self, name: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """An operator or a collective, before its ops are recorded."""
        sources, targets = self._find(read), self._find(written)
        sources = [storage for storage in sources if storage not in targets]
        if sources and targets and self._builder.origin.phase != "optimizer" and _PASSES_ON.fullmatch(name):
            self._flows.append(_Flow(sources, targets))

    def note_resize(self, key: Any) -> None:
        if storage := self._storages.get(key):
            self._resize(storage, key.nbytes())

    def note_model(self, model: Any) -> None:
        self._models.add(model)
        self._note_parameters(list(torch.nn.Module.parameters(model)))
        self._assign(torch.nn.Module.buffers(model), "params")  # a model may have an attribute of that name

    def note_optimizer(self, optimizer: Any) -> None:
        self._note_parameters([x for group in optimizer.param_groups for x in group["params"]])
        self._assign(list_tensors(list(optimizer.state.values())), "optimizer")

    def list_marks(self) -> Iterator[tuple[int, Op]]:
        """Each with the index of the op that it precedes. If the script uses a GPU, the host's memory is left out."""
        for model in list(self._models):
            self.note_model(model)
        self._settle_roles()
        held: set[_Storage] = set()
        for index, origin, storage, nbytes in list(self._resizes):
            if storage.is_on_host and process.uses_gpu:
                continue
            origin = origin.because("")
            if storage in held:
                held.remove(storage)
                yield index, Op(free, (), (), free.bind({"storages": (storage.number,)}, 0), origin)
            if nbytes:
                held.add(storage)
                type_ = storage.type if storage.type.nbytes == nbytes else TensorType((nbytes,), "u8")
                role = storage.role or ("optimizer" if storage.is_made_by_optimizer else "activations")
                attrs = {"storage": storage.number, "shape": type_.shape, "dtype": type_.dtype, "role": role}
                yield index, Op(allocate, (), (), allocate.bind(attrs, 0), origin)

    def _note_parameters(self, parameters: list[Tensor]) -> None:
        self._assign(parameters, "params")
        self._assign([x.grad for x in parameters if x.is_leaf and x.grad is not None], "gradients")

    def _assign(self, tensors: Iterable[Tensor], role: str) -> None:
        with torch._C.DisableTorchFunction():
            for storage in self._find(tensors):
                storage.role = storage.role or role

    def _find(self, tensors: Iterable[Tensor]) -> list[_Storage]:
        """A storage that no operator has made counts from when it is first seen."""
        found: dict[_Storage, None] = {}
        for tensor in _list_local(tensors):
            key = tensor.untyped_storage()
            if (storage := self._storages.get(key)) is None:
                storage = self._storages[key] = _Storage(self._count, type_of(tensor))
                storage.is_made_by_optimizer = self._builder.origin.phase == "optimizer"
                self._count += 1
                weakref.finalize(key, self._resize, storage, 0).atexit = False
            if storage.is_on_host:
                storage.is_on_host = known_device(tensor) == CPU
            if isinstance(tensor, torch.nn.Parameter):
                storage.role = "params"
            self._resize(storage, key.nbytes())
            found[storage] = None
        return list(found)

    def _resize(self, storage: _Storage, nbytes: int) -> None:
        if storage.nbytes != nbytes:
            storage.nbytes = nbytes
            self._resizes.append(_Resize(len(self._builder.ops), self._builder.origin, storage, nbytes))

    def _settle_roles(self) -> None:
        """Copies of parameters are parameters. The terms, buckets and copies of a gradient are gradients."""
        for sources, targets in self._flows:
            if all(storage.role == "params" for storage in sources):
                for storage in targets:
                    storage.role = storage.role or "params"
        for sources, targets in reversed(self._flows):
            if any(storage.role == "gradients" for storage in targets):
                for storage in sources:
                    storage.role = storage.role or "gradients"


def _list_local(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """A subclass such as DTensor has no memory but that of the tensors in it."""
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            yield from _list_local(list_tensors([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]))
        elif has_storage(tensor) and not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            yield tensor
