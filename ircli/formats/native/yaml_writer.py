"""Writes the YAML form, one op per line, so that YAML 1.1 and 1.2 read the same."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from ircli.formats.native import stands_for
from ircli.formats.native.draft import YAML_CLOSING, YAML_OPENING
from ircli.formats.native.port_order import Standing, input_order, output_order
from ircli.formats.native.serialize import Facts, format_flow, listed_ranks, named_meshes
from ircli.formats.signature import sign_text
from ircli.ir import Block, Input, Layout, Literal, Op, Origin, Output, Program, Shard, TensorType, Type, Value, dtypes
from ircli.ir.layout import OPEN
from ircli.support.documents.version import VERSION
from ircli.support.text import quote_string

_is_plain = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]*").fullmatch
_RESERVED = frozenset(("y", "n", "yes", "no", "on", "off", "true", "false", "null"))
_LONGEST_SIMPLE_KEY = 250  # YAML wants a `?` before a key of over 1024 bytes, and a character takes up to four


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return value if _is_plain(value) and value.lower() not in _RESERVED and value != "None" else quote_string(value)
    if not isinstance(value, float):
        return "null" if value is None else str(value).lower()
    text = str(value)
    if text[-1] in "fn":
        return text.replace("inf", ".inf").replace("nan", ".nan")
    return text if "." in text else text.replace("e", ".0e")  # YAML 1.1 takes 1e-05 for a string


def _key(name: Any) -> str:
    text = _scalar(name)
    return f"? {text}" if len(text) > _LONGEST_SIMPLE_KEY else text


def _flow(value: Any) -> str:
    return format_flow(value, _scalar, _key)


def _entry(name: Any, value: Any, bullet: str = "  ") -> str:
    """An entry of a mapping that has a line for each."""
    key = _key(name)
    gap = "\n" + " " * len(bullet) if key.startswith("?") else ""
    return f"{bullet}{key}{gap}: {_flow(value)}"


def _fields(fields: dict[str, Any]) -> str:
    """Entries that continue a mapping."""
    return "".join([f", {key}: {_flow(value)}" for key, value in fields.items()])


def _reference(value: Value) -> Any:
    return value.number if isinstance(value, Literal) else value.name


def _references(values: Iterable[Value]) -> str:
    return f"[{', '.join([_scalar(_reference(value)) for value in values])}]"


def _layout(layout: Layout | None) -> dict[str, Any]:
    if layout is None:
        return {}
    fields: dict[str, Any] = {}
    if layout.dims is not None:
        names = ([OPEN] if axes is None else list(map(str, axes)) for axes in layout.dims)
        fields["shard"] = [axes[0] if len(axes) == 1 else axes or None for axes in names]
    if layout.partial:
        fields["partial"] = {str(axis): kind for axis, kind in layout.partial}
    if layout.mesh.name:
        fields["mesh"] = layout.mesh.name
    if layout.mesh.at:
        fields["at"] = dict(layout.mesh.at)
    return fields or {"shard": "open"}


def _type(type_: Type) -> dict[str, Any]:
    if not isinstance(type_, TensorType):
        return {"type": repr(type_)}
    return {"shape": type_.shape, "dtype": dtypes.concrete(type_.dtype), **_layout(type_.layout)}


@cache
def _result_types(*types: Type) -> str:
    if len(types) == 1:
        return _fields(_type(types[0]))
    rows = list(map(_type, types))
    keys = dict.fromkeys(key for row in rows for key in row)
    return _fields({key: [row.get(key) for row in rows] for key in keys})


def _shard(shard: Shard | None) -> dict[str, Any]:
    if shard is None:
        return {}
    terms = {"pending": [term._asdict() for term in shard.pending]} if shard.pending else {}
    if shard.elements is not None:
        offset, dims = shard.elements
        strided = {"offset": offset, "sizes": [size for size, _ in dims], "strides": [stride for _, stride in dims]}
        return {"piece": {"shape": shard.shape, **strided, **terms}}
    return {"piece": {"shape": shard.shape, "box": shard.box, **terms}}


def _section(key: str, entries: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[str]:
    """A mapping of names or, where that cannot hold them, a list."""
    names = [name for name, _ in entries]
    if not any(fields for _, fields in entries):
        yield f"{key}: {_flow(names)}"
        return
    yield f"{key}:"
    bullet = "  " if len(set(names)) == len(names) else "  - "
    yield from (_entry(name, fields, bullet) for name, fields in entries)


def write_yaml(program: Program, origins: bool) -> str:
    first, rest = f"ircli: {VERSION}", "\n".join(["", *_Writer(program, origins).lines(), ""])
    if program.rank is None:
        return first + rest
    first = f"---\n{first}"  # so that rank programs can follow one another in a stream
    return sign_text(f"{first}  # ", rest) if origins else first + rest


def write_plan(keys: Mapping[str, Mapping[str, Any]]) -> str:
    """A plan file, from its sections as plain data."""
    lines = []
    for section, entries in keys.items():
        is_short = section in ("dims", "mesh", "parallel")
        lines.append(_entry(section, entries, "") if is_short or not entries else f"{section}:")
        lines += [] if is_short else [_entry(name, value) for name, value in entries.items()]
    return "\n".join([*lines, ""])


class _Writer:
    def __init__(self, program: Program, origins: bool) -> None:
        self.program = program
        self.origins = origins
        self.facts = Facts(program, lambda attrs: f", attrs: {_flow(attrs)}" if attrs else "")

    def lines(self) -> Iterator[str]:
        program = self.program
        yield YAML_OPENING
        yield from (f"{key}: {_flow(value)}" for key, value in self.header().items())
        if program.stands_for:
            yield from _section("stands_for", list(stands_for.axes_as_data(program).items()))
        if meshes := named_meshes(program):
            yield from _section("meshes", [(mesh.name, {"axes": mesh.sizes, "ranks": mesh.grid}) for mesh in meshes])
        inputs = [("params" if x.param else "inputs", x.value.name, self.input(x)) for x in program.inputs]
        yield from _ports(inputs, partial(input_order, program))
        yield "ops:" if program.ops else "ops: []"
        for op in program.ops:
            yield from self.op(op, "  ")
        outputs = [("updates" if x.update else "outputs", x.name, self.output(x)) for x in program.outputs]
        yield from _ports(outputs, partial(output_order, program)) if outputs else ["outputs: []"]
        for key, value in program.plan.to_table().items():
            yield f"{key}:" if value else f"{key}: {{}}"
            yield from (_entry(inner, entry) for inner, entry in value.items())
        yield YAML_CLOSING

    def header(self) -> dict[str, Any]:
        program = self.program
        header: dict[str, Any] = {"name": program.name}
        if program.rank is not None:
            header["rank"] = program.rank
        if program.rank is not None or program.world != 1:
            header["world"] = program.world
        mesh = {"mesh": program.mesh.sizes, "ranks": listed_ranks(program.mesh)}
        optional = {"dims": self.facts.written_dims(), **mesh, "groups": program.groups}
        return header | {key: value for key, value in optional.items() if value}

    def input(self, entry: Input) -> dict[str, Any]:
        fields = _type(entry.value.type) | {"shape": self.facts.input_shape(entry)} | _shard(entry.shard)
        if entry.name != entry.value.name:
            fields["name"] = entry.name
        if entry.aliases:
            fields["aliases"] = entry.aliases
        if entry.init is not None:
            fields["init"] = entry.init
        if entry.stop_gradient:
            fields["stop_gradient"] = True
        return fields | self.origin(Origin(entry.location))

    def output(self, output: Output) -> dict[str, Any]:
        value = _reference(output.value)
        fields = {} if value == output.name else {"value": value}
        return fields | _layout(output.layout) | _shard(output.shard) | self.origin(Origin(output.location))

    def op(self, op: Op, indent: str) -> Iterator[str]:
        text = f"op: {_scalar(op.kind.name)}"
        if op.results:
            out = _scalar(op.results[0].name) if len(op.results) == 1 else _references(op.results)
            text = f"out: {out}, {text}"
        if op.operands:
            text += f", in: {_references(op.operands)}"
        text += self.facts.attrs(op)
        if self.facts.shows_types(op):
            text += _result_types(*[value.type for value in op.results])
        if op.needs is not None:
            text += _fields({"needs": [_layout(need) or None for need in op.needs]})
        text += _fields(self.origin(op.origin))
        if not op.regions:
            yield f"{indent}- {{{text}}}"
            return
        yield f"{indent}- {{{text}, regions: {{"
        for name, region in zip(op.kind.regions, op.regions):
            yield from self.region(op, name, region, indent + "    ")
        yield f"{indent}  }}}}"

    def region(self, op: Op, name: str, region: Block, indent: str) -> Iterator[str]:
        typed = zip(region.args, self.facts.typed_args(op, region))
        args = [{arg.name: _type(arg.type)} if shown else arg.name for arg, shown in typed]
        yield f"{indent}{_scalar(name)}: {{{f'args: {_flow(args)}, ' if args else ''}ops: ["
        for inner in region.ops:
            first, *rest = self.op(inner, indent)
            # Within brackets, an entry has a comma after it in place of the dash before it.
            *lines, last = [f"{indent}  {first.lstrip(' -')}", *rest]
            yield from (*lines, last + ",")
        yield f"{indent}], yield: {_references(region.yields)}}},"

    def origin(self, origin: Origin) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if not self.origins:
            return fields
        if origin.location:
            file, line, _ = origin.location
            fields["from"] = f"{file}:{line}" if line or ":" in file else file
        if origin.module:
            fields["module"] = origin.module
        if origin.phase != "forward":
            fields["phase"] = origin.phase
        if origin.step:
            fields["step"] = origin.step
        if origin.reason:
            fields["reason"] = origin.reason
        return fields


def _ports(
    ports: Sequence[tuple[str, str, dict[str, Any]]], order: Callable[[list[Standing]], list[int]]
) -> Iterator[str]:
    """Inputs or outputs, by section. Where a reader would give them another `order`, `position` keeps this one."""
    detailed = {section for section, _, fields in ports if fields}
    repeating = {section for (section, _), count in Counter(port[:2] for port in ports).items() if count > 1}
    standings = [Standing(section not in detailed or section in repeating) for section, _, _ in ports]
    numbered = order(standings) != list(range(len(ports)))
    sections: dict[str, list[tuple[str, dict[str, Any]]]] = {}
    for position, (section, name, fields) in enumerate(ports):
        sections.setdefault(section, []).append((name, fields | {"position": position} if numbered else fields))
    for section, entries in sections.items():
        yield from _section(section, entries)
