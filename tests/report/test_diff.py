import random
import re
from pathlib import Path

import pytest
from distributed_programs import random_program
from draws import programs
from helpers import REGRESSIONS
from hypothesis import given, settings

import ircli
from ircli.report.alignment import hunks
from ircli.report.diff.programs import diff_programs

WHOLE = """ircli 1
program p mesh(dp=2, tp=2) {
  plan activations = {"block:in": [dp, null], "*:in": [null, tp]}
  input x : f32[8@dp, 4]
  input c : bool[]
  param w : f32[4, 4@tp]
  h = matmul(x, w) needs([dp, -], _)  | from model.py:3 in block why "because"
  s = subtract(h, x)
  t = multiply(s, 0.0)
  m = softmax(t, axis=0)
  y = if(c) then {
    inner = exp(m)
    yield inner
  } else {
    yield m
  }
  output out = y
}
"""
RANK = """ircli 1
program p rank(0) world(4) {
  group tp = [0, 1]
  input x : f32[4] piece[0:4 of 8]
  s = all_reduce(x, group=tp)
  g = all_gather(s, group=[0, 2])
  output y = g piece[0:8 of 8]
}
"""


def edited(cli, text, old, new, *flags):
    changed = re.sub(old, new, text)
    assert changed != text
    Path("a.ir").write_text(text)
    Path("b.ir").write_text(changed)
    return cli("diff", "a.ir", "b.ir", *flags)


def changed_lines(result):
    return [line for line in result.out.splitlines() if re.match(r"[-+](?![-+])", line)]


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (WHOLE, r"\b(h|inner|y)\b", r"\1_renamed"),
        (WHOLE, r"\b[st]\b", lambda found: "t" if found[0] == "s" else "s"),
        (WHOLE, "model.py:3", "other.py:9"),
        (WHOLE, "because", "since"),
        (WHOLE, "program p", "\n\nprogram q"),
        (RANK, r"\btp\b", "pair"),
        (RANK, "group=tp", "group=[0, 1]"),
    ],
)
def test_what_does_not_count(cli, text, old, new):
    assert edited(cli, text, old, new) == (0, "", "")
    assert cli("diff", "a.ir", "b.ir", "--json").json == {"equal": True, "differences": []}


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (WHOLE, "tp=2", "tp=4"),
        (WHOLE, r"\[null, tp\]", "[tp, null]"),
        (WHOLE, r'("block:in": \[dp, null\]), (.*\])', r"\2, \1"),
        (WHOLE, r"\bx\b", "z"),
        (WHOLE, "f32", "f64"),
        (WHOLE, "8@dp", "8"),
        (WHOLE, "param w", "input w"),
        (WHOLE, r"4@tp\]", "4@tp] stop_gradient"),
        (WHOLE, r"\[dp, -\]", "[tp, -]"),
        (WHOLE, "block why", "block phase backward why"),
        (WHOLE, r"\(h, x\)", "(x, h)"),
        (WHOLE, r"0\.0", "-0.0"),
        (WHOLE, "axis=0", "axis=1"),
        (WHOLE, "exp", "log"),
        (WHOLE, "yield m", "yield t"),
        (WHOLE, "out = y", "result = y"),
        (WHOLE, "out = y", "out = m"),
        (RANK, r"\[0, 1\]", "[1, 0]"),
        (RANK, "0:4 of 8", "4:8 of 8"),
        (RANK, r"8 of 8\]", "8 of 8] term(sum, 0 of 2)"),
        (RANK, r"world\(4\)", "world(8)"),
        (WHOLE, r"4@tp\]", "4@tp] init(1.0)"),
        (WHOLE, r"4@tp\]", "4@tp] aliases(v)"),
        (WHOLE, "  input x", "  plan train = {loss: out}\n  input x"),
        (WHOLE, "out = y", "out = y : f32[8@tp, 4]"),
        (WHOLE, "  output", "  u = exp(w)\n  update w = u\n  output"),
        (RANK, r"0:8 of 8", "8:16 of 16"),
        (RANK, "group=tp", "group=tp, comm=1"),
        (RANK, "  output", "  wait(g)\n  output"),
    ],
)
def test_what_counts(cli, text, old, new):
    result = edited(cli, text, old, new)
    assert result.code == 1 and changed_lines(result)
    assert cli("diff", "a.ir", "b.ir", "--json").json["equal"] is False


def test_an_inserted_op_leaves_later_lines_alone(cli, write):
    def chain(kinds):
        ops = [f"v{i + 1} = {kind}(v{i})" for i, kind in enumerate(kinds)]
        return "\n".join(["input v0 : f32[4]", *ops, f"output y = v{len(kinds)}"])

    kinds = ["exp", "tanh", "relu"] * 100
    result = cli("diff", write("a.ir", chain(kinds)), write("b.ir", chain([*kinds[:150], "abs", *kinds[150:]])))
    assert changed_lines(result) == ["-  v152 = exp(v150)", "+  v151 = abs(v150)", "+  v152 = exp(v151)"]


@settings(max_examples=20)
@given(programs(random_program, control=True, train=0.5))
def test_a_program_equals_its_conversion_and_no_other(program):
    assert diff_programs(program, ircli.parse(ircli.write(program, "yaml"))).equal
    assert not diff_programs(program, ircli.load(REGRESSIONS / "gradient_of_many_facts.ir")).equal


@pytest.mark.parametrize("seed", range(100))
def test_hunks_turn_the_old_lines_into_the_new(seed):
    rng = random.Random(seed)
    old = rng.choices("abcdef"[: rng.randint(1, 6)], k=rng.randrange(60))
    new = list(old)
    for _ in range(rng.randrange(5)):
        at = rng.randint(0, len(new))
        new[at : at + rng.randrange(4)] = rng.choices("abxy", k=rng.randrange(4))
    patched = list(old)
    for heading, lines in reversed(hunks(old, new)):
        first, count, new_first, new_count = map(int, re.findall(r"\d+", heading))
        start, new_start = first - bool(count), new_first - bool(new_count)
        assert patched[start : start + count] == [line[1:] for line in lines if line[0] != "+"]
        patched[start : start + count] = replacement = [line[1:] for line in lines if line[0] != "-"]
        assert new[new_start : new_start + new_count] == replacement
    assert patched == new


def test_folders_are_compared_rank_by_rank(cli, layers):
    cli("partition", layers("p.ir", 1), "--all-ranks", "-o", "a")
    cli("partition", "p.ir", "--all-ranks", "-o", "b", "--format", "yaml")
    assert cli("diff", "a", "b").code == 0
    damaged = Path("a/rank2.ir")
    damaged.write_text(damaged.read_text().replace("reduce=sum", "reduce=max"))
    Path("b/rank3.yaml").unlink()
    assert [entry["ranks"] for entry in cli("diff", "a", "b", "--json").json["differences"]] == [[2], [3]]
    mixed = cli("diff", "p.ir", "a")
    assert mixed.code == 2 and "p.ir: a whole program cannot be compared" in mixed.err


def test_communication_of_a_longer_model(cli, layers):
    assert cli("diff", layers("a.ir", 2), layers("b.ir", 3), "--only", "comm") == (
        1,
        "--- a.ir (ranks 0-3)\n"
        "+++ b.ir (ranks 0-3)\n"
        "@@ receives 512 -> 768 bytes @@\n"
        "-2 x all_reduce(f32[4, 16]) -> f32[4, 16] over tp in layers.*.mlp, forward, 256 bytes each"
        " (group=[0, 1], reduce=sum)\n"
        "+3 x all_reduce(f32[4, 16]) -> f32[4, 16] over tp in layers.*.mlp, forward, 256 bytes each"
        " (group=[0, 1], reduce=sum)\n",
        "",
    )


def test_communication_ignores_computation_and_takes_ranks_beside_a_program(cli, layers):
    text = Path(layers("p.ir", 2)).read_text()
    assert edited(cli, text, "output y = h2", "z = relu(h2)\noutput y = z", "--only", "comm") == (0, "", "")
    cli("partition", "p.ir", "--all-ranks", "-o", "ranks")
    assert cli("diff", "ranks", "b.ir", "--only", "comm").code == 0


def test_communication_sees_other_partners_along_the_same_axis(cli, layers):
    result = cli("diff", layers("a.ir", 1), layers("b.ir", 1, "tp=2, dp=2"), "--only", "comm")
    assert [re.search(r"group=\[.*\]", line)[0] for line in changed_lines(result)] == ["group=[0, 1]", "group=[0, 2]"]


def test_communication_shows_no_change_for_a_renamed_group(cli):
    result = edited(cli, RANK, r"\btp\b|0, 2", lambda found: "pair" if found[0] == "tp" else "0, 3", "--only", "comm")
    assert [line.split("(")[0] for line in changed_lines(result)] == ["-1 x all_gather", "+1 x all_gather"]


def test_communication_sees_order_and_regions(cli, write):
    first, second = "send(x, peer=1)", "barrier(group=[0, 1])"

    def rank(name, ops):
        return write(name, f"input x : f32[4]\ninput c : bool[]\n{ops}\noutput x", "rank(0) world(2)")

    rank("a.ir", f"{first}\n{second}")
    swapped = cli("diff", "a.ir", rank("b.ir", f"{second}\n{first}"), "--only", "comm")
    assert swapped.code == 1 and "in another order" in swapped.out
    guarded = cli("diff", "a.ir", rank("c.ir", f"{first}\nif(c) then {{\n{second}\n}} else {{\n}}"), "--only", "comm")
    assert guarded.code == 1 and "region then" in guarded.out
