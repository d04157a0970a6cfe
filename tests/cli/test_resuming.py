"""A run uses what it is given or says why not, and a checkpoint loses nothing."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from ircli.runtime import execution
from ircli.runtime.checkpoints.store import load_checkpoint

# The gradient of w is 1, so SGD moves it by the learning rate.
STEP = """program p mesh(dp=2) {
input x : f32[2@dp] init(1.0)
param w : f32[2@dp]
y = multiply(x, w)
loss = sum(y)
output loss
plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.25}}
}"""
ADAM = "--set train.optimizer.kind=adam"


@pytest.fixture
def do(cli):
    Path("p.ir").write_text(STEP)
    np.savez("w.npz", w=np.zeros(2))
    return lambda line, exits=0: cli(*line.split(), exits=exits)


def given(**tensors):
    np.savez("given.npz", **{name.replace("__", "."): x for name, x in tensors.items()})
    return "--inputs given.npz"


def weight(do, line):
    do(f"run {line} -o out.npz")
    with np.load("out.npz") as out:
        return pytest.approx(out["w"][0], rel=1e-5)


def refused(do, line, cause):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    assert cause in do(line, exits=2).err
    assert contents() == before


def variant(name, old, new):
    Path(name).write_text(STEP.replace(old, new))
    return name


def test_a_supplied_or_stated_rate_wins_over_the_checkpoints(do):
    do(f"run p.ir --inputs w.npz {given(optimizer__lr=1)} --save ck")
    do("partition p.ir --set train.optimizer.lr=4 --all-ranks -o ranks")
    assert weight(do, f"p.ir --resume ck --inputs w.npz {given(optimizer__lr=2)}") == -3
    assert weight(do, "p.ir --resume ck") == -1.25
    assert weight(do, "p.ir --resume ck --set train.optimizer.lr=1e-3") == -1.001
    assert weight(do, "ranks --resume ck") == -5
    assert weight(do, f"{variant('unstated.ir', ', lr: 0.25', '')} --resume ck") == -2
    do("partition unstated.ir --all-ranks -o ranks")
    refused(do, "run ranks --resume ck", "may be a default")


def test_a_rate_of_any_name_wins(do):
    Path("own.ir").write_text("program p {\nparam w : f32[2]\nparam eta : f32[]\nn = sgd(w, w, eta)\nupdate w = n\n}")
    do(f"run own.ir {given(w=[8, 8], eta=0.5)} --save ck")
    assert (weight(do, "own.ir --resume ck"), weight(do, f"own.ir --resume ck {given(eta=0.25)}")) == (2, 3)


@pytest.mark.parametrize(
    "name",
    ["optimizer_lr", "Optimizer.LR", "optimiser.lr", "optimzier.lr", "lr", "learning_rate", "step", "X", "batch.x"],
)
def test_a_near_miss_is_refused(do, name):
    do("run p.ir --inputs w.npz --save ck")
    for line in ("run p.ir --inputs w.npz", "verify p.ir --checks numeric", "run p.ir --resume ck"):
        if (name, line) != ("step", "run p.ir --resume ck"):  # the checkpoint's goes first anyway
            refused(do, f"{line} {given(**{name: 1})}", f"{name!r} is given")


def test_unrelated_tensors_are_no_near_misses(do):
    extra = given(y=1, v=1, w2=1, x1=1, loss=1, notes=1, optimizer__beta=1, w__exp_avg=1)
    assert weight(do, f"p.ir --inputs w.npz {extra}") == -0.25


def test_half_an_optimizers_state_is_refused(do):
    do("run p.ir --inputs w.npz --save ck")
    do(f"partition p.ir {ADAM} --all-ranks -o ranks")
    for line in (f"run p.ir {ADAM}", "run ranks", "run p.ir --set train.optimizer.momentum=0.9"):
        refused(do, f"{line} --resume ck", "part of the optimizer's state")
    for state in ({"optimizer__step": 9}, {"w__exp_avg": [1, 1], "w__exp_avg_sq": [1, 1]}):
        for line in (f"run p.ir {ADAM}", f"verify p.ir {ADAM} --checks numeric"):
            refused(do, f"{line} --inputs w.npz {given(**state)}", "part of the optimizer's state")
    do("run p.ir --set train=null --resume ck --save weights")
    assert weight(do, f"ranks --resume weights {given(optimizer__step=0)}") == -0.5


def test_a_checkpoint_of_another_model_is_refused(do):
    larger = variant("larger.ir", "y = ", "param b : f32[2] stop_gradient\ny = ")
    do("run p.ir --inputs w.npz --save small")
    do(f"run {larger} --resume small {given(b=[1, 1])} --save large")
    for more in ("--seed 0", "--inputs w.npz --inputs given.npz"):
        refused(do, f"run {larger} --resume small {more}", "does not hold b")
    refused(do, "run p.ir --resume large", "does not read its b")
    assert weight(do, "p.ir --inputs large") == -0.75


def test_a_save_drops_nothing(do):
    do(f"run p.ir {ADAM} --inputs w.npz --save ck")
    for line in ("p.ir --set train=null --resume ck", "p.ir --resume ck", "p.ir --inputs w.npz"):
        refused(do, f"run {line} --save ck", "w.exp_avg")
    for old, new in (("f32", "bf16"), ("[2", "[4")):
        refused(do, f"run {variant('other.ir', old, new)} {ADAM} --seed 0 --save ck", "would drop w")


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_run_that_fails_changes_nothing(do, backend):
    if not find_spec(backend):
        pytest.skip("needs torch")
    saves = variant("saves.ir", "output loss", 'save_combine(y, path="y", names=["y"])\noutput loss')
    do(f"partition {saves} --all-ranks -o ranks")
    do("run ranks --inputs w.npz --save ck --files files -o out.npz")
    os.makedirs("blocked/y")
    line = f"run ranks --backend {backend} --resume ck"
    refused(do, f"{line} --save ck --files blocked -o out.npz", "it is a folder")
    refused(do, f"{line} --save ck --files files -o blocked", "it is a folder")
    refused(do, f"{line} --save ck --files files -o ck/checkpoint.json", "one name")
    refused(do, f"{line} --save new --files files -o ck/checkpoint.json", "overwritten")


def test_a_kill_at_any_moment_leaves_a_whole_private_checkpoint(do, monkeypatch):
    do("run p.ir --inputs w.npz --save ck")
    do("partition p.ir --all-ranks -o ranks")
    for path in Path("ck").iterdir():
        path.chmod(0o600)
    moments = []

    def watched(call):
        return lambda *a, **k: (moments.append(shutil.copytree("ck", f"at{len(moments)}")), call(*a, **k))[1]

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "link", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        do("run ranks --resume ck --save ck")
    assert {tuple(load_checkpoint(folder)["w"]) for folder in moments} == {(-0.25, -0.25), (-0.5, -0.5)}
    do("run ranks --resume ck --save next")
    for folder in (*moments, "next"):
        assert {path.stat().st_mode & 0o777 for path in Path(folder).iterdir()} == {0o600}
        do(f"run p.ir --resume {folder} --save {folder}")
        assert len(os.listdir(folder)) == 2


def test_a_step_that_another_run_saved_meanwhile_is_not_lost(do, monkeypatch):
    do("run p.ir --inputs w.npz --save ck")
    do(f"run p.ir --resume ck {given(optimizer__lr=1)} --save other")
    resumed = execution.resume_inputs

    def overtaken(*arguments):
        tensors = resumed(*arguments)
        shutil.copytree("other", "ck", dirs_exist_ok=True)
        return tensors

    monkeypatch.setattr(execution, "resume_inputs", overtaken)
    assert "another run has saved" in do("run p.ir --resume ck --save ck", exits=2).err
    assert load_checkpoint("ck")["w"][0] == -1.25


@pytest.mark.parametrize(
    "line",
    [
        "ranks --seed 0 --timeout 5",
        "p.ir --seed 0 --no-fallback",
        "p.ir --seed 0 --files .",
        "ranks --seed 0 --whole p.ir",
        "constant.ir --save ck",
        "constant.ir --seed 1",
        "masked.ir --inputs w.npz --seed 1",
    ],
)
def test_an_option_without_effect_is_refused(do, line):
    do("partition p.ir --all-ranks -o ranks")
    variant("masked.ir", "multiply(x, w)", "dropout(w)")
    Path("constant.ir").write_text("program p {\ninput x : f32[] init(1.0)\noutput x\n}")
    refused(do, f"run {line}", [word for word in line.split() if word.startswith("--")][-1])
