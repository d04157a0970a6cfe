"""Parses the JSON that `paddle.jit.save` and `save_inference_model` write."""

from __future__ import annotations

import re
from typing import Any

from ircli.formats.paddle.parsing.dump import Declared, DeclaredVector, DumpType, Record, Region, Traits
from ircli.ir.attrs import freeze
from ircli.support.documents.json import load_json
from ircli.support.documents.located import quote_value
from ircli.support.errors import InputError, Location
from ircli.support.limits import MAX_NESTING
from ircli.support.warning_policy import warn

_VERSION = 4  # that of Paddle 3.3. Those before it only lack attributes, or have narrower ones.
_DIALECTS = {"0": "builtin.", "1": "", "2": "cf.", "4": "dist_op."}
_DTYPES = {"ui8": "u8"}
_HINT = "give the .json file as paddle.jit.save wrote it"


def is_json(text: str) -> bool:
    return re.match(r'\s*\{\s*"', text) is not None


def parse(text: str, file: str) -> list[Record]:
    document = load_json(text, file, _HINT)
    try:
        if (version := document["base_code"]["version"]) > _VERSION:
            message = f"PIR version {quote_value(version)} is newer than {_VERSION}, the last that ircli knows"
            warn("newer-schema", f"{message}, so an op may have changed its meaning", Location(file))
        (region,) = document["program"]["regions"]
        return _region(region, 0).ops
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"this JSON is not a Paddle program: {cause}", Location(file), _HINT) from None


def _region(region: dict[str, Any], depth: int) -> Region:
    if depth > MAX_NESTING:
        raise ValueError(f"blocks are nested more than {MAX_NESTING} deep")
    (block,) = region["blocks"] or [{"args": [], "ops": []}]
    return Region([_id(arg["#"]) for arg in block["args"]], [_op(op, depth) for op in block["ops"]])


def _id(number: int) -> str:
    return f"arg_{-number}" if number < 0 else str(number)


def _op(op: dict[str, Any], depth: int) -> Record:
    if op["#"] == "p":
        persistable, stop_gradient, trainable = ((flag,) for flag in op["OA"])
        attrs = {"persistable": persistable, "stop_gradient": stop_gradient, "trainable": trainable}
        traits = Traits.of({"parameter_name": freeze(op["A"][3]), **attrs})
        return Record("builtin.parameter", [], [_id(op["O"]["%"])], (_type(op["O"]["TT"]),), traits, 0, [])
    dialect, _, name = op["#"].partition(".")
    return Record(
        _DIALECTS.get(dialect, dialect + ".") + name,
        [_id(operand["%"]) if operand["%"] else None for operand in op["I"]],
        [_id(result["%"]) for result in op["O"]],
        tuple(_type(result["TT"]) for result in op["O"]),
        Traits.of(_attributes(op["A"]) | _attributes(op.get("OA", []))),
        0,
        [_region(region, depth + 1) for region in op.get("regions", ())],
    )


def _attributes(entries: list[dict[str, Any]]) -> dict[str, Any]:
    attrs = {str(entry["N"]): _value(entry["AT"]) for entry in entries}
    if len(attrs) < len(entries):
        raise ValueError(f"one of the attributes {', '.join(attrs)} is given twice")
    return attrs


def _value(attribute: dict[str, Any]) -> Any:
    tag = attribute["#"].partition(".")[2]
    if "VD" in attribute:  # infinities and NaN, which JSON cannot hold
        return float(attribute["VD"])
    data = attribute.get("D")
    if tag == "a_array":
        return tuple(map(_value, attribute["D"]))
    if tag == "a_scalar":
        _, number = attribute["D"]
        return float(number) if isinstance(number, str) else freeze(number)
    return freeze(data)


def _type(type_: dict[str, Any]) -> DumpType:
    return DeclaredVector(tuple(map(_tensor, type_["D"]))) if type_["#"] == "0.t_vec" else _tensor(type_)


def _tensor(type_: dict[str, Any]) -> Declared | None:
    if type_["#"] != "0.t_dtensor":
        return None if type_["#"] == "NULL" else Declared((), str(type_["#"]))
    element, shape, *_ = type_["D"]
    dtype = element["#"].removeprefix("0.t_")
    if any(type(size) is not int for size in shape):
        raise ValueError(f"{quote_value(shape)} is no shape")
    return Declared(tuple(shape), _DTYPES.get(dtype, dtype))
