"""Patches a module when the script imports it, and makes modules up, so that no capture pays for what it never uses."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, then: Callable[[Any], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self._then(module))
        return spec  # type: ignore[no-any-return]


class _StandIn(MetaPathFinder, Loader):
    def __init__(self, is_named: Callable[[str], object], fill: Callable[[Any], object]) -> None:
        self._is_named, self._fill = is_named, fill

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if self._is_named(name) else None

    def exec_module(self, module: ModuleType) -> None:
        self._fill(module)


def after_import(name: str, then: Callable[[Any], object]) -> None:
    """`then` gets the module before any importer does, or now if it has been imported."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


def provide_modules(is_named: Callable[[str], object], fill: Callable[[Any], object]) -> None:
    """Such a module is an empty package until `fill` has had it, whether or not a real one is installed."""
    for name in list(filter(is_named, sys.modules)):
        del sys.modules[name]
    sys.meta_path.insert(0, _StandIn(is_named, fill))
