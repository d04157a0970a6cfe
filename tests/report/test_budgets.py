"""A budget passes only on a complete figure."""

import operator
import random
from pathlib import Path

import numpy as np
import pytest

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
