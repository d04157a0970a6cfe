"""Programs: a graph with its inputs, its outputs and its mesh."""

from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from ircli.ir.attrs import Number
from ircli.ir.boxes import Box, Shape, format_box
from ircli.ir.dtypes import is_float
from ircli.ir.graph import Block, Op, Value, walk
from ircli.ir.index_maps import IndexMap
from ircli.ir.layout import Layout
from ircli.ir.mesh import ONE_RANK, Mesh
from ircli.ir.opdef import OpDef
from ircli.ir.plan import Plan
from ircli.ir.types import Type
from ircli.support.errors import Location

_NOTHING: Mapping[str, Any] = MappingProxyType({})
NO_PLAN = Plan()


class Term(NamedTuple):
    """One of the `of` terms that `reduce` combines into the true value."""

    reduce: str
    term: int
    of: int


class Shard(NamedTuple):
    """The part of a global tensor of `shape` that a rank program reads or yields.

    If it is partial, `pending` says which term it is, once per kind of reduction. A part that is no box, such as a
    range of the flattened tensor, has `elements`. Its `box` is then all of the tensor, and only a bound.
    """

    shape: Shape
    box: Box
    pending: tuple[Term, ...] = ()
    elements: IndexMap | None = None

    @property
    def index_map(self) -> IndexMap:
        return self.elements or IndexMap.of_box(self.shape, self.box)

    @property
    def place(self) -> str:
        return format_box(self.box) if self.elements is None else f"the elements {self.elements}"


class Input(NamedTuple):
    """A tensor that comes from outside, under `name` or any of its `aliases`.

    Several inputs may share one outside name. A parameter is kept between steps, and is trained unless
    `stop_gradient` is set. `init` fills one that is not supplied. `dims` names the sizes that came from
    the program's `dims`.
    """

    name: str
    value: Value
    param: bool = False
    stop_gradient: bool = False
    init: Number | None = None
    aliases: tuple[str, ...] = ()
    dims: tuple[str | None, ...] = ()
    shard: Shard | None = None
    location: Location | None = None

    def with_value(self, value: Value) -> "Input":
        return self if value is self.value else Input(self.name, value, *self[2:])

    def with_shard(self, value: Value, shard: Shard) -> "Input":
        return Input(self.name, value, *self[2:-2], shard, self.location)

    @property
    def is_trained(self) -> bool:
        return self.param and not self.stop_gradient and is_float(self.value.dtype)

    @property
    def is_weight(self) -> bool:
        """Trained, or a frozen matrix: what is computed from it is expensive, unlike a mask or a table of positions."""
        return self.param and (not self.stop_gradient or (is_float(self.value.dtype) and len(self.value.shape) > 1))


class Output(NamedTuple):
    """A result under its outside name, with the layout in which it is wanted.

    With `update` it is the new value of the input called `name`.
    """

    name: str
    value: Value
    layout: Layout | None = None
    update: bool = False
    shard: Shard | None = None
    location: Location | None = None

    def with_value(self, value: Value) -> "Output":
        return self if value is self.value else Output(self.name, value, *self[2:])


Shifts = Mapping[str, Mapping[str, Any]]


class ClassAxis(NamedTuple):
    """An axis of a class of ranks: `size` ranks, `step` apart. `shifts` says how each differs from the one before.

    It has an entry for each op, input or output that differs, and in that for each attribute: see `rank_classes`.
    """

    name: str
    size: int
    step: int
    shifts: Shifts


class Program(NamedTuple):
    """A whole program or, when `rank` is set, the program of one rank.

    `plan` has the keys that are left for the passes. `groups` only names lists of ranks for people: ops hold the
    lists themselves. With `stands_for`, the rank is the first of a class. An entry of `dims` that is defined by
    others is a `NamedSize`. `settled_dims` have decided how often a module is repeated, or where it lies: a written
    program has their numbers only. In a short model, `left_out` counts the layers that a layer's module stands for,
    and no new value may take one of the `left_out_names`.
    """

    name: str = "main"
    inputs: tuple[Input, ...] = ()
    ops: tuple[Op, ...] = ()
    outputs: tuple[Output, ...] = ()
    mesh: Mesh = ONE_RANK
    dims: Mapping[str, int] = _NOTHING
    settled_dims: frozenset[str] = frozenset()
    plan: Plan = NO_PLAN
    rank: int | None = None
    world: int = 1
    groups: Mapping[str, tuple[int, ...]] = _NOTHING
    source: str = ""
    stands_for: tuple[ClassAxis, ...] = ()
    left_out: Mapping[str, int] = _NOTHING
    left_out_names: frozenset[str] = frozenset()

    def replace(self, **changes: Any) -> "Program":
        return self._replace(**changes)

    def walk(self) -> Iterator[Op]:
        return iter(_survey(self).ops)

    def kinds(self) -> Set[OpDef]:
        """Of all its ops, regions included."""
        return _survey(self).kinds

    def body(self) -> Block:
        """The program as a block from its inputs to its outputs."""
        inputs = tuple(entry.value for entry in self.inputs)
        return Block(self.ops, tuple(output.value for output in self.outputs), inputs)

    def first_write(self) -> Op | None:
        """The first op that writes in place. While there is one, a name may stand for different contents."""
        writing = {kind for kind in self.kinds() if kind.writes is not None}
        return next(op for op in self.walk() if op.kind in writing) if writing else None

    def overwritten(self) -> set[Value]:
        return {op.operands[op.kind.writes] for op in self.walk() if op.kind.writes is not None}

    def values(self) -> list[Value]:
        """Every value that the program defines, regions included."""
        return list(_survey(self).values)

    def types(self) -> Sequence[Type]:
        """The type of every value, once, in order of appearance."""
        return _survey(self).types

    def layouts(self) -> Sequence[Layout]:
        """Every layout that the program mentions, once, in order of appearance."""
        return _survey(self).layouts

    def named_meshes(self) -> list[Mesh]:
        """The meshes, given as lists of ranks, that layouts use beside the program's own."""
        return [mesh for mesh in dict.fromkeys(layout.mesh.root for layout in self.layouts()) if mesh.name]

    def count_ranks(self) -> int:
        """The size of the world. In a whole program that is as far as its meshes reach."""
        return max(self.world, *(max(mesh.grid) + 1 for mesh in (self.mesh, *self.named_meshes())))


class _Survey:
    """What several passes and checks ask of one program in turn."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def is_of(self, program: Program) -> bool:
        own = self.program
        is_same = own.ops is program.ops and own.inputs is program.inputs and own.outputs is program.outputs
        return is_same and type(own.ops) is tuple

    @cached_property
    def ops(self) -> Sequence[Op]:
        return list(walk(self.program.ops))

    @cached_property
    def kinds(self) -> Set[OpDef]:
        return {op.kind for op in self.ops}

    @cached_property
    def values(self) -> Sequence[Value]:
        values = [entry.value for entry in self.program.inputs]
        for op in self.ops:
            values += op.results
            if op.regions:
                for region in op.regions:
                    values += region.args
        return values

    @cached_property
    def types(self) -> Sequence[Type]:
        return tuple(dict.fromkeys([value.type for value in self.values]))

    @cached_property
    def layouts(self) -> Sequence[Layout]:
        found = dict.fromkeys(tensor.layout for type_ in self.types for tensor in type_.tensors)
        found |= dict.fromkeys([need for op in self.ops if op.needs for need in op.needs])
        found |= dict.fromkeys([output.layout for output in self.program.outputs])
        return tuple(layout for layout in found if layout is not None)


_latest = _Survey(Program())


def _survey(program: Program) -> _Survey:
    """A program never changes, so the latest survey serves until another program is asked."""
    global _latest
    survey = _latest
    if not survey.is_of(program):
        survey = _latest = _Survey(program)
    return survey
