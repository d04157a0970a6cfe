"""Symbolic tensors: handles on values that read like arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ircli.ir.attrs import Number
from ircli.ir.boxes import Shape
from ircli.ir.graph import Literal, Value
from ircli.ir.opdef import lookup
from ircli.ir.types import TensorType

if TYPE_CHECKING:
    from ircli.ir.builder import Builder


def _operator(name: str, reflected: bool = False) -> Callable[[Sym, Operand], Sym]:
    def apply(self: Sym, other: Operand) -> Sym:
        return self.builder.call(lookup(name), *((other, self) if reflected else (self, other)))

    return apply


class Sym:
    """A tensor together with the builder that made it. Arithmetic on it emits ops."""

    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def type(self) -> TensorType:
        type_ = self.value.type
        return type_ if type(type_) is TensorType else self.value.tensor

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def number(self) -> Number | None:
        """The number, if this is a literal."""
        return self.value.number if isinstance(self.value, Literal) else None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __matmul__ = _operator("power"), _operator("matmul")
    __gt__, __lt__ = _operator("greater"), _operator("less")
    __ge__, __le__ = _operator("greater_equal"), _operator("less_equal")

    def __neg__(self) -> Sym:
        return lookup("negative")(self)

    # The methods below emit nothing when there is nothing to do.

    def reshape(self, shape: Iterable[int]) -> Sym:
        shape = tuple(shape)
        return self if shape == self.shape else lookup("reshape")(self, shape=shape)

    def broadcast_to(self, shape: Iterable[int]) -> Sym:
        shape = tuple(shape)
        return self if shape == self.shape else lookup("broadcast_to")(self, shape=shape)

    def transpose(self, axes: Iterable[int]) -> Sym:
        axes = tuple(axes)
        return self if axes == tuple(range(self.ndim)) else lookup("transpose")(self, axes=axes)

    def astype(self, dtype: str) -> Sym:
        return self if dtype == self.dtype else lookup("cast")(self, dtype=dtype)

    def sum(self, axis: Iterable[int], keepdims: bool = False) -> Sym:
        axis = tuple(axis)
        return lookup("sum")(self, axis=axis, keepdims=keepdims) if axis else self

    def sum_to(self, shape: Shape) -> Sym:
        """Undoes a broadcast from `shape`, by summing."""
        extra = self.ndim - len(shape)
        stretched = [dim for dim, size in enumerate(shape, extra) if size != self.shape[dim]]
        return self.sum([*range(extra), *stretched], keepdims=not extra).reshape(shape)

    def full_like(self, value: Number) -> Sym:
        return self.builder.call(lookup("full"), shape=self.shape, value=value, dtype=self.dtype)


Operand = Sym | bool | int | float
