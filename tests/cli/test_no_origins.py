"""`--no-origins`: a golden copy that changes only when the program does, and that every command still takes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES

MODEL = """\
name: model
dims: {layers: 2}
mesh: {pp: 2, dp: 2, tp: 2}
inputs: {x: {shape: [4, 8], shard: [dp, null]}}
modules:
  layer:
    in: [x]
    params: {up: {shape: [8, 8], shard: [null, tp]}, down: {shape: [8, 8], shard: [tp, null]}}
    ops:
      - y = matmul(tanh(matmul(x, up)), down)
    yield: [y]
ops:
  - {out: h, use: layer, as: layers, in: [x], repeat: layers}
  - loss = mean(square(h))
outputs: [loss]
stages: {axis: pp, starts: [layers.1]}
train: {loss: loss, optimizer: {kind: adamw}, micro_batches: 2, recompute: [layers.0]}
"""
LOOP = """\
program p mesh(dp=2) {
  input x : f32[4@dp]
  go = less(sum(x), 9.0)
  y = while(go, x) body(a) {
    b = add(a, 1.0)
    again = less(sum(b), 9.0)
    yield again, b
  }
  output y
}
"""
GOLDEN = ("--all-ranks", "--no-origins", "-q", "-o")


@pytest.fixture
def golden(cli):
    Path("model.yaml").write_text(MODEL)
    cli("partition", "model.yaml", *GOLDEN, "golden")
    return "golden"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("source", "options"),
    [(MODEL, ("--all-ranks",)), (MODEL, ("--distinct", "--format", "yaml")), (LOOP, ("--all-ranks",))],
    ids=["text", "yaml", "loop"],
)
def test_a_moved_and_commented_source_gives_the_same_bytes(cli, source, options):
    suffix = ".yaml" if source is MODEL else ".ir"
    Path("elsewhere").mkdir()
    Path(f"model{suffix}").write_text(source)
    Path(f"elsewhere/other{suffix}").write_text("".join(f"# a comment\n\n{line}\n" for line in source.splitlines()))
    for file, folder in ((f"model{suffix}", "a"), (f"elsewhere/other{suffix}", "b")):
        for report in ("report.json", "report.diff"):
            cli("partition", file, *options, "--no-origins", "-o", folder, "--report", f"{folder}/{report}")
        cli("partition", file, *options, "-o", f"{folder}_plain")
    assert contents("a") == contents("b") and len(contents("a")) > 3
    assert all(text != contents("b_plain")[name] for name, text in contents("a_plain").items())


def test_an_export_is_not_named_after_its_file(cli):
    for name in ("first", "second"):
        shutil.copy(SAMPLES / "paddle_mlp.pir", f"{name}.pir")
        cli("partition", f"{name}.pir", *GOLDEN, name)
    assert contents("first") == contents("second")


def test_only_phases_are_left(golden):
    origins = set(re.findall(r"  \|(.*)", Path("golden/rank0.ir").read_text()))
    assert origins == {" phase backward", " phase recompute", " phase optimizer"}


def test_every_command_takes_it(cli, golden):
    cli("partition", "model.yaml", *GOLDEN, "fresh")
    cli("partition", "model.yaml", "--all-ranks", "-o", "plain")
    assert json.loads(cli("verify", "model.yaml", golden, "--json").out)["checks"]["proof"] == "passed"
    cli("diff", golden, "fresh")
    cli("diff", golden, "model.yaml", "--only", "comm")
    ours, theirs = (json.loads(cli("report", folder, "--json").out) for folder in (golden, "plain"))
    for key in ("recv_bytes", "matmul_flops", "memory", "bubble", "step_time_s", "mfu", "by_rank", "by_axes"):
        assert ours[key] == theirs[key], key
    for folder in (golden, "plain"):
        cli("run", folder, "--seed", 0, "-o", f"{folder}.npz")
    np.testing.assert_equal(dict(np.load("golden.npz")), dict(np.load("plain.npz")))


def test_a_change_of_communication_shows_alone(cli, golden):
    Path("model.yaml").write_text(MODEL.replace("dims: {layers: 2}", "dims: {layers: 3}"))
    changes = re.findall(r"(?m)^[-+]\d+ x (\w+)", cli("diff", golden, "model.yaml", "--only", "comm", exits=1).out)
    assert set(changes) == {"all_reduce"}  # and not the transfers between the stages, which are as they were


def test_it_is_replaced_unless_it_is_edited(cli, golden):
    before = contents(golden)
    cli("partition", "model.yaml", "--rank", 1, "--no-origins", "-o", golden)
    cli("partition", "model.yaml", "--rank", 1, "-o", golden)
    other = ("partition", "model.yaml", "--dim", "layers=3")
    assert "another partition" in cli(*other, "--rank", 1, "--no-origins", "-o", golden, exits=2).err
    cli(*other, *GOLDEN, golden)
    assert contents(golden) != before
    path = Path("golden/rank1.ir")
    path.write_text(path.read_text().replace("tanh", "relu"))
    assert "was edited" in cli("partition", "model.yaml", *GOLDEN, golden, exits=2).err


def test_opt_strips_rank_programs_as_partition_does(cli, golden):
    cli("partition", "model.yaml", "--all-ranks", "-o", "plain")
    assert cli("opt", "plain/rank5.ir", "--no-origins").out == Path("golden/rank5.ir").read_text()


def test_opt_keeps_the_modules_that_a_plan_may_name(cli, golden):
    cli("opt", "model.yaml", "--no-origins", "-o", "whole.ir")
    assert set(re.findall(r"  \|(.*)", Path("whole.ir").read_text())) == {" in layers.0", " in layers.1"}
    cli("partition", "whole.ir", *GOLDEN, "again")
    cli("diff", golden, "again")


@pytest.mark.parametrize("command", [("opt", "-p", "default"), ("partition", "-q")])
def test_print_after_obeys_it(cli, golden, command):
    printed = cli(*command, "model.yaml", "--rank", 0, "--no-origins", "--print-after", "all").err
    assert "# after partition" in printed and "model.yaml" not in printed and " why " not in printed
