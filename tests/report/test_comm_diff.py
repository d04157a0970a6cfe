"""`diff --only comm` sees waits, loops and branches, and no other computation."""

from pathlib import Path

import pytest

START = """input x : f32[2]
input z : f32[2]
a = all_reduce(x, group=[0, 1], use_calc_stream=false)
b = all_gather(z, group=[0, 1], use_calc_stream=false)
"""
FLIGHTS = START + "t = tanh(z); wait(a); wait(b); y = exp(a); send(x, peer=1); output y, b"
LOOP = """input x : f32[2]
i = full(shape=[], value=0.0); go = less(i, 4.0)
n, y = while(go, i, x) body(j, v) {
  s = all_reduce(v, group=[0, 1]); u = exp(s); barrier(group=[0, 1])
  k = add(j, 1.0); again = less(k, 4.0); yield again, k, u
}
output y"""
OPEN_LOOP = LOOP.replace("1.0", "0.5")
BRANCH = """input x : f32[2]
m = sum(x); c = greater(m, 1.0)
y = if(c) then {; s = all_reduce(x, group=[0, 1]); yield s; } else {; e = exp(x); yield e; }
output y"""
WRITTEN_FLAG = BRANCH.replace("c = greater", "two = multiply(m, 2.0); w = assign_out_(two, m); c = greater")
IN_PLACE = START + "w = assign_out_(a, x); wait(); y = exp(x); v = assign_out_(y, z); output y"
CHEAP_SIDE = BRANCH.replace(
    "all_reduce(x, group=[0, 1])", "identity(x); " + "; ".join(["send(x, peer=1)"] * 3)
).replace(
    "e = exp(x)",
    "i = full(shape=[], value=0); go = less(i, 4); n = while(go, i) body(j) {; send(x, peer=1); k = add(j, 1); "
    "again = less(k, 4); yield again, k; }; e = exp(x)",
)


@pytest.fixture
def compare(cli, write):
    def compare(body, old, new):
        assert old in body
        for name, text in (("a.ir", body), ("b.ir", body.replace(old, new))):
            write(name, text.replace("; ", "\n"), "rank(0) world(2)")
        return cli("diff", "a.ir", "b.ir", "--only", "comm")

    return compare


@pytest.mark.parametrize(
    ("body", "old", "new", "shown"),
    [
        (FLIGHTS, "wait(a); ", "", "+read the result of #1 without a wait"),
        (FLIGHTS, "wait(b); ", "", "+read the result of #2 without a wait"),
        (FLIGHTS, "wait(a); wait(b); y = exp(a)", "y = exp(a); wait(a); wait(b)", "+read the result of #1"),
        (FLIGHTS, "wait(b); y = exp(a); send(x, peer=1)", "y = exp(a); send(x, peer=1); wait(b)", "+wait for #2"),
        (FLIGHTS, "b = all_gather", "wait(a); b = all_gather", "+wait for #1"),
        (FLIGHTS, "(x, group=[0, 1], use_calc_stream=false)", "(x, group=[0, 1])", "use_calc_stream=False"),
        (START + "send(x, peer=1, use_calc_stream=false); wait(x)", "; wait(x)", "", "-wait for #3"),
        (IN_PLACE, "wait(); y = exp(x)", "y = exp(x); wait()", "+read the result of #1"),
        (
            IN_PLACE,
            "wait(); y = exp(x); v = assign_out_(y, z)",
            "y = exp(z); v = assign_out_(y, z); wait()",
            "overwrite",
        ),
        (LOOP, "4.0", "5.0", "+5 x all_reduce"),
        (LOOP, "1.0", "0.5", "+1 x all_reduce"),
        (OPEN_LOOP, "4.0", "5.0", "5.0"),
        (OPEN_LOOP, "0.5", "0.25", "0.25"),
        (OPEN_LOOP, "value=0.0", "value=1.0", "value=1.0"),
        (OPEN_LOOP.replace("; barrier(group=[0, 1])", ""), "all_reduce(v, group=[0, 1])", "abs(v)", "region body"),
        (CHEAP_SIDE, "(k, 4)", "(k, 9)", "+while, 9 trips"),
        (BRANCH, "greater", "less", "less("),
        (BRANCH, "sum(x)", "max(x)", "max("),
        (BRANCH, "e = exp(x)", "e = all_reduce(x, group=[0, 1])", "region else"),
        (WRITTEN_FLAG, "2.0", "3.0", "3.0"),
        (
            WRITTEN_FLAG,
            "w = assign_out_(two, m); c = greater(m, 1.0)",
            "c = greater(m, 1.0); w = assign_out_(two, m)",
            "writes",
        ),
    ],
)
def test_what_counts(compare, body, old, new, shown):
    result = compare(body, old, new)
    assert result.code == 1 and shown in result.out, result


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        (FLIGHTS, "exp", "log"),
        (FLIGHTS, "wait(a); wait(b)", "wait(b); wait(a)"),
        (FLIGHTS, "wait(a); wait(b)", "wait()"),
        (FLIGHTS, "t = tanh(z); wait(a)", "wait(a); t = tanh(z)"),
        (FLIGHTS, "send(x, peer=1)", "send(x, peer=1, use_calc_stream=true); wait(x)"),
        (LOOP, "exp", "log"),
        (LOOP, "4.0", "4"),
        (OPEN_LOOP, "exp", "log"),
        (OPEN_LOOP, "again", "more"),
        (BRANCH, "exp", "log"),
        (BRANCH.replace("all_reduce(x, group=[0, 1])", "abs(x)"), "greater", "less"),
    ],
)
def test_what_does_not(compare, body, old, new):
    assert compare(body, old, new) == (0, "", "")


def test_two_loops_are_not_one(cli, write):
    def loops(name, *bodies):
        ops = "input x : f32[2]; i = full(shape=[], value=0); go = less(i, 3)"
        for index, body in enumerate(bodies):
            ops += f"; n{index} = while(go, i) body(j) {{; {body}; k = add(j, 1); c = less(k, 3); yield c, k; }}"
        return write(name, ops.replace("; ", "\n"), "rank(0) world(2)")

    first, second = "send(x, peer=1)", "barrier(group=[0, 1])"
    result = cli("diff", loops("a.ir", f"{first}; {second}"), loops("b.ir", first, second), "--only", "comm")
    assert result.code == 1 and "+while, 3 trips" in result.out


def test_a_rank_that_is_missing_is_not_a_silent_one(cli, write):
    write("p.ir", "input x : f32[4@dp]\noutput x", "mesh(dp=4)")
    cli("partition", "p.ir", "--all-ranks", "-o", "ranks")
    assert cli("diff", "p.ir", "ranks", "--only", "comm").code == 0
    Path("ranks/rank2.ir").unlink()
    result = cli("diff", "p.ir", "ranks", "--only", "comm")
    assert result.code == 1 and "-the program of rank 2" in result.out
