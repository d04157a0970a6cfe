"""A key of the plan that can take no effect is refused, at its place. One that is merely resized to nothing is not."""

import numpy as np
import pytest
from helpers import SAMPLES, checked_ranks, program

import ircli
from ircli.pipeline import read_pipeline
from ircli.support.errors import InputError

MODEL = """input x : f32[4@dp, 4]
param w : f32[4, 4]
param v : f32[4, 4]
h = matmul(x, w) | in first
a = tanh(h) | in first
y = matmul(a, v) | in second
loss = sum(y)
output loss
"""
STEP = "loss: loss, optimizer: {kind: adam}"
FULL = (
    f"plan train = {{{STEP}, clip_norm: 1, zero: {{stage: 2, axis: dp}}, micro_batches: 2, schedule: gpipe, "
    'recompute: [first], precision: bf16}\nplan stages = {axis: pp}\nplan activations = {"first:out": [dp, null]}'
)


@pytest.mark.parametrize(
    ("train", "says"),
    [
        ("loss: loss, clip_norm: 1", "`train.clip_norm` can take no effect"),
        ("loss: loss, schedule: gpipe", "`train.schedule` can take no effect"),
        ("loss: loss, optimizer: {kind: sgd, dampening: 0.1}", "dampening` can take no effect"),
        ("loss: loss, optimizer: {kind: sgd, eps: 0.1}", "sgd has no eps"),
        ("optimizer: {kind: sgd}", "no gradients to apply"),
        ("recompute: [first]", "`train.recompute` can take no effect"),
        ("zero: {stage: 3, axis: dp}", "`train.zero` can take no effect"),
    ],
)
def test_a_key_that_lacks_another(train, says):
    with pytest.raises(InputError, match=rf"p\.ir:11: .*{says}"):
        ircli.partition(program(MODEL + f"plan train = {{{train}}}", "dp=2"))


@pytest.mark.parametrize("setting", ["train.zero={stage: 1, axis: dp}", "train.precision=bf16", "train.params=w"])
def test_a_key_for_a_finished_step(tmp_path, setting):
    step = ircli.meaning(program(MODEL + f"plan train = {{{STEP}}}", "dp=2"))
    (tmp_path / "step.ir").write_text(ircli.write(step))
    with pytest.raises(InputError, match=rf"^--set .*`{setting.partition('=')[0]}` can take no effect"):
        ircli.partition(ircli.load(tmp_path / "step.ir", settings=[setting]))


def test_precision_without_weights_and_stages_without_ops_to_place():
    with pytest.raises(InputError, match=r"(?s)`train.precision` can take no effect.*train\.params"):
        ircli.meaning(ircli.load(SAMPLES / "jax_mlp.mlir", settings=["train.precision=bf16"]))
    ops = "param w : f32[4]\na = exp(w) : f32[4] at(pp=1)\nb = exp(a) : f32[4] at(pp=1)\noutput b\n"
    with pytest.raises(InputError, match="`stages` can take no effect"):
        ircli.partition(program(ops + "plan stages = {axis: pp}", "pp=2"))


@pytest.mark.parametrize("name", ["place", "precision", "recompute", "zero", "optimizer", "schedule"])
def test_a_pipeline_that_leaves_a_key_undone(name):
    passes = [step for step in read_pipeline("default")[1] if step.name != name]
    whole = program(
        MODEL + FULL.replace("micro_batches: 2", f"micro_batches: {1 + (name == 'schedule')}"), "pp=2, dp=2"
    )
    with pytest.raises(InputError, match=rf"(?s)can take no effect.*`{name}`"):
        ircli.partition(whole, passes=passes)


def test_what_any_pass_leaves_can_be_read_and_finished():
    whole = program(MODEL + FULL, "pp=2, dp=2")
    passes, expected = read_pipeline("default")[1], ircli.partition(whole)
    for done in range([step.name for step in passes].index("schedule") + 1):
        stored = ircli.parse(ircli.write(ircli.optimize(whole, passes[:done])))
        assert ircli.diff(ircli.partition(stored, passes=passes[done:]), expected).equal
        assert ircli.partition(stored)


def test_a_full_plan_runs_on_one_device_and_resizes_to_one_rank():
    plan = FULL.replace("{axis: pp}", "{axis: pp, chunks: 2, starts: [first, second, second]}")
    checked_ranks(program(MODEL + plan, "pp=1, dp=1"))
    assert "w" in ircli.run(program(MODEL + FULL, "pp=2, dp=2"), {}, seed=0)


def test_buckets_need_collectives_to_join():
    with pytest.raises(InputError, match="run `propagate` first"):
        ircli.partition(program(MODEL, "dp=2"), passes=["bucket-collectives:max_bytes=8", "default"])


def test_the_plans_learning_rate_reaches_one_that_the_program_declares():
    body = "param w : f32[] init(1.0)\ninput optimizer.lr : f32[] %s\nloss = square(w)\noutput loss\n"
    body += "plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.25}}"
    np.testing.assert_equal(ircli.run(program(body % ""), {})["w"], 0.5)
    with pytest.raises(InputError, match=r"`train\.optimizer\.lr` can take no effect"):
        ircli.meaning(program(body % "init(0.1)"))
