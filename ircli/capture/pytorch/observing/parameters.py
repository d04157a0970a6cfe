"""Finds a script's parameters, names them as its models do, and tells which of them an operand shows."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from ircli.capture.locations import find_variable
from ircli.capture.observations import Parameter
from ircli.capture.pytorch.observing.snapshots import local_of
from ircli.capture.pytorch.steps import WRAPPERS
from ircli.capture.pytorch.tensors import Window, has_storage


class _Model:
    """A module that no other holds, without wrappers such as DDP's. `slots` are its modules, by path."""

    def __init__(self, root: nn.Module) -> None:
        self.label = find_variable(root)
        self.size = len(list(root.parameters()))
        while (
            isinstance(inner := root._modules.get("module"), nn.Module) and len(list(inner.parameters())) == self.size
        ):
            root = inner
        self.label = self.label or find_variable(root) or type(root).__name__
        self.slots = [(_strip_wrappers(path), module) for path, module in root.named_modules(remove_duplicate=False)]
        self.parameters: list[Parameter] = []

    def list_named(self) -> Iterator[tuple[str, Tensor]]:
        for path, module in self.slots:
            for name, tensor in module._parameters.items():
                if tensor is not None:
                    yield f"{path}.{name}".lstrip("."), tensor


def _strip_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPERS)


class Parameters:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Parameter]] = {}  # it holds the tensors, so that no id is used twice
        self._by_storage = WeakIdKeyDictionary()
        self._models: list[_Model] = []
        self._modules: set[int] = set()
        self._uses: dict[int, int] = {}  # the order in which they were first read

    def find_all(self) -> list[tuple[Tensor, Parameter]]:
        """A parameter belongs to the largest model that holds it. Any other tensor that wants a gradient may be one."""
        objects = [each for each in gc.get_objects() if issubclass(type(each), nn.Module | Tensor)]
        modules = [each for each in objects if isinstance(each, nn.Module) and "_modules" in vars(each)]
        self._modules = set(map(id, modules))
        held = {id(child) for module in modules for child in module._modules.values()}
        models = (_Model(module) for module in modules if id(module) not in held)
        self._models = sorted((model for model in models if model.size), key=lambda model: -model.size)
        for model in self._models:
            names: dict[int, list[str]] = {}
            for name, tensor in model.list_named():
                names.setdefault(id(tensor), []).append(name)
            for _, tensor in model.list_named():
                if id(tensor) not in self._known:
                    self._add(tensor, model, tuple(names[id(tensor)]))
        for tensor in objects:
            if isinstance(tensor, nn.Parameter) or (type(tensor) is Tensor and tensor.requires_grad and tensor.is_leaf):
                self.note(tensor, is_unnamed=True)
        return self.list_known()

    def is_new(self, module: nn.Module) -> bool:
        return id(module) not in self._modules and any(True for _ in module.parameters())

    def list_known(self) -> list[tuple[Tensor, Parameter]]:
        return list(self._known.values())

    def note(self, tensor: Tensor, is_unnamed: bool = False) -> Parameter:
        """FSDP puts other tensors in a module while it runs, and DeepSpeed gives its parameters other storages."""
        if id(tensor) not in self._known:
            for model in () if is_unnamed else self._models:
                if names := tuple(name for name, held in model.list_named() if held is tensor):
                    self._add(tensor, model, names)
                    break
            else:
                self._known[id(tensor)] = tensor, Parameter(variable=find_variable(tensor))
        if has_storage(local := local_of(tensor)):
            self._by_storage.setdefault(local.untyped_storage(), {})[id(tensor)] = None
        return self._known[id(tensor)][1]

    def _add(self, tensor: Tensor, model: _Model, names: tuple[str, ...]) -> None:
        self._known[id(tensor)] = tensor, Parameter(names)
        model.parameters.append(self.note(tensor))

    def list_names(self, parameter: Parameter) -> list[str]:
        """With its model's prefix, and without."""
        labels = [model.label for model in self._models if any(each is parameter for each in model.parameters)]
        names = parameter.names or [parameter.variable or ""]
        return [*(f"{label}.{name}" for label in labels for name in names), *names]

    def find_shown(self, operand: Tensor) -> Iterator[tuple[Tensor, Parameter]]:
        """The parameters with which the operand may share elements."""
        storage: Any = has_storage(operand) and operand.untyped_storage()
        if storage is not False and storage in self._by_storage:
            window = Window.of(operand)
            for tensor, parameter in map(self._known.__getitem__, self._by_storage[storage]):
                if (local := local_of(tensor)).untyped_storage() is storage and Window.of(local).overlaps(window):
                    self._uses.setdefault(id(parameter), len(self._uses))
                    yield tensor, parameter

    def list_used(self) -> list[Parameter]:
        """Those of the models that were run, and any other that was read or updated. Several models get prefixes."""
        models = [model for model in self._models if any(each.reads or each.updates for each in model.parameters)]
        for index, model in enumerate(models if len(models) > 1 else ()):
            is_unique = [other.label for other in models].count(model.label) == 1
            for each in model.parameters:
                each.names = tuple(f"{model.label}{'' if is_unique else index}.{name}" for name in each.names)
        others = [each for _, each in self._known.values() if not each.names and (each.reads or each.updates)]
        others.sort(key=lambda each: self._uses.get(id(each), len(self._uses)))
        return [each for model in models for each in model.parameters] + others


def list_function_inputs(roots: Sequence[Any]) -> Iterator[Tensor]:
    """The parameters behind a loss that go straight into an `autograd.Function`, as a shard that is gathered does."""
    ahead = [root.grad_fn for root in roots if isinstance(root, Tensor)]
    seen = set()
    while ahead:
        if (node := ahead.pop()) is not None and node not in seen:
            seen.add(node)
            inputs = [each for each, _ in node.next_functions]
            ahead += inputs
            if isinstance(node, BackwardCFunction):
                leaves = (getattr(each, "variable", None) for each in inputs)
                yield from (leaf for leaf in leaves if isinstance(leaf, nn.Parameter))


def is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter)
