"""ircli's own partitions of random programs are proved, and no damaged one is proved unless it is still right."""

import re
import subprocess
import sys

import damage
import pytest
from distributed_programs import random_program
from helpers import REGRESSIONS, program

import ircli

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")


def test_whenever_the_proof_passes_the_simulation_agrees():
    counts = damage.campaign(48, random_program, control=0.35, train=0.25)
    assert counts["passed"], "no damaged program was proved, so none was simulated"


def test_a_campaign_runs_as_a_script():
    done = subprocess.run([sys.executable, damage.__file__, "1", "5"], capture_output=True, text=True)
    assert done.returncode == 0 and " cases, up to seed " in done.stdout, done.stderr


def test_a_wrong_condition_on_a_rank_that_yields_nothing_is_not_proved():
    body = """input x : f32[2@a]
        s = sum(x)
        c = greater(s, 0.0)
        y = if(c) then {
          t = max(x)
          yield t
        } else {
          u = min(x)
          yield u
        }
        output y"""
    whole = program(body, "a=2")
    first, second = (ircli.write(rank) for rank in ircli.partition(whole))
    second = re.sub(r"greater\(\S+,", "greater(s,", re.sub(r".*output.*\n", "", second))
    verdict = ircli.verify_ranks([ircli.parse(first), ircli.parse(second)], whole, checks=["proof"])
    assert (verdict.checks["proof"], verdict.findings[0].code) == ("undecided", "pending-reduction")


NESTED = """input x : f32[4@a]
    zero = full(shape=[], value=0, dtype=i64)
    go = less(zero, 3)
    n, total = while(go, zero, x) body(i, a) {
      m, inner = while(go, zero, a) body(j, b) {
        f = cast(j, dtype=f32)
        c = multiply(b, f)
        d = cos(c)
        j2 = add(j, 1)
        more = less(j2, 3)
        yield more, j2, d
      }
      i2 = add(i, 1)
      again = less(i2, 3)
      yield again, i2, inner
    }
    output total"""
STEP = "plan train = {loss: y, optimizer: {kind: sgd, lr: 0.25}}\nparam w : f32[4@a]\ny = sum(w)\noutput y"


@pytest.mark.parametrize(
    ("body", "old", "new", "code"),
    [(NESTED, "cast(j", "cast(i", "no-match"), (STEP, "init(0.25)", "init(2.5)", "initial-value")],
)
def test_look_alikes_are_told_apart(body, old, new, code):
    whole = program(body, "a=2")
    texts = [ircli.write(rank) for rank in ircli.partition(whole)]
    right, wrong = (
        ircli.verify_ranks([ircli.parse(text.replace(old, put)) for text in texts], whole, checks=["proof"])
        for put in (old, new)
    )
    assert (right.exit_code, wrong.ok, wrong.findings[0].code) == (0, False, code)


@pytest.mark.parametrize(
    "extra",
    [
        "stray = embedding(x, ids)",
        "on = full(shape=[], value=true, dtype=bool)\nwhile(on) body {\nyield on\n}",
    ],
)
def test_an_unread_op_that_may_stop_its_rank_is_not_proved(extra):
    whole = program("input x : f32[4]\ninput ids : i64[2]\ny = exp(x)\noutput y")
    rank = ircli.parse(ircli.write(ircli.partition(whole)[0]).replace("  output", f"{extra}\n  output"))
    assert ircli.verify_ranks([rank], whole, checks=["proof"]).checks["proof"] == "undecided"


def test_one_value_summed_twice_in_different_shardings_is_proved():
    assert damage.judge_mutants(ircli.load(REGRESSIONS / "summed_in_two_layouts.ir"))
