"""A bad file ends in exit code 2 and one message that says where and why."""

import gzip
import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from formats.stablehlo.jax_fixtures import Fixture
from fuzzing_seeds import PADDLE, PYTORCH, TESTS
from helpers import SAMPLES
from mutations import unzipped, zipped

import ircli
from ircli.cost.cluster import cluster_files
from ircli.runtime.checkpoints.store import load_checkpoint

PROG = SAMPLES / "prog.yaml"
RANKS = PADDLE / "distributed" / "reshard_s0_s1" / "ranks"
BINARY = bytes(range(256)) * 4


@pytest.fixture
def refusal(cli):
    def call(*arguments):
        out, err = cli(*arguments, exits=2)
        assert out == "" and err.startswith("error: ") and err.count("error: ") == 1
        return err.removeprefix("error: ")

    return call


READERS = {
    "program": ["opt", "f"],
    "plan": ["opt", PROG, "--plan", "f"],
    "pipeline": ["opt", PROG, "--pipeline", "f"],
    "cluster": ["report", PROG, "--cluster", "f"],
    "tensors": ["run", PROG, "--inputs", "f"],
}


@pytest.mark.parametrize("content", [b"", b"# nothing\n", BINARY, b"PK\x03\x04", gzip.compress(b"a: 1")[:-4]], ids=len)
@pytest.mark.parametrize("command", READERS.values(), ids=READERS)
def test_empty_and_binary_files(refusal, command, content):
    Path("f").write_bytes(content)
    assert re.match(r"f(:\d+)?: ", refusal(*command))


def dumps():
    program = ircli.load(PROG, plan=SAMPLES / "train.yaml")
    yield from (
        ircli.write(each, form) for each in (program, *ircli.partition(ircli.load(PROG), [0])) for form in FORMS
    )
    yield from (path.read_text() for path in (SAMPLES / "paddle_mlp.pir", SAMPLES / "jax_mlp.mlir"))
    yield from Fixture("unreduced").texts.values()
    yield LOCATED
    yield json.dumps(json.loads((PADDLE / "export" / "model.json").read_text())).replace("}],", "}],\n")


FORMS = ("text", "yaml")
LOCATED = """#loc1 = loc("x")
module @m {
  func.func public @main(%arg0: tensor<f32> loc(#loc1)) -> tensor<f32> {
    %0 = stablehlo.tanh %arg0 : tensor<f32> loc(#loc3)
    return %0 : tensor<f32> loc(#loc)
  } loc(#loc)
} loc(#loc)
#loc = loc(unknown)
#loc2 = loc("model.py":3:1)
#loc3 = loc("jit(f)/layer/tanh"(#loc2))
"""


def test_a_dump_that_is_cut_off_at_any_line_or_within_one(refusal):
    for text in dumps():
        ends = [found.end() for found in re.finditer("\n", text.rstrip())]
        for end in [*ends, *(end - 4 for end in ends), len(text.rstrip()) - 1]:
            Path("f").write_text(text[: max(end, 0)])
            assert re.match(r"f(:\d+)?: ", refusal("opt", "f"))


def test_a_stream_that_is_cut_off_after_a_version_line(refusal):
    Path("f").write_text(ircli.write(ircli.partition(ircli.load(PROG), [0])[0]) + "ircli 1\n")
    assert "no program follows this line" in refusal("opt", "f")


def test_yaml_by_hand_that_is_cut_off_before_its_outputs(refusal):
    text = PROG.read_text()
    for end in re.finditer("\n", text.rstrip()):
        Path("f").write_text(text[: end.end()])
        assert re.match(r"f(:\d+)?: (there is no program here|this program has no `outputs`)", refusal("verify", "f"))


def keys_in(text):
    return [key for key in re.finditer(r"(?m)(?:^ *|[{,] ?)([a-z_]+): ", text) if "#" not in line_up_to(text, key)]


def line_up_to(text, key):
    return text[: key.start(1)].rpartition("\n")[2]


WITH_KEYS = [
    (READERS["program"], PROG.read_text()),
    (READERS["program"], ircli.write(ircli.load(TESTS / "formats" / "whole.ir"), "yaml", origins=False)),
    (READERS["plan"], (SAMPLES / "train.yaml").read_text()),
    (READERS["pipeline"], "description: d\npasses:\n  - {backward: {loss: loss}}\n"),
    (READERS["cluster"], cluster_files()["h100"].read_text()),
]


@pytest.mark.parametrize(("command", "text"), WITH_KEYS, ids=["sample", "every field", "plan", "pipeline", "cluster"])
def test_a_key_that_stands_twice_at_any_level(refusal, command, text):
    for key in keys_in(text):
        lead = line_up_to(text, key)
        in_braces = text.count("{", 0, key.start(1)) > text.count("}", 0, key.start(1))
        first = f"{key[1]}: 1" + (", " if in_braces else f"\n{lead}")
        Path("f").write_text(text[: key.start(1)] + first + text[key.start(1) :])
        line = text.count("\n", 0, key.start(1)) + 1 + first.count("\n")
        assert refusal(*command).startswith(f"f:{line}: {key[1]!r} is given twice")


@pytest.mark.parametrize(("command", "text"), WITH_KEYS, ids=["sample", "every field", "plan", "pipeline", "cluster"])
def test_a_misspelt_key_at_any_level(refusal, command, text):
    for key in keys_in(text):
        if key[1] not in ("number", "y"):  # the names of outputs are free
            Path("f").write_text(text[: key.end(1)] + "z" + text[key.end(1) :])
            assert re.match(r"f(:\d+)?: ", refusal(*command))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shard: [null, tp], at: {pp: 0}", "shard: [tp, tp]", "f:21: mesh axis tp is used twice"),
        ("shard: [null, tp], at: {pp: 0}", "shard: [null, tp], partial: {tp: sum}", "f:21: mesh axis tp is used twice"),
        ("shard: [null, tp], at: {pp: 0}", "shard: [null, pp], at: {pp: 0}", "f:21: axis pp is fixed by `at`"),
        ("axis: [0, 1]", "axis: [1, -1]", "f:38: mean(f32[8, 4]): [1, -1] names an axis twice"),
        ("in: [h0]", "in: [h9]", "f:29: 'h9' is not defined"),
        ("in: [h0]", "in: [y0]", "f:29: 'y0' is not defined\n  hint: it is defined later"),
        ("in: [h0]", "in: [a0]", "f:29: 'a0' is not defined\n  hint: an op cannot read its own result"),
        ("up0: {shape: [16, 32]", "up0: {shape: [15, 32]", "f:28: matmul(f32[8, 16], f32[15, 32]): "),
        ("op: gelu, in: [h0]", "op: combine, in: [h0, 2]", "f:29: combine(f32[8, 32], int[]): takes no bare number"),
    ],
)
def test_a_program_that_makes_no_sense(refusal, old, new, message):
    Path("f").write_text(PROG.read_text().replace(old, new, 1))
    assert refusal("verify", "f").startswith(message)


def test_a_number_as_an_output_is_a_tensor(cli):
    cli("run", "-", "-o", "out.npz", stdin="program p mesh(dp=2) {\noutput n = 2\n}")
    assert np.load("out.npz")["n"] == 2
    assert "Proved" in "".join(cli("verify", "-", stdin="program p mesh(dp=2) {\noutput n = 2\n}"))


@pytest.mark.parametrize(
    ("source", "old", "new", "message"),
    [
        (SAMPLES / "paddle_mlp.pir", "transpose_x:false,", "transpose_x:false,transpose_x:true,", "given twice"),
        (SAMPLES / "jax_mlp.mlir", "contracting_dims = ", "contracting_dims = 1, contracting_dims = ", "given twice"),
        (SAMPLES / "jax_mlp.mlir", "{sdy.sharding = ", "{sdy.sharding = 1, sdy.sharding = ", "given twice"),
        (
            SAMPLES / "jax_mlp.mlir",
            "  sdy.mesh @",
            '  sdy.mesh @mesh = <["a"=2]>\n  sdy.mesh @',
            "@mesh is defined twice",
        ),
    ],
)
def test_what_stands_twice_in_a_dump(refusal, source, old, new, message):
    Path("f").write_text(source.read_text().replace(old, new, 1))
    assert re.match(r"f:\d+: ", found := refusal("opt", "f")) and message in found


def test_a_key_twice_in_an_export(refusal):
    export = (PADDLE / "export" / "model.json").read_text()
    Path("f").write_text(export.replace('"program":', '"program": 1, "program":', 1))
    assert refusal("opt", "f").startswith("f: 'program' is given twice")


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ('{"0": {},\n"0": {}}', "groups.json: '0' is given twice"),
        ('{"0": {}, "00": {}}', "groups.json: this is no table of groups: a rank or a ring id is given twice"),
        ('{"0": {', "groups.json:1: broken JSON"),
    ],
)
def test_a_bad_table_of_groups(refusal, groups, message):
    Path(shutil.copytree(RANKS, "ranks"), "groups.json").write_text(groups)
    assert message in refusal("verify", "ranks")


def test_a_checkpoint_with_a_key_twice(tmp_path):
    index = (TESTS / "runtime" / "checkpoint_v1" / "checkpoint.json").read_text()
    (tmp_path / "checkpoint.json").write_text(index.replace('"shape"', '"shape": [2], "shape"'))
    with pytest.raises(ircli.InputError, match=r"checkpoint\.json: 'shape' is given twice"):
        load_checkpoint(tmp_path)


ONE_INPUT = "program p {\ninput x : i32[2, 3]\noutput x\n}"


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (np.zeros((3, 2), "i4"), r"\[3, 2\]"),
        (np.full((2, 3), 0.5), "cannot hold 0.5"),
        (np.full((2, 3), 2**40), "i32|int32"),
        (np.zeros((2, 3), "c8"), "complex64"),
        (np.full((2, 3), "a"), "U1"),
        (np.full((2, 3), None), "pickled"),
    ],
)
def test_a_tensor_of_the_wrong_shape_or_dtype(refusal, tensor, message):
    Path("p.ir").write_text(ONE_INPUT)
    np.savez("x.npz", x=tensor)
    assert re.match(rf"(p\.ir:2|x\.npz): .*({message})", refusal("run", "p.ir", "--inputs", "x.npz"))


def flipped(data, mark):
    at = data.index(mark)
    return data[:at] + b"#" + data[at + 1 :]


def twice(data):
    Path("twice").write_bytes(data)
    with zipfile.ZipFile("twice", "a") as archive, pytest.warns(UserWarning):
        archive.writestr(archive.namelist()[0], b"")
    return Path("twice").read_bytes()


def edited(data, old, new):
    return zipped({name: content.replace(old, new) for name, content in unzipped(data).items()})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-30], "not a zip file"),
        (lambda data: flipped(zipped(unzipped(data)), b"forward"), "Bad CRC"),
        (twice, "twice"),
        (lambda data: edited(data, b'"nodes":', b'"nodes": [], "nodes":'), "'nodes' is given twice"),
        (lambda data: edited(data, b'"nodes":', b'"nods":'), "it lacks 'nodes'"),
        (lambda data: edited(data, b'"storage_offset": {"as_int": 0', b'"storage_offset": {"as_int": -1'), "no tensor"),
    ],
)
def test_a_damaged_export(refusal, damage, cause):
    Path("f").write_bytes(damage((PYTORCH / "tied.pt2").read_bytes()))
    assert re.match(f"f: this archive is damaged: .*{cause}", refusal("opt", "f"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-30], "not a zip file"),
        (lambda data: flipped(data, b"\x07\0\0\0"), "Bad CRC"),
        (twice, "twice"),
        (lambda data: edited(data, b"(2, 3)", b"(2, 2)"), r"24 bytes are no int32 array of shape \[2, 2\]"),
    ],
)
def test_damaged_tensors(refusal, damage, cause):
    Path("p.ir").write_text(ONE_INPUT)
    np.savez("x.npz", x=np.full((2, 3), 7, "i4"))
    Path("x.npz").write_bytes(damage(Path("x.npz").read_bytes()))
    assert re.match(f"x.npz: cannot read .*{cause}", refusal("run", "p.ir", "--inputs", "x.npz"))


def test_a_message_does_not_quote_a_whole_file(refusal):
    Path("f").write_text(f"program p {{\noutput {'x' * 100_000}\n}}")
    assert len(found := refusal("opt", "f")) < 3000 and "is not defined" in found


def test_an_update_may_lie_on_another_stage_than_its_input(cli):
    text = "program p mesh(pp=2) {\nparam w : f32[2] at(pp=1)\nv = exp(w)\nupdate w = v : at(pp=0)\n}"
    assert "update w" in cli("partition", "-", "--rank", 0, "--verify-each", stdin=text).out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"as_int": 0}, "kind"', b'"as_int": 1%s}, "kind"' % (b"0" * 30), "cannot read 1 kind of op"),
        (b'"as_float": 0.5', b'"as_odd": 0.5', "cannot read this export with an argument of the kind as_odd"),
        (b"Integer(2))", b"Integer(0))", "this archive is damaged: .*by zero"),
    ],
)
def test_an_export_whose_graph_makes_no_sense(refusal, old, new, cause):
    Path("f").write_bytes(edited((PYTORCH / "dynamic.pt2").read_bytes(), old, new))
    assert re.match(f"f: {cause}", refusal("opt", "f", "--shape", "x=6,2", "--shape", "y=8,2"))


def test_a_pipeline_that_takes_gradients_twice(refusal):
    Path("f").write_text("passes: [backward: {loss: loss}, backward: {loss: loss}]")
    assert "there is an output 'down0.grad' already" in refusal("opt", PROG, "--pipeline", "f")
