"""Steps that do not train: the KV cache, `serve.precision`, and micro-batches that yield rows."""

import numpy as np
import pytest
from helpers import checked_ranks, collectives, program

import ircli
from ircli.runtime import random_inputs

ROLES = "plan parallel = {data: dp, tensor: tp}\n"
STAGES = "plan stages = {axis: pp, starts: [layers.1]}\n"
WRITES = {
    "update_slice": "update_slice({old}, {new}, position, axis=2, clamp=true)",
    "where": "where(equal(reshape(arange(size=64), shape=[64, 1]), position), {new}, {old})",
    "concat": "concat({old}, {new}, axis=2)",
}


def decoder(batch=8, write="update_slice", kept="param {} stop_gradient", yields="update {0} = {0}.new"):
    """Two layers of attention with 2 heads, each on a cache of 64 positions."""
    lines, ends = [f"input h0 : f32[{batch}, 1, 8]", "input position : i64[]"], ["output y = h2"]
    for i in range(2):
        lines += [f"param w{name}{i} : f32[8, 8]" for name in "qkvo"]
        lines += [kept.format(f"{name}{i}.cache : f32[{batch}, 2, 64, 4]") for name in "kv"]
        ends += [yields.format(f"{name}{i}.cache") for name in "kv"]
    for i in range(2):
        ops = [
            f"{x}{i} = transpose(reshape(matmul(h{i}, w{x}{i}), shape=[{batch}, 1, 2, 4]), axes=[0, 2, 1, 3])"
            for x in "qkv"
        ]
        ops += [f"{x}{i}.cache.new = " + WRITES[write].format(old=f"{x}{i}.cache", new=f"{x}{i}") for x in "kv"]
        ops += [f"a{i} = transpose(attention(q{i}, k{i}.cache.new, v{i}.cache.new), axes=[0, 2, 1, 3])"]
        ops += [f"h{i + 1} = add(h{i}, matmul(reshape(a{i}, shape=[{batch}, 1, 8]), wo{i}))"]
        lines += [f"{op} | in layers.{i}" for op in ops]
    return "\n".join([*lines, *ends, ""])


CACHE_BYTES, WEIGHT_BYTES = 4 * (8 * 2 * 64 * 4) * 4, 8 * (8 * 8) * 4
AS_IN_JAX = {"kept": "input {}", "yields": "output {0}.out = {0}.new"}


def proved_ranks(body, mesh):
    whole = program(body, mesh)
    ranks = [ircli.parse(ircli.write(rank)) for rank in checked_ranks(whole)]
    assert ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"]).checks["proof"] == "passed"
    return ranks


@pytest.mark.parametrize("kept", ["param {}", "param {} stop_gradient", "input {}"])
@pytest.mark.parametrize("count", [1, 4])
def test_the_cache_is_sharded_by_rows_heads_and_layers_and_never_copied(kept, count):
    plan = ROLES + STAGES + f"plan train = {{micro_batches: {count}}}\n"
    ranks = proved_ranks(plan + decoder(kept=kept), "pp=2, dp=2, tp=2")
    memory = ircli.report_cost(ranks).memory
    assert (memory["kv_cache"], memory["params"]) == (CACHE_BYTES // 8, WEIGHT_BYTES // 4)
    assert memory["activations"] < CACHE_BYTES // 32


@pytest.mark.parametrize(("write", "positions"), [("update_slice", 128), ("where", 128), ("concat", 129)])
def test_a_cache_that_is_yielded_anew_counts_twice(write, positions):
    memory = ircli.report_cost(program(decoder(write=write, **AS_IN_JAX))).memory
    assert memory["kv_cache"] == CACHE_BYTES // 64 * positions


@pytest.mark.parametrize(
    "body",
    [
        "new = update_slice(state, h, start=0)\ny = exp(new)\nupdate state = new",
        "new = add(state, sum(h))\ny = matmul(new, w)\nupdate state = new",
        "new = where(greater(state, sum(h)), state, add(state, sum(h)))\ny = matmul(new, w)\nupdate state = new",
        "y = matmul(update_slice(state, h, start=0), w)",
        "new = update_slice(state, h, start=0)\ny = sum(matmul(new, w))\nupdate state = new\nplan train = {loss: y}",
    ],
    ids=["no product", "no position", "chosen by value", "not yielded", "trains"],
)
def test_other_state_is_no_cache(body):
    heading = "input x : f32[2, 4]\nparam w : f32[4, 4]\nparam state : f32[8, 4] stop_gradient\nh = matmul(x, w)\n"
    memory = ircli.report_cost(program(f"{heading}{body}\noutput y")).memory
    assert list(memory) == ["params", "gradients", "optimizer", "activations"]


def test_micro_batches_copy_a_cache_that_is_read_again():
    body = "plan train = {micro_batches: 2}\n" + decoder()
    plain, again = (ircli.report_cost(program(body + end)) for end in ("", "output old = k0.cache"))
    assert again.memory["kv_cache"] > plain.memory["kv_cache"] == CACHE_BYTES


@pytest.mark.parametrize(("batch", "ranks", "count"), [(5, 2, 2), (10, 3, 3), (7, 1, 3)])
@pytest.mark.parametrize("form", [{}, AS_IN_JAX], ids=["update", "output"])
def test_uneven_rows_are_joined_in_order(batch, ranks, count, form):
    plan = f"plan parallel = {{data: dp}}\nplan train = {{micro_batches: {count}}}\n"
    assert not collectives(proved_ranks(plan + decoder(batch, **form), f"dp={ranks}")[0])


MLP = "input x : f32[%s, 8]\nparam u : f32[8, 6]\nparam v : f32[6, 4]\nh = matmul(x, u) %s\ny = matmul(tanh(h), v)\n"


@pytest.mark.parametrize(
    ("rows", "hidden", "end"),
    [
        ("8@a", ": f32[8, 6@a]", "output y : f32[8@a, 4]\noutput h"),
        ("7@a", ": f32[7, 6@a]", "output y : f32[7@a, 4]"),
        ("9@a*b", "", "output y"),
        ("8@a", "", "loss = mean(square(y))\noutput loss\noutput y\noutput again = y"),
    ],
)
def test_rows_in_any_layout_are_yielded(rows, hidden, end):
    loss = "loss: loss, " if "loss" in end else ""
    proved_ranks(f"plan train = {{{loss}micro_batches: 2}}\n" + MLP % (rows, hidden) + end, "a=2, b=2")


def test_the_best_of_a_sharded_vocabulary_is_yielded():
    body = "input x : f32[4@a, 8]\nparam w : f32[8, 64@b]\nbest = argmax(matmul(x, w), axis=1)\noutput best"
    proved_ranks("plan train = {micro_batches: 2}\n" + body, "a=2, b=2")


def test_rows_are_gathered_once():
    ranks = proved_ranks(
        "plan train = {micro_batches: 4}\n" + MLP % ("8@a", ": f32[8@a, 6]") + "output y : f32[8, 4] whole", "a=2"
    )
    assert collectives(ranks[0]) == {"all_gather a": 1}


def test_rows_that_are_joined_in_another_order_are_not_proved():
    whole = program("plan train = {micro_batches: 2}\n" + MLP % ("4", "") + "output y")
    text = ircli.write(ircli.partition(whole)[0])
    swapped = text.replace("concat(y.mb0, y.mb1", "concat(y.mb1, y.mb0")
    assert swapped != text and not ircli.verify_ranks([ircli.parse(swapped)], whole).ok


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("form", [{}, AS_IN_JAX], ids=["update", "output"])
def test_weights_and_cache_are_held_in_the_lower_precision(dtype, form):
    plan, exact = f"plan serve = {{precision: {dtype}}}\n", program(decoder(**form))
    ranks = proved_ranks(plan + ROLES + decoder(**form), "dp=2, tp=2")
    memory = ircli.report_cost(ranks).memory
    assert (memory["params"], memory["kv_cache"]) == (WEIGHT_BYTES // 4, CACHE_BYTES // (4 if form else 8))
    inputs = {name: x if name == "position" else x / 2 for name, x in random_inputs(exact).items()}
    expected, got = ircli.run(exact, inputs), ircli.run(ranks, inputs)
    for name, x in got.items():
        assert x.dtype.itemsize == (4 if name == "y" else 2)
        np.testing.assert_allclose(x.astype("f4"), expected[name], atol=0.03 * abs(expected[name]).max())


def test_a_table_that_no_product_reads_keeps_its_dtype():
    tables = "param angles : f32[4, 8] stop_gradient\nparam w : f32[8, 8] stop_gradient\n"
    ops = "y = add(matmul(x, transpose(w)), cos(angles))\noutput y"
    body = "plan serve = {precision: bf16}\ninput x : f32[4, 8]\n" + tables + ops
    assert [entry.value.dtype for entry in ircli.meaning(program(body)).inputs] == ["f32", "f32", "bf16"]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("plan train = {loss: loss}", "the program trains"),
        ("plan train = {precision: bf16}", "train.precision keeps master weights"),
        ("new = add(u, loss)\nupdate u = new", "the program updates its weight u"),
    ],
)
def test_serving_precision_is_refused_where_weights_change(line, says):
    body = "plan serve = {precision: bf16}\n" + MLP % ("4", "") + f"loss = sum(y)\n{line}\noutput loss"
    with pytest.raises(ircli.InputError, match=rf"p\.ir:3: `serve.precision` can take no effect: {says}"):
        ircli.partition(program(body))
