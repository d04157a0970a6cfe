"""The ops that a transformer is written with, through IR text: against PyTorch, on shards, and proved."""

import numpy as np
import pytest
from helpers import checked_ranks, collectives, program

import ircli
from ircli.runtime import random_inputs
from ircli.support.errors import InputError
from ircli.verify import world

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")


def proved_ranks(body, mesh):
    whole = program(body, mesh)
    ranks = checked_ranks(whole)
    checks = ircli.verify_ranks(ranks, whole).checks
    assert (checks["proof"], checks["numeric"]) == ("passed", "passed")
    return ranks


def proof(ranks, whole):
    return ircli.verify_ranks(ranks, whole).checks["proof"]


def edited(ranks, old, new):
    texts = [ircli.write(rank) for rank in ranks]
    assert any(old in text for text in texts)
    return [ircli.parse(text.replace(old, new), "rank.ir") for text in texts]


def kinds(rank):
    return [op.kind.name for op in rank.walk()]


def figures(body, mesh):
    report = ircli.report_cost(program(body, mesh), cluster="h100").to_json()
    return {key: report[key] for key in ("recv_bytes", "matmul_flops", "peak_memory_bytes", "step_time_s")}


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        ("4@tp, 8", "6, 8", ["linear"]),
        ("4, 8", "6@tp, 8", ["linear"]),
        ("4, 8@tp", "6, 8@tp", ["linear", "all_reduce", "add"]),
    ],
)
def test_linear_is_one_op_unless_its_bias_must_wait_for_a_reduction(x, w, expected):
    body = f"input x : f32[{x}]\nparam w : f32[{w}]\nparam b : f32[6]\ny = linear(x, w, b)\noutput y"
    whole = " : f32[4, 6] whole" if "all_reduce" in expected else ""
    assert kinds(proved_ranks(body + whole, "tp=2")[1]) == expected


MLP = """
    plan train = {{loss: "loss", optimizer: {{kind: sgd, lr: 0.1}}, {train}}}
    input x : f32[8@dp, 4, 16]
    param w1 : f32[32@tp, 16]
    param b1 : f32[32@tp]
    param w2 : f32[16, 32@tp]
    param b2 : f32[16]
    param w3 : f32[2, 16]
    param b3 : f32[2]
    h = {0} | in block
    a = gelu(h) | in block
    o = {1} | in block
    y = {2}
    loss = mean(square(y))
    output loss"""
LAYERS = [("x", "w1", "b1"), ("a", "w2", "b2"), ("o", "w3", "b3")]
FUSED = [f"linear({x}, {w}, {b})" for x, w, b in LAYERS]
APART = [f'add(einsum({x}, {w}, equation="...k,nk->...n"), {b})' for x, w, b in LAYERS]


@pytest.mark.parametrize(
    "train",
    [
        "micro_batches: 2",
        "precision: bf16, recompute: [block]",
        "precision: bf16, params: [w1, w2]",
        "zero: {stage: 3, axis: dp}",
    ],
)
def test_linear_costs_no_more_than_an_einsum_and_proves_the_ranks_of_one(train):
    fused, apart = (MLP.format(*layers, train=train) for layers in (FUSED, APART))
    assert "linear" in kinds(proved_ranks(fused, "dp=2, tp=2")[0])
    assert proof(ircli.partition(program(apart, "dp=2, tp=2")), program(fused, "dp=2, tp=2")) == "passed"
    ours, theirs = figures(fused, "dp=2, tp=2"), figures(apart, "dp=2, tp=2")
    assert ours["matmul_flops"] == theirs["matmul_flops"]
    assert all(ours[key] <= theirs[key] for key in ours), (ours, theirs)


def test_a_partial_sum_flows_through_linear_to_where_it_is_smaller():
    body = "input x : f32[4@tp, 64]\nparam w : f32[2, 64]\nparam b : f32[2]\ny = linear(sum(x, axis=0), w, b)\noutput y"
    (reduction,) = (op for op in proved_ranks(body, "tp=2")[0].ops if op.kind.communicates)
    assert reduction.operands[0].shape == (2,)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("p = linear(x, w)\ny = add(all_reduce(p, group=[0, 1]), b)", None, "proved"),
        ('p = einsum(x, w, equation="bi,oi->bo")\ny = add(all_reduce(p, group=[0, 1]), b)', None, "proved"),
        ("y = all_reduce(linear(x, w, b), group=[0, 1])", "y = all_reduce(linear(x, w), group=[0, 1])", "proved"),
        ("y = all_reduce(linear(x, w, b), group=[0, 1])", None, "wrong"),
        ('p = einsum(x, w, equation="bi,oi->ob")\ny = add(all_reduce(p, group=[0, 1]), b)', None, "wrong"),
    ],
    ids=["linear", "other letters", "bias on one rank", "bias twice", "transposed"],
)
def test_row_parallel_linear_by_hand(first, second, expected):
    whole = program("input x : f32[4, 4]\nparam w : f32[4, 4]\nparam b : f32[4]\ny = linear(x, w, b)\noutput y")
    ranks = []
    for rank, body in enumerate([first, second or first]):
        half = f"f32[4, 2] piece[0:4 of 4, {2 * rank}:{2 * rank + 2} of 4]"
        ports = f"input x : {half}\nparam w : {half}\nparam b : f32[4] piece[0:4 of 4]"
        text = f"ircli 1\nprogram p rank({rank}) world(2) {{\n{ports}\n{body}\noutput y piece[0:4 of 4, 0:4 of 4]\n}}\n"
        ranks.append(ircli.parse(text, "rank.ir"))
    verdict = ircli.verify_ranks(ranks, whole)
    assert (verdict.ok, verdict.checks["proof"] == "passed") == (expected == "proved",) * 2


@pytest.mark.parametrize("operand", ["", ", positions"])
def test_rotary_is_that_of_llama(operand):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    rope = {"rope_type": "default", "rope_theta": 500000.0}
    tables = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=32, num_attention_heads=2, rope_parameters=rope))
    body = f"input q : f32[2, 2, 40, 16]\ninput positions : i64[2, 40]\ny = rotary(q{operand}, base=500000.0)\noutput y"
    inputs = random_inputs(program(body))
    inputs["positions"] = np.arange(40) + np.array([[5], [60]]) * bool(operand)
    q = torch.tensor(inputs["q"])
    expected, _ = llama.apply_rotary_pos_emb(q, q, *tables(q, torch.tensor(inputs["positions"])))
    np.testing.assert_allclose(ircli.run(program(body), inputs)["y"], expected, atol=2e-5)


def test_rotary_takes_the_angles_of_halves_in_f32():
    body = "input x : bf16[1, 2]\ny = cast(rotary(x, 4097), dtype=f32)\noutput y"  # bf16 has no 4097
    y = ircli.run(program(body), {"x": np.array([[1, 0]], "f4")})["y"]
    np.testing.assert_allclose(y, [[np.cos(4097), np.sin(4097)]], atol=2**-8)


ROTATED = """
    plan train = {{loss: "loss", micro_batches: 2}}
    input x : f32[4@dp, 2@tp, 5@sp, 4]
    {positions}
    param gain : f32[2@tp, 1, 4]
    y = rotary(multiply(x, gain){operand})
    loss = sum(multiply(y, x))
    output loss"""


@pytest.mark.parametrize("shape", [None, "", "5", "4, 5"])
def test_rotary_and_its_gradient_stay_sharded(shape):
    given = {"positions": f"input at : i32[{shape}]", "operand": ", at"}
    body = ROTATED.format(**(dict.fromkeys(given, "") if shape is None else given))
    last = proved_ranks(body, "dp=2, tp=2, sp=2")[-1]
    assert kinds(last).count("rotary") == 2 and "sin" not in kinds(last)
    assert {name.split()[0] for name in collectives(last)} == {"all_reduce"}  # of the loss and the gradient


@pytest.mark.parametrize("interleaved", ["false", "true"])
def test_rotary_on_sharded_features(interleaved):
    proved_ranks(f"input x : f32[3, 8@tp]\ny = rotary(x, interleaved={interleaved})\noutput y", "tp=2")


def test_a_shard_of_the_sequence_that_counts_from_zero_is_wrong():
    whole = program("input x : f32[2, 6@sp, 4]\ny = rotary(x)\noutput y", "sp=2")
    assert not ircli.verify_ranks(edited(ircli.partition(whole), "offset=3", "offset=0"), whole).ok


@pytest.mark.parametrize(
    "body",
    [
        "input x : f32[2, 128@sp, 4]\ny = rotary(x)",
        "input x : f32[4, 2]\nparam w : f32[64@sp, 2, 2]\ninput ids : i64[4]\ny = gather_matmul(x, w, ids)",
    ],
)
def test_a_composite_with_an_offset_is_proved_for_a_class_of_ranks(body, monkeypatch):
    monkeypatch.setattr(world, "_MOST_STEPS", 0)
    whole = program(f"{body}\noutput y", "sp=64")
    assert proof(ircli.partition(whole, distinct=True), whole) == "passed"


def test_top_k_keeps_ties_in_order_and_takes_nan_for_the_largest():
    body = "input x : f32[5]\nv, i = top_k(x, k=4)\nw, j = top_k(x, k=4, largest=false)\noutput v, i, j"
    got = ircli.run(program(body), {"x": np.array([1, 2, np.nan, 2, 1], "f4")})
    np.testing.assert_array_equal(got["v"], [np.nan, 2, 2, 1])
    assert (got["i"].tolist(), got["j"].tolist()) == ([2, 1, 3, 0], [0, 4, 1, 3])


@pytest.mark.parametrize(("shape", "is_one_op"), [("4@tp, 6", True), ("4, 6@tp", False)])
def test_top_k_and_its_gradient_on_shards(shape, is_one_op):
    body = f'plan train = {{loss: "loss"}}\nparam x : f32[{shape}]\nv, i = top_k(x, k=2)\nloss = sum(exp(v))\noutput i'
    assert ("top_k" in kinds(proved_ranks(body, "tp=2")[0])) == is_one_op


DECODE = """
    param cache : f32[{cache}] stop_gradient
    input q : f32[4, 2, {size}, 8]
    input k : f32[4, 2, {size}, 8]
    input position : i32[]
    new = update_slice(cache, rotary(k, position), {start}, axis=2)
    y = attention(q, new, new)
    output y
    update cache = new"""


@pytest.mark.parametrize("start", ["position", "position, clamp=true", "start=29"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_cache_is_written_where_it_lies(start, size):
    body = DECODE.format(cache="4@dp, 2@tp, 64, 8", size=size, start=start)
    ranks = proved_ranks(body, "dp=2, tp=2")
    assert kinds(ranks[3]) == ["rotary", "update_slice", "attention"]
    cache, token = 2 * 64 * 8 * 4, 2 * size * 8 * 4
    assert figures(body, "dp=2, tp=2")["peak_memory_bytes"] == cache + 3 * token + 4


@pytest.mark.parametrize("start", ["at", "at, clamp=true", "start=3"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_cache_that_is_sharded_along_its_positions_needs_no_communication(start, size):
    ports = f"param cache : f32[2, 11@sp]\ninput k : f32[2, {size}] whole\ninput at : i64[]"
    ranks = proved_ranks(f"{ports}\nnew = update_slice(cache, k, {start}, axis=1)\nupdate cache = new", "sp=3")
    assert ircli.report_cost(ranks).to_json()["recv_bytes"] == 0


@pytest.mark.parametrize("start", ["at", "start=3"])
@pytest.mark.parametrize("shape", ["4@dp, 8", "4, 8@dp"])
def test_training_through_update_slice(start, shape):
    body = f"""
        plan train = {{loss: "loss"}}
        param x : f32[{shape}]
        param u : f32[4, 2]
        input at : i64[]
        loss = sum(exp(update_slice(x, u, {start}, axis=1)))
        output loss"""
    proved_ranks(body, "dp=2")


@pytest.mark.parametrize(("at", "index"), [(-1, -1), (-5, -3), (6, 8), (2**40, 2**40 + 2)])
@pytest.mark.parametrize("shape", ["2@sp, 8", "2, 8@sp"])
def test_a_start_out_of_range_stops_the_run(at, index, shape):
    whole = program(
        f"input x : f32[{shape}]\ninput u : f32[2, 3]\ninput at : i64[]\ny = update_slice(x, u, at, axis=1)\noutput y",
        "sp=2",
    )
    for programs in (whole, ircli.partition(whole)):
        with pytest.raises(ircli.IrcliError, match=f"index {index} is outside a dimension of 8"):
            ircli.run(programs, random_inputs(whole) | {"at": np.array(at)})


@pytest.mark.parametrize(
    ("start", "old", "new"), [("start=29", "=29", "=28"), ("position", "axis=2", "axis=2, clamp=true")]
)
def test_ranks_that_write_elsewhere_are_not_proved(start, old, new):
    whole = program(DECODE.format(cache="4@dp, 2, 64, 8", size=1, start=start), "dp=2")
    assert proof(edited(ircli.partition(whole), old, new), whole) != "passed"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("linear(x, transpose(w))", r"weight of \[out, in\].*\n.*use matmul"),
        ("linear(x, w, x)", r"bias must have the shape \[5\]"),
        ("rotary(transpose(x))", "an even number of features"),
        ("rotary(x, base=0)", "base must be positive"),
        ("rotary(x, 1.5)", "positions must be integers"),
        ("rotary(x, arange(size=4))", r"have the shape \[3\]"),
        ("top_k(x, k=5)", "k is 5, but axis 1 has 4 elements"),
        ("update_slice(w, x)", "needs a start"),
        ("update_slice(w, x, 1, start=1)", "either an attribute or an integer scalar"),
        ("update_slice(w, x, start=3)", "it can start at 2 at most"),
        ("update_slice(x, w, start=0)", "longer than x"),
        ("update_slice(w, x, start=0, axis=1)", "the shape of x, except along axis 1"),
        ("update_slice(w, cast(x, dtype=f16), start=0)", "the dtype of x"),
    ],
)
def test_errors(line, message):
    with pytest.raises(InputError, match=f"p.ir:5: .*{message}"):
        program(f"input x : f32[3, 4]\nparam w : f32[5, 4]\ny = {line}\noutput y")
