"""Turns writes to PyTorch's storages into values that never change.

Tensors come and go beneath the dispatcher, so all is kept by storage and window. A view costs no op until it is read.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ircli.capture.pytorch.tensors import Window, has_storage, type_of
from ircli.ir import Builder, Op, Origin, Sym, TensorType
from ircli.ops.control import assign_out_
from ircli.ops.lib.shapes import concat_nonempty, reshape_once, slice_axis
from ircli.ops.lib.strided import put_elements, take_elements
from ircli.ops.opaque import opaque


def emit_opaque(builder: Builder, target: str, operands: Iterable[Sym], types: Iterable[TensorType]) -> list[Sym]:
    values = builder.emit(opaque, [x.value for x in operands], {"target": target}, types=list(types))
    return list(map(builder.sym, values))


class _View(NamedTuple):
    base: Window
    of: Callable[[Sym], Sym]
    origin: Origin


class _Storage:
    def __init__(self, key: Any) -> None:
        self.key = weakref.ref(key)
        self.written: dict[Window, Sym] = {}  # the writes that may still show, oldest first
        self.current: dict[Window, Sym] = {}  # what has been read or written, with no write to it since
        self.views: dict[Window, _View | None] = {}  # a forest: a window keeps the first base that it is seen with
        self.arriving: dict[Window, Sym] = {}  # results of communication that has not been waited for
        self.leaving: dict[Op, set[Window]] = {}  # what such communication reads


class Memory:
    """`on_data` is told of each value that no recorded op has made, with its storage and window."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.on_data: Callable[[Sym, Any, Window], None] = lambda *_: None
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
            frame, framed = self._put_in_frame(storage, window, contents)
            storage.written = {old: x for old, x in storage.written.items() if not frame.covers(old)}
            storage.current = {old: x for old, x in storage.current.items() if not window.overlaps(old)}
            storage.written[frame] = storage.current[frame] = framed
            storage.current[window] = contents
            storage.arriving.pop(window, None)

    def list_written(self) -> Iterator[tuple[Sym, Any, Window]]:
        """The values that storages hold, each with its storage and window. Some are partly overwritten."""
        for key, storage in list(self._storages.items()):
            yield from ((contents, key, window) for window, contents in storage.written.items())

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
        views.setdefault(Window.of(view), _View(window, of, self._builder.origin))

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        key = tensor.untyped_storage()
        storage: _Storage | None = self._storages.get(key)
        if storage is None:
            storage = self._storages[key] = _Storage(key)
        return storage

    def _read_contents(self, storage: _Storage, window: Window) -> Sym:
        if window not in storage.current:
            stem, self._builder.stem = self._builder.stem, "view"
            storage.current[window] = self._derive_contents(storage, window)
            self._builder.stem = stem
        return storage.current[window]

    def _derive_contents(self, storage: _Storage, window: Window) -> Sym:
        """A view is made as the script made it, where one write shows in all of its base."""
        writes, view = _list_writes(storage, window), storage.views.get(window)
        if writes and _is_reshape(writes[-1][0], window):
            return writes[-1][1].reshape(window.type.shape)
        around = _list_writes(storage, view.base) if view else []
        if view and (not around or around[-1][0].covers(view.base) or not window.is_dense):
            base = self._read_contents(storage, view.base)
            outer, self._builder.origin = self._builder.origin, view.origin._replace(step=self._builder.origin.step)
            contents, self._builder.origin = view.of(base), outer
            return contents
        if not writes:
            return self._read_data(storage, window)
        if (
            all(written.dtype == window.dtype and written.is_dense for written, _ in writes)
            and not window.dtype.is_complex
        ):
            frame, x = writes[-1]
            if frame.covers(window):
                x = x.transpose(frame.order)
            else:
                frame = window.span(window.start, window.stop)
                x = self._join_writes(storage, frame, writes)
            if window.within(frame).fits(x.shape):
                return _from_memory_order(take_elements(x, window.within(frame)), window)
        return emit_opaque(self._builder, "memory", [x for _, x in writes], [window.type])[0]

    def _read_data(self, storage: _Storage, window: Window) -> Sym:
        """It counts as written, so that every later view of it is derived from the one value."""
        (data,) = emit_opaque(self._builder, "data", [], [window.type])
        self.on_data(data, storage.key(), window)
        if window.is_dense:
            storage.written = {window: data, **storage.written}
        return data

    def _join_writes(self, storage: _Storage, span: Window, writes: list[tuple[Window, Sym]]) -> Sym:
        """Each stretch comes from the last write to it."""
        inner = (edge for written, _ in writes for edge in (written.start, written.stop))
        edges = sorted({span.start, span.stop, *(edge for edge in inner if span.start < edge < span.stop)})
        last: list[tuple[Window, Sym] | None] = [None] * (len(edges) - 1)
        for write in writes:
            first, end = bisect_left(edges, write[0].start), min(bisect_left(edges, write[0].stop), len(last))
            last[first:end] = [write] * (end - first)
        parts = []
        for source, stretches in groupby(zip(last, pairwise(edges)), key=itemgetter(0)):
            bounds = [edge for _, stretch in stretches for edge in stretch]
            part = span.span(bounds[0], bounds[-1])
            if source is None:
                parts.append(self._read_data(storage, part))
            else:
                written, x = source
                start = part.within(written).offset
                flat = reshape_once(x.transpose(written.order), [x.type.size])
                parts.append(slice_axis(flat, 0, start, start + part.type.size))
        return concat_nonempty(parts, 0)

    def _put_in_frame(self, storage: _Storage, window: Window, contents: Sym) -> tuple[Window, Sym]:
        """A write that leaves gaps becomes one of the dense window around it."""
        frame = window
        while not frame.is_dense and (view := storage.views.get(frame)):
            frame = view.base
        if window.is_dense or 0 in window.strides or not window.type.size or window.dtype.is_complex:
            return window, contents
        if not (frame.covers(window) and frame.is_dense and frame.dtype == window.dtype):
            frame = window.span(window.start, window.stop)
        if not window.within(frame).fits(frame.type.shape):
            return window, contents
        old = self._read_contents(storage, frame).transpose(frame.order)
        return frame, _from_memory_order(
            put_elements(old, window.within(frame), contents.transpose(window.order)), frame
        )


def _list_writes(storage: _Storage, window: Window) -> list[tuple[Window, Sym]]:
    return [(written, x) for written, x in storage.written.items() if written.overlaps(window)]


def _from_memory_order(x: Sym, window: Window) -> Sym:
    order, shape = window.order, window.type.shape
    x = reshape_once(x, [shape[dim] if window.strides[dim] else 1 for dim in order])
    return x.transpose(sorted(range(len(order)), key=order.__getitem__)).broadcast_to(shape)


def _surely_overlap(first: Window, second: Window) -> bool:
    return first.overlaps(second) and (first == second or (first.is_dense and second.is_dense))


def _is_reshape(old: Window, new: Window) -> bool:
    same_elements = (old.dtype, old.start, old.stop) == (new.dtype, new.start, new.stop)
    return same_elements and old.is_contiguous and new.is_contiguous
