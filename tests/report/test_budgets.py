"""A budget passes only on a complete figure."""

import operator
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES

import ircli
from ircli.ir.opdef import REGISTRY

ALONE = "rank(0) world(1)"
PLUGIN = """from ircli.ir.attrs import RANKS
from ircli.ops.collectives import communication
communication("ring_sum", "x", "", group=RANKS).types(lambda x, **attrs: x)
"""


def loop(bound, step, work="s = mean(v)\nu = subtract(v, s)"):
    return f"""input x : f32[64@dp]
        i = full(shape=[], value=0.0)
        go = less(i, {bound})
        n, y = while(go, i, x) body(j, v) {{
          {work}
          k = add(j, {step})
          again = less(k, {bound})
          yield again, k, u
        }}
        output y"""


@pytest.mark.parametrize(
    ("body", "flags", "code"),
    [
        (loop(2.0, 1.0), "--max-recv 8 --max-memory 1MiB", 0),
        (loop(3.0, 1.0), "--max-recv 8", 1),
        (loop(50.0, 0.5), "--max-recv 4", 3),
        (loop(50.0, 0.5), "--max-recv 3", 1),
        (loop(50.0, 0.5), "--max-memory 1MiB", 3),
        (loop(50.0, 0.5), "--max-memory 1", 1),
        (loop(50.0, 0.5), "--max-memory 1MiB --max-recv 3", 1),
        (loop(50.0, 0.5), "", 0),
        (loop(50.0, 0.5, "u = exp(v)"), "--max-recv 0", 0),
    ],
)
def test_a_loop_of_unknown_length(cli, write, body, flags, code):
    result = cli("report", write("p.ir", body, "mesh(dp=2)"), *flags.split(), "--json")
    assert result.code == code and result.json["world"] == 2
    assert code != 3 or "the loop at p.ir:6 has no known trip count" in result.err


@pytest.mark.parametrize("budget", ["--max-recv", "--max-memory"])
def test_a_missing_rank(cli, layers, budget):
    cli("partition", layers("p.ir", 1), "--all-ranks", "-o", "ranks")
    cli("partition", "p.ir", "--distinct", "-o", "classes")
    assert cli("report", "ranks", budget, "1GB").code == cli("report", "classes", budget, "1GB").code == 0
    Path("ranks/rank2.ir").unlink()
    for ranks, missing in (("ranks", "rank 2"), ("ranks/rank0.ir", "ranks 1-3")):
        result = cli("report", ranks, budget, "1GB")
        assert result.code == 3 and f"without {missing}" in result.err
        assert cli("report", ranks, budget, 1).code == 1


def test_an_opaque_op_hides_memory_but_no_traffic(cli, write):
    write("r.ir", "x = opaque(target=data) : f32[4]", ALONE)
    flags = (("--max-memory", 16), ("--max-memory", 15), ("--max-recv", 0))
    assert [cli("report", "r.ir", *each).code for each in flags] == [3, 1, 0]


def test_the_collective_of_a_plugin_has_no_known_cost(cli, write, request):
    request.addfinalizer(lambda: REGISTRY.pop("ring_sum"))
    Path("mine.py").write_text(PLUGIN)
    ircli.load_plugin("mine.py")
    Path("ranks").mkdir()
    for rank in (0, 1):
        body = "input x : f32[4]\na = ring_sum(x, group=[0, 1])\nb = all_reduce(a, group=[0, 1])\noutput b"
        write(f"ranks/rank{rank}.ir", body, f"rank({rank}) world(2)")
    assert [cli("report", "ranks", "--max-recv", size).code for size in (15, 16, 1000)] == [1, 3, 3]


def test_every_budget_that_is_passed_is_named(cli, layers):
    result = cli("report", layers("p.ir", 1), "--max-recv", 1, "--max-memory", 2)
    assert result.code == 1
    assert "receives 256 bytes, which is 255 over the budget of 1" in result.err
    assert "over the budget of 2" in result.err


TWO_AXES = """input a : f32[8] partial(tp=sum)
    input b : f32[64] partial(dp=sum, tp=sum)
    input c : f32[2] partial(dp=sum)
    output x = a : f32[8] whole, y = b : f32[64] whole, z = c : f32[2] whole"""
TP, BOTH, DP = 32, 384, 8  # 2(n-1)/n of each input's bytes


@pytest.mark.parametrize("target", ["p.ir", "ranks"])
def test_traffic_over_two_axes_counts_in_full_for_each(cli, write, target):
    cli("partition", write("p.ir", TWO_AXES, "mesh(dp=2, tp=2)"), "--all-ranks", "-o", "ranks")
    assert cli("report", target, "--max-recv", f"tp={TP + BOTH},dp={DP + BOTH}", "--max-recv", "1kB").code == 0
    budgets = (f"tp={TP + BOTH - 1}", f"dp={DP + BOTH - 2}", TP + BOTH + DP - 3)
    result = cli("report", target, *(word for budget in budgets for word in ("--max-recv", budget)))
    assert result.code == 1
    for words in ("along tp, which is 1 over", "along dp, which is 2 over", "bytes, which is 3 over"):
        assert words in result.err


def test_each_axis_takes_the_side_of_a_branch_that_is_worst_for_it(cli, write):
    Path("ranks").mkdir()
    for rank in range(4):
        body = f"""group tp = [{rank // 2 * 2}, {rank // 2 * 2 + 1}]
            group dp = [{rank % 2}, {rank % 2 + 2}]
            input c : bool[]
            input small : f32[2]
            input large : f32[64]
            if(c) then {{
              s = all_reduce(small, group=tp)
            }} else {{
              l = all_reduce(large, group=dp)
            }}"""
        write(f"ranks/rank{rank}.ir", body, f"rank({rank}) world(4)")
    assert [cli("report", "ranks", "--max-recv", f"tp={size}").code for size in (7, 8)] == [1, 0]


def test_traffic_outside_any_group_leaves_a_tight_budget_undecided(cli):
    cli("partition", SAMPLES / "prog.yaml", "--all-ranks", "-o", "ranks")
    axes = {tuple(each["axes"]): each["recv_bytes"] for each in cli("report", "ranks", "--json").json["by_axes"]}
    sizes = (axes["tp",] - 1, axes["tp",], axes["tp",] + axes[()])
    assert [cli("report", "ranks", "--max-recv", f"tp={size}").code for size in sizes] == [1, 3, 0]


def test_a_budget_on_step_time(cli, layers, write):
    time = cli("report", layers("p.ir", 2), "--json").json["step_time_s"]
    for budget, code in ((f"{time!r}s", 0), (f"{time * 1.01e9}ns", 0), (f"{time * 0.99e6}us", 1), ("450 ms", 0)):
        result = cli("report", "p.ir", "--max-step-time", budget)
        assert result.code == code and ("over the budget" in result.err) == bool(code)
    write("loop.ir", loop(50.0, 0.5), "mesh(dp=2)")
    assert [cli("report", "loop.ir", "--max-step-time", budget).code for budget in ("1s", "0s")] == [3, 1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-recv pt=1", "'pt', which is no mesh axis"),
        ("--max-recv dp*tp=1", "no mesh axis"),
        ("--max-recv =1", "no mesh axis"),
        ("--max-recv tp=", "is no size"),
        ("--max-recv 1,000", "is no size"),
        ("--max-recv tp=1 --max-recv tp=2", "given twice"),
        ("--max-recv 1 --max-recv 2", "given twice"),
        ("--max-step-time 450", "with its unit"),
        ("--max-step-time 1m", "with its unit"),
        ("--max-step-time nans", "with its unit"),
    ],
)
def test_a_budget_that_is_unclear_is_refused_before_any_pass(cli, layers, flags, words):
    result = cli("report", layers("p.ir", 1), *flags.split(), "--print-after", "all")
    assert result.code == 2 and words in result.err and "# after" not in result.err


def test_budgets_in_python(layers):
    report = ircli.report_cost(ircli.load(layers("p.ir", 1)))
    report.check_budgets(recv_by_axis={"tp": 256, "dp": 0}, step_time=1.0)
    with pytest.raises(ircli.CheckFailed, match=r"(?s)256 bytes along tp.*step time is"):
        report.check_budgets(recv_by_axis={"tp": 255}, step_time=0.0)
    for limits in ({"recv_by_axis": {"pp": 1}}, {"step_time": float("nan")}, {"recv": -1}):
        with pytest.raises(ircli.InputError):
            report.check_budgets(**limits)


def test_an_undecided_budget_raises_in_python(write):
    report = ircli.report_cost(ircli.load(write("p.ir", loop(50.0, 0.5), "mesh(dp=2)")))
    for check in (report.check_recv, report.check_memory):
        with pytest.raises(ircli.IrcliError, match="cannot tell") as caught:
            check(10**6)
        assert caught.value.exit_code == 3


NARROW = {"i8": (np.int8, 127), "u8": (np.uint8, 255), "f16": (np.float16, 2048), "f32": (np.float32, 2**24)}
COMPARISONS = {"less": operator.lt, "greater_equal": operator.ge, "not_equal": operator.ne}


def test_a_trip_count_is_known_only_while_the_counter_is_exact():
    rng, known = random.Random(0), 0
    for _ in range(400):
        dtype, comparison = rng.choice(list(NARROW)), rng.choice(list(COMPARISONS))
        number, edge = NARROW[dtype]
        edge, room = rng.choice([edge, 12]), 9 * dtype.startswith("f")
        start, step, bound = edge - rng.randrange(12), rng.randint(1, 5), edge - rng.randint(-room, 12)
        move = rng.choice(["add", "subtract"])
        text = f"""program p rank(0) world(2) {{
          input x : f32[1]
          i = full(shape=[], value={start}, dtype={dtype})
          go = {comparison}(i, {bound})
          n = while(go, i) body(j) {{
            s = all_reduce(x, group=[0, 1])
            k = {move}(j, {step})
            again = {comparison}(k, {bound})
            yield again, k
          }}
        }}"""
        counter, trips = np.array([start], number), 0
        while COMPARISONS[comparison](counter, number(bound)) and trips < 3000:
            counter, trips = getattr(np, move)(counter, number(step)), trips + 1
        report = ircli.report_cost(ircli.parse(text))
        if not any("trip count" in note for note in report.notes):
            assert min(report.recv_bytes // 4, 3000) == trips, text
            known += 1
    assert 100 < known < 400


def test_a_stack_that_fills_as_another_empties_is_counted_in_full(cli, write):
    def counted(name, carried, args, work, yielded):
        return f"""{name}_n, {name}_a, {name}_b = while(go, i, {carried}) body({name}_j, {args}) {{
            {work}
            {name}_k = add({name}_j, 1)
            {name}_again = less({name}_k, 10)
            yield {name}_again, {name}_k, {yielded}
        }}"""

    body = [
        "input x : f32[100]\ni = full(shape=[], value=0, dtype=i32)\ngo = less(i, 10)",
        "a = stack_new() : stack<f32[100]>\nb = stack_new() : stack<f32[100]>",
        counted("fill", "a, x", "s, v", "e = exp(v)\npushed = stack_push(s, e)", "pushed, e"),
        counted(
            "move", "fill_a, b", "p, q", "rest, top = stack_pop(p)\nt = exp(top)\nmore = stack_push(q, t)", "rest, more"
        ),
        "big = full(shape=[10000], value=1.0)\nleft, last = stack_pop(move_b)\noutput big, last",
    ]
    peak = cli("report", write("r.ir", "\n".join(body), ALONE), "--json").json["peak_memory_bytes"]
    assert 0 <= peak - (400 + 10 * 400 + 40000) < 16
