"""Lowerings: the functions that express one StableHLO op in ircli's, and what they are told about its use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ircli.formats.stablehlo.inlining import Inliner
from ircli.formats.stablehlo.lazy import LazyBuilder
from ircli.formats.stablehlo.numbers import decode_elements
from ircli.formats.stablehlo.syntax import Dense, Operation, Region
from ircli.formats.unsupported import Unsupported
from ircli.ir import IllFormed, Shape, Sym
from ircli.ir.attrs import as_tuple
from ircli.support.limits import check_table_length

Lowering = Callable[..., Sym | Sequence[Sym]]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
ELEMENTWISE: set[str] = set()


def lowering(*names: str, elementwise: bool = False) -> Callable[[L], L]:
    """Registers `rule(op, *operands)`, which builds the results of an op from its operands.

    A name is an op's (`stablehlo.cholesky`), a composite's, or `@` and a custom call's target. A later rule
    replaces an earlier one. An `elementwise` rule works on operands of any shape, so it may stand in a reducer.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError('`lowering` takes the names of ops: write @lowering("name")')

    def register(rule: L) -> L:
        LOWERINGS.update(dict.fromkeys(names, rule))
        ELEMENTWISE.update(names if elementwise else ())
        return rule

    return register


class Use(NamedTuple):
    """One use of an op. `attrs` go by their names in the generic form."""

    written: Operation
    attrs: Mapping[str, Any]
    converter: Inliner

    @property
    def builder(self) -> LazyBuilder:
        return self.converter.builder

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.written.regions

    @property
    def dtype(self) -> str:
        """Of the first result."""
        return self.written.result_types[0].dtype or ""

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        static = self.written.result_types[0].static
        if static is None:
            raise IllFormed(f"the sizes of {self.written.result_types[0]} must be written out here")
        return static.shape

    def attr(self, name: str) -> Any:
        if name not in self.attrs:
            raise IllFormed(f"the attribute {name} is missing")
        return self.attrs[name]

    def ints(self, name: str, default: Sequence[int] | None = None) -> Shape:
        """A list of integers, flat, however it is written."""
        value = self.attr(name) if default is None else self.attrs.get(name, tuple(default))
        if isinstance(value, Dense):
            numbers, type_ = decode_elements(value), value.type.static
            value = numbers * check_table_length(type_.size) if len(numbers) == 1 and type_ else numbers
        flat = tuple(entry for row in value for entry in as_tuple(row))
        if not all(isinstance(entry, int) for entry in flat):
            raise IllFormed(f"{name} must be a list of integers")
        return flat

    def dims(self, name: str, ndim: int) -> Shape:
        """A list of different dimensions of a tensor. An empty one may be left out."""
        dims = self.ints(name, ())
        if len(set(dims)) != len(dims) or not all(0 <= dim < ndim for dim in dims):
            raise IllFormed(f"{name} = {list(dims)} must be different dimensions out of {ndim}")
        return dims

    def sizes(self, x: Sym) -> Shape:
        """The elements of an operand that gives sizes."""
        numbers = self.builder.elements(x)
        if numbers is None:
            raise Unsupported("with sizes that depend on data")
        return tuple(map(int, numbers))

    def with_attrs(self, attrs: Mapping[str, Any]) -> Use:
        return self._replace(attrs={**self.attrs, **attrs})
