"""The SSA graph: values, ops and blocks.

Nothing here changes once it is part of a program. A pass returns a new program that shares all that it left
alone. A value does not point at its op, so an op can be replaced while its users stay as they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

from ircli.ir.attrs import Attrs, Number, freeze
from ircli.ir.boxes import Shape
from ircli.ir.layout import Layout
from ircli.ir.mesh import Mesh
from ircli.ir.opdef import OpDef
from ircli.ir.types import TensorType, Type
from ircli.support.errors import IllFormed, Location
from ircli.support.limits import WHOLE_NUMBERS

PHASES = ("forward", "backward", "recompute", "optimizer")


class Value:
    """A name and a type. Names are unique within a program; values compare by identity."""

    __slots__ = ("name", "type")

    def __init__(self, name: str, type_: Type) -> None:
        self.name = name
        self.type = type_

    @property
    def tensor(self) -> TensorType:
        """The type, for a value that must be a tensor."""
        if not isinstance(self.type, TensorType):
            raise IllFormed(f"{self.name} is a {self.type.bare}, where a tensor is needed")
        return self.type

    @property
    def shape(self) -> Shape:
        type_ = self.type
        return type_.shape if type(type_) is TensorType else self.tensor.shape

    @property
    def dtype(self) -> str:
        type_ = self.type
        return type_.dtype if type(type_) is TensorType else self.tensor.dtype

    @property
    def layout(self) -> Layout | None:
        """The layout of a tensor, or of a stack's or a vector's first element."""
        return self.type.layout

    def __repr__(self) -> str:
        return self.name


class Literal(Value):
    """A number that stands as an operand. Nothing defines it, and every rank has it."""

    __slots__ = ("number",)

    def __init__(self, number: Number) -> None:
        if not isinstance(number, (int, float)):
            raise IllFormed(f"{number!r} stands where a tensor or a number is needed")
        dtype = "float" if isinstance(number, float) else "int"
        if isinstance(number, bool):
            dtype = "bool"
        if dtype == "int" and int(number) not in WHOLE_NUMBERS:
            raise IllFormed("a number is too large", hint="integers are signed, and have 64 bits")
        super().__init__(repr(number).lower(), TensorType((), dtype))
        self.number = number


class Origin(NamedTuple):
    """Where an op comes from. `location` is the user's own line, and `reason` says why a pass made the op.

    If the op was read from a file that ircli wrote, `written_at` is its line there. That is never stored.
    `step` counts a captured script's optimizer steps from 1.
    """

    location: Location | None = None
    module: str = ""
    phase: str = "forward"
    reason: str = ""
    written_at: Location | None = None
    step: int = 0

    @property
    def place(self) -> Location | None:
        """The line that an error should name."""
        return self.written_at or self.location

    def because(self, reason: str) -> Origin:
        return Origin(self.location, self.module, self.phase, reason, self.written_at, self.step)


class Op:
    """One use of an `OpDef`.

    `needs`, when given, holds the layout in which the op reads each operand, counting the elements of a vector
    one by one. The operand's own type holds the layout that it has. `signature` is 0 until `signature_of` is asked.
    """

    __slots__ = ("attrs", "kind", "needs", "operands", "origin", "regions", "results", "signature")

    def __init__(
        self,
        kind: OpDef,
        operands: tuple[Value, ...],
        results: tuple[Value, ...],
        attrs: Attrs,
        origin: Origin,
        regions: tuple[Block, ...] = (),
        needs: tuple[Layout | None, ...] | None = None,
    ) -> None:
        self.kind = kind
        self.operands = operands
        self.results = results
        self.attrs = attrs
        self.origin = origin
        self.regions = regions
        self.needs = needs
        self.signature = 0

    def with_operands(self, operands: tuple[Value, ...]) -> Op:
        return Op(self.kind, operands, self.results, self.attrs, self.origin, self.regions, self.needs)

    def copy(self, operands: tuple[Value, ...], results: tuple[Value, ...], origin: Origin) -> Op:
        """The same op on other values of the same types, and so with the same signature."""
        op = Op(self.kind, operands, results, self.attrs, origin, self.regions, self.needs)
        op.signature = self.signature
        return op

    def without_needs(self) -> Op:
        op = Op(self.kind, self.operands, self.results, self.attrs, self.origin, self.regions)
        op.signature = self.signature
        return op

    def replace(self, **changes: Any) -> Op:
        """A copy with other fields. Lists serve for tuples, and a plain dict for `attrs`, which defaults complete."""
        op = Op(self.kind, self.operands, self.results, self.attrs, self.origin, self.regions, self.needs)
        for field, value in changes.items():
            setattr(op, field, tuple(value) if type(value) is list else value)
        if type(op.attrs) is not Attrs or len(op.attrs) < len(op.kind.attrs):
            ndim = op.operands[0].type.tensors[0].ndim if op.operands else 0
            try:
                op.attrs = op.kind.bind(freeze(op.attrs), ndim)
            except IllFormed as error:
                raise IllFormed(f"{op.kind.name} {error.message}", op.location, error.hint) from None
        return op

    @property
    def location(self) -> Location | None:
        return self.origin.written_at or self.origin.location

    @property
    def mesh(self) -> Mesh | None:
        """Where the op runs, as far as that is settled: with its first result."""
        layout = self.results[0].type.layout if self.results and not self.kind.meshless else None
        return layout.mesh if layout else None

    @property
    def has_effects(self) -> bool:
        """Whether the op matters even if nothing reads its results."""
        return any(op.kind.effects for op in walk([self])) if self.regions else self.kind.effects

    @property
    def communicates(self) -> bool:
        """Whether the op, or one in its regions, talks to other ranks."""
        return any(op.kind.communicates for op in walk([self])) if self.regions else self.kind.communicates

    @property
    def loops(self) -> bool:
        """Whether a region yields a condition, ahead of its values for the results, on which it runs again."""
        return bool(self.operands) and any(len(region.yields) > len(self.results) for region in self.regions)

    def reads(self) -> tuple[Value, ...]:
        """The operands, and then the outer values that the regions read, each of those once."""
        if not self.regions:
            return self.operands
        return (*self.operands, *dict.fromkeys(value for region in self.regions for value in region.captures()))

    def sources(self) -> list[tuple[Value, ...]]:
        """For each result of a branch or a loop, the values that may become it. The first operand is the condition."""
        count = len(self.results)
        lists = [values for values in (self.operands[1:], *(region.yields for region in self.regions)) if values]
        return list(zip(*(values[len(values) - count :] for values in lists)))

    def __repr__(self) -> str:
        call = f"{self.kind.name}({', '.join(value.name for value in self.operands)})"
        return f"{', '.join(value.name for value in self.results)} = {call}" if self.results else call


class Block(NamedTuple):
    """The body of a region. It reads outer values freely."""

    ops: tuple[Op, ...] = ()
    yields: tuple[Value, ...] = ()
    args: tuple[Value, ...] = ()

    def captures(self) -> list[Value]:
        """The outer values that the block reads, in order of first use."""
        inner = {value for op in self.ops for value in op.results}.union(self.args)
        read = [value for op in self.ops for value in (op.reads() if op.regions else op.operands)] + [*self.yields]
        return [value for value in dict.fromkeys(filterfalse(inner.__contains__, read)) if type(value) is not Literal]


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Every op in program order, each before those of its regions."""
    found = []
    for op in ops:
        found.append(op)
        if op.regions:
            for region in op.regions:
                found += walk(region.ops)
    return iter(found)


def count_ops(ops: Sequence[Op]) -> int:
    """With those of their regions."""
    return len(ops) + sum([count_ops(region.ops) for op in ops if op.regions for region in op.regions])
