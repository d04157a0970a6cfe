"""Reads the YAML form into drafts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from ircli.formats.native.draft import (
    PLAN_KEYS,
    UNWRITTEN,
    UPDATE_HINT,
    YAML_CLOSING,
    YAML_OPENING,
    InputDraft,
    LayoutDraft,
    ModuleDraft,
    OpDraft,
    OutputDraft,
    ProgramDraft,
    Reference,
    RegionDraft,
    Statement,
    TensorDraft,
    TypeDraft,
    UseDraft,
    as_instance_name,
    as_known_size,
    as_number,
    as_reference,
    as_sharded_dims,
    as_size,
    origin_at,
)
from ircli.formats.native.port_order import Standing
from ircli.formats.native.text.parser import Parser
from ircli.formats.native.text.types import parse_type
from ircli.ir import REGISTRY, IndexMap, Origin, Shard, Term
from ircli.ir.attrs import freeze
from ircli.ir.boxes import full_box
from ircli.support.documents.located import Items, Table, as_count, as_counts, as_flag, as_name, as_table, mismatch
from ircli.support.documents.version import check_version
from ircli.support.documents.yaml import load_yaml_stream
from ircli.support.errors import InputError, Location
from ircli.support.limits import MAX_NESTING

_BODY = ("inputs", "params", "ops", "outputs", "updates")
_PROGRAM = (
    "ircli",
    "name",
    "rank",
    "world",
    "dims",
    "mesh",
    "ranks",
    "meshes",
    "groups",
    "stands_for",
    "modules",
    *_BODY,
    *PLAN_KEYS,
)
_LAYOUT = ("shard", "partial", "at", "mesh")
_TYPE = ("shape", "dtype", *_LAYOUT, "type")
_OP = frozenset(("out", "op", "in", "attrs", *_TYPE, "needs", "regions", "from", "module", "phase", "step", "reason"))
_INPUT = (*_TYPE, "name", "aliases", "init", "stop_gradient", "piece", "position", "from")
_OUTPUT = ("value", *_TYPE, "piece", "position", "from")
_MODULE = ("in", "params", "ops", "yield")
_USE = ("out", "use", "as", "in", "repeat")
_OP_EXAMPLE = "{out: y, op: matmul, in: [x, w]}"


def read_drafts(text: str, file: str) -> Iterator[ProgramDraft]:
    _check_closed(text, file)
    lines = Parser(file)
    for document, location in load_yaml_stream(text, file):
        if not isinstance(document, Table):
            hint = "a YAML program has the keys inputs, ops and outputs, and the text form starts with `program`"
            raise InputError("this is not a program in any form that ircli reads", location, hint)
        if document.get("ircli") is not None:
            check_version(document["ircli"], document.where("ircli"))
        document.allow(_PROGRAM, "a program")
        if not any(key in document for key in _BODY):
            hint = "a program has inputs, ops and outputs; if this is a plan, give it with --plan"
            raise InputError("there is no program here", location, hint)
        inputs, of_inputs = _ports(document, {"inputs": False, "params": True}, _input)
        outputs, of_outputs = _ports(document, {"outputs": False, "updates": True}, _output)
        open_end = all(document.get(key) is None for key in ("outputs", "updates", "train"))
        listed = document.table("modules", "{mlp: {in: [x], ops: [...], yield: [y]}}")
        modules = {as_name(key, "a key of `modules`", listed.where(key)): _module(listed, key, lines) for key in listed}
        ops = _ops(document, lines, 0)
        yield ProgramDraft(document, inputs, ops, outputs, modules, open_end, (of_inputs, of_outputs))


def _check_closed(text: str, file: str) -> None:
    before, *programs = text.split(f"\n{YAML_OPENING}")
    line = before.count("\n") + 1
    for program in programs:
        if not re.search(rf"\n *{YAML_CLOSING}\b", program):
            message = f"this program is cut short: the line `{YAML_CLOSING}` is missing"
            hint = f"copy or write the file again; if it is complete, remove the comment on line {line + 1}"
            raise InputError(message, Location(file, line + 1 + program.rstrip().count("\n")), hint)
        line += 1 + program.count("\n")


# Inputs and outputs


def _ports(
    document: Table, sections: dict[str, bool], read: Callable[[str, Any, bool, Location], Any]
) -> tuple[list[Any], list[Standing]]:
    """The entries of both sections, and what decides their order."""
    ports, standings = [], []
    for section in filter(sections.__contains__, document):
        for key, entry, location in _entries(document[section], _line(document, section)):
            ports.append(read(as_name(key, f"a name in `{section}`", location), entry, sections[section], location))
            position = _optional(entry, "position", as_count, None) if isinstance(entry, Table) else None
            standings.append(Standing(isinstance(document[section], list), position))
    return ports, standings


def _entries(section: Any, location: Location) -> Iterator[tuple[Any, Any, Location]]:
    """The entries of a mapping, or of a list of names and mappings."""
    if section is None:
        return
    parts = section.located() if isinstance(section, Items) else [(section, location)]
    for part, place in parts:
        if isinstance(part, Table):
            yield from ((key, entry, _line(part, key)) for key, entry in part.items())
        else:
            yield part, None, place or location


def _input(value: str, entry: Any, param: bool, location: Location) -> InputDraft:
    if isinstance(entry, str):
        return InputDraft(value, value, parse_type(entry, location), param, origin_at(location))
    what = f"{'parameter' if param else 'input'} {value}"
    entry = as_table(entry, what, location, f"{value}: {{shape: [8, 16], dtype: f32}}")
    entry.allow(_INPUT, what)
    if "type" not in entry:
        entry.require("shape", what, "[8, 16]")
    return InputDraft(
        value=value,
        name=_optional(entry, "name", as_name, value),
        type=_type(entry),
        param=param,
        origin=_origin(entry, location),
        stop_gradient=_optional(entry, "stop_gradient", as_flag, False),
        init=_optional(entry, "init", as_number, None),
        aliases=tuple(_each(entry, "aliases", as_name)),
        shard=_optional(entry, "piece", _shard, None),
    )


def _output(name: str, entry: Any, update: bool, location: Location) -> OutputDraft:
    if not isinstance(entry, Table):
        if isinstance(entry, list):
            raise mismatch(f"output {name}", "a mapping", entry, location, f"write {name}: {{shard: [dp, null]}}")
        return OutputDraft(name, name if entry is None else entry, UNWRITTEN, update, origin_at(location))
    entry.allow(_OUTPUT, f"output {name}")
    value, shard = _optional(entry, "value", as_reference, name), _optional(entry, "piece", _shard, None)
    return OutputDraft(name, value, _type(entry), update, _origin(entry, location), shard)


def _shard(value: Any, what: str, location: Location | None) -> Shard:
    shard = as_table(value, what, location, "{shape: [8, 16], box: [[0, 4], [0, 16]]}")
    is_strided = "offset" in shard
    shard.allow(("shape", *(("offset", "sizes", "strides") if is_strided else ("box",)), "pending"), what)
    shape = as_counts(shard.require("shape", what, "[8, 16]"), "`shape`", shard.where("shape"))
    terms = tuple(_each(shard, "pending", _term))
    if not is_strided:
        shard.require("box", what, "[[0, 4], [0, 16]]")
        return Shard(shape, tuple(_each(shard, "box", _span)), terms)
    sizes, strides = (as_counts(shard.require(k, what, "[4]"), f"`{k}`", shard.where(k)) for k in ("sizes", "strides"))
    if len(sizes) != len(strides):
        raise mismatch("`strides`", "one for each of `sizes`", shard["strides"], shard.where("strides"))
    offset = as_count(shard["offset"], "`offset`", shard.where("offset"))
    return Shard(shape, full_box(shape), terms, IndexMap.of(offset, zip(sizes, strides)))


def _span(value: Any, what: str, location: Location | None) -> tuple[int, int]:
    span = as_counts(value, what, location)
    if len(span) != 2:
        raise mismatch(what, "a start and a stop", value, location, "write it as [0, 4]")
    return span[0], span[1]


def _term(value: Any, what: str, location: Location | None) -> Term:
    term = as_table(value, what, location, "{reduce: sum, term: 0, of: 2}")
    term.allow(Term._fields, "a term")
    counts = (as_count(term.get(key), f"`{key}`", location) for key in ("term", "of"))
    return Term(as_name(term.get("reduce"), "`reduce`", location), *counts)


# Modules


def _module(modules: Table, name: str, lines: Parser) -> ModuleDraft:
    module, location = modules.table(name, "{in: [x], ops: [...], yield: [y]}"), _line(modules, name)
    if "updates" in module:
        raise InputError("a module has no `updates`", module.where("updates"), UPDATE_HINT)
    module.allow(_MODULE, f"the module {name}")
    params, standings = _ports(module, {"params": True}, _input)
    if any(standing.position is not None for standing in standings):
        raise InputError("a module's parameter has no `position`", module.where("params"), "they go by first use")
    args, yields = _each(module, "in", as_name), _each(module, "yield", as_reference)
    return ModuleDraft(args, params, _ops(module, lines, 1), yields, location, module.where("yield") or location)


def _use(entry: Table, location: Location) -> UseDraft:
    for key in _LAYOUT:
        if key in entry:
            hint = "give it to an op in the module, or name the instance in the plan's `activations` or `stages`"
            raise InputError(f"a `use` has no `{key}`", entry.where(key), hint)
    entry.allow(_USE, "a `use`")
    module = as_name(entry.require("use", "a `use`", "layer"), "`use`", entry.where("use"))
    name = as_instance_name(module if entry.get("as") is None else entry["as"], "`as`", entry.where("as"))
    repeat = _optional(entry, "repeat", as_known_size, None)
    return UseDraft(_each(entry, "out", as_name), module, _each(entry, "in", as_reference), name, repeat, location)


# Ops


def _ops(parent: Table, lines: Parser, depth: int) -> list[Statement]:
    listed = parent.list("ops", f"- {_OP_EXAMPLE}")
    return [_op(entry, _line(listed, index), lines, depth) for index, entry in enumerate(listed)]


def _op(entry: Any, location: Location, lines: Parser, depth: int) -> Statement:
    if isinstance(entry, Table) and len(entry) == 1:
        ((key, value),) = entry.items()
        if isinstance(key, str) and "(" in key:  # YAML takes a line with a type for a mapping
            if not isinstance(value, str):
                raise InputError("YAML cannot read this line as it stands", location, "put it in single quotes")
            entry = f"{key} : {value}"
    if isinstance(entry, str):
        if entry.count("(") > entry.count(")") and '"' not in entry:
            hint = "close it; within [...], an op in the text form needs quotes, because commas end an entry"
            raise InputError(f"a `(` is never closed in {entry!r}", location, hint)
        return lines.single_op(entry, location)
    entry = as_table(entry, "an op", location, _OP_EXAMPLE)
    if "use" in entry:
        return _use(entry, location)
    if not entry.keys() <= _OP:
        _refuse_keys(entry)
    names = _each(entry, "out", as_name)
    return OpDraft(
        names=names,
        kind=as_name(entry.require("op", "an op", "matmul"), "`op`", entry.where("op")),
        operands=_each(entry, "in", as_reference),
        attrs=freeze(entry.table("attrs", "{axis: 0}")),
        types=_result_types(entry, len(names)),
        needs=None if entry.get("needs") is None else tuple(_each(entry, "needs", _need)),
        origin=_origin(entry, location),
        regions=_regions(entry.table("regions", "{then: {ops: [...]}}"), lines, depth + 1)
        if "regions" in entry
        else (),
    )


def _refuse_keys(op: Table) -> None:
    kind = REGISTRY.get(str(op.get("op")))
    for key in op:
        if key not in _OP and kind and key in kind.attrs:
            raise InputError(f"unknown key {key!r} in an op", op.where(key), f"{key} belongs under `attrs`")
    op.allow(_OP, "an op")


def _regions(regions: Table, lines: Parser, depth: int) -> list[RegionDraft]:
    if depth > MAX_NESTING:
        raise InputError(f"regions are nested more than {MAX_NESTING} deep", regions.location)
    drafts = []
    for name in regions:
        region = regions.table(name, "{ops: [...], yield: [a]}")
        region.allow(("args", "ops", "yield"), f"the region {name}")
        if any(isinstance(part, Table) and len(part) > 1 for part in _each(region, "args", lambda part, *_: part)):
            hint = "their order matters, so give each its own entry: [{i: {shape: []}}, {acc: {shape: [4]}}]"
            raise InputError("several arguments stand in one mapping", region.where("args"), hint)
        args = [_arg(*arg) for arg in _entries(region.get("args"), _line(region, "args"))]
        yields: list[Reference] = _each(region, "yield", as_reference)
        drafts.append(RegionDraft(str(name), args, _ops(region, lines, depth), yields, region.where("yield")))
    return drafts


def _arg(key: Any, entry: Any, location: Location) -> tuple[str, TypeDraft]:
    name = as_name(key, "an argument", location)
    if entry is None:
        return name, UNWRITTEN
    entry = as_table(entry, f"argument {name}", location, "args: [i, {acc: {shard: [dp, null]}}]")
    entry.allow(_TYPE, f"argument {name}")
    return name, _type(entry)


def _origin(entry: Table, location: Location) -> Origin:
    stored = None
    if (text := _optional(entry, "from", as_name, None)) is not None:
        file, colon, line = text.rpartition(":")
        numbered = colon and line.isascii() and line.isdigit() and len(line) < 20 and int(line) < 2**63
        stored = Location(file, int(line)) if numbered else Location(text)
    module, phase = _optional(entry, "module", as_name, ""), _optional(entry, "phase", as_name, "forward")
    reason, step = _optional(entry, "reason", as_name, ""), _optional(entry, "step", as_count, 0)
    return origin_at(location, stored, module, phase, reason, step)


# Types


def _result_types(entry: Table, results: int) -> tuple[TypeDraft, ...]:
    """With a list of results, each key holds a list with an entry per result, or one value for them all."""
    keys = [key for key in _TYPE if entry.get(key) is not None]
    if not keys or not isinstance(entry.get("out"), list):
        return (_type(entry),) if keys else ()
    rows = [Table(entry.location) for _ in range(results)]
    for key in keys:
        value = entry[key]
        listed = isinstance(value, list)
        if listed and key in ("shape", "shard"):  # one value for all is a list too, but not one of lists
            nested = [isinstance(part, list) or (key, part) == ("shard", "open") for part in value if part is not None]
            listed = bool(nested) and all(nested) and (key == "shape" or len(value) == results)
        if listed and len(value) != results:
            raise mismatch(f"`{key}`", f"a list of {results}, one per result", value, entry.where(key))
        for index, row in enumerate(rows):
            row.put(key, value[index] if listed else value, entry.where(key))
    return tuple(map(_type, rows))


def _type(entry: Table) -> TypeDraft:
    draft = TensorDraft(
        _optional(entry, "shape", _shape, None), _optional(entry, "dtype", as_name, None), _layout(entry)
    )
    if entry.get("type") is None:
        return draft
    if draft != UNWRITTEN:
        hint = "keep `type` alone, or the other keys alone"
        raise InputError("`type` states the full type, so no shape, dtype or layout goes with it", entry.location, hint)
    return parse_type(as_name(entry["type"], "`type`", entry.where("type")), _line(entry, "type"))


def _shape(value: Any, what: str, location: Location | None) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise mismatch(what, "a list of sizes", value, location, "write it as [8, 16], or [] for a scalar")
    return tuple([as_size(size, location) for size in value])


def _layout(entry: Table) -> LayoutDraft | None:
    if all(entry.get(key) is None for key in _LAYOUT):
        return None
    partial, at = entry.table("partial", "{tp: sum}"), entry.table("at", "{pp: 0}")
    return LayoutDraft(
        None if entry.get("shard") == "open" else _optional(entry, "shard", as_sharded_dims, None),
        tuple((axis, as_name(kind, "a reduction", partial.where(axis))) for axis, kind in partial.items()),
        tuple((axis, as_known_size(index, f"the index of {axis}", at.where(axis))) for axis, index in at.items()),
        _optional(entry, "mesh", as_name, ""),
    )


def _need(value: Any, what: str, location: Location | None) -> LayoutDraft | None:
    if value is None:
        return None
    need = as_table(value, what, location, "{shard: [dp, null]}")
    need.allow(_LAYOUT, "a layout")
    return _layout(need) or LayoutDraft()


# Keys

_Convert = Callable[[Any, str, Location | None], Any]


def _optional(entry: Table, key: str, convert: _Convert, default: Any) -> Any:
    value = entry.get(key)
    return default if value is None else convert(value, f"`{key}`", entry.where(key))


def _each(entry: Table, key: str, convert: _Convert) -> list[Any]:
    """The entries of a list. One entry may stand without the brackets."""
    value = entry.get(key)
    if value is None:
        return []
    what, location = f"an entry of `{key}`", entry.where(key)
    return [convert(part, what, location) for part in (value if isinstance(value, list) else [value])]


def _line(parent: Table | Items, key: object) -> Location:
    location = parent.where(key)
    assert location is not None  # the loader locates everything
    return location
