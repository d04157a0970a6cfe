"""Types of values: tensors, vectors of tensors, and stacks. All are interned, so `is` compares them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import ClassVar

from ircli.ir.boxes import Shape
from ircli.ir.dtypes import WIDTH, concrete, is_float
from ircli.ir.layout import OPEN, Layout, format_axes
from ircli.support.errors import IllFormed
from ircli.support.limits import MAX_DIMENSIONS, MAX_ELEMENTS


def _check_shape(shape: Shape) -> None:
    if len(shape) > MAX_DIMENSIONS:
        raise IllFormed(f"a tensor of {len(shape)} dimensions is beyond the limit of {MAX_DIMENSIONS}")
    if prod(abs(size) or 1 for size in shape) > MAX_ELEMENTS:
        sizes = ", ".join(str(size) if abs(size) < 1 << 64 else "..." for size in shape)
        raise IllFormed(f"shape [{sizes}] is beyond the limit of 2^{MAX_ELEMENTS.bit_length() - 1} elements")
    if any(size < 0 for size in shape):
        raise IllFormed(f"shape {list(shape)} has a negative size")


def _check_partial(layout: Layout, dtype: str) -> None:
    for _, kind in layout.partial:
        if kind == "avg" or (dtype == "bool" and kind not in ("max", "min")):
            raise IllFormed(f"{kind} cannot be partial on {dtype}", hint="declare the tensor as floats")


class TensorType:
    """A shape, a dtype and perhaps a layout. The shape is global, except in a rank program."""

    __slots__ = ("bare", "dtype", "layout", "nbytes", "ndim", "shape", "size", "tensors")
    _interned: ClassVar[dict[object, TensorType]] = {}

    shape: Shape
    dtype: str
    layout: Layout | None
    bare: TensorType  # the same without the layout
    ndim: int
    size: int
    nbytes: int
    tensors: tuple[TensorType, ...]

    def __new__(cls, shape: Shape, dtype: str = "f32", layout: Layout | None = None) -> TensorType:
        self = cls._interned.get((shape, dtype, layout))
        if self is None:
            _check_shape(shape)
            if layout is not None and layout.dims is not None and len(layout.dims) != len(shape):
                message = f"layout {layout} has {len(layout.dims)} entries, but shape {list(shape)} has {len(shape)}"
                raise IllFormed(message, hint="give one entry per dimension; null leaves a dimension replicated")
            if layout is not None and not is_float(dtype):
                _check_partial(layout, dtype)
            self = super().__new__(cls)
            self.shape, self.dtype, self.layout = tuple(map(int, shape)), dtype, layout
            self.ndim, self.size, self.tensors = len(shape), prod(self.shape), (self,)
            self.nbytes = self.size * WIDTH.get(concrete(dtype), 0)  # the proof's constants have no dtype
            self.bare = self if layout is None else TensorType(shape, dtype)
            cls._interned[shape, dtype, layout] = self
        return self

    def reshaped(self, shape: Iterable[int]) -> TensorType:
        return TensorType(tuple(shape), self.dtype)

    def laid_out(self, layout: Layout | None) -> TensorType:
        return TensorType(self.shape, self.dtype, layout)

    def __repr__(self) -> str:
        sizes, layout = list(map(str, self.shape)), self.layout
        if layout is None:
            return f"{self.dtype}[{', '.join(sizes)}]"
        for dim, axes in enumerate(layout.dims or ()):
            if axes != ():
                sizes[dim] += "@" + (OPEN if axes is None else format_axes(axes))
        # A type that shows no axis still has to say whether its dimensions are open or replicated.
        mark = " open" if layout.dims is None else " whole"
        if any(axes != () for axes in layout.dims or ()):
            mark = ""
        return f"{self.dtype}[{', '.join(sizes)}]{mark}{layout.suffix()}"


class VectorType:
    """A list of tensors of fixed length. Each element has a layout of its own."""

    __slots__ = ("bare", "layout", "tensors")
    _interned: ClassVar[dict[object, VectorType]] = {}

    tensors: tuple[TensorType, ...]
    bare: VectorType
    layout: Layout | None  # of the first element

    def __new__(cls, tensors: tuple[TensorType, ...]) -> VectorType:
        self = cls._interned.get(tensors)
        if self is None:
            self = cls._interned[tensors] = super().__new__(cls)
            self.tensors, self.layout = tensors, tensors[0].layout if tensors else None
            self.bare = VectorType(tuple(tensor.bare for tensor in tensors))
        return self

    def __repr__(self) -> str:
        return f"vec<{', '.join(map(repr, self.tensors))}>"


class StackType:
    """Any number of tensors of one type and layout, last in first out."""

    __slots__ = ("bare", "element", "layout")
    _interned: ClassVar[dict[object, StackType]] = {}

    element: TensorType
    bare: StackType
    layout: Layout | None

    def __new__(cls, element: TensorType) -> StackType:
        self = cls._interned.get(element)
        if self is None:
            self = cls._interned[element] = super().__new__(cls)
            self.element, self.layout = element, element.layout
            self.bare = StackType(element.bare)
        return self

    @property
    def tensors(self) -> tuple[TensorType, ...]:
        return (self.element,)

    def __repr__(self) -> str:
        return f"stack<{self.element!r}>"


Type = TensorType | VectorType | StackType


def with_layout(type_: Type, layout: Layout | Sequence[Layout | None] | None) -> Type:
    """Gives a type its layout: one for a tensor or a stack, and one per element for a vector."""
    if layout is None:
        return type_.bare
    if isinstance(layout, Layout):
        if isinstance(type_, TensorType):
            return type_.laid_out(layout)
        if isinstance(type_, StackType):
            return StackType(type_.element.laid_out(layout))
    elif isinstance(type_, VectorType) and len(layout) == len(type_.tensors):
        return VectorType(tuple(map(TensorType.laid_out, type_.tensors, layout)))
    given = f"the one layout {layout}" if isinstance(layout, Layout) else f"the list of layouts {list(layout)}"
    hint = "a tensor takes one layout, and a vector as many as it has elements"
    raise IllFormed(f"type {type_.bare} cannot take {given}", hint=hint)
