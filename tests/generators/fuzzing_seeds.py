"""The sound files that the fuzzer starts from: the project's samples and fixtures, by target."""

import gzip
import json
import lzma
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from formats.stablehlo.jax_fixtures import NAMES, Fixture
from helpers import SAMPLES
from mutations import unzipped, zipped
from ops.examples import COMPUTING, EXAMPLES, Applied
from safetensors.numpy import save

import ircli
from ircli.cost.cluster import read_cluster
from ircli.formats.tensors import load_tensors
from ircli.ir import Input, Mesh, Output, Program
from ircli.runtime.checkpoints.store import load_checkpoint

TESTS = Path(__file__).parents[1]
PADDLE, PYTORCH = TESTS / "formats" / "paddle" / "fixtures", TESTS / "formats" / "pytorch" / "fixtures"


class Seed(NamedTuple):
    """One of `files` is damaged. `read` takes their folder, and gives the programs that it finds there."""

    files: dict
    read: object


def program_seed(name, content, **options):
    content = content.encode() if isinstance(content, str) else content
    return Seed({name: content}, lambda folder: ircli.load_all(folder / name, **options))


def _one_op(kind, example):
    applied = Applied(kind, example.draw(), example.attrs)
    inputs = tuple(Input(value.name, value, param=True) for value in applied.tensors)
    outputs = tuple(Output(value.name, value) for value in applied.op.results)
    program = Program(inputs=inputs, ops=(applied.op,), outputs=outputs, mesh=Mesh.of({"dp": 2}))
    return ircli.parse(re.sub(r"(?m)(^  param \S+ : \w+\[\d+)", r"\1@dp", ircli.write(program), count=1))


def _written_by_hand():
    return [SAMPLES / "transformer.ir", *sorted([*SAMPLES.glob("experts/**/*.ir"), *TESTS.glob("formats/*.ir")])]


@cache
def _programs():
    """Groups of programs. Each group gets an equal share of the cases."""
    trained = ircli.load(SAMPLES / "prog.yaml", plan=SAMPLES / "train.yaml")
    ranks = ircli.partition(ircli.load(SAMPLES / "prog.yaml"), distinct=True)
    stages = [stage.program for stage in next(ircli.partition_stages(trained, [0]))]
    return [
        [ircli.load(path) for path in _written_by_hand()],
        [_one_op(kind, example) for kind in COMPUTING for example in EXAMPLES.get(kind.name, ())],
        [*ranks, *stages[::4], *(ircli.load_all(path)[0] for path in sorted((TESTS / "golden").glob("*.ir")))],
    ]


def text():
    groups = [[program_seed("p.ir", ircli.write(each, origins=False)) for each in group] for group in _programs()]
    return [*groups, groups[1], [program_seed("p.ir", path.read_bytes()) for path in _written_by_hand()]]


def _with_json(texts):
    return [*texts, *(json.dumps(yaml.safe_load(each)) for each in texts)]


def yaml_():
    groups = [[ircli.write(each, "yaml", origins=False) for each in group] for group in _programs()]
    groups.append([(SAMPLES / "prog.yaml").read_text(), ircli.write(_programs()[0][-1], "yaml")])
    return [[program_seed("p.yaml", each) for each in _with_json(group)] for group in groups]


MODEL = """program p {
  input x : f32[8, 4]
  param a.weight : f32[4, 8]
  param b.weight : f32[8, 4]
  h = matmul(x, a.weight) | in layers.0.a
  g = gelu(h) | in layers.0.act
  y = matmul(g, b.weight) | in layers.1.b
  loss = mean(y)
  output loss
}"""
PLAN = """ircli: 1
mesh: {pp: 2, dp: 2, tp: 2}
shard:
  x: [dp, null]
  "a.*": [null, tp]
  "*.weight": [[tp], "?"]
activations:
  "*.act:in": [dp, tp]
stages: {axis: pp, starts: [layers.1], chunks: 1}
train:
  loss: loss
  params: ["*.weight"]
  optimizer: {kind: adamw, lr: 3.0e-4, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 0.1}
  clip_norm: 1.0
  zero: {stage: 1, axis: dp}
  micro_batches: 2
  schedule: 1f1b
  recompute: ["layers.*"]
  precision: bf16
"""
PIPELINE = "ircli: 1\npasses:\n  - backward: {loss: loss}\n  - cse\n  - bucket-collectives\n  - propagate\n  - dce\n"


def plans():
    model = ircli.parse(MODEL)
    specs = TESTS.parent / "specs"

    def planned(folder):
        (folder / "p.ir").write_text(MODEL)
        return ircli.load_all(folder / "p.ir", plan=folder / "f.yaml")

    def optimized(folder):
        return [ircli.optimize(model.replace(source="p.ir"), folder / "f.yaml", rank=0)]

    def costed(folder):
        read_cluster(folder / "f.yaml")
        json.dumps(ircli.report_cost(ranks, cluster=folder / "f.yaml").to_json(), allow_nan=False)
        return []

    ranks = ircli.partition(ircli.load(SAMPLES / "transformer.ir", mesh={"dp": 1}))
    groups = [
        (planned, [PLAN]),
        (
            planned,
            [
                PLAN,
                (SAMPLES / "train.yaml").read_text(),
                (SAMPLES.parent / "specs" / "starters" / "llama.yaml").read_text(),
            ],
        ),
        (optimized, [PIPELINE, *(path.read_text() for path in sorted((specs / "pipelines").iterdir()))]),
        (costed, [path.read_text() for path in sorted((specs / "clusters").iterdir())]),
    ]
    return [[Seed({"f.yaml": each.encode()}, read) for each in _with_json(texts)] for read, texts in groups]


def _paddle_cases(form, name):
    cases = json.loads(lzma.decompress((PADDLE / "cases.json.xz").read_bytes())).values()
    return [
        program_seed(name, case[form], shapes={key: x[1] for key, x in case["inputs"].items() if key in case[form]})
        for case in cases
        if case[form]
    ]


def _files(folder):
    return {
        path.name.removesuffix(".gz"): gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for path in sorted(folder.iterdir())
        if path.is_file() and path.suffix != ".npz"
    }


def paddle_pir():
    folders = [folder for folder in sorted((PADDLE / "distributed").iterdir()) if "llama" not in folder.name]
    cases = _paddle_cases("printed", "p.pir")
    wholes = [program_seed("p.pir", _files(folder)["program.pir"]) for folder in folders]
    return [cases, cases, wholes, [Seed(_files(folder / "ranks"), ircli.load_all) for folder in folders]]


def _tensor_seed(files, name):
    return Seed(files, lambda folder: dict(load_tensors([folder / name])) and [])


def paddle_json():
    cases = _paddle_cases("json", "p.json")
    return [cases, cases, cases, [_tensor_seed(_files(PADDLE / "export"), "model.pdiparams")]]


def stablehlo():
    seeds = [
        program_seed("p.mlir", each, shapes={name: x.shape for name, x in fixture.inputs.items()})
        for fixture in map(Fixture, NAMES)
        for each in fixture.texts.values()
    ]
    short = [seed for seed in seeds if len(seed.files["p.mlir"]) < 8000]
    return [seeds, short, [program_seed("p.mlir", (SAMPLES / "jax_mlp.mlir").read_bytes()), *short[:9]]]


def _named(value):
    return set(re.findall(r'"(?:as_)?name": "(\w+)"', json.dumps(value)))


def _cut_down(model, index):
    """The export with one output, and only what that needs. Each mutation of it is then likely to matter."""
    graph, signature = model["graph_module"]["graph"], model["graph_module"]["signature"]
    needed, nodes = _named(graph["outputs"][index]), []
    for node in reversed(graph["nodes"]):
        if _named(node["outputs"]) & needed:
            nodes.insert(0, node)
            needed |= _named([entry["arg"] for entry in node["inputs"]]) | _named(node["outputs"])
    ports = [port for port in zip(graph["inputs"], signature["input_specs"]) if _named(port[0]) & needed]
    graph = graph | {
        "inputs": [argument for argument, _ in ports],
        "nodes": nodes,
        "outputs": [graph["outputs"][index]],
        "tensor_values": {name: meta for name, meta in graph["tensor_values"].items() if name in needed},
    }
    signature = {"input_specs": [spec for _, spec in ports], "output_specs": [signature["output_specs"][index]]}
    return model | {"graph_module": {"graph": graph, "signature": signature}}


def _single_outputs(path):
    members = {
        name: b'{"config": {}}' if name.endswith("_config.json") else content
        for name, content in unzipped(path.read_bytes()).items()
        if "/data/" not in name or name.endswith(".json")
    }
    name = next(name for name in members if "/models/" in name)
    model = json.loads(members[name])
    for index in range(len(model["graph_module"]["graph"]["outputs"])):
        yield program_seed("p.pt2", zipped(members | {name: json.dumps(_cut_down(model, index))}))


def pt2():
    singles = [seed for path in sorted(PYTORCH.glob("*.npz")) for seed in _single_outputs(path.with_suffix(".pt2"))]
    wholes = [program_seed("p.pt2", (PYTORCH / f"{name}.pt2").read_bytes()) for name in ("tied", "meta", "control")]
    wholes += [program_seed("p.pt2", (PYTORCH / "dynamic.pt2").read_bytes(), shapes={"x": (6, 2), "y": (8, 2)})] * 2
    tensors = {
        "w.pt2": (PYTORCH / "tied.pt2").read_bytes(),
        "w.npz": (PADDLE / "distributed" / "while_sgd_dp2" / "inputs.npz").read_bytes(),
        "w.safetensors": save({"a": np.ones((2, 3), "f4"), "b": np.arange(2)}),
    }
    stored = [_tensor_seed({name: content}, name) for name, content in tensors.items()]
    stored.append(Seed(_files(TESTS / "runtime" / "checkpoint_v1"), lambda folder: load_checkpoint(folder) and []))
    return [singles, singles, wholes, stored]


TARGETS = {
    "text": text,
    "yaml": yaml_,
    "plans": plans,
    "paddle-pir": paddle_pir,
    "paddle-json": paddle_json,
    "stablehlo": stablehlo,
    "pt2": pt2,
}
