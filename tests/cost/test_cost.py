import operator
import random
from pathlib import Path

import pytest
from distributed_programs import random_program
from draws import programs
from hypothesis import given, settings

import ircli
from ircli.runtime import random_inputs, simulate

RANK = "rank(0) world(4)"
EVERYONE = "group=[0, 1, 2, 3]"


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (f"y = all_reduce(x, {EVERYONE})", 2 * 3 * 96 // 4),
        ("y, z = all_reduce(x, half, group=[0, 1])", 96 + 12),
        ("y = all_reduce(x, group=[0])", 0),
        (f"y = all_gather(x, {EVERYONE})", 3 * 96),
        ("y = all_gather(x, group=[1, 0], sizes=[1, 4])", 24),
        (f"y = reduce_scatter(x, {EVERYONE})", 3 * 24),
        ("y = reduce_scatter(x, group=[2, 0, 1], axis=1, sizes=[4, 2, 0])", 2 * 32),
        (f"y = all_to_all(x, {EVERYONE}, split_axis=0, concat_axis=1)", 72),
        ("y = recv(peer=2) : bf16[5]", 10),
        ("send(x, peer=2)", 0),
        (f"barrier({EVERYONE})", 0),
        (f"y = barrier(count, {EVERYONE})", 6),
        (
            "y = exchange(x, sends=[{peer: 0, box: [[0, 1], [0, 6]]}], "
            "recvs=[{peer: 0, box: [[0, 1], [0, 6]]}, {peer: 3, box: [[1, 3], [0, 6]]}]) : f32[3, 6]",
            48,
        ),
        ("\n".join(f"y{i} = all_reduce(count, group=[0, 1, 2])" for i in range(3)), 16),  # 5 1/3 each
    ],
)
def test_bytes_of_each_op(cli, write, op, expected):
    write("r.ir", f"input x : f32[4, 6]\ninput half : f16[6]\ninput count : i32[]\n{op}\noutput x", RANK)
    report = cli("report", "r.ir", "--json").json
    assert report["recv_bytes"] == sum(row["bytes"] for row in report["collectives"]) == expected
    assert report["notes"] == ["the figures cover 1 of 4 ranks, without ranks 1-3"]


@pytest.mark.filterwarnings("ignore:the loss")
@settings(max_examples=60)
@given(programs(random_program, train=0.25))
def test_bytes_are_those_that_the_simulator_moves(whole):
    ranks = ircli.partition(whole)
    moved = simulate(ranks, random_inputs(ircli.meaning(whole))).received
    assert tuple(figures.recv_bytes for figures in ircli.report_cost(ranks).by_rank.values()) == moved


def test_layers_are_folded(cli, layers):
    result = cli("report", layers("p.ir", 3), "--json")
    report = result.json
    assert (result.code, result.err) == (0, "")
    assert (report["world"], report["recv_bytes"], report["matmul_flops"]) == (4, 3 * 256, 6 * 2 * 4 * 16 * 16)
    assert report["by_axes"] == [{"axes": ["tp"], "recv_bytes": 768}]
    peak = 6 * 1024 + 3 * 256  # the weights and the input, and one op's operand and result
    assert report["by_rank"] == [
        {"ranks": [0, 1, 2, 3], "recv_bytes": 768, "matmul_flops": 12288, "peak_memory_bytes": peak}
    ]
    (row,) = report["collectives"]
    assert "matmul contracts a sharded dimension" in row.pop("reason")
    del row["location"]
    facts = {"kind": "all_reduce", "axes": ["tp"], "module": "layers.*.mlp", "phase": "forward"}
    assert row == facts | {"count": 3, "bytes": 768}


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (["Net.Layer", "Net.Layer_1", "Net.Layer_12"], ["Net.Layer"]),
        (["block_0/fc1", "block_1/fc1", "block_1/fc2"], ["block_*/fc1", "block_*/fc2"]),
        (["0.experts.3", "1.experts.4"], ["*.experts.*"]),
    ],
)
def test_the_frameworks_module_paths_fold(cli, write, modules, expected):
    ops = [f'y{i} = all_reduce(x, group=[0, 1]) | in "{module}"' for i, module in enumerate(modules)]
    write("r.ir", "\n".join(["input x : f32[4]", *ops, "output x"]), RANK)
    assert [row["module"] for row in cli("report", "r.ir", "--json").json["collectives"]] == expected


def test_a_folder_of_ranks_costs_what_its_program_does(cli, layers):
    cli("partition", layers("p.ir", 2), "--all-ranks", "-o", "ranks")
    untold = {"stages": None, "configuration": None}
    assert cli("report", "ranks", "--json").json == cli("report", "p.ir", "--json").json | untold


def test_figures_are_the_largest_over_the_ranks(cli, write):
    body = """
        input x : f32[5@dp, 4] at(pp=0)
        param w : f32[4, 3] whole at(pp=1)
        y = matmul(x, w) : f32[5@dp, 3] at(pp=1)
        output y"""
    report = cli("report", write("p.ir", body, "mesh(pp=2, dp=2)"), "--json").json
    expected = [([0], 0, 0, 48), ([1], 0, 0, 32), ([2], 48, 72, 48 + 48 + 36), ([3], 32, 48, 48 + 32 + 24)]
    assert [tuple(entry.values()) for entry in report["by_rank"]] == expected
    assert (report["recv_bytes"], report["matmul_flops"]) == (48, 72)
    rows = [(row["kind"], row["axes"], row["bytes"]) for row in report["collectives"]]
    assert rows == [("send", ["pp"], 0), ("recv", ["pp"], 48)]


def test_a_composite_counts_the_products_inside_it(cli, write):
    Path("mine.py").write_text(
        "from ircli.ir import OpDef\nOpDef('cubed', 'x', 'x @ x @ x.').decomposition(lambda x: x @ x @ x)\n"
    )
    write("r.ir", "input x : f32[3, 3]\ny = cubed(x)\noutput y", RANK)
    try:
        assert cli("report", "r.ir", "--load", "mine.py", "--json").json["matmul_flops"] == 2 * 2 * 27
    finally:
        del ircli.ir.REGISTRY["cubed"]


def loop(start, step, comparison, bound):
    return f"""
        input x : f32[2, 2]
        input limit : i64[]
        first = full(shape=[], value={start}, dtype=i64)
        go = {comparison}(first, {bound})
        n, y = while(go, first, x) body(i, v) {{
          product = matmul(v, v)
          s = all_reduce(product, group=[0, 1])
          next = add(i, {step})
          again = {comparison}(next, {bound})
          yield again, next, s
        }}
        output y"""


@pytest.mark.parametrize("seed", range(60))
def test_a_loop_counts_by_its_trip_count(cli, write, seed):
    rng = random.Random(seed)
    names = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"}
    start, step, comparison, bound = rng.randint(-9, 9), rng.randint(-3, 3), rng.choice(list(names)), rng.randint(-9, 9)
    trips = next((n for n in range(99) if not getattr(operator, names[comparison])(start + n * step, bound)), None)
    report = cli("report", write("r.ir", loop(start, step, comparison, bound), RANK), "--json").json
    assert report["recv_bytes"] == report["matmul_flops"] == 16 * (1 if trips is None else trips)
    assert any("trip count" in note for note in report["notes"]) == (trips is None)


@pytest.mark.parametrize(
    "body",
    [
        loop(0, 1, "less", "limit"),
        loop(0, 1, "less", 5).replace("go =", "written = assign_out_(limit, first)\ngo ="),
    ],
    ids=["bound from outside", "counter overwritten"],
)
def test_a_loop_of_unknown_length_counts_once_with_a_note(cli, write, body):
    assert cli("report", write("r.ir", body, RANK), "--json").json["recv_bytes"] == 16
    assert "has no known trip count, and is counted once" in cli("report", "r.ir").out


def test_a_loop_that_counts_back_down_runs_as_often_as_the_first(cli, write):
    back = """
        left = greater(n, 0)
        m, z = while(left, n, y) body(j, u) {
          t = all_reduce(u, group=[0, 1])
          fewer = subtract(j, 1)
          more = greater(fewer, 0)
          yield more, fewer, t
        }
        output z"""
    write("r.ir", loop(0, 1, "less", 3).replace("output y", back), RANK)
    assert cli("report", "r.ir", "--json").json["recv_bytes"] == (3 + 3) * 16


def test_a_branch_counts_as_its_costliest_side_for_each_figure(cli, write):
    body = """
        input x : f32[2, 2]
        input c : bool[]
        y = if(c) then {
          a = all_reduce(x, group=[0, 1])
          b = matmul(a, a)
          yield b
        } else {
          d = all_reduce(x, group=[0, 1, 2, 3])
          yield d
        }
        output y"""
    report = cli("report", write("r.ir", body, RANK), "--json").json
    assert (report["recv_bytes"], report["matmul_flops"]) == (24, 16)
    assert [(row["count"], row["bytes"]) for row in report["collectives"]] == [(1, 24)]


@pytest.mark.parametrize(
    ("code", "words", "body"),
    [
        (
            "parameter-gathered",
            "the full parameter `w` (512 B) is gathered over tp",
            "input x : f32[8@tp, 16]\nparam w : f32[16@tp, 8]\nv = reshard(w) : f32[16, 8] whole\ny = add(v, 1.0)",
        ),
        (
            "logits-gathered",
            "the logits `scores` are gathered over tp",
            "input scores : f32[4, 8@tp]\ninput labels : i64[4] whole\n"
            "all = reshard(scores) : f32[4, 8] whole\ny = cross_entropy(all, labels)",
        ),
        (
            "repeated-work",
            "the same matmul `y` is computed by all 2 ranks of tp",
            "input x : f32[4, 4] whole\ny = matmul(x, x) : f32[4, 4] whole",
        ),
        ("fallback", "cumsum cannot work on shards of dimension 0", "input x : f32[8@tp]\ny = cumsum(x, axis=0)"),
    ],
)
def test_likely_mistakes_get_a_warning(cli, write, code, words, body):
    result = cli("report", write("p.ir", f"{body}\noutput y", "mesh(tp=2)"), "--json")
    assert result.code == 0
    assert code in [warning["code"] for warning in result.json["warnings"]]
    assert words in result.err and result.err.startswith("warning: p.ir:")
    assert cli("report", "p.ir", "-q").err == ""


def test_one_mistake_in_every_layer_is_one_warning(cli, layers):
    report = cli("report", layers("p.ir", 3, "dp=2, tp=2, idle=3"), "--json").json
    assert [(warning["code"], warning["module"]) for warning in report["warnings"]] == [
        ("repeated-work", "layers.*.mlp")
    ]


@pytest.mark.parametrize(("budget", "code"), [("1024", 0), ("1023", 1), ("1KiB", 0), ("1kB", 1), ("0.001025 MB", 0)])
def test_budget(cli, layers, budget, code):
    result = cli("report", layers("p.ir", 4), "--max-recv", budget, "--json")
    assert (result.code, result.json["recv_bytes"]) == (code, 1024)
    assert ("rank 0 receives 1,024 bytes" in result.err) == bool(code)
    assert ("4 x all_reduce over tp  layers.*.mlp" in result.err) == bool(code)


@pytest.mark.parametrize("budget", ["", "-1", "12 parsecs", "1G", "nan", "1.KiB"])
def test_a_budget_that_is_no_size(cli, layers, budget):
    result = cli("report", layers("p.ir", 1), "--max-recv", budget)
    assert (result.code, result.out) == (2, "")
    assert "64KiB" in result.err


def test_passes_that_make_no_rank_programs_are_refused(cli, layers):
    result = cli("report", layers("p.ir", 1), "-p", "dce")
    assert result.code == 2 and "p.ir: only finished rank programs have a cost" in result.err


def test_names_stay_text(cli, write):
    write("r.ir", 'input x : f32[4]\ny = all_reduce(x, group=[0, 1]) | in "[red]a\\u001b[2J:smile:"\noutput y', RANK)
    assert "[red]a\\x1b[2J:smile:" in cli("report", "r.ir").out
