"""Building ops: a checked emitter, and handles on values that read like arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from ircli.ir.attrs import Attrs, Number, freeze
from ircli.ir.boxes import Shape
from ircli.ir.graph import Block, Literal, Op, Origin, Value
from ircli.ir.infer import infer
from ircli.ir.layout import Layout
from ircli.ir.mesh import Mesh
from ircli.ir.opdef import OpDef, lookup
from ircli.ir.types import TensorType, Type, VectorType, with_layout
from ircli.support.errors import IllFormed
from ircli.support.limits import MAX_NESTING
from ircli.support.plugin_faults import wrong_result
from ircli.support.text import format_count

_NO_ATTRS = Attrs()


class Names:
    """Hands out value names that are not yet taken. `taken` is read only when a name is first needed."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._unread = taken
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        """`wanted` if it is free, and otherwise its stem with the next free number: `h.1`, `h.2`."""
        self._taken.update(self._unread)
        self._unread = ()
        name = wanted
        if name in self._taken:
            stem, dot, number = wanted.rpartition(".")
            stem = stem if dot and number.isdigit() else wanted
            count = self._counts.get(stem, 0)
            while name in self._taken:
                count += 1
                name = f"{stem}.{count}"
            self._counts[stem] = count
        self._taken.add(name)
        return name


class Builder:
    """Appends checked ops to `ops`.

    New ops take `origin`, their results are named after `stem`, and `mesh`, if set, places them.
    """

    def __init__(self, names: Names | None = None, rank: int | None = None) -> None:
        self.names = names or Names()
        self.rank = rank
        self.ops: list[Op] = []
        self.origin = Origin()
        self.stem = "v"
        self.mesh: Mesh | None = None
        self._depth = 0

    def value(self, type_: Type, name: str | None = None) -> Value:
        """A new value, with a free name like `name`."""
        return Value(self.names.fresh(name or self.stem), type_)

    def emit(
        self,
        kind: OpDef,
        operands: Sequence[Value],
        attrs: Mapping[str, Any] | None = None,
        *,
        types: Sequence[Type] | None = None,
        names: Sequence[str] | None = None,
        regions: tuple[Block, ...] = (),
        needs: tuple[Layout | None, ...] | None = None,
    ) -> tuple[Value, ...]:
        """Adds an op and returns its results.

        `types` declares the results, layouts included. `names` are used as they are, so they must be free;
        one name for several results packs them as a vector.
        """
        attrs = attrs or _NO_ATTRS
        given = attrs if isinstance(attrs, Attrs) else freeze(attrs)
        try:
            bound, inferred = infer(kind, operands, given, types, regions, self.rank)
        except IllFormed as error:
            raise error.at(self.origin.place) from None
        if types is None:
            types = inferred
            if self.mesh is not None:
                types = [with_layout(type_, Layout(self.mesh)) for type_ in types]
            if kind.variadic_results and not regions and names is not None and len(names) == 1 != len(types):
                types = [VectorType(tuple(type_.tensors[0] for type_ in types))]
        if names is None:
            results = tuple([self.value(type_) for type_ in types])
        elif len(names) == len(types):
            results = tuple(map(Value, names, types))
        else:
            message = f"{kind.name} has {format_count(len(types), 'result')} here, not {len(names)}"
            raise IllFormed(message, self.origin.place, "give one name per result")
        self.ops.append(Op(kind, tuple(operands), results, bound, self.origin, regions, needs))
        return results

    def sym(self, operand: Operand | Value) -> Sym:
        if isinstance(operand, Sym):
            return operand
        return Sym(self, operand if isinstance(operand, Value) else Literal(operand))

    def call(self, kind: OpDef, *operands: Operand, **attrs: Any) -> Sym:
        (result,) = self.call_many(kind, *operands, **attrs)
        return result

    def call_many(self, kind: OpDef, *operands: Operand, **attrs: Any) -> list[Sym]:
        values = [x.value if isinstance(x, Sym) else Literal(x) for x in operands]
        return [Sym(self, value) for value in self.emit(kind, values, attrs)]

    @contextmanager
    def region(self) -> Iterator[list[Op]]:
        """Within the `with`, ops go to the list that it yields."""
        if self._depth == MAX_NESTING:
            raise IllFormed(f"regions are nested more than {MAX_NESTING} deep", self.origin.place)
        outer, self.ops = self.ops, []
        self._depth += 1
        try:
            yield self.ops
        finally:
            self.ops = outer
            self._depth -= 1

    def expand(self, kind: OpDef, operands: Sequence[Value], attrs: Attrs) -> list[Value]:
        """Emits the decomposition of a composite, and returns what stands for its results."""
        assert kind.expansion is not None
        built = kind.expansion(*map(self.sym, operands), **attrs)
        results = built if isinstance(built, list | tuple) else [built]
        if not all(isinstance(result, Sym) for result in results):
            message = f"the decomposition of {kind} gave a {type(built).__name__}"
            raise wrong_result(kind.expansion, message, "return the tensor that it builds, or a list of them")
        return [result.value for result in results]


@cache
def trace(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs) -> Block:
    """One level of a composite's decomposition, as a block whose arguments stand for the operands."""
    builder = Builder()
    args = tuple(builder.value(type_) for type_ in operands)
    yields = builder.expand(kind, args, attrs)
    return Block(tuple(builder.ops), tuple(yields), args)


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
        return self.value.tensor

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
