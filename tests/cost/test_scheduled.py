"""Programs with calls cost what they would written out, and one rank of a class what all of it does."""

import json
from pathlib import Path

import pytest
from distributed_programs import random_program
from draws import programs
from helpers import REGRESSIONS
from hypothesis import example, given, settings

import ircli
from ircli.ir.rewriting.calls import inline_calls
from ircli.runtime import random_inputs, simulate
from ircli.sharding import representatives

PLAN = ["--mesh", "pp=2,dp=2,tp=2", "--set", "train.micro_batches=3", "--set", "train.zero={stage: 3, axis: dp}"]


@pytest.fixture
def ranks(cli, model):
    assert cli("partition", model(4), *PLAN, "--all-ranks", "-o", "ranks", "--report", "r.json").code == 0
    return ircli.load_all("ranks")


def test_calls_cost_what_their_bodies_do(ranks):
    called, flat = ircli.report_cost(ranks), ircli.report_cost(list(map(inline_calls, ranks)))
    assert (called.by_rank, called.rows, called.by_axes) == (flat.by_rank, flat.rows, flat.by_axes)
    moved = simulate(ranks, random_inputs(ircli.meaning(ircli.load("model.ir")))).received
    assert tuple(figures.recv_bytes for figures in called.by_rank.values()) == moved
    assert ircli.diff(ranks, list(map(inline_calls, ranks)), only="comm").equal


def test_the_partition_report_lists_a_functions_collectives_once(ranks):
    first, _ = json.loads(Path("r.json").read_text())["classes"]
    assert first["recv_bytes"] == ircli.report_cost(ranks).by_rank[0].recv_bytes
    assert {entry["count"] for entry in first["collectives"] if entry["kind"] == "reduce_scatter"} == {1, 2}
    kept, pruned = ([op["kind"] for op in first[side]] for side in ("kept", "pruned"))
    assert kept.count("call") == pruned.count("call") == 2 * 3
    assert kept.count("function") == pruned.count("function") == 2 * 2


def test_diff_sees_the_order_of_calls(cli, write):
    body = """
        input x : f32[4]
        function(name=f) body() {{
          a = all_reduce(x, group=[0, 1])
        }}
        function(name=g) body() {{
          b = all_gather(x, group=[0, 1])
        }}
        call(function={})
        call(function={})
        output x"""
    old, new = (write(f"{order}.ir", body.format(*order), "rank(0) world(2)") for order in ("fg", "gf"))
    assert cli("diff", old, new).code == 1
    assert "in another order" in cli("diff", old, new, "--only", "comm").out


def by_classes_above(ranks, whole):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(representatives, "_FEW_RANKS", ranks)
        return ircli.report_cost(whole)


@pytest.mark.filterwarnings("ignore:the loss")
@settings(max_examples=60)
@given(programs(random_program, train=0.25))
@example(ircli.load(REGRESSIONS / "unlike_ranks_empty_shard.ir"))
@example(ircli.load(REGRESSIONS / "unlike_ranks_partial_output.ir"))
@example(ircli.load(REGRESSIONS / "unlike_ranks_overlapping_meshes.ir"))
def test_representatives_give_the_figures_of_every_rank(whole):
    few = by_classes_above(0, whole)
    assert few.by_rank == by_classes_above(99, whole).by_rank
    assert few.estimate is not None


@pytest.mark.parametrize("mesh", [{"pp": 2, "dp": 2, "tp": 4}, {"pp": 4, "dp": 2, "tp": 3}])
def test_one_rank_per_stage_gives_the_times_of_all(model, mesh):
    whole = ircli.load(model(4), mesh=mesh, settings=["train.micro_batches=4", "train.clip_norm=1"])
    few, every = by_classes_above(0, whole), by_classes_above(99, whole)
    assert len(few.costs) < len(every.costs)
    assert (few.by_rank, few.bubble) == (every.by_rank, every.bubble)
    assert few.estimate.step_time == pytest.approx(every.estimate.step_time, rel=0.1 if mesh["tp"] == 3 else 1e-9)


def test_a_large_world_is_costed_by_its_classes(cli, model):
    report = cli("report", model(4, batch=2048), *PLAN[2:4], "--mesh", "pp=4,dp=256,tp=8", "--json").json
    assert sorted(rank for entry in report["by_rank"] for rank in entry["ranks"]) == list(range(8192))
    assert report["bubble"] == 1 / 2
    assert "one for each class" in report["notes"][0]
