"""Slices, joins and shifts along a sharded dimension move only what each rank lacks."""

import pytest
from damage import campaign
from draws import programs
from helpers import REGRESSIONS, checked_ranks, collectives, program
from hypothesis import given, settings
from seam_programs import random_seams

import ircli
from ircli.verify import verify

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")


@pytest.mark.parametrize(
    ("op", "length", "columns"),
    [
        ("y = roll(x, shift=1, axis=1)", 48, 1),
        ("y = roll(x, shift=-14, axis=1)", 48, 12),
        ("y = slice(x, axis=1, stop=-1)", 47, 0),
        ("y = slice(x, axis=1, start=1)", 47, 1),
        ("y = pad(x, widths=[[0, 0], [2, 2]], value=3)", 52, 1),
        ("y = concat(prefix, x, axis=1)", 52, 3),
        ("q, k, v = split(x, sections=3, axis=1); p = add(q, k); y = add(p, v)", 16, 8),
    ],
)
def test_the_busiest_rank_receives_what_it_lacks(op, length, columns):
    body = f"input x : f32[3, 48@tp]; input prefix : f32[3, 4] whole; {op}; output y : f32[3, {length}@tp]"
    whole = program(body.replace("; ", "\n"), "tp=4")
    ranks = checked_ranks(whole)
    assert all(collectives(rank) in ({}, {"exchange": 1}) for rank in ranks)
    assert ircli.report_cost(whole).to_json()["recv_bytes"] == columns * 3 * 4
    assert ircli.verify_ranks(ranks, whole).checks["proof"] == "passed"


def test_a_shift_over_two_axes_fetches_one_row():
    body = "input x : f32[32@a*b, 3]\ns = slice(x, stop=-1)\ny = pad(s, widths=[[1, 0], [0, 0]])\noutput y : [a*b, -]"
    whole = program(body, "a=2, b=2")
    ranks = checked_ranks(whole)
    assert ircli.report_cost(ranks).recv_bytes == 3 * 4
    assert ircli.verify_ranks(ranks, whole).checks["proof"] == "passed"


@settings(max_examples=60)
@given(programs(random_seams))
def test_random_chains_are_right_and_proved(whole):
    assert ircli.verify_ranks(checked_ranks(whole), whole, checks=["proof"]).checks["proof"] == "passed"


@pytest.mark.parametrize("reduction", ["sum", "max", "prod"])
@pytest.mark.parametrize("cut", ["4@a, 4@c", "2, 5@c*a", "2, 7@a*c"])
@pytest.mark.parametrize("copies", ["x, x", "x, x, x"])
def test_a_reduction_is_proved_though_each_shard_could_be_of_any_copy(reduction, cut, copies):
    body = f"input x : f32[{cut}]\nv = concat({copies}, axis=1)\nt = tanh(v)\ny = {reduction}(t)\noutput y"
    whole = program(body, "a=2, c=3")
    assert ircli.verify_ranks(checked_ranks(whole), whole, checks=["proof"]).checks["proof"] == "passed"


def test_the_proof_ends_though_the_readings_of_a_gradient_multiply():
    whole = ircli.load(REGRESSIONS / "gradient_of_many_facts.ir")
    assert ircli.verify_program(whole, checks=["proof"]).checks["proof"] == "passed"


@pytest.mark.parametrize("by_class", [False, True])
def test_whenever_damaged_chains_are_proved_their_ranks_agree(by_class):
    assert campaign(15, random_seams, by_class)["undecided"], "no damaged program reached the proof"


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_fused_projection_is_proved_by_class(micro_batches):
    body = f"""plan train = {{loss: loss, optimizer: {{kind: sgd, lr: 0.1}}, micro_batches: {micro_batches}}}
        input x : f32[2048@dp, 64]
        param fused : f32[64, 16@tp]
        param down : f32[8@tp, 4]
        h = matmul(x, fused)
        gate, up = split(h, sections=2, axis=1)
        a = multiply(gate, up)
        y = matmul(a, down)
        s = square(y)
        loss = sum(s)
        output loss"""
    whole = program(body, "dp=1024, tp=2")
    classes = ircli.partition(whole, distinct=True)
    assert [collectives(each)["exchange"] for each in classes] == [2, 2]
    verdict = verify(ircli.meaning(whole), classes, ["proof"], by_class=True)
    assert verdict.checks["proof"] == "passed"
