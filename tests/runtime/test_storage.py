"""save_combine and load_combine, and checkpoints."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES, program
from safetensors.numpy import load_file, save_file
from spelling import alike

import ircli
from ircli.cli import run_command
from ircli.runtime import random_inputs
from ircli.runtime.checkpoints.store import load_checkpoint
from ircli.support.errors import CheckFailed, InputError

X, W = np.arange(10, dtype=np.float32), np.linspace(-1, 1, 10, dtype=np.float32)
STEP = """input x : f32[10@tp]
w = load_combine(path="in/w.safetensors", names=["w"]) : f32[10]
y = multiply(x, w)
s = sum(y)
save_combine(y, s, path="out/step.safetensors", names=["y", "total"])"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files" / "in").mkdir(parents=True)
    save_file({"w": W}, tmp_path / "files" / "in" / "w.safetensors")
    return tmp_path / "files"


@pytest.mark.parametrize("form", ["text", "yaml"])
@pytest.mark.parametrize("split", [False, True])
def test_a_program_loads_and_saves_global_tensors(folder, split, form):
    whole = ircli.optimize(program(STEP, "tp=3"), ["cse", "dce"])
    programs = [ircli.parse(ircli.write(each, form)) for each in (ircli.partition(whole) if split else [whole])]
    assert ircli.run(programs, {"x": X}, files=folder) == {}
    saved = load_file(folder / "out" / "step.safetensors")
    np.testing.assert_array_equal(saved["y"], X * W)
    assert saved["total"] == pytest.approx((X * W).sum())


def test_verify_compares_what_is_saved_and_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, wrong = program(STEP, "tp=3"), program(STEP.replace("multiply", "add"), "tp=3")
    assert ircli.verify_ranks(ircli.partition(whole), whole).exit_code == 0
    assert ircli.verify_ranks(ircli.partition(wrong), whole).exit_code == 1
    assert not list(tmp_path.iterdir())


def test_a_save_survives_training(folder):
    body = STEP + "\nparam p : f32[10]\nz = multiply(y, p)\nloss = sum(z)\noutput loss"
    whole = program(body + '\nplan train = {loss: "loss", optimizer: {kind: "sgd", lr: 1.0}}', "tp=2")
    results = ircli.run(ircli.partition(whole), {"x": X, "p": X}, files=folder)
    np.testing.assert_allclose(results["p"], X - load_file(folder / "out" / "step.safetensors")["y"])


def test_loads_saves_and_writes_keep_their_order(folder):
    body = """param p : f32[10]
    a = load_combine(path="in/w.safetensors", names=["w"]) : f32[10]
    save_combine(p, path="./in/w.safetensors", names=["w"])
    written = assign_out_(a, p)
    b = load_combine(path="in/w.safetensors", names=["w"]) : f32[10]
    output b"""
    results = ircli.run(ircli.optimize(program(body), ["cse", "dce"]), {"p": X}, files=folder)
    np.testing.assert_array_equal([results["p"], results["b"], load_file(folder / "in/w.safetensors")["w"]], [W, X, X])


def test_ranks_save_files_of_their_own_or_agree(folder):
    body = 'x = full(shape=[], value={}); save_combine(x, path="{}", names=["x"])'
    ircli.run(alike(2, lambda rank: body.format(rank, f"r{rank}")), {}, files=folder)
    assert [load_file(folder / f"r{rank}")["x"] for rank in range(2)] == [0, 1]
    with pytest.raises(CheckFailed, match="replicas"):
        ircli.run(alike(2, lambda rank: body.format(rank, "both")), {}, files=folder)
    assert not (folder / "both").exists()


@pytest.mark.parametrize("path", ["../x", "a/../../x", "{outside}/x", "link/x", "last", ""])
@pytest.mark.parametrize(
    "line",
    [
        'save_combine(x, path="{}", names=["x"])',
        'y = load_combine(path="{}", names=["x"]) : f32[10]',
        'output "file:{}:x" = x',
    ],
)
def test_a_path_never_leaves_the_folder(folder, path, line):
    outside = folder.parent
    save_file({"x": W}, outside / "x")
    (folder / "link").symlink_to(outside)
    (folder / "last").symlink_to(outside / "x")
    with pytest.raises(InputError, match=r"p.ir:4: .*the path"):
        ircli.run(program("input x : f32[10]\n" + line.format(path.format(outside=outside))), {"x": X}, files=folder)
    np.testing.assert_array_equal(load_file(outside / "x")["x"], W)


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (STEP.replace('["w"]', '["ww"]'), "no tensor 'ww'"),
        (STEP.replace('"y", "total"', '"y"'), "for each of its 1 names"),
        (STEP + '\nz = load_combine(path="out/step.safetensors", names=["y"]) : f32[3]', r"no f32\[3\] named 'y'"),
        ('input c : bool[]\nif(c) then {\nsave_combine(c, path="c", names=["c"])\n} else {\n}', "inside a region"),
    ],
)
def test_bad_uses(folder, body, told):
    with pytest.raises(InputError, match=told):
        ircli.run(program(body, "tp=1"), {"x": X}, files=folder)


def test_files_need_a_folder():
    with pytest.raises(InputError, match="--files DIR"):
        ircli.run(program(STEP, "tp=1"), {"x": X})


MLP = """program mlp mesh(dp=2, tp=2) {
  input x : f32[8@dp, 16]
  param up : f32[16, 32@tp]
  param down : f32[32@tp, 4]
  param frozen : f32[4] stop_gradient
  h = matmul(x, up)
  a = gelu(h)
  y = matmul(a, down)
  z = multiply(y, frozen)
  s = square(z)
  loss = mean(s)
  output loss
}"""


def test_a_step_saved_on_one_mesh_resumes_on_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mlp.ir").write_text(MLP)
    whole = ircli.load("mlp.ir", plan=SAMPLES / "train.yaml")
    inputs = random_inputs(whole)
    np.savez("first.npz", **inputs)
    np.savez("batch.npz", x=inputs["x"])
    for mesh, options in (("dp=2,tp=2", "first.npz --save ck"), ("dp=1,tp=3", "batch.npz --resume ck --save ck")):
        plan = ["--plan", str(SAMPLES / "train.yaml")]
        assert run_command(["partition", "mlp.ir", *plan, "--mesh", mesh, "--all-ranks", "-o", mesh, "-q"]) == 0
        assert run_command(f"run {mesh} --inputs {options} -o out.npz -q".split()) == 0
    expected = ircli.run(whole, inputs | ircli.run(whole, inputs))
    with np.load("out.npz") as got:
        for name, x in expected.items():
            np.testing.assert_allclose(got[name], x, rtol=1e-4, atol=1e-6, err_msg=name)
        assert got["optimizer.step"] == 2
        index = json.loads(Path("ck/checkpoint.json").read_text())
        shards = next(entry["pieces"] for entry in index["tensors"] if entry["names"] == ["up"])
        assert [shard["box"][1] for shard in shards] == [[0, 11], [11, 22], [22, 32]]
        np.testing.assert_array_equal(load_file(f"ck/{shards[2]['file']}")[shards[2]["key"]], got["up"][:, 22:])
    assert len(os.listdir("ck")) == 4


COUNTER = "param a : f32[4@tp]\nb = add(a, 1)\nupdate a = b"
KILLED = """
import os, signal, sys
import ircli
renames, replace = int(sys.argv[1]), os.replace
def dying(*arguments):
    global renames
    if (renames := renames - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(*arguments)
os.replace = dying
ircli.run(ircli.partition(ircli.load("p.ir")), {}, resume="ck", save="ck")
"""


@pytest.fixture
def saved(tmp_path):
    ircli.run(ircli.partition(program(COUNTER, "tp=2")), {"a": np.arange(4)}, save=tmp_path / "ck")
    return tmp_path / "ck"


def test_a_save_killed_halfway_leaves_the_previous_checkpoint(saved):
    (saved.parent / "p.ir").write_text(ircli.write(program(COUNTER, "tp=2"), "text"))
    for renames, code, first in ((1, -signal.SIGKILL, 1), (2, -signal.SIGKILL, 1), (3, 0, 2)):
        assert subprocess.run([sys.executable, "-c", KILLED, str(renames)], cwd=saved.parent).returncode == code
        np.testing.assert_array_equal(load_checkpoint(saved)["a"], np.arange(4) + first)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ('"ircli": 1', '"ircli": 2', "format version 2"),
        ('"file": "', '"file": "../', "no file of shards"),
        ("[[2, 4]]", "[[0, 2]]", "leave a hole"),
        ("[[2, 4]]", "[[2, 5]]", "does not fit"),
        ('"shape"', '"form"', "'shape' is missing"),
        ("}]}", "", "damaged"),
    ],
)
def test_a_damaged_index_is_refused(saved, old, new, told):
    index = saved / "checkpoint.json"
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(InputError, match=told):
        load_checkpoint(saved)


def test_a_changed_shard_is_refused(saved):
    file = next(saved.glob("rank1*"))
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(InputError, match="not as it was written"):
        load_checkpoint(saved)


def test_a_checkpoint_of_the_first_format_opens():
    stored = load_checkpoint(Path(__file__).parent / "checkpoint_v1")
    assert {name: x.tolist() for name, x in stored.items()} == {"a": [1, 2, 3, 4]}
