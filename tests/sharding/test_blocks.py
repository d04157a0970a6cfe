"""Windows over a sharded image exchange halos, and the largest of a sharded dimension are chosen from candidates."""

import numpy as np
import pytest
from helpers import checked_ranks, collectives, program

import ircli

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")
ROW = 3 * 5 * 4  # bytes, of the image below


def check(body, mesh="x=4"):
    """The bytes that the busiest rank receives, and its collectives. The ranks are simulated, and proved."""
    whole = program(body.replace("; ", "\n"), mesh)
    ranks = checked_ranks(whole)
    assert ircli.verify_ranks(ranks, whole, checks=["proof"]).checks["proof"] == "passed"
    return ircli.report_cost(ranks).to_json()["recv_bytes"], collectives(ranks[1])


WINDOWS = [
    ("conv(x, w, padding=1)", 2, 2),
    ("conv(x, w, padding=1, stride=2)", 1, 1),
    ("conv(x, w, padding=2, dilation=2)", 4, 4),
    ("conv(x, w)", 2, 2),
    ("conv_transpose(x, w, padding=1, stride=2, extra=1)", 2, 2),
    ("max_pool(x, size=3, stride=2, padding=1)", 1, 1),
    ("max_pool(x, size=2)", 0, 0),
    ("avg_pool(x, size=3, stride=1, padding=1, count_padding=false)", 2, 2),
]


@pytest.mark.parametrize(("op", "forward", "backward"), WINDOWS)
def test_only_halos_travel(op, forward, backward):
    head = f"input w : f32[3, 3, 3, 3] whole; param x : f32[1, 3, 32@x, 5]; y = {op}"
    assert check(f"{head}; output y")[0] == forward * ROW
    step = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.1}}"
    received, _ = check(f"{step}; {head}; s = square(y); loss = sum(s); output loss")
    assert received == (forward + backward) * ROW + 6  # and the loss


def test_both_dimensions_of_an_image_may_be_sharded():
    body = "param w : f32[3, 3, 3, 3] whole; input x : f32[2@c, 3, 16@a, 16@b]; y = conv(x, w, padding=1); output y"
    assert check(body, "a=2, b=2, c=2") == ((8 + 10) * 3 * 4, {"exchange": 2})


@pytest.mark.parametrize("dtype", ["f32", "bool"])
@pytest.mark.parametrize("op", ["argmax(x, axis=1)", "argmin(x, axis=1, keepdims=true)"])
def test_a_position_is_chosen_among_the_best_of_each_rank(op, dtype):
    assert check(f"input x : {dtype}[1, 64@x]; y = {op}; output y")[0] <= 3 * (4 + 4)


@pytest.mark.parametrize("largest", ["true", "false"])
def test_top_k_moves_k_candidates_of_each_rank(largest):
    assert (
        check(f"input x : f32[1, 256@x]; v, i = top_k(x, k=3, largest={largest}); output v; output i")[0] <= 3 * 3 * 8
    )


@pytest.mark.parametrize(
    "op", ["top_k(x, k=3)", "top_k(x, k=3, largest=false)", "argmax(x, axis=1)", "argmin(x, axis=1)"]
)
def test_ties_and_nan_fall_as_on_one_device(op):
    results = "v, i" if "top_k" in op else "i"
    whole = program(f"input x : f32[7, 64@x]\n{results} = {op}\noutput i", "x=4")
    x = np.random.default_rng(0).integers(-2, 3, (7, 64)).astype("float32")
    x[0, [20, 50]], x[1], x[2] = np.nan, np.nan, -np.inf
    assert (ircli.run(ircli.partition(whole), {"x": x})["i"] == ircli.run(whole, {"x": x})["i"]).all()


def test_aligned_strided_slices_and_their_gradients_move_nothing():
    body = """plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.1}}; param x : f32[3, 48@x]
        gate = slice(x, axis=1, step=2); up = slice(x, axis=1, start=1, step=2)
        y = multiply(gate, up); loss = sum(y); output loss"""
    assert check(body) == (6, {"all_reduce x": 1})
