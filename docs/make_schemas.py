"""Writes the JSON Schemas of programs and plans: ./dev python docs/make_schemas.py [FOLDER]

Plans, ops, attributes and dtypes come from their declarations. A test holds a program's keys against the readers'.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

from ircli.formats.native.draft import PLAN_KEYS
from ircli.ir import PHASES, REDUCTIONS, REGISTRY, attrs, dtypes, plan
from ircli.support.documents.version import VERSION

NAME, FLAG, NUMBER = {"type": "string"}, {"type": "boolean"}, {"type": "number"}
COUNT, POSITIVE = {"type": "integer", "minimum": 0}, {"type": "integer", "minimum": 1}
SIZE = {"type": ["integer", "string"], "minimum": 0}  # a string is an expression of the names in `dims`
LITERAL = {"type": ["number", "boolean"]}
OPERAND = {"type": ["string", "number", "boolean"]}
AXIS_NAME = {"pattern": r"^[^\s\d.,:*-][^\s.,:*-]*$"}


def ref(name):
    return {"$ref": f"#/definitions/{name}"}


def either(*schemas):
    return {"anyOf": list(schemas)}


def list_of(entry, length=None):
    return {"type": "array", "items": entry} | ({"minItems": length, "maxItems": length} if length else {})


def one_or_list(entry):
    return either(entry, list_of(entry))


def by_name(entry, names=None):
    return {"type": "object", "additionalProperties": entry} | ({"propertyNames": names} if names else {})


def or_null(schema):
    """To the readers a null key is an absent one."""
    if "anyOf" in schema:
        return schema | {"anyOf": [*schema["anyOf"], {"type": "null"}]}
    if "enum" in schema:
        return schema | {"enum": [*schema["enum"], None]}
    if "type" in schema:
        return schema | {"type": [*([schema["type"]] if isinstance(schema["type"], str) else schema["type"]), "null"]}
    return either(schema, {"type": "null"}) if schema else schema


def record(keys, required=()):
    """A mapping with no keys but these. Each has a schema and a description."""
    properties = {
        key: {"description": description} | (schema if key in required else or_null(schema))
        for key, (schema, description) in keys.items()
    }
    needed = {"required": list(required)} if required else {}
    return {"type": "object", "properties": properties, **needed, "additionalProperties": False}


def having(key, schema):
    return {"type": "object", "properties": {key: schema}, "required": [key]}


def dtype_names(accepts=lambda dtype: True):
    return {"enum": list(dict.fromkeys(n for pair in dtypes.LONG_NAMES.items() if accepts(pair[0]) for n in pair))}


# Plans

SHARD = list_of(or_null(one_or_list(NAME)))
PLAN_TYPES = {
    str: NAME,
    bool: FLAG,
    plan.Count: POSITIVE,
    plan.Amount: {"type": "number", "minimum": 0},
    plan.Limit: {"type": "number", "exclusiveMinimum": 0},
    plan.Betas: list_of({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, 2),
    plan.FloatDtype: dtype_names(dtypes.is_float),
    plan.AxisName: AXIS_NAME,
    plan.ModulePort: {"pattern": ":(in|out)$"},
    plan.KnownSize: SIZE,
    plan.ShardedDims: SHARD,
}
OWN_SETTINGS = [
    {
        "if": having("kind", {"const": kind}),
        "then": {"properties": {key: {"type": "null"} for key in plan.Optimizer.KEYS if key not in ("kind", *own)}},
    }
    for kind, own in plan.OPTIMIZER_KEYS.items()
]


def plan_schema(type_, is_top=False):
    """A section at the top needs no key in any one file, since it merges key by key with the program's own."""
    origin, arguments = get_origin(type_), get_args(type_)
    if type_ in PLAN_TYPES:
        return PLAN_TYPES[type_]
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is Sequence:
        return one_or_list(plan_schema(arguments[0]))
    if origin is Mapping:
        names, entry = arguments
        return by_name(or_null(plan_schema(entry)), None if names is str else plan_schema(names))
    required = [] if is_top else [name for name, key in type_.KEYS.items() if key.required]
    return record(plan_keys(type_), required) | ({"allOf": OWN_SETTINGS} if type_ is plan.Optimizer else {})


def plan_keys(section):
    return {name: (plan_schema(key.type, section is plan.Plan), key.doc) for name, key in section.KEYS.items()}


PLAN = {"ircli": (POSITIVE | {"maximum": VERSION}, "The format version."), **plan_keys(plan.Plan)}

# Ops

INTEGER = {"type": SIZE["type"]}
STEP = INTEGER | {"minimum": 1}
PAIRS = one_or_list(either(SIZE, list_of(SIZE, 2)))
TRANSFER = {
    "peer": (COUNT, "The other rank."),
    "box": (list_of(list_of(COUNT, 2)), "A start and a stop per dimension."),
    "tensor": (COUNT, "Which operand or result the box is of; by default, the first."),
}
ATTRIBUTE_KINDS = {
    attrs.BOOL.what: FLAG,
    attrs.INT.what: INTEGER,
    attrs.COUNT.what: SIZE,
    attrs.POSITIVE.what: STEP,
    attrs.INTS.what: one_or_list(INTEGER),
    attrs.SIZES.what: one_or_list(SIZE),
    attrs.STEPS.what: one_or_list(STEP),
    attrs.PAIRS.what: PAIRS,
    attrs.FLOAT.what: {"type": ["number", "string"]},
    attrs.NUMBER.what: OPERAND,
    attrs.NUMBERS.what: list_of(OPERAND),
    attrs.STRING.what: NAME,
    attrs.DTYPE.what: ref("dtype"),
    attrs.AXIS.what: INTEGER,
    attrs.AXES.what: one_or_list(INTEGER),
    attrs.ORDERED_AXES.what: one_or_list(INTEGER),
    attrs.RANKS.what: either(NAME, list_of(COUNT) | {"minItems": 1, "uniqueItems": True}),
    attrs.TRANSFERS.what: list_of(either(record(TRANSFER, ["peer", "box"]), {"type": "array"})),
}


def attribute(attr):
    """A kind that only one op declares is described, and left to the reader to check."""
    choices = attr.what.removeprefix("one of ")
    schema = {"enum": choices.split(", ")} if choices != attr.what else ATTRIBUTE_KINDS.get(attr.what, {})
    default = "" if attr.default in (attrs.REQUIRED, None) else f"; by default, {json.dumps(attr.default)}"
    return schema, f"{attr.what[0].upper()}{attr.what[1:]}{default}."


def op_schema(op):
    """What the entry of one op must hold."""
    needed = [name for name, attr in op.attrs.items() if attr.default is attrs.REQUIRED]
    given = record({name: attribute(attr) for name, attr in op.attrs.items()}, needed)
    properties = {
        "in": {"minItems": op.least_operands} | ({} if op.variadic else {"maxItems": len(op.operands)}),
        "attrs": given if needed else or_null(given),
        "regions": {"propertyNames": {"enum": list(op.regions)}} if op.regions else {"maxProperties": 0},
    }
    return {"properties": properties, "required": ["in"] * (op.least_operands > 0) + ["attrs"] * bool(needed)}


def op_schemas():
    alike = {}
    for name, op in sorted(REGISTRY.items()):
        alike.setdefault(json.dumps(op_schema(op)), []).append(name)
    return [{"if": having("op", {"enum": names}), "then": json.loads(text)} for text, names in alike.items()]


# Programs

LAYOUT = {
    "shard": (
        either(SHARD, {"const": "open"}),
        'Per dimension: an axis, a list of axes, null (replicated) or "?".',
    ),
    "partial": (
        by_name({"enum": list(REDUCTIONS)}),
        "The reduction of each axis over which it is partial.",
    ),
    "at": (by_name(SIZE), "Keeps the value to a slice of the mesh, such as {pp: 0}."),
    "mesh": (NAME, "One of `meshes`, in place of the program's own."),
}
SHAPE = list_of({"type": ["integer", "string", "null"], "minimum": -1})
TYPE = {
    "shape": (
        SHAPE,
        "Sizes: numbers, expressions of the names in `dims`, or -1 for dynamic. In a rank program they are local.",
    ),
    "dtype": (ref("dtype"), "The element type."),
    **LAYOUT,
    "type": (NAME, "The full type as the text form writes it, such as f32[8@dp, 16]."),
}
TERM = {
    "reduce": ({"enum": list(REDUCTIONS)}, "What combines the terms."),
    "term": (COUNT, "Which term this is."),
    "of": (COUNT, "How many terms there are."),
}
GLOBAL_PLACE = {
    "shape": (list_of(COUNT), "The shape of the global tensor."),
    "box": (list_of(list_of(COUNT, 2)), "A start and a stop per dimension."),
    "offset": (COUNT, "In place of `box`: the first element, counted in the flattened tensor."),
    "sizes": (list_of(COUNT), "With `offset`: how many steps there are of each stride."),
    "strides": (list_of(COUNT), "With `offset`: the distance between elements. The last runs fastest."),
    "pending": (one_or_list(record(TERM, list(TERM))), "The reductions of which the shard is only a term."),
}
FROM = {"from": (NAME, "The source file and line, such as model.py:12.")}
PORT = {
    **TYPE,
    "piece": (ref("piece"), "In a rank program, where this lies in the global tensor."),
    "position": (COUNT, "Orders entries across `inputs` and `params`, or across `outputs` and `updates`."),
    **FROM,
}
INPUT = {
    **PORT,
    "name": (NAME, "The outside name, if it differs. Inputs that share one are fed the same tensor."),
    "aliases": (one_or_list(NAME), "Further outside names, as tied weights have."),
    "init": (LITERAL, "Fills the tensor if none is supplied."),
    "stop_gradient": (FLAG, "It is never trained."),
}
OUTPUT = {"value": (OPERAND, "The value to yield; by default, the one of the output's name."), **PORT}
REGION = {
    "args": (one_or_list(either(NAME, by_name(or_null(record(TYPE))))), "The values that a loop carries."),
    "ops": (list_of(ref("op")), "The region's ops. They read outer values by name."),
    "yield": (one_or_list(OPERAND), "The region's results. A loop's body yields its condition first."),
}
OP_NAMES = {
    "enum": sorted(REGISTRY),
    "enumDescriptions": [f"{op.signature}: {op.doc}" for _, op in sorted(REGISTRY.items())],
}
OP = {
    "out": (one_or_list(NAME), "The name of the result, or a list of them."),
    "op": (OP_NAMES, "The op. `ircli list ops` describes them all."),
    "in": (one_or_list(OPERAND), "The operands: names and numbers."),
    "attrs": ({"type": "object"}, "The op's attributes."),
    **{key: (either(one, list_of(or_null(one))), f"{text} Or a list, by result.") for key, (one, text) in TYPE.items()},
    "needs": (one_or_list(or_null(record(LAYOUT))), "The layout in which the op wants each operand, or null."),
    "regions": (by_name(or_null(record(REGION))), "The bodies of a branch or a loop."),
    **FROM,
    "module": (NAME, "The dotted path of the module that the op belongs to."),
    "phase": ({"enum": list(PHASES)}, "The part of a training step."),
    "step": (COUNT, "The optimizer step of a captured script, from 1."),
    "reason": (NAME, "Why a pass made the op."),
}
AXES, RANKS = by_name(POSITIVE, AXIS_NAME), list_of(COUNT) | {"uniqueItems": True}
MESH = {"axes": (AXES, "The size of each axis."), "ranks": (RANKS, "Its ranks, in row-major order.")}
INPUTS = one_or_list(by_name(ref("input")))
OUTPUTS = one_or_list(either(NAME, by_name(or_null(either(record(OUTPUT), OPERAND)))))
USE = {
    "out": OP["out"],
    "use": (NAME, "One of `modules`."),
    "as": (NAME, "The name of this instance, which begins its parameters' names; by default, the module's."),
    "in": OP["in"],
    "repeat": (SIZE, "Chains so many instances: the results of one are the first operands of the next."),
}
MODULE = {
    "in": (one_or_list(NAME), "The names of its operands."),
    "params": (INPUTS, "The parameters that each instance has of its own."),
    "ops": (list_of(ref("op")), "Its ops. They see its operands, its parameters and `dims`."),
    "yield": (one_or_list(OPERAND), "Its results."),
}
BODY = {
    "inputs": (INPUTS, "The tensors that come from outside, by name."),
    "params": (INPUTS, "The inputs that are kept between steps, and trained."),
    "ops": (list_of(ref("op")), "The ops in order: mappings, or lines of the text form."),
    "outputs": (ref("outputs"), "The results: a list of names, or a mapping that gives them layouts."),
    "updates": (ref("outputs"), "The new values of inputs."),
}
PROGRAM = {
    "ircli": PLAN["ircli"],
    "name": (NAME, "The program's name."),
    "rank": (COUNT, "Makes this the program of one rank."),
    "world": (POSITIVE, "How many ranks there are."),
    "dims": (by_name(or_null(SIZE)), "Named sizes, which --dim changes: numbers, expressions, or null for dynamic."),
    "modules": (by_name(record(MODULE)), "Layers that are written once, by name. An entry of `ops` uses one."),
    "mesh": (AXES, PLAN["mesh"][1]),
    "ranks": (RANKS, "The ranks of the mesh, in row-major order; by default 0, 1, and so on."),
    "meshes": (by_name(record(MESH), AXIS_NAME), "Further meshes, by name."),
    "groups": (by_name(list_of(COUNT)), "Names for lists of global ranks, for the attribute `group`."),
    "stands_for": (by_name({"type": "object"}), "The axes of a class of ranks: each one's size, step and shifts."),
    **BODY,
    **{key: PLAN[key] for key in PLAN_KEYS},
}
DEFINITIONS = {
    "dtype": dtype_names(),
    "piece": record(GLOBAL_PLACE, ["shape"])
    | {"oneOf": [{"required": ["box"]}, {"required": ["offset", "sizes", "strides"]}]},
    "input": either(record(INPUT) | either(having("shape", {"type": "array"}), having("type", NAME)), NAME),
    "outputs": OUTPUTS,
    "op": either(
        record(OP, ["op"]) | {"allOf": op_schemas()},
        record(USE, ["use"]),
        {"type": "string", "pattern": r"\("},
        by_name(NAME, {"pattern": r"\("}) | {"minProperties": 1, "maxProperties": 1},  # a line of text with a type
    ),
}
DRAFT = {"$schema": "http://json-schema.org/draft-07/schema#"}
SCHEMAS = {
    "plan.json": DRAFT | {"title": "ircli plan", "description": "How to distribute a program."} | record(PLAN),
    "program.json": {
        **DRAFT,
        "title": "ircli program",
        "description": "A whole tensor program or, with `rank` and `world`, the program of one rank.",
        **record(PROGRAM),
        **either(*({"required": [key]} for key in BODY)),
        "if": having("rank", COUNT),
        "then": having("world", POSITIVE),
        "definitions": DEFINITIONS,
    },
}


def format_json(value, indent=""):
    """JSON with whatever is short on one line."""
    text, inner = json.dumps(value), indent + "  "
    if len(text) + len(indent) <= 110 or not isinstance(value, dict | list):
        return text
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + format_json(entry, inner) for entry in value) + f"\n{indent}]"
    entries = (f"{inner}{json.dumps(key)}: {format_json(entry, inner)}" for key, entry in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def write(folder=Path(__file__).parents[1] / "specs" / "schemas"):
    for file, schema in SCHEMAS.items():
        Path(folder, file).write_text(format_json(schema) + "\n")


if __name__ == "__main__":
    write(*sys.argv[1:])
