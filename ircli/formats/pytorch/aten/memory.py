"""PyTorch's tensors are views of memory that can be written. ircli's values never change."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ircli.formats.pytorch.aten.history import is_tracked, recorder
from ircli.formats.pytorch.aten.parts import replace_slice
from ircli.formats.unsupported import Unsupported
from ircli.ir import Op, Shape, Sym, TensorType, Value
from ircli.ops.elementwise import stop_gradient
from ircli.ops.lib.shapes import reshape_once
from ircli.ops.shape import concat, reshape, slice_, split, transpose

View = Callable[[Sym], Sym]


class Meta(NamedTuple):
    """What PyTorch knows of a tensor beside its elements. `strides` and `offset` count elements, if known."""

    type: TensorType
    strides: Shape | None
    offset: int | None = 0
    device: str = "cpu"

    def runs(self) -> list[tuple[int, int]]:
        """Sizes and strides, with dimensions merged wherever possible. A reshape that copies nothing keeps them."""
        if self.strides is None:
            raise Unsupported("where it depends on data whether memory is shared")
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.type.shape, self.strides):
            if size > 1:
                runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
        return runs


class Tensor:
    """A tensor that owns its memory, or one that `view` makes of `base`. A write reaches all that share it."""

    __slots__ = ("_base", "_contents", "_owner", "_view", "_writes", "meta")

    def __init__(self, contents: Sym, meta: Meta, base: Tensor | None = None, view: View | None = None) -> None:
        self.meta = meta
        self._contents, self._base, self._view = contents, base, view
        self._owner: Tensor = base._owner if base else self
        self._writes: int = base._owner._writes if base else 0  # how many of them `_contents` has seen

    @property
    def is_owner(self) -> bool:
        return self._base is None

    @property
    def written(self) -> bool:
        return self._owner._writes > 0

    @property
    def shares_a_gradient(self) -> bool:
        return is_tracked(self._owner._contents)

    def read(self) -> Sym:
        if self._base and self._view and self._writes != self._owner._writes:
            self._contents, self._writes = self._view(self._base.read()), self._owner._writes
        return self._contents

    def write(self, new: Sym) -> None:
        new = new.astype(self.meta.type.dtype).broadcast_to(self.meta.type.shape)
        if self._base and self._view:
            self._base.write(write_through(self._base.read(), self._view, new))
        else:
            self._writes += 1
        self._contents, self._writes = new, self._owner._writes


def write_through(base: Sym, view: View, new: Sym) -> Sym:
    """`base` with `new` in the part that `view` shows: the view's ops, undone from the last to the first."""
    producers = recorder(base).producers
    producers.pop(base.value, None)  # so that the view cannot take a short cut past the base
    value = view(base).value
    while value is not base.value:
        op = producers[value]
        new, value = _undo_view(op, value, new), op.operands[0]
    return new


def _undo_view(op: Op, result: Value, new: Sym) -> Sym:
    old = new.builder.sym(op.operands[0])
    if op.kind is reshape:
        return reshape_once(new, old.shape)
    if op.kind is transpose:
        return new.transpose(map(op.attrs["axes"].index, range(old.ndim)))
    if op.kind is slice_:
        return replace_slice(old, new, **op.attrs)
    if op.kind is split:
        return concat(*(new if part is result else new.builder.sym(part) for part in op.results), axis=op.attrs["axis"])
    if op.kind is stop_gradient:
        raise Unsupported("as a write, hidden from autograd, to a tensor that has a gradient")
    raise Unsupported("as a write through a view whose elements may overlap")
