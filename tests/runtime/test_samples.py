import numpy as np
import pytest
from spelling import whole

from ircli.runtime import random_inputs, run_program

MODEL = whole("""
    input ids : i32[4, 16]; input labels : i64[4, 16]
    param table : f32[50, 32]; param head : f32[32, 11]
    flat = reshape(ids, shape=[64]); wide = cast(flat, dtype=i64); shifted = add(wide, 2)
    h = embedding(table, shifted); logits = matmul(h, head)
    targets = reshape(labels, shape=[64]); loss = cross_entropy(logits, targets)
    output loss
""")


@pytest.mark.parametrize("seed", range(5))
def test_indices_are_valid_and_some_labels_ignored(seed):
    inputs = random_inputs(MODEL, seed)
    assert 0 <= inputs["ids"].min() < 6 and 42 <= inputs["ids"].max() < 48
    assert set(inputs["labels"].flat) <= {-100, *range(11)}
    ignored = (inputs["labels"] == -100).reshape(2, -1).sum(1)
    assert ignored[0] != ignored[1]
    assert 1 < run_program(MODEL, inputs)["loss"] < 5


def test_labels_that_are_also_indices_are_never_ignored():
    program = whole("input ids : i64[16]; param t : f32[9, 9]; h = embedding(t, ids); y = cross_entropy(h, ids)")
    assert random_inputs(program, 0)["ids"].min() >= 0


def test_optimizer_state_is_valid_and_gradients_have_both_signs():
    program = whole("""
        param w : f32[40]; input g : f32[40]; param m : f32[40] init(0); param v : f32[40] init(0)
        input lr : f32[]; param step : i64[] init(0)
        p1 = power(0.9, step); p2 = power(0.999, step)
        w1, m1, v1 = adam(w, g, m, v, lr, p1, p2)
        update w = w1
    """)
    inputs = random_inputs(program, 0)
    assert inputs["v"].min() > 0 and inputs["g"].min() < 0 < inputs["g"].max() and inputs["m"].min() < 0
    assert np.isfinite(run_program(program, inputs)["w"]).all()


def test_demands_reach_through_regions():
    program = whole("""
        input c : bool[]; input x : f32[30]; input ids : i64[30]
        y = while(c, x) body(carried) {
          root = sqrt(carried); picked = embedding(root, ids)
          yield c, picked
        }
    """)
    inputs = random_inputs(program, 2)
    assert inputs["x"].min() > 0 and 20 < inputs["ids"].max() < 30


def test_given_inputs_stay_and_the_rest_depend_on_the_seed_alone():
    given = {"ids": np.zeros((4, 16), np.int32)}
    completed = random_inputs(MODEL, 3, given)
    assert np.array_equal(completed["ids"], given["ids"])
    assert np.array_equal(completed["head"], random_inputs(MODEL, 3)["head"])
    assert not np.array_equal(completed["head"], random_inputs(MODEL, 4)["head"])
