"""Turns writes to PyTorch's storages into values that never change.

Tensors come and go beneath the dispatcher, so all is kept by storage and window. A view costs no op until it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ircli.capture.pytorch.tensors import Window, has_storage, type_of
from ircli.ir import Builder, Op, Sym, TensorType
from ircli.ops.control import assign_out_
from ircli.ops.opaque import opaque


def emit_opaque(builder: Builder, target: str, operands: Iterable[Sym], types: Iterable[TensorType]) -> list[Sym]:
    values = builder.emit(opaque, [x.value for x in operands], {"target": target}, types=list(types))
    return list(map(builder.sym, values))


class _View(NamedTuple):
    base: Window
    of: Callable[[Sym], Sym]


class _Storage:
    def __init__(self) -> None:
        self.written: dict[Window, Sym] = {}  # the writes that may still show, oldest first
        self.current: dict[Window, Sym] = {}  # what has been read or written, with no write to it since
        self.views: dict[Window, _View | None] = {}  # a forest: a window keeps the first base that it is seen with
        self.arriving: dict[Window, Sym] = {}  # results of communication that has not been waited for
        self.leaving: dict[Op, set[Window]] = {}  # what such communication reads


class Memory:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._storages = WeakIdKeyDictionary()

    def read(self, tensor: torch.Tensor, type_only: bool = False) -> Sym:
        if not has_storage(tensor):
            return emit_opaque(self._builder, "data", [], [type_of(tensor)])[0]
        storage, window = self._storage(tensor), Window.of(tensor)
        for target, result in storage.arriving.items():
            if not type_only and _surely_overlap(window, target):
                return emit_opaque(self._builder, "early read", [result], [window.type])[0]
        return self._read_contents(storage, window)

    def write(self, tensor: torch.Tensor, contents: Sym) -> None:
        if has_storage(tensor):
            storage, window = self._storage(tensor), Window.of(tensor)
            storage.written = {old: x for old, x in storage.written.items() if not window.covers(old)}
            storage.current = {old: x for old, x in storage.current.items() if not window.overlaps(old)}
            storage.written[window] = storage.current[window] = contents
            storage.arriving.pop(window, None)

    def overwrite(self, tensor: torch.Tensor, contents: Sym) -> None:
        """A write by the script. One that races with communication stays a write, for `verify` to find."""
        if not has_storage(tensor):
            return
        for op, windows in self._storage(tensor).leaving.items():
            if any(_surely_overlap(Window.of(tensor), window) for window in windows):
                operand = self._builder.sym(op.operands[0])
                assign_out_(*emit_opaque(self._builder, "early write", [contents], [operand.type]), operand)
        self.write(tensor, contents)

    def is_in_use(self, tensor: torch.Tensor) -> bool:
        """Whether communication that is under way may read or write the tensor."""
        storage = self._storage(tensor)
        leaving = (window for windows in storage.leaving.values() for window in windows)
        return any(_surely_overlap(Window.of(tensor), window) for window in (*storage.arriving, *leaving))

    def lend(self, tensor: torch.Tensor, op: Op) -> None:
        """Until `release`, the op may be reading the tensor."""
        self._storage(tensor).leaving.setdefault(op, set()).add(Window.of(tensor))

    def release(self, tensor: torch.Tensor, op: Op) -> None:
        self._storage(tensor).leaving.pop(op, None)

    def expect(self, tensor: torch.Tensor, result: Sym) -> None:
        """Until the tensor is written, to read it is to read `result` too early."""
        self._storage(tensor).arriving[Window.of(tensor)] = result

    def note_view(self, view: torch.Tensor, base: torch.Tensor, of: Callable[[Sym], Sym]) -> None:
        views, window = self._storage(base).views, Window.of(base)
        views.setdefault(window, None)
        views.setdefault(Window.of(view), _View(window, of))

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        key = tensor.untyped_storage()
        storage: _Storage | None = self._storages.get(key)
        if storage is None:
            storage = self._storages[key] = _Storage()
        return storage

    def _read_contents(self, storage: _Storage, window: Window) -> Sym:
        if window not in storage.current:
            stem, self._builder.stem = self._builder.stem, "view"
            storage.current[window] = self._derive_contents(storage, window)
            self._builder.stem = stem
        return storage.current[window]

    def _derive_contents(self, storage: _Storage, window: Window) -> Sym:
        writes = [(written, x) for written, x in storage.written.items() if written.overlaps(window)]
        if writes and _is_reshape(writes[-1][0], window):
            return writes[-1][1].reshape(window.type.shape)
        if view := storage.views.get(window):
            return view.of(self._read_contents(storage, view.base))
        return emit_opaque(self._builder, "memory" if writes else "data", [x for _, x in writes], [window.type])[0]


def _surely_overlap(first: Window, second: Window) -> bool:
    return first.overlaps(second) and (first == second or (first.is_dense and second.is_dense))


def _is_reshape(old: Window, new: Window) -> bool:
    same_elements = (old.dtype, old.start, old.stop) == (new.dtype, new.start, new.stop)
    return same_elements and old.is_contiguous and new.is_contiguous
