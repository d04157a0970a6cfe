import numpy as np
import pytest
from cost.meter import high_water_marks
from distributed_programs import random_program
from draws import programs
from helpers import SAMPLES
from hypothesis import given, settings
from hypothesis import strategies as st

import ircli
from ircli.cost.memory import memory_of
from ircli.ir.rewriting.calls import inline_calls
from ircli.runtime import random_inputs

ONE = "rank(0) world(1)"


def predicted(ranks):
    return tuple(figures.peak_memory_bytes for figures in ircli.report_cost(ranks).by_rank.values())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = exp(x)\nb = exp(a)\ny = exp(b)", 2 * 400),
        ("a = softmax(x)\ny = softmax(a)", 3 * 400),
        ("a = exp(x)\nb = exp(a)\ny = add(a, b)", 3 * 400),
        ("a = reshape(x, shape=[10, 10])\nb = transpose(a)\ny = identity(b)", 400),
        ("a = exp(x)\nb = slice(a, axis=0, start=0, stop=1)\nc = exp(x)\ny = add(b, c)", 3 * 400),
        ("y = cast(x, dtype=bf16)", 400 + 200),
        ("y = softmax(x)", 2 * 400),
        ("param w : f32[100]\na = add(w, x)\ny = reshape(a, shape=[100])\nupdate w = y", 2 * 400),
        ("a = exp(x)\nb = all_reduce(a, group=[0])\nc = exp(x)\ny = sum(c)", 3 * 400),
        ("a = exp(x)\nb = all_reduce(a, group=[0], use_calc_stream=false)\nc = exp(x)\nwait(b)\ny = sum(c)", 4 * 400),
        ("c = less(0, 1)\ny = if(c) then {\na = exp(x)\nb = softmax(a)\nyield b\n} else {\nyield x\n}", 3 * 400 + 1),
        (
            "function(name=f) body(v : f32[100]) {\nb = softmax(v)\nc = softmax(b)\nyield c\n}\n"
            "a = call(x, function=f) : f32[100]\ny = call(a, function=f) : f32[100]",
            3 * 400,
        ),
    ],
    ids=[
        "chain", "no overwriting", "two users", "views", "a slice keeps its base", "declared dtype",
        "composite", "update", "collective", "in flight", "branch", "a body frees its argument",
    ],
)  # fmt: skip
def test_peaks_that_can_be_counted_by_hand(write, body, expected):
    ranks = ircli.load_all(write("r.ir", f"input x : f32[100]\n{body}\noutput y", ONE))
    inputs = {entry.name: np.zeros(100, "f4") for entry in ranks[0].inputs}
    assert predicted(ranks) == high_water_marks(ranks, inputs) == (expected,)


LOOP = """y = while(true, {0}) body(c) {{
  d = update_slice(c, u, start=1)
  yield false, {1}
}}"""


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        ("y = update_slice(x, u, start=1)\nupdate x = y", 0),
        ("a = update_slice(x, u, start=1)\ny = update_slice(a, u, start=5)\nupdate x = y", 0),
        ("a = update_slice(transpose(x), u, start=1)\ny = transpose(a)\nupdate x = y", 0),
        ("y = update_slice(exp(x), u, start=1)\nupdate x = y", 0),
        ("y = update_slice(exp(x), u, start=1)", 1),
        ("y = update_slice(x, u, start=1)", 1),
        ("y = update_slice(x, u, start=1)\ns = sum(x)\nupdate x = y\noutput s", 1),
        ("v = slice(x, stop=1)\ny = update_slice(x, u, start=1)\nupdate x = y\noutput v", 1),
        ("y = update_slice(x, slice(x, stop=2), start=1)\nupdate x = y", 1),
        ("a = update_slice(x, u, start=1)\ny = update_slice(a, u, start=5)\nupdate x = y\noutput a", 1),
        ("y = update_slice(broadcast_to(exp(slice(u, stop=1)), shape=[100]), u, start=1)", 1),
        ("y = if(true) then {\na = update_slice(x, u, start=1)\nyield a\n} else {\nyield x\n}\nupdate x = y", 0),
        (LOOP.format("x", "d") + "\nupdate x = y", 0),
        (LOOP.format("x", "d"), 1),
        (LOOP.format("x", "x") + "\nupdate x = y", 1),
    ],
    ids=[
        "cache", "twice", "through views", "a temporary that updates", "a temporary", "no update", "read later",
        "a view is read later", "from itself", "the first of two is read later", "broadcast", "branch", "loop",
        "loop without an update", "loop that reads the old value",
    ],
)  # fmt: skip
def test_update_slice_copies_only_what_is_still_needed(write, body, copies):
    ranks = ircli.load_all(write("r.ir", f"param x : f32[100]\ninput u : f32[2]\n{body}\noutput out = y", ONE))
    (peak,) = predicted(ranks)
    assert (peak,) == high_water_marks(ranks, {"x": np.zeros(100, "f4"), "u": np.ones(2, "f4")})
    assert peak // 400 == 1 + copies


@pytest.mark.parametrize("trips", [2, 7])
def test_a_stack_grows_with_each_iteration(write, trips):
    body = f"""
        input x : f32[100]
        first = full(shape=[], value=0, dtype=i64)
        go = less(first, {trips})
        empty = stack_new() : stack<f32[100]>
        n, y, kept = while(go, first, x, empty) body(i, v, s) {{
          e = tanh(v)
          pushed = stack_push(s, e)
          next = add(i, 1)
          again = less(next, {trips})
          yield again, next, e, pushed
        }}
        output y"""
    ranks = ircli.load_all(write("r.ir", body, ONE))
    (peak,) = predicted(ranks)
    assert (peak,) == high_water_marks(ranks, {"x": np.zeros(100, "f4")})
    assert peak // 400 == 1 + trips


@pytest.mark.filterwarnings("ignore:the loss")
@settings(max_examples=40)
@given(programs(random_program, train=0.5), st.sampled_from(["default", "bucketed"]))
def test_random_programs_hold_what_is_predicted(whole, passes):
    ranks = ircli.partition(whole, passes=passes)
    assert predicted(ranks) == high_water_marks(ranks, random_inputs(ircli.meaning(whole)))


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["train.micro_batches=3", "train.schedule=gpipe"],
        ["train.micro_batches=4", "train.zero={stage: 2, axis: dp}"],
        ["train.micro_batches=4", "train.schedule=interleaved", "stages.chunks=2"],
        ["train.micro_batches=4", "train.schedule=zero-bubble", "train.precision=bf16"],
        ["train.micro_batches=2", "train.zero={stage: 3, axis: dp}", "train.recompute=[layers.*]"],
    ],
    ids=" ".join,
)
def test_training_steps_hold_what_is_predicted(model, settings):
    whole = ircli.load(model(4), mesh={"pp": 2, "dp": 2}, settings=settings)
    ranks = ircli.partition(whole)
    assert predicted(ranks) == high_water_marks(ranks, random_inputs(ircli.meaning(whole)))
    assert predicted(ranks) == predicted(list(map(inline_calls, ranks)))


@pytest.mark.parametrize(
    ("common", "thrifty", "plain", "role"),
    [
        (["--mesh", "pp=2", "--set", "train.micro_batches=8"], "schedule=1f1b", "schedule=gpipe", "activations"),
        (["--mesh", "dp=4"], "zero={stage: 3, axis: dp}", "zero={stage: 1, axis: dp}", "params"),
        (["--mesh", "dp=4"], "zero={stage: 1, axis: dp}", "zero=null", "optimizer"),
        ([], "recompute=[layers.*]", "recompute=null", "activations"),
    ],
)
def test_what_is_meant_to_save_memory_does(cli, model, common, thrifty, plain, role):
    program = model(8, batch=256)
    less, more = (cli("report", program, *common, "--set", f"train.{key}", "--json").json for key in (thrifty, plain))
    assert less["peak_memory_bytes"] < more["peak_memory_bytes"]
    assert less["memory"][role] < more["memory"][role]


def test_the_peak_is_split_by_role(cli, model):
    report = cli("report", model(4, batch=1024), "--set", "train.micro_batches=2", "--json").json
    memory, weights = report["memory"], 4 * 2 * 8 * 16 * 4
    assert sum(memory.values()) == report["peak_memory_bytes"]
    assert memory["params"] == weights
    assert memory["optimizer"] == pytest.approx(2 * weights, abs=32)  # two moments, and a few scalars
    assert weights <= memory["gradients"] <= weights + 2 * 8 * 16 * 4  # the sums, and a term on its way into one


@pytest.mark.parametrize(("budget", "code"), [("2kB", 0), ("1999", 1)])
def test_the_budget_names_the_rank_and_its_tensors(cli, write, budget, code):
    body = """
        input x : f32[100] whole at(pp=0)
        param table : f32[2, 100] whole at(pp=1)
        wide = multiply(x, table) : f32[2, 100] whole at(pp=1) | in head
        output wide"""
    result = cli("report", write("p.ir", body, "mesh(pp=2)"), "--max-memory", budget, "--json")
    assert (result.code, result.json["peak_memory_bytes"]) == (code, 2000)
    expected = ["rank 1 holds 2,000 bytes, which is 1 over", "1 x f32[2, 100]  table", "wide = multiply", "p.ir:5"]
    assert [words in result.err for words in expected] == [bool(code)] * 4


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero-bubble"])
def test_a_call_that_is_like_an_earlier_one_holds_what_its_body_would(schedule):
    settings = ["train.micro_batches=8", f"train.schedule={schedule}"]
    ranks = ircli.partition(ircli.load(SAMPLES / "llama.yaml", dims={"batch": 16}, settings=settings), [0, 4])
    for rank in ranks:
        called, inlined = (memory_of(each) for each in (rank, inline_calls(rank)))
        assert called.peak == inlined.peak == sum(each.value.type.nbytes for each in called.list_tensors())
