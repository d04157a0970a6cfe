"""A program as a file states it, before any name is looked up. Both forms are read into this."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ircli.formats.native.port_order import Standing
from ircli.ir import PHASES, Attrs, Number, Origin, Shard
from ircli.ir.plan import Plan, ShardedDims
from ircli.support.documents.located import Table, as_count, as_name, mismatch
from ircli.support.documents.scalars import parse_count, parse_literal
from ircli.support.errors import InputError, Location, suggest

PLAN_KEYS = tuple(key for key in Plan.KEYS if key not in ("mesh", "dims"))  # a program has these itself
# YAML that is truncated at a line is still YAML, so ircli writes these comments round a program.
YAML_OPENING, YAML_CLOSING = "# This program runs up to the line `# end`.", "# end"
UPDATE_HINT = "a module writes its parameter in place, as in `assign_out_(next_cache, cache)`"

Size = int | str | None  # a number, an expression of the names in `dims`, or dynamic
Reference = str | Number  # a value's name, or a literal


class LayoutDraft(NamedTuple):
    shard: ShardedDims | None = None
    partial: tuple[tuple[str, str], ...] = ()
    at: tuple[tuple[str, int | str], ...] = ()
    mesh: str = ""


class TensorDraft(NamedTuple):
    """What is written of a tensor's type. The rest is inferred."""

    shape: tuple[Size, ...] | None = None
    dtype: str | None = None
    layout: LayoutDraft | None = None


class VectorDraft(NamedTuple):
    tensors: tuple[TensorDraft, ...]


class StackDraft(NamedTuple):
    element: TensorDraft


TypeDraft = TensorDraft | VectorDraft | StackDraft
UNWRITTEN = TensorDraft()


class RegionDraft(NamedTuple):
    name: str
    args: Sequence[tuple[str, TypeDraft]]
    ops: Sequence["Statement"]
    yields: Sequence[Reference]
    yielded_at: Location | None


class OpDraft(NamedTuple):
    """`types` is empty, or has an entry per result. An operand that is an op is a nested call."""

    names: Sequence[str]
    kind: str
    operands: Sequence["Reference | OpDraft"]
    attrs: Attrs
    types: tuple[TypeDraft, ...]
    needs: tuple[LayoutDraft | None, ...] | None
    origin: Origin
    regions: Sequence[RegionDraft] = ()


class UseDraft(NamedTuple):
    """An instance of a module, called `name`, or with `repeat` a chain of them."""

    names: Sequence[str]
    module: str
    operands: Sequence[Reference | OpDraft]
    name: str
    repeat: int | str | None
    location: Location


Statement = OpDraft | UseDraft


class InputDraft(NamedTuple):
    value: str
    name: str
    type: TypeDraft
    param: bool
    origin: Origin
    stop_gradient: bool = False
    init: Number | None = None
    aliases: tuple[str, ...] = ()
    shard: Shard | None = None


class OutputDraft(NamedTuple):
    name: str
    value: Reference
    type: TypeDraft
    update: bool
    origin: Origin
    shard: Shard | None = None


class ModuleDraft(NamedTuple):
    args: Sequence[str]
    params: Sequence[InputDraft]
    ops: Sequence[Statement]
    yields: Sequence[Reference]
    location: Location
    yielded_at: Location


class ProgramDraft(NamedTuple):
    """`header` holds all else, under the keys of the YAML form. `open_end` is set if it names no results."""

    header: Table
    inputs: Sequence[InputDraft]
    ops: Sequence[Statement]
    outputs: Sequence[OutputDraft]
    modules: Mapping[str, ModuleDraft]
    open_end: bool = False
    standings: tuple[Sequence[Standing], Sequence[Standing]] | None = None  # of the inputs and outputs, in YAML


def written_names(ops: Sequence[Statement]) -> Iterator[str]:
    for op in ops:
        yield from op.names
        if isinstance(op, OpDraft):
            for region in op.regions:
                yield from (name for name, _ in region.args)
                yield from written_names(region.ops)


def origin_at(
    line: Location | None,
    stored: Location | None = None,
    module: str = "",
    phase: str = "forward",
    reason: str = "",
    step: int = 0,
) -> Origin:
    """The origin of what stands on `line`, and perhaps says where it first stood."""
    if phase not in PHASES:
        raise InputError(f"unknown phase {phase!r}", line, suggest(phase, PHASES))
    return Origin(stored or line, module, phase, reason, line if stored else None, step)


def as_size(value: object, location: Location | None) -> Size:
    value = parse_count(value)
    if value is None or value == "?" or (type(value) is int and value == -1):
        return None
    if isinstance(value, str) or (type(value) is int and value >= 0):
        return value
    raise mismatch("a size", "an integer, a name from `dims`, or -1 for dynamic", value, location)


def as_known_size(value: object, what: str, location: Location | None) -> int | str:
    """A size that is not dynamic."""
    return value if isinstance(parse_count(value), str) and isinstance(value, str) else as_count(value, what, location)


def as_instance_name(value: object, what: str, location: Location | None) -> str:
    name = as_name(value, what, location)
    if "" in name.split("."):
        raise InputError(f"{name!r} cannot name an instance", location, "use a plain name such as attn")
    return name


def as_sharded_dims(value: object, what: str, location: Location | None) -> ShardedDims:
    """The users' notation for a layout's dimensions."""
    hint = 'give each dimension an axis, a list of axes, null for replicated, or "?" for open, as in [dp, null]'
    if not isinstance(value, list):
        raise mismatch(what, "a list with one entry per dimension", value, location, hint)
    for entry in value:
        axes = entry if isinstance(entry, list) else [entry]
        if entry is not None and not all(isinstance(axis, str) for axis in axes):
            raise mismatch(f"an entry of {what}", "a mesh axis", entry, location, hint)
    return tuple(tuple(entry) if isinstance(entry, list) else entry for entry in value)


def as_reference(value: object, what: str, location: Location | None) -> Reference:
    return value if isinstance(value, int | float) else as_name(value, what, location)


def as_number(value: object, what: str, location: Location | None) -> Number:
    number = parse_literal(value)
    if not isinstance(number, int | float):
        raise mismatch(what, "a number", value, location)
    return number
