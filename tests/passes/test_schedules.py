"""Micro-batches, schedules, ZeRO, recomputation and precision: each gives the whole batch's step, and is proved."""

import numpy as np
import pytest
from draws import FORMS, programs
from helpers import checked_ranks, collectives, program
from hypothesis import given, settings
from planned_models import model, random_plan

import ircli
from ircli.ir.rewriting.calls import inline_calls
from ircli.runtime import random_inputs


def calls(rank):
    return [f"{op.attrs['task'][0]}{op.attrs['micro_batch']}" for op in rank.ops if op.kind.name == "call"]


@settings(max_examples=40)
@given(programs(random_plan), FORMS)
def test_random_plans_give_the_whole_batchs_step(whole, forms):
    ranks = [ircli.parse(ircli.write(rank, forms[0])) for rank in checked_ranks(whole)]
    verdict = ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"])
    assert verdict.exit_code == 0, verdict.findings


@pytest.mark.parametrize(
    ("schedule", "first", "last"),
    [
        ("gpipe", "f0 f1 f2 b0 b1 b2", "f0 f1 f2 b0 b1 b2"),
        ("1f1b", "f0 f1 b0 f2 b1 b2", "f0 b0 f1 b1 f2 b2"),
        ("zero-bubble", "f0 f1 i0 w0 f2 i1 w1 i2 w2", "f0 i0 f1 i1 w0 f2 i2 w1 w2"),
    ],
)
def test_order_of_calls(schedule, first, last):
    ranks = ircli.partition(model({"pp": 2}, {"micro_batches": 3, "schedule": schedule}))
    assert [calls(rank) for rank in ranks] == [first.split(), last.split()]


def test_a_rank_program_grows_only_by_calls_transfers_and_slices():
    few, many = (ircli.partition(model({"pp": 2}, {"micro_batches": m}, batch=16), [0])[0] for m in (2, 16))
    assert len(list(many.walk())) - len(list(few.walk())) == 14 * len(["slice", "call", "send", "recv", "call"])


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (0, {"all_reduce dp": 14}),
        (1, {"reduce_scatter dp": 14, "all_gather dp": 14}),
        (2, {"reduce_scatter dp": 3 * 14, "all_gather dp": 14}),
        (3, {"reduce_scatter dp": 3 * 14, "all_gather dp": 3 * (14 + 13)}),  # the table's gradient needs no table
    ],
)
def test_how_often_gradients_and_parameters_cross_dp(stage, expected):
    train = {"micro_batches": 3, "zero": {"stage": stage, "axis": ["dp"]}}
    counts = collectives(inline_calls(checked_ranks(model({"dp": 2}, train))[0]))
    counts["all_reduce dp"] -= 2  # the loss, and the count of labels
    assert +counts == expected


def test_zero_cuts_the_optimizers_state_and_at_stage_3_the_parameters():
    def shapes(stage):
        train = {"zero": {"stage": stage, "axis": ["dp"]}, "optimizer": {"kind": "adam"}}
        inputs = {e.name: e.value.shape for e in ircli.partition(model({"dp": 2, "tp": 2}, train), [0])[0].inputs}
        return inputs["up0"], inputs["up0.exp_avg"]

    assert [shapes(stage) for stage in (0, 1, 3)] == [((6, 4), (6, 4)), ((6, 4), (3, 4)), ((3, 4), (3, 4))]


def test_recomputation_keeps_only_what_enters_a_layer():
    (rank,) = checked_ranks(model({}, {"recompute": ["layers.*"]}, drop=True))
    inner = {v for op in rank.ops if op.origin.phase == "forward" and "layers" in op.origin.module for v in op.results}
    kept = {value.name for op in rank.ops if op.origin.phase != "forward" for value in op.operands if value in inner}
    assert kept == {"h1", "h2", "h3"}


def test_bf16_products_with_f32_masters_and_accumulators():
    whole = model({"dp": 2}, {"precision": "bf16", "micro_batches": 2})
    rank = checked_ranks(whole)[0]
    assert {value.dtype for op in rank.walk() if op.kind.flop_rule for value in op.operands} == {"bf16"}
    assert {op.results[0].dtype for op in rank.walk() if "accumulates" in op.origin.reason} == {"f32"}
    assert {output.value.dtype for output in rank.outputs} == {"f32", "i64"}
    inputs = random_inputs(whole)
    exact, mixed = (ircli.run(each, inputs)["up0"] - inputs["up0"] for each in (model({"dp": 2}, {}), whole))
    assert 1e-4 < np.abs(mixed - exact).max() / np.abs(exact).max() < 0.1


BATCH_NORM = """plan train = {loss: loss, optimizer: {kind: sgd}, micro_batches: 2}
    input x : f32[4, 3]
    param w : f32[3, 3]
    h = matmul(x, w)
    %s
    s = square(y)
    loss = mean(s)
    output loss"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("m = mean(h, axis=0) | in norm\ny = subtract(h, m)", r"p.ir:7: sum in norm \(part of mean\) couples the rows"),
        ("y = cumsum(h, axis=0)", "p.ir:7: cumsum couples the rows"),
    ],
)
def test_an_op_that_couples_the_rows_is_named(body, message):
    with pytest.raises(ircli.InputError, match=message):
        ircli.partition(program(BATCH_NORM % body))


def test_rows_may_be_coupled_where_no_weight_is_involved():
    checked_ranks(program(BATCH_NORM % "c = cumsum(x, axis=0)\ny = multiply(h, c)"))


def test_more_micro_batches_than_rows():
    with pytest.raises(ircli.InputError, match="2 rows of the batch, too few for 3"):
        ircli.partition(model({"dp": 4}, {"micro_batches": 3}))


STEP = "plan train = {loss: loss, optimizer: {kind: sgd}, micro_batches: 2, schedule: zero-bubble}\n"


def test_a_first_stage_that_has_only_weight_gradients_still_runs_them():
    body = """input x : f32[4, 4]
        param w : f32[4, 4] at(pp=0)
        param v : f32[4, 4] at(pp=1)
        h = matmul(x, w)
        y = matmul(h, v)
        s = square(y)
        loss = mean(s)
        output loss"""
    assert calls(checked_ranks(program(STEP + body, "pp=2"))[0]) == ["f0", "f1", "w0", "w1"]


@pytest.mark.parametrize("side", ["f32[3]", "f32[4]"])
def test_a_side_input_is_not_taken_for_the_batch(side):
    body = f"""input scale : {side}
        input x : f32[4, 2]
        param w : f32[2, {side[4]}]
        h = matmul(x, w)
        y = multiply(h, scale)
        s = square(y)
        loss = mean(s)
        output loss"""
    assert calls(checked_ranks(program(STEP + body))[0]) == ["f0", "i0", "w0", "f1", "i1", "w1"]


@pytest.mark.parametrize(
    ("train", "flags"),
    [
        ({"micro_batches": 8, "schedule": "interleaved"}, {}),
        ({"micro_batches": 5, "schedule": "zero-bubble"}, {"tied": True}),
        ({"micro_batches": 4, "precision": "bf16", "overlap": True}, {"sequence": True}),
    ],
)
def test_chunks_under_zero_2_scatter_each_group_of_micro_batches(train, flags):
    whole = model({"pp": 2, "dp": 2, "tp": 2}, train | {"zero": {"stage": 2, "axis": "dp"}}, 16, chunks=2, **flags)
    ranks = checked_ranks(whole)
    assert ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"]).ok
    first = next(op for op in ranks[0].ops if op.kind.name == "add" and op.origin.phase == "backward")
    forgetful = ircli.write(ranks[0]).replace(
        f"add({', '.join(x.name for x in first.operands)})", f"identity({first.operands[0].name})"
    )
    assert not ircli.verify_ranks([ircli.parse(forgetful), *ranks[1:]], whole, checks=["proof"]).ok
