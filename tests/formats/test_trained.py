"""The plan's `train.params`."""

import numpy as np
import pytest
from helpers import SAMPLES, checked_ranks

import ircli
from ircli.support.errors import InputError

MODEL = """\
program p {
  input x : f32[4]
  input ids : i32[4]
  param body.w : f32[4]
  param body.mean : f32[4] stop_gradient
  param embed.w : f32[4] aliases(head.w)
}
"""


@pytest.fixture
def jax_loss(tmp_path):
    """The sample, with the sum of the squares of its result in the result's place."""
    y, scalar = "tensor<16x32xf32>", "tensor<f32>"
    loss = f"""%4 = stablehlo.multiply %3, %3 : {y}
    %zero = stablehlo.constant dense<0.0> : {scalar}
    %5 = stablehlo.reduce(%4 init: %zero) applies stablehlo.add across dimensions = [0, 1] : ({y}, {scalar}) -> {scalar}
    return %5 : {scalar}"""
    text = (SAMPLES / "jax_mlp.mlir").read_text().replace(f"return %3 : {y}", loss)
    (tmp_path / "loss.mlir").write_text(text.replace(f"-> ({y} ", f"-> ({scalar} "))
    return tmp_path / "loss.mlir"


@pytest.mark.parametrize("trained", [["arg1", "arg2"], ["arg2"]])
def test_the_arguments_of_a_jax_function_take_numpys_step(jax_loss, trained):
    rng = np.random.default_rng(0)
    x, w1, w2 = (rng.normal(size=shape).astype("f4") / 4 for shape in [(16, 32), (32, 64), (64, 32)])
    hidden = np.maximum(x @ w1, 0)
    dy = 2 * hidden @ w2
    stepped = {"arg1": w1 - 0.1 * x.T @ (dy @ w2.T * (hidden > 0)), "arg2": w2 - 0.1 * hidden.T @ dy}
    train = f"train={{loss: out0, params: {trained}, optimizer: {{kind: sgd, lr: 0.1}}}}"
    program = ircli.parse(ircli.write(ircli.load(jax_loss, settings=[train])))
    for target in (program, checked_ranks(program)):
        got = ircli.run(target, {"arg0": x, "arg1": w1, "arg2": w2})
        assert got.keys() == {"out0", "optimizer.step", *trained}
        for name in trained:
            np.testing.assert_allclose(got[name], stepped[name], rtol=1e-4, atol=1e-5)


def test_without_the_key_the_error_names_it(jax_loss):
    with pytest.raises(InputError, match=r"(?s)no parameter to train.*train\.params"):
        ircli.meaning(ircli.load(jax_loss, settings=["train.loss=out0"]))


def test_frozen_parameters_get_no_gradient_and_the_others_keep_theirs():
    def gradients(*settings):
        return ircli.run(ircli.load(SAMPLES / "prog.yaml", settings=["train.loss=loss", *settings]), {}, seed=1)

    of_all, of_some = gradients(), gradients("train.params=*0")
    assert of_some.keys() == {"loss", "up0.grad", "down0.grad"}
    for name, gradient in of_some.items():
        np.testing.assert_array_equal(gradient, of_all[name])


@pytest.fixture
def load(tmp_path):
    def load(patterns, text=MODEL):
        (tmp_path / "p.ir").write_text(text)
        return ircli.load(tmp_path / "p.ir", settings=[f"train.params={patterns}"])

    return load


@pytest.mark.parametrize(
    ("patterns", "trained"),
    [("head.w", ["embed.w"]), ("[body.*]", ["body.w"]), ("*", ["x", "body.w", "embed.w"]), ("[]", [])],
)
def test_what_is_trained(load, patterns, trained):
    program = load(patterns)
    assert [entry.name for entry in program.inputs if entry.param and not entry.stop_gradient] == trained
    assert program.plan.given == ()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("body.v", "did you mean 'body.w'"), ("ids", "nothing that can be"), ("body.mean", "nothing that can be")],
)
def test_a_pattern_must_match_something_to_train(load, pattern, message):
    with pytest.raises(InputError, match=message):
        load(pattern)


@pytest.mark.parametrize(
    "line",
    [
        "g = exp(x) | phase backward",
        "g = exp(x) | phase optimizer",
        "output body.w.grad = x",
        "update body.w = x",
        "g = assign_out_(x, body.w)",
    ],
)
def test_a_finished_step_is_refused(load, line):
    with pytest.raises(InputError, match=r"--set train.params=body.w: `train.params` can take no effect"):
        load("body.w", MODEL.replace("}", f"  {line}\n}}"))


def test_the_update_of_a_buffer_finishes_no_step(load):
    assert load("body.w", MODEL.replace("}", "  update body.mean = x\n}")).inputs[2].is_trained


def test_the_inputs_of_an_export_are_never_trained_since_their_detaches_are_lost():
    export = SAMPLES.parent / "tests" / "formats" / "pytorch" / "fixtures" / "dynamic.pt2"
    assert "nothing that can be trained" in str(ircli.inspect(export, settings=["train.params=x"]).error)
