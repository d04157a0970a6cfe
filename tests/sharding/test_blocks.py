"""Windows over a sharded image exchange halos, and the largest of a sharded dimension are chosen from candidates."""

import random
from pathlib import Path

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


def random_windows(rng):
    """Uneven shards, lopsided padding, and windows that reach past a neighbour or span most of the image."""
    count, size, stride, dilation = (rng.choice(each) for each in ([2, 3, 4], [1, 2, 3, 4, 12], [1, 2, 3], [1, 1, 2]))
    length = (size - 1) * dilation + rng.randint(count, 20)
    padding, groups = [[rng.randint(0, size // 2) for _ in range(2)]], rng.choice([1, 2])
    attrs = f"stride={stride}, dilation={dilation}, padding={padding}"
    op = rng.choice(
        [
            f"conv(x, w, {attrs}, groups=2)" if groups == 2 else f"conv(x, v, {attrs})",
            f"conv_transpose(x, v, {attrs}, extra={rng.randrange(stride)})",
            f"unfold_padded(x, size={size}, {attrs}, value=2)",
        ]
    )
    step = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.1}}; " * rng.randrange(2)
    inputs = f"param x : f32[1, 2, {length}@x]; input w : f32[2, 1, {size}] whole; input v : f32[2, 2, {size}] whole"
    return f"{step}{inputs}; y = {op}; s = square(y); loss = sum(s); output loss", f"x={count}"


@pytest.mark.parametrize("seed", range(30))
def test_random_windows_are_right_and_proved(seed):
    check(*random_windows(random.Random(seed)))


@pytest.mark.parametrize(("groups", "channels"), [(1, 2), (2, 1)])
def test_a_window_as_large_as_the_image_is_cut_with_it(groups, channels):
    """So JAX writes the gradient of a weight."""
    body = f"input x : f32[3, 2, 64@x]; input g : f32[2, {channels}, 32@x]"
    received, _ = check(f"{body}; y = conv(x, g, padding=[[1, 0]], dilation=2, groups={groups}); output y")
    assert received <= (3 * 2 + 1.5 * 3 * 2 * 3) * 4  # one column, and the sum of the result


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


@pytest.mark.parametrize(
    ("name", "received"),
    [  # rows of halos; then the all-reduces of the weight's gradient and of the loss
        ("max_pool_gradient", 2 * 128 + 24 + 6),
        ("sum_pool_gradient", 4 * 128 + 24 + 6),
        ("strided_conv_gradient", 3 * 128 + 864 + 6),
        ("shift_by_assignment", 64),
    ],
)
def test_what_jax_writes_moves_only_halos(name, received):
    whole = ircli.load(Path(__file__).parent / "fixtures" / f"{name}.mlir")
    ranks = checked_ranks(whole)
    assert ircli.report_cost(ranks).recv_bytes == received
    assert ircli.verify_ranks(ranks, whole, checks=["proof"]).checks["proof"] == "passed"
