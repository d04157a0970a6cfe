"""In-place writes, gradients and optimizers, against answers worked out in numpy."""

import numpy as np
import pytest
from helpers import checked_ranks, program

import ircli
from ircli.ir.plan import Plan
from ircli.support.errors import IrcliWarning

X = np.array([1.0, -2.0, 3.0, 0.5])
W = np.array([0.5, 1.5, -1.0, 2.0])
HEAD = "input x : f64[4@a]\nparam w : f64[4]\n"


def both_ways(whole, inputs):
    """The results on one device and on the ranks."""
    return ircli.run(whole, inputs), ircli.run(checked_ranks(whole), inputs)


def gradients(body, **inputs):
    whole = program(f"plan train = {{loss: loss}}\n{HEAD}{body}\noutput loss", "a=3")
    return both_ways(whole, {"x": X, "w": W, **inputs})


def reference_step(settings, w, g, state, step):
    lr, decay = settings["lr"], settings.get("weight_decay", 0.01 if settings["kind"] == "adamw" else 0)
    if settings["kind"] == "adamw":
        w = w * (1 - lr * decay)
    else:
        g = g + decay * w
    if settings["kind"] == "sgd":
        if momentum := settings.get("momentum"):
            state["b"] = g if step == 1 else momentum * state["b"] + (1 - settings.get("dampening", 0)) * g
            g = g + momentum * state["b"] if settings.get("nesterov") else state["b"]
        return w - lr * g
    b1, b2 = settings.get("betas", (0.9, 0.999))
    state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
    state["v"] = b2 * state.get("v", 0) + (1 - b2) * g * g
    return w - lr * state["m"] / (1 - b1**step) / (np.sqrt(state["v"] / (1 - b2**step)) + settings.get("eps", 1e-8))


@pytest.mark.parametrize("clip", [None, 0.7, 1000])
@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "sgd", "lr": 0.1},
        {"kind": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "dampening": 0.3},
        {"kind": "sgd", "lr": 0.1, "momentum": 0.9, "nesterov": True},
        {"kind": "adam", "lr": 0.1, "weight_decay": 0.2, "betas": [0.8, 0.9], "eps": 0.01},
        {"kind": "adamw", "lr": 0.1},
    ],
)
def test_three_chained_steps(settings, clip):
    train = {"loss": "loss", "optimizer": settings} | ({"clip_norm": clip} if clip else {})
    whole = program(HEAD + "y = multiply(x, w)\ns = square(y)\nloss = sum(s)\noutput loss", "a=3")
    ranks = checked_ranks(whole.replace(plan=Plan.of({"train": train})))
    tensors, w, state = {"x": X, "w": W}, W, {}
    for step in (1, 2, 3):
        g = 2 * X * X * w
        w = reference_step(settings, w, g * min(1, clip / (np.linalg.norm(g) + 1e-6)) if clip else g, state, step)
        tensors |= ircli.run(ranks, tensors)
        np.testing.assert_allclose(tensors["w"], w, rtol=1e-12)
        assert tensors["optimizer.step"] == step


def test_a_write_gives_later_readers_gradient_to_the_value_and_earlier_readers_to_the_target():
    body = """param v : f64[4]
        old = multiply(x, w)
        early = square(old)
        new = multiply(x, v)
        assign_out_(new, old)
        y = multiply(old, early)
        loss = sum(y)"""
    for results in gradients(body, v=W + 1):
        np.testing.assert_allclose(results["w.grad"], X * (W + 1) * 2 * X * X * W)
        np.testing.assert_allclose(results["v.grad"], X * (X * W) ** 2)


def test_a_target_takes_over_the_stop_gradient_of_its_value():
    body = """t = multiply(x, w)
        early = sum(t)
        frozen = stop_gradient(w)
        assign_out_(frozen, t)
        late = sum(t)
        loss = add(early, late)"""
    for results in gradients(body):
        np.testing.assert_allclose(results["w.grad"], X)


def test_a_write_to_a_resharded_value_reaches_its_owner():
    whole = program(HEAD + "view = reshard(w) : f64[4@a]\nassign_out_(x, view)\ny = exp(w)\noutput y", "a=2")
    for results in both_ways(whole, {"x": X, "w": W}):
        np.testing.assert_allclose(results["y"], np.exp(X))
        np.testing.assert_array_equal(results["w"], X)


def test_writes_in_a_branch_in_a_loop():
    body = """zero = full(shape=[], value=0, dtype=i64)
        go = less(zero, 5)
        n = while(go, zero) body(i) {
          parity = remainder(i, 2)
          odd = equal(parity, 1)
          if(odd) then {
            more = add(w, x)
            assign_out_(more, w)
          } else {
          }
          j = add(i, 1)
          again = less(j, 5)
          yield again, j
        }
        y = negative(w)
        output y"""
    for results in both_ways(program(HEAD + body, "a=2"), {"x": X, "w": W}):
        np.testing.assert_allclose(results["w"], W + 2 * X)
        np.testing.assert_allclose(results["y"], -W - 2 * X)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_that_does_not_read_a_value_gives_it_zeros(sign):
    body = """m = mean(x)
        c = greater(m, 0.0)
        y = if(c) then {
          t = multiply(x, w)
          yield t
        } else {
          yield x
        }
        loss = sum(y)"""
    for results in gradients(body, x=sign * X):
        np.testing.assert_array_equal(results["w.grad"], X if sign > 0 else 0 * X)


def test_nothing_is_emitted_for_what_needs_no_gradient():
    whole = program(
        "input x : f32[2, 2]\nparam w : f32[2, 2]\nh = exp(x)\ny = matmul(h, w)\nloss = sum(y)\noutput loss"
    )
    added = [op.kind.name for op in ircli.optimize(whole, ["backward:loss=loss"]).ops if op.origin.phase == "backward"]
    assert added == ["full", "broadcast_to", "einsum"]


def test_dropout_draws_a_new_mask_each_step():
    train = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 1.0}}\n"
    whole = program(train + "param w : f32[64@a]\nd = dropout(w)\nloss = sum(d)\noutput loss", "a=3")
    ranks, zeros = checked_ranks(whole), np.zeros(64, "f4")
    first, second = (ircli.run(ranks, {"w": zeros, "optimizer.step": np.array(step)})["w"] for step in (0, 1))
    assert set(first) == set(second) == {0, -2}
    assert (first != second).any()


def test_a_parameter_that_the_loss_does_not_reach_is_named_and_kept():
    train = "plan train = {loss: loss, optimizer: {kind: adamw}}\n"
    whole = program(train + HEAD + "param spare : f64[4]\nloss = matmul(x, w)\noutput loss", "a=2")
    with pytest.warns(IrcliWarning, match=r"p\.ir:6: the loss 'loss' does not depend on spare"):
        np.testing.assert_array_equal(ircli.run(whole, {"x": X, "w": W, "spare": W})["spare"], W)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("loss = multiply(x, w)", r"the loss 'loss' must be one float, but is a f64\[4\]"),
        ("loss = sum(x)", "does not depend on w"),
        (
            "s = stack_new() : stack<f64[4]>\nt = stack_push(s, w)\nu, v = stack_pop(t)\nloss = sum(v)",
            "stack_pop has no",
        ),
    ],
)
def test_what_cannot_be_differentiated_is_named(body, message):
    with pytest.raises(ircli.InputError, match=message):
        gradients(body)


def test_inputs_tied_by_an_alias_are_trained_as_one():
    train = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 1.0}}\n"
    body = "param w : f64[4] aliases(other)\nparam v : f64[4@a] name(other)\nloss = matmul(w, v)\noutput loss"
    for results in both_ways(program(train + body, "a=2"), {"w": W}):
        np.testing.assert_allclose([results["w"], results["other"]], [-W, -W])


def test_a_write_to_one_copy_of_an_input_reaches_the_others():
    body = "param again : f64[4@a] name(w)\nassign_out_(x, w)\ny = negative(again)\noutput y"
    for results in both_ways(program(HEAD + body, "a=2"), {"x": X, "w": W}):
        np.testing.assert_array_equal(results["y"], -X)
