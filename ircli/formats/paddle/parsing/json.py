"""Parses the JSON that `paddle.jit.save` and `serialize_pir_program` write, with its dist attributes."""

from __future__ import annotations

import re
from typing import Any

from ircli.formats.paddle.meshes import Meshes, fit_hint, parse_hint
from ircli.formats.paddle.parsing.dump import Declared, DeclaredVector, DumpType, Placement, Record, Region, Traits
from ircli.ir import Layout, Mesh
from ircli.ir.attrs import freeze
from ircli.support.documents.json import load_json
from ircli.support.documents.located import quote_value
from ircli.support.errors import InputError, Location
from ircli.support.limits import MAX_NESTING
from ircli.support.warning_policy import warn

_VERSION = 4  # that of Paddle 3.3. Those before it only lack attributes, or have narrower ones.
_DIALECTS = {"0": "builtin.", "1": "", "2": "cf.", "4": "dist_op."}
_DTYPES = {"ui8": "u8"}
_REDUCTIONS = dict(enumerate(("sum", "max", "min", "prod", "avg")))
_HINT = "give the .json file as Paddle wrote it"


def is_json(text: str) -> bool:
    return re.match(r'\s*\{\s*"', text) is not None


def parse(text: str, file: str) -> list[Record]:
    document, newer = load_json(text, file, _HINT), ""
    try:
        if (version := document["base_code"]["version"]) > _VERSION:
            newer = f"PIR version {quote_value(version)} is newer than {_VERSION}, the last that ircli knows"
        (region,) = document["program"]["regions"]
        records = _Parser().region(region, 0).ops
    except InputError as error:
        raise InputError(error.message, Location(file), error.hint or _HINT) from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)
        if newer:
            hint = "give the printed form, `str(program)`, or save the program with Paddle 3.3"
            raise InputError(f"{newer}, and its form is unsupported: {cause}", Location(file), hint) from None
        raise InputError(f"this JSON is not a Paddle program: {cause}", Location(file), _HINT) from None
    if newer:
        warn("newer-schema", f"{newer}, so an op may have changed its meaning", Location(file))
    return records


def _id(number: int) -> str:
    return f"arg_{-number}" if number < 0 else str(number)


def _integers(numbers: list[Any], what: str) -> tuple[int, ...]:
    if any(type(number) is not int for number in numbers):
        raise ValueError(f"{quote_value(numbers)} is no {what}")
    return tuple(numbers)


class _Parser:
    def __init__(self) -> None:
        self.meshes = Meshes()

    def region(self, region: dict[str, Any], depth: int) -> Region:
        if depth > MAX_NESTING:
            raise ValueError(f"blocks are nested more than {MAX_NESTING} deep")
        (block,) = region["blocks"] or [{"args": [], "ops": []}]
        return Region([_id(arg["#"]) for arg in block["args"]], [self.op(op, depth) for op in block["ops"]])

    def op(self, op: dict[str, Any], depth: int) -> Record:
        if op["#"] == "p":
            return self.parameter(op)
        dialect, _, name = op["#"].partition(".")
        return Record(
            _DIALECTS.get(dialect, dialect + ".") + name,
            [_id(operand["%"]) if operand["%"] else None for operand in op["I"]],
            [_id(result["%"]) for result in op["O"]],
            tuple(self.type(result["TT"]) for result in op["O"]),
            Traits.of(self.attributes(op["A"]) | self.attributes(op.get("OA", []))),
            0,
            [self.region(region, depth + 1) for region in op.get("regions", ())],
        )

    def parameter(self, op: dict[str, Any]) -> Record:
        types = (self.type(op["O"]["TT"]),)
        persistable, stop_gradient, trainable = ((flag,) for flag in op["OA"])
        attrs = {"persistable": persistable, "stop_gradient": stop_gradient, "trainable": trainable}
        traits = Traits.of({"parameter_name": freeze(op["A"][3]), **attrs, **self.attributes(op.get("DA", []))})
        return Record("builtin.parameter", [], [_id(op["O"]["%"])], types, traits, 0, [])

    def attributes(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        attrs = {str(entry["N"]): self.value(entry["AT"]) for entry in entries}
        if len(attrs) < len(entries):
            raise ValueError(f"one of the attributes {', '.join(attrs)} is given twice")
        return attrs

    def value(self, attribute: dict[str, Any]) -> Any:
        tag = attribute["#"].partition(".")[2]
        if "VD" in attribute:  # infinities and NaN, which JSON cannot hold
            return float(attribute["VD"])
        if tag == "a_array":
            return tuple(map(self.value, attribute["D"]))
        if tag == "a_op_dist":
            mesh, operands, *_ = attribute["D"]
            needs = (operand["D"] if operand["#"] == "0.a_array" else [operand] for operand in operands)
            return Placement(self.mesh(mesh), tuple(tuple(map(self.layout, need)) for need in needs))
        if tag == "a_scalar":
            _, number = attribute["D"]
            return float(number) if isinstance(number, str) else freeze(number)
        return freeze(attribute.get("D"))

    def type(self, type_: dict[str, Any]) -> DumpType:
        return DeclaredVector(tuple(map(self.tensor, type_["D"]))) if type_["#"] == "0.t_vec" else self.tensor(type_)

    def tensor(self, type_: dict[str, Any]) -> Declared | None:
        layout = None
        if type_["#"] == "4.t_dist_dtensor":
            type_, layout = type_["D"][0], self.layout(type_["D"][1])
        if type_["#"] != "0.t_dtensor":
            return None if type_["#"] == "NULL" else Declared((), str(type_["#"]))
        element, shape, *_ = type_["D"]
        dtype = element["#"].removeprefix("0.t_")
        return Declared(_integers(shape, "shape"), _DTYPES.get(dtype, dtype), fit_hint(layout, len(shape)))

    def mesh(self, attribute: dict[str, Any]) -> Mesh | None:
        shape, ranks, *_ = attribute["D"]
        return self.meshes.intern(_integers(shape, "shape"), _integers(ranks, "list of ranks"))

    def layout(self, attribute: dict[str, Any]) -> Layout | None:
        if attribute["#"] != "4.a_tensor_dist":  # of an operand that is no tensor
            return None
        grid, mapping, partial = attribute["D"]
        if (mesh := self.mesh(grid)) is None:
            return None
        axes = [entry if isinstance(entry, list) else [entry] for entry in mapping]
        return parse_hint(mesh, axes, [(axis, _REDUCTIONS.get(kind, "")) for axis, kind in partial])
