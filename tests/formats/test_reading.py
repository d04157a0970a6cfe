import gzip
import io
import subprocess
import sys
from pathlib import Path

import pytest

import ircli
from ircli.formats import ReadOptions, form_of, parse_program, write
from ircli.ir import check_program
from ircli.support.errors import InputError, Location

HERE = Path(__file__).parent
MLP = """\
name: mlp
dims: {batch: 8}
mesh: {pp: 2, dp: 2, tp: 2}
inputs:
  x: {shape: [batch, 16], dtype: float32, shard: [dp, null], at: {pp: 0}}
params:
  w1: &weight {shape: [16, 16], shard: [null, tp], at: {pp: 0}}
  w2: {<<: *weight, at: {pp: 1}}
ops:
  - {out: h, op: matmul, in: [x, w1]}
  - a = gelu(h)               # the text form
  - n = multiply(a, 1e-5) : f32[8@dp, 16]
  - {out: y, op: matmul, in: [n, w2], at: {pp: 1}}
  - {out: on, op: reshape, in: [y], attrs: {shape: [batch, 4, 4]}}
outputs: {on: {shard: [dp, null, null]}}
"""
MLP_TEXT = """\
ircli 1
program mlp mesh(pp=2, dp=2, tp=2) {
  dim batch = 8
  input x : f32[batch@dp, 16] at(pp=0)
  param w1 : f32[16, 16@tp] at(pp=0)
  param w2 : f32[16, 16@tp] at(pp=1)
  h = matmul(x, w1)
  a = gelu(h)
  n = multiply(a, 1e-05) : f32[8@dp, 16]
  y = matmul(n, w2) : f32[8, 16] open at(pp=1)
  on = reshape(y, shape=[batch, 4, 4])
  output on : f32[8@dp, 4, 4]
}
"""


def plain(text, **options):
    program = parse_program(text, options=ReadOptions(**options))
    check_program(program)
    return write(program, origins=False)


def test_yaml_reads_as_the_text_says():
    assert plain(MLP) == MLP_TEXT


def test_loosely_written_text_means_the_same():
    loose = """# a comment
    program mlp mesh( pp=2,dp=2 , tp=2, ){
    \tdim batch=8

      input x  : float32[batch@dp,16] at(pp=0)  # the batch
      param w1:f32[16, 16@tp] at(pp=0)
      param "w2" : f32[16, 16@tp] at(pp=1)
      h=matmul(x,w1)
      a = gelu( h )
      n = multiply(a, .00001) : [dp, -]
      y = matmul(n, w2) : f32[8, ?] at(pp=1)
      on = reshape(y, shape = [batch, 4, 4,])
      output on = on : [dp, null, -]
    }"""
    assert plain(loose) == MLP_TEXT


def test_an_op_knows_its_own_line_and_the_one_it_came_from():
    first = parse_program(MLP, "mlp.yaml")
    assert [op.origin.location.line for op in first.ops] == [10, 11, 12, 13, 14]
    assert first.ops[0].origin.written_at is None
    for form, line in (("text", 7), ("yaml", 12)):
        origin = parse_program(write(first, form), "again").ops[0].origin
        assert (origin.location, origin.written_at) == (Location("mlp.yaml", 10), Location("again", line))


@pytest.mark.parametrize("form", ["text", "yaml"])
@pytest.mark.parametrize("options", [{"dims": {"batch": 6}}, {"shapes": {"x": (6, 16)}}])
def test_a_converted_program_can_still_be_resized(form, options):
    converted = write(parse_program(MLP), form)
    assert plain(converted, **options) == MLP_TEXT.replace("8", "6")


def test_named_sizes_do_not_leak_into_other_ops():
    ops = "a = full(shape=[n], value=0)\n b = full(shape=[2], value=0)\n c = full(shape=[m], value=0)"
    assert ops.replace("\n", "\n ") in plain(f"program p {{\n dim n = 2\n dim m = 2\n {ops}\n}}")


def test_what_a_pass_made_is_not_resized():
    text = 'program p {\n dim n = 2\n input x : f32[n]\n s = sum(x)\n y = divide(s, 2.0) | why "part of mean"\n}'
    assert "f32[n]" in plain(text, dims={"n": 2})
    with pytest.raises(InputError, match=":5: a pass made this op"):
        plain(text, dims={"n": 3})


def test_dynamic_sizes_come_from_the_flag_before_the_tensors_at_hand():
    text = "dims: {n: null}\ninputs: {x: {shape: [-1, 2]}, y: {shape: [null]}, z: {shape: [n]}}\noutputs: []"
    options = ReadOptions(shapes={"x": (3, 2)}, fallback_shapes={"x": (4, 2), "y": (5,), "z": (6,), "other": ()})
    assert [entry.value.shape for entry in parse_program(text, options=options).inputs] == [(3, 2), (5,), (6,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"bach": 2}}, "did you mean 'batch'"),
        ({"shapes": {"w": (16, 16)}}, "did you mean 'w2' or 'w1'"),
        ({"shapes": {"x": (8, 4)}}, r":5: --shape gives x the shape \[8, 4\], but the program fixes \[8, 16\]"),
        ({"shapes": {"x": (4, 16)}, "dims": {"batch": 2}}, "the program fixes"),
        ({"mesh": {"pp": 1}}, ":8: pp=1 is outside the mesh"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(InputError, match=message):
        plain(MLP, **options)


def test_the_mesh_option_resizes_and_appends():
    assert "mesh(pp=2, dp=2, tp=4, ep=3)" in plain(MLP, mesh={"ep": 3, "tp": 4})


def test_sibling_regions_may_reuse_names():
    branch = "{ops: [{out: t, op: %s, in: [x]}], yield: [t]}"
    regions = f"{{else: {branch % 'exp'}, then: {branch % 'abs'}}}"
    program = parse_program(
        "inputs: {x: {shape: []}, c: {shape: [], dtype: bool}}\n"
        f"ops:\n- {{out: t, op: if, in: [c], regions: {regions}}}\n- t.1 = add(t, t)\n- assign_out_(t, x)\noutputs: [t]"
    )
    check_program(program)
    branch, add, assign = program.ops
    assert [region.ops[0].kind.name for region in branch.regions] == ["abs", "exp"]
    assert (add.operands[0], add.results[0].name) == (branch.results[0], "t.1")
    assert (program.outputs[0].name, program.outputs[0].value) == ("t", branch.results[0])
    assert len(assign.results) == 1


@pytest.mark.parametrize(
    ("keys", "types"),
    [
        ("shard: [dp, null]", "f32[2@dp, 4], f32[2@dp, 4]"),
        ("shard: [null, null]", "f32[2, 4] whole, f32[2, 4] whole"),
        ("shard: [[dp, null], null]", "f32[2@dp, 4], f32[2, 4]"),
        ("at: {dp: 1}, shape: [2, 4]", "f32[2, 4] open at(dp=1), f32[2, 4] open at(dp=1)"),
    ],
)
def test_several_results_take_one_layout_or_one_each(keys, types):
    op = f"{{out: [a, b], op: split, in: [x], attrs: {{sections: 2}}, {keys}}}"
    text = f"mesh: {{dp: 2}}\ninputs:\n x: f32[4, 4]\nops: [{op}]\noutputs: [a]"
    assert f"a, b = split(x, sections=2) : {types}\n" in plain(text)


@pytest.mark.parametrize("text", [MLP, MLP_TEXT])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_the_form_is_told_by_content(tmp_path, text, encode):
    (tmp_path / "program.txt").write_bytes(encode(text))
    assert write(ircli.load(tmp_path / "program.txt"), origins=False) == MLP_TEXT


@pytest.mark.parametrize("form", ["text", "yaml"])
def test_rank_programs_make_a_stream_or_a_folder(tmp_path, monkeypatch, form):
    programs = [parse_program(f"program p rank({rank}) world(11) {{\n}}") for rank in range(11)]
    for program in programs:
        (tmp_path / f"rank{program.rank}.{form}").write_text(write(program, form))
    (tmp_path / "report.md").write_text("# not a program")
    stream = "".join(write(program, form) for program in programs)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stream.encode())))
    for path in (tmp_path, "-"):
        assert [program.rank for program in ircli.load_all(path)] == list(range(11))
    with pytest.raises(InputError, match="11 rank programs"):
        ircli.load(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no rank<N>"),
        ({"rank0.ir": "rank: 0\nworld: 1\nops: []", "rank0.yaml": ""}, "both files of rank 0"),
        ({"rank0.ir": "rank: 1\nworld: 2\nops: []"}, "named for rank 0, but holds rank 1"),
        ({"rank0.ir": "outputs: []"}, "holds a whole program"),
    ],
)
def test_folders_that_are_no_set_of_ranks(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        ircli.load_all(tmp_path)


def test_the_flag_wins_over_the_suffix():
    paths = ["a.yaml", "a.YML", "a.yaml.gz", "a.ir", "a.yaml.txt", None]
    assert [form_of(path, None) for path in paths] == ["yaml"] * 3 + ["text"] * 3
    assert form_of("a.yaml", "text") == "text"


def test_the_text_form_needs_neither_numpy_nor_yaml():
    script = "import sys, ircli; ircli.write(ircli.load(sys.argv[1]), 'yaml'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-P", "-c", script, HERE / "whole.ir"], capture_output=True, check=True)
    assert not {b"numpy", b"yaml", b"dataclasses"} & set(done.stdout.split())
