"""What people and their tools write in place of the documented spelling gives the same result."""

import gzip
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from fuzzing_seeds import MODEL, PADDLE, PLAN, PYTORCH
from helpers import SAMPLES

import ircli
from ircli.cost.cluster import cluster_files, read_cluster
from ircli.pipeline import read_pipeline

HERE = Path(__file__).parent
ORDERED = ("mesh", "axes", "shard", "activations")  # their keys' order has meaning


def plain(program):
    return ircli.write(program, origins=False)


def with_leaves(data, change, key=None):
    if isinstance(data, dict):
        return {name: with_leaves(entry, change, name) for name, entry in data.items()}
    return [with_leaves(entry, change, key) for entry in data] if isinstance(data, list) else change(data, key)


def in_quotes(leaf, key):
    """An operand in quotes is a name."""
    return json.dumps(leaf) if isinstance(leaf, int | float) and key not in ("in", "yield", "value") else leaf


def shuffled(data, rng, key=None):
    if isinstance(data, list):
        return [shuffled(entry, rng) for entry in data]
    if not isinstance(data, dict):
        return data
    keys = list(data) if key in ORDERED else rng.sample(list(data), len(data))
    return {name: shuffled(data[name], rng, name) for name in keys}


def escaped(text):
    return re.sub(r'"([a-z])', lambda found: f'"\\u{ord(found[1]):04x}', text)


def block(data):
    return yaml.safe_dump(data, sort_keys=False, width=1000)


SPELLINGS = {
    "json": json.dumps,
    "json with tabs": lambda data: "\t" + json.dumps(data, indent="\t", separators=(",", "\n:\t")),
    "minified json": lambda data: json.dumps(data, separators=(",", ":")),
    "json with escapes": lambda data: escaped(json.dumps(data)).replace("/", "\\/"),
    "None": lambda data: re.sub(r"\bnull\b", "None", block(data)),
    "~": lambda data: re.sub(r"\bnull\b", "~", block(data)),
    "NULL": lambda data: re.sub(r"\bnull\b", "NULL", block(data)),
    "yes and no": lambda data: re.sub(r": true\b", ": yes", block(data)),
    "Float32": lambda data: re.sub(r"(?<=[ <])f32\b", "Float32", block(data)).replace("bf16", "BFloat16"),
    "FP32": lambda data: re.sub(r"(?<=[ <])f32\b", "FP32", block(data)).replace("bf16", "torch.bfloat16"),
    "1e-5": lambda data: block(data).replace(".0e-0", "e-").replace("0.0003", "3E-4"),
    "quoted numbers": lambda data: block(with_leaves(data, in_quotes)),
}
spellings = pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)


@spellings
@pytest.mark.parametrize("path", [SAMPLES / "prog.yaml", HERE / "whole.ir", HERE / "rank.ir"], ids=lambda p: p.name)
def test_programs(path, spell):
    program = ircli.load(path)
    assert plain(ircli.parse(spell(yaml.safe_load(ircli.write(program, "yaml"))))) == plain(program)


@spellings
def test_plans(spell, tmp_path):
    (tmp_path / "p.ir").write_text(MODEL)
    (tmp_path / "clean.yaml").write_text(PLAN)
    (tmp_path / "other.yaml").write_text(spell(shuffled(yaml.safe_load(PLAN), random.Random(0))))
    clean, other = (ircli.load(tmp_path / "p.ir", plan=tmp_path / name) for name in ("clean.yaml", "other.yaml"))
    assert plain(other) == plain(clean)


@spellings
def test_clusters_and_pipelines(spell, tmp_path):
    cluster, pipeline = tmp_path / "h100.yaml", tmp_path / "passes.yaml"
    cluster.write_text(spell(shuffled(yaml.safe_load(cluster_files()["h100"].read_text()), random.Random(0))))
    assert read_cluster(cluster) == read_cluster("h100")
    pipeline.write_text(spell({"ircli": 1, "passes": [{"backward": {"loss": None}}, {"to-local": {"rank": 3}}]}))
    assert [vars(step) for step in read_pipeline(pipeline)[1]] == [{}, {"rank": 3}]


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_keys_changes_nothing(seed):
    sample = yaml.safe_load((SAMPLES / "prog.yaml").read_text()) | yaml.safe_load((SAMPLES / "train.yaml").read_text())
    sample |= {"dims": {"batch": 8, "other": 1}, "outputs": {"y": None, "loss": None, "again": "loss"}}
    for clean in (sample, yaml.safe_load(ircli.write(ircli.load(HERE / "whole.ir"), "yaml"))):
        assert plain(ircli.parse(block(shuffled(clean, random.Random(seed))))) == plain(ircli.parse(block(clean)))


def test_ports_in_a_mapping_go_by_their_use_and_those_in_a_list_stay():
    ports = "params: {w: 'f32[]'}\ninputs: {a: 'f32[]', c: 'f32[]', b: 'f32[]'}\nops: ['y = add(w, c)', 'z = exp(b)']\n"
    assert [entry.name for entry in ircli.parse(ports + "outputs: []").inputs] == ["c", "b", "a", "w"]
    for outputs, names in (("{z: , y: }", "yz"), ("[z, y]", "zy"), ("{y: {position: 1}, z: {position: 0}}", "zy")):
        assert [output.name for output in ircli.parse(f"{ports}outputs: {outputs}").outputs] == list(names)


def test_json_holds_letters_beyond_the_basic_plane_and_infinities():
    data = {"inputs": {"x😀\x85": {"shape": [], "init": -float("inf")}}, "outputs": ["x😀\x85"]}
    for ensure_ascii in (True, False):
        (entry,) = ircli.parse(json.dumps(data, ensure_ascii=ensure_ascii)).inputs
        assert (entry.name, entry.init) == ("x😀\x85", -float("inf"))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("sum(x, axis=None, keepdims=True)", "sum(x, keepdims=true)"),
        ("exp(x) : [dp, None]", "exp(x) : f32[4@dp, 2]"),
        ('reshape(x, shape=["2", n])', "reshape(x, shape=[2, n])"),
        ("reshape(x, shape=[2.0, 4e0])", "reshape(x, shape=[2, 4])"),
        ("cast(x, dtype=Int32)", "cast(x, dtype=i32)"),
        ("full(shape=[50_257], value=0)", "full(shape=[50257], value=0)"),
    ],
)
def test_the_text_form(written, meant):
    text = f"program p mesh(dp=2) {{\ndim n = 4\ninput x : f32[n, 2]\ny = {written}\n}}"
    assert f"y = {meant}\n" in plain(ircli.parse(text))


def test_values_called_none_and_true_keep_their_names():
    program = ircli.parse('program p {\ninput "None" : f32[]\n"True" = exp("None")\noutput "True"\n}')
    for form in ("text", "yaml"):
        assert [value.name for value in ircli.parse(ircli.write(program, form)).values()] == ["None", "True"]


X = "mesh: {dp: 2}\ninputs: {x: {shape: [4, 2]}, ids: {shape: [4], dtype: i64}}\noutputs: []\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (X + "ops: [{op: cross_entropy, in: [x, ids], attrs: {reduction: None}}]", "could mean `none` or the default"),
        (X + "ops: [{op: add, in: [x, '2']}]", "an operand in quotes is a name"),
        (X + "ops: [{op: exp, in: [x], shard: [dp, none]}]", "null, without quotes, leaves a dimension replicated"),
        (X + "ops: [{op: cast, in: [x], attrs: {dtype: float}}]", "unknown dtype 'float'.*float32"),
        (X + "ops: [{op: rms_norm, in: [x], attrs: {eps: '1,5'}}]", "eps must be a number, not 1,5"),
        (X + "ops: [{op: while, in: [true, x, x], regions: {body: {args: {a: null, b: null}}}}]", "order matters"),
        (X + "ops: [{op: EXP, in: [x]}]", "did you mean 'exp'"),
        ('{\n"ops": [],\n"name": "p",\n// note: none\n"outputs": []}', "such comments"),
        (X + "dims: {'8': 4}", "'8' cannot name a size"),
        (X + "train: {micro_batches: 2.5}", "must be an integer"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(text, cause):
    with pytest.raises(ircli.InputError, match=f"(?s):4: .*{cause}"):
        ircli.parse(text)


def test_a_limit_on_gradients_that_nothing_applies_is_refused():
    with pytest.raises(ircli.InputError, match=r":4: `train\.clip_norm` can take no effect"):
        ircli.meaning(ircli.parse(X + "train: {clip_norm: 1}"))


def test_tensor_files_may_be_gzipped(tmp_path):
    ircli.save_tensors(tmp_path / "x.safetensors", {"x": np.arange(3)})
    shutil.copy(PADDLE / "export" / "model.json", tmp_path)
    export = PADDLE / "export"
    for path in (tmp_path / "x.safetensors", export / "inputs.npz", export / "model.pdiparams", PYTORCH / "tied.pt2"):
        (packed := tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        np.testing.assert_equal(dict(ircli.load_tensors(packed)), expected := dict(ircli.load_tensors(path)))
        assert expected
