"""The JSON Schemas judge a file as the readers do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from distributed_programs import random_program
from draws import programs
from helpers import SAMPLES
from hypothesis import given, settings
from jsonschema import Draft7Validator

import ircli
from ircli.formats.native.yaml_reader import _OP
from ircli.formats.plan.overrides import load_plan
from ircli.support.documents.located import Table
from ircli.support.documents.yaml import load_yaml, load_yaml_stream
from ircli.support.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")

HERE, ROOT = Path(__file__).parent, SAMPLES.parent
FOLDER = ROOT / "specs" / "schemas"
SCHEMAS = {name: json.loads((FOLDER / f"{name}.json").read_text()) for name in ("program", "plan")}


def faults(schema, text):
    documents = [document for document, _ in load_yaml_stream(text, "f.yaml")] or [None]
    return [error.message for each in documents for error in Draft7Validator(SCHEMAS[schema]).iter_errors(each)]


def accepts(read, *arguments, **keywords):
    try:
        read(*arguments, **keywords)
    except InputError:
        return False
    return True


def test_the_schemas_are_current_and_valid(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs" / "make_schemas.py", tmp_path], check=True)  # without plug-ins
    for name, schema in SCHEMAS.items():
        assert json.loads((tmp_path / f"{name}.json").read_text()) == schema, "run docs/make_schemas.py"
        Draft7Validator.check_schema(schema)


def records(schema):
    if isinstance(schema, dict) and schema.get("additionalProperties") is False:
        yield schema["properties"]
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from records(part)


def test_the_keys_are_those_that_the_readers_allow(monkeypatch):
    allowed = {_OP}
    monkeypatch.setattr(Table, "allow", lambda self, keys, what: allowed.add(frozenset(keys)))
    ircli.parse(
        """
        mesh: {dp: 1, tp: 1}
        meshes: {m: {axes: {a: 1}}}
        inputs: {x: {shape: [], piece: {shape: [], box: [], pending: [{reduce: sum, term: 0, of: 2}]}},
                 z: {shape: [2], piece: {shape: [4], offset: 0, sizes: [2], strides: [2]}}}
        modules: {m: {}}
        ops:
          - {use: m}
          - {out: c, op: less, in: [x, 1], needs: [{shard: []}, null]}
          - {out: y, op: while, in: [c, x], regions: {body: {args: [{v: {dtype: f32}}], yield: [c, v]}}}
        outputs: {y: {}}
        stages: {axis: dp}
        parallel: {tensor: tp}
        train: {optimizer: {kind: sgd}, zero: {stage: 1, axis: dp}}
        serve: {precision: bf16}
        """
    )
    program = json.loads(json.dumps(SCHEMAS["program"]))
    del program["definitions"]["op"]["anyOf"][0]["allOf"]  # attributes come from the registry
    plan = frozenset(SCHEMAS["plan"]["properties"]) - {"ircli"}
    box, strided = frozenset({"shape", "box", "pending"}), frozenset({"shape", "offset", "sizes", "strides", "pending"})
    assert {box, strided} <= allowed  # the schema has one record for both, and a `oneOf`
    assert {plan, *map(frozenset, records(program))} == allowed - {box, strided} | {box | strided}


def test_every_key_has_a_description():
    keys = [(key, entry) for properties in records(SCHEMAS) for key, entry in properties.items()]
    assert len(keys) > 200 and [key for key, entry in keys if not entry["description"].endswith(".")] == []


@pytest.mark.parametrize("path", sorted(SAMPLES.rglob("*.yaml")), ids=lambda path: path.name)
def test_samples(path):
    text = path.read_text()
    assert (not faults("plan", text)) == accepts(load_plan, path)
    assert (not faults("program", text)) == ("ops" in load_yaml(text, "f.yaml"))


@pytest.mark.parametrize("path", [HERE / "whole.ir", HERE / "rank.ir", SAMPLES / "jax_mlp.mlir"], ids=str)
def test_converted_programs(path):
    assert faults("program", ircli.write(ircli.load(path), "yaml")) == []


@settings(max_examples=12)
@given(programs(random_program, control=0.5, train=0.35))
def test_all_that_is_written_for_random_programs(whole):
    for program in (whole, *ircli.partition(whole, [0])):
        assert faults("program", ircli.write(program, "yaml")) == []


X = "mesh: {dp: 2}\ninputs: {x: {shape: [4, 2]}}\n"
RANK = "rank: 0\nworld: 2\ngroups: {tp: [0, 1]}\ninputs: {x: {shape: [4]}}\n"
RIGHT_PROGRAMS = [
    "inputs:\n  x: f32[4]\noutputs: x",
    "inputs: [{x: {type: 'f32[4]', init: 0, aliases: z}}]\nops: null\noutputs: [x, {y: x}]",
    "dims: {n: 4}\nparams: {x: {shape: [n], dtype: float32}}\nops: [{op: reshape, in: x, attrs: {shape: [n, -1]}}]",
    X + "ops:\n- y = exp(x)\n- z = exp(y) : f32[4@dp, 2]",
    X + "dims: {n: 2}\nops: [{op: sum, in: [x], attrs: {axis: n - 2}}, {op: rotary, in: [x], attrs: {base: 5 * n}}]",
    X + "ops: [{op: add, in: [x, 1e-5], shard: [[dp], '?'], attrs: null}]",
    X + "ops: [{out: [a, b], op: split, in: [x], attrs: {sections: 2}, shape: [[2, 2], [2, 2]], dtype: f32}]",
    X + "ops: [{op: sum, in: [x], attrs: {axis: null, keepdims: true}}]\ntrain: {micro_batches: 2}",
    RANK + "ops: [{op: all_reduce, in: [x], attrs: {group: [0, 1], reduce: max}}, {op: barrier, attrs: {group: tp}}]",
]
WRONG_PROGRAMS = [
    "mesh: {dp: 2}",
    "ircli: 2\nops: []",
    "input: {x: {shape: [4]}}\nops: []",
    "inputs: [x]",
    "inputs: {x: {dtype: f32}}",
    "inputs: {x: {shape: 4}}",
    "inputs: {x: {shape: [4], dtype: float}}",
    "inputs: {x: {shape: [4], stop_gradient: maybe}}",
    "mesh: {dp: 0}\nops: []",
    "mesh: {d-p: 2}\nops: []",
    "rank: 0\nops: []",
    X + "outputs: {x: [dp, null]}",
    X + "outputs: {x: {shard: dp}}",
    X + "outputs: {x: {partial: {dp: mean}}}",
    X + "ops: [exp]",
    X + "ops: [{out: y, in: [x]}]",
    X + "ops: [{op: mat_mul, in: [x, x]}]",
    X + "ops: [{op: matmul, in: [x]}]",
    X + "ops: [{op: exp, inputs: [x]}]",
    X + "ops: [{op: exp, in: [x], phase: back}]",
    X + "ops: [{op: exp, in: [x], regions: {then: {}}}]",
    X + "ops: [{op: sum, in: [x], axis: 0}]",
    X + "ops: [{op: sum, in: [x], attrs: {dim: 0}}]",
    X + "ops: [{op: sum, in: [x], attrs: {keepdims: 1}}]",
    X + "ops: [{op: reshape, in: [x]}]",
    X + "ops: [{op: cast, in: [x], attrs: {dtype: half}}]",
    X + "train: {optimiser: {kind: sgd}}",
    RANK + "ops: [{op: all_reduce, in: [x], attrs: {group: tp, reduce: add}}]",
    RANK + "ops: [{op: all_reduce, in: [x], attrs: {group: [0, 0]}}]",
    RANK + "ops: [{op: send, in: [x]}]",
    RANK + "ops: [{op: exchange, in: [x], attrs: {sends: [{peer: 1}]}}]",
]


@pytest.mark.parametrize("text", RIGHT_PROGRAMS + WRONG_PROGRAMS)
def test_programs_are_judged_as_the_reader_judges_them(text):
    whole = text if "outputs" in text or "ops" not in text else f"{text}\noutputs: []"
    assert accepts(ircli.parse, whole) == (not faults("program", whole)) == (text in RIGHT_PROGRAMS)


RIGHT_PLANS = [
    "{}",
    "ircli: 1\nmesh: {tp: 4}\nshard: {'up*': [null, [dp, tp]], x: null}\ntrain: null",
    "stages: {axis: pp, chunks: 2}",
    "train: {loss: loss, params: 'up*', precision: bfloat16, zero: {stage: 3, axis: [dp]}, schedule: 1f1b}",
    "train: {optimizer: {kind: adam, lr: 1e-3, betas: [0, 0.9], momentum: null}, clip_norm: 1}",
]
WRONG_PLANS = [
    "",
    "ops: []",
    "mesh: [2, 2]",
    "mesh: {dp: 1.5}",
    "shard: {x: dp}",
    "shard: {x: [0, null]}",
    "activations: {norm: [dp]}",
    "stages: {axis: pp, start: [a]}",
    "train: {params: [1]}",
    "train: {schedule: 1b1f}",
    "train: {micro_batches: 0}",
    "train: {clip_norm: 0}",
    "train: {precision: i8}",
    "train: {zero: 1}",
    "train: {zero: {stage: 1}}",
    "train: {zero: {stage: 4, axis: dp}}",
    "train: {optimizer: adamw}",
    "train: {optimizer: {lr: 0.1}}",
    "train: {optimizer: {kind: sgd, betas: [0.9, 0.99]}}",
    "train: {optimizer: {kind: adam, betas: [0.9, 1]}}",
]


@pytest.mark.parametrize("text", RIGHT_PLANS + WRONG_PLANS)
def test_plans_are_judged_as_the_reader_judges_them(text, tmp_path):
    (tmp_path / "plan.yaml").write_text(text)
    read = accepts(ircli.load, SAMPLES / "prog.yaml", plan=tmp_path / "plan.yaml")
    assert read == (not faults("plan", text)) == (text in RIGHT_PLANS)
