"""A Paddle program as it was dumped: what both parsers yield, and the converter consumes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from ircli.ir import Attrs, Layout, Mesh, Shape

# Attributes that any op may carry, and that never change what it computes.
_BOOKKEEPING = frozenset(
    {"chunk_id", "is_distributed", "is_parameter", "need_clip", "op_callstack", "op_namescope", "origin_id", "place"}
    | {"op_device", "sym_shape_str"}
    # Marks by which Paddle's passes find their ops again.
    | {"bwd_recompute_id", "fwd_recompute_id", "grad_merge_add", "master_grad_cast"}
    | {"replace_all_uses_with_reshard_var"}
    # Paddle's executor keeps the order of dependent ops across these streams by itself.
    | {"event_to_record", "events_to_wait", "execution_stream", "force_record_event"}
    | {"scheduling_priority", "stream_priority"}
)
_PHASES = {1: "backward", 2: "optimizer"}


class Declared(NamedTuple):
    """A type as the dump states it. A negative size is dynamic, and the layout is only a hint.

    A type that ircli lacks keeps Paddle's name as its `dtype`, so that no tensor fits it.
    """

    shape: Shape
    dtype: str
    layout: Layout | None = None

    @property
    def dynamic(self) -> bool:
        return min(self.shape, default=0) < 0

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and all(own < 0 or own == size for own, size in zip(self.shape, shape))

    def drop_sizes(self) -> Declared:
        return self._replace(shape=(-1,) * len(self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size < 0 else str(size) for size in self.shape)}]"


class DeclaredVector(NamedTuple):
    elements: tuple[Declared | None, ...]


DumpType = Declared | DeclaredVector | None  # None is a result that nobody wants


@cache
def drop_sizes(type_: DumpType) -> DumpType:
    """The type with every size dynamic."""
    if isinstance(type_, DeclaredVector):
        return DeclaredVector(tuple(element and element.drop_sizes() for element in type_.elements))
    return type_ and type_.drop_sizes()


class Placement(NamedTuple):
    """An op's mesh, and the layouts in which it wants each operand: one per tensor of it."""

    mesh: Mesh | None = None
    needs: tuple[tuple[Layout | None, ...], ...] = ()


class Traits(NamedTuple):
    """An op's attributes, sorted by their use. `attrs` are those that say what it computes."""

    attrs: Attrs
    placement: Placement
    module: str
    phase: str
    stop_gradient: bool
    persistable: bool

    @staticmethod
    def of(attrs: dict[str, Any]) -> Traits:
        """Takes `attrs` apart. Per-result flags count for the first result."""

        def flag(name: str, default: bool) -> bool:
            flags = attrs.pop(name, ())
            return bool(flags[0]) if isinstance(flags, tuple) and flags and isinstance(flags[0], int) else default

        stopped, trainable, persistable = (
            flag("stop_gradient", False),
            flag("trainable", True),
            flag("persistable", False),
        )
        placement = attrs.pop("op_dist_attr", None)
        module = _module_path(str(attrs.pop("struct_name", "")))
        phase = _PHASES.get(attrs.pop("op_role", 0), "forward")
        return Traits(
            Attrs({name: value for name, value in attrs.items() if name not in _BOOKKEEPING}),
            placement if isinstance(placement, Placement) else Placement(),
            module,
            phase,
            stopped or not trainable,
            persistable,
        )

    def in_module(self, struct_name: str) -> Traits:
        return Traits(self.attrs, self.placement, _module_path(struct_name), *self[3:])


def _module_path(struct_name: str) -> str:
    return struct_name.strip("/").replace("/", ".")


class Region(NamedTuple):
    args: list[str]
    ops: list[Record]


class Record(NamedTuple):
    """One op. Values go by the dump's ids, and an absent operand is None.

    `name` lacks the prefix `pd_op.`, but keeps any other. In JSON, which has no lines, `line` is 0.
    """

    name: str
    operands: list[str | None]
    results: list[str]
    types: tuple[DumpType, ...]
    traits: Traits
    line: int
    regions: list[Region]

    @property
    def title(self) -> str:
        """How a message names the op."""
        return f"%{self.results[0]} = {self.name}" if self.results else self.name


def walk(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        yield record
        for region in record.regions:
            yield from walk(region.ops)


def input_name(record: Record) -> Any:
    """The outside name, if the op is an input."""
    key = {"builtin.parameter": "parameter_name", "data": "name", "feed": "name"}.get(record.name)
    return key and record.traits.attrs.get(key)


def is_parameter(record: Record) -> bool:
    return record.name == "builtin.parameter" or (record.name == "data" and record.traits.persistable)


def is_scratch(record: Record) -> bool:
    """A parameter that is never saved, such as the random state of a recurrent layer."""
    return record.name == "builtin.parameter" and not record.traits.persistable
