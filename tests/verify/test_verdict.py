import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console
from spelling import ranks, whole

import ircli.runtime
import ircli.verify
from ircli.ir import IllFormed
from ircli.support.errors import InputError
from ircli.verify import CHECKS, Finding, Verdict, ill_formed_verdict, render_verdict, to_junit, verify
from ircli.verify.verdict import Outcome

STATUS = {"p": "passed", "f": "failed", "u": "undecided", "s": "skipped"}


@pytest.mark.parametrize(
    ("statuses", "has_meaning", "named", "code"),
    [
        ("ppss", False, None, 0),
        ("pfss", False, None, 1),
        ("ppsp", True, None, 0),
        ("ppup", True, None, 0),
        ("pppu", True, None, 0),
        ("ppsf", True, None, 1),
        ("ppsu", True, None, 3),
        ("ppss", True, None, 3),
        ("ppss", True, ("structure", "comm"), 0),
        ("ppsp", True, CHECKS, 3),
        ("ppup", True, CHECKS, 0),
        ("ppus", True, ("structure", "comm", "proof"), 3),
        ("ssss", False, ("numeric",), 3),
        ("suss", False, ("comm",), 3),
        ("puss", False, None, 3),
        ("pupp", True, None, 3),
    ],
)
def test_exit_codes(statuses, has_meaning, named, code):
    found = {"f": (Finding("wrong-value", "It differs."),)}
    outcomes = {name: Outcome(STATUS[letter], found.get(letter, ())) for name, letter in zip(CHECKS, statuses)}
    verdict = Verdict(outcomes, has_meaning, named)
    assert (verdict.exit_code, verdict.to_json()["ok"]) == (code, code == 0)
    suite = ElementTree.fromstring(to_junit(verdict, "p.ir"))[0]
    assert (suite.get("failures"), suite.get("errors")) == (str(int(code == 1)), str(int(code == 3)))


def test_json():
    report = json.loads(json.dumps(verify(None, ranks("barrier(group=[0, 1])", "")).to_json()))
    assert report["checks"] == {"structure": "passed", "comm": "failed", "proof": "skipped", "numeric": "skipped"}
    (finding,) = report["findings"]
    assert (finding["code"], finding["ranks"], finding["location"]) == ("missing-participant", [0, 1], "rank0.ir:2")


def test_a_check_that_was_not_asked_for_is_reported_only_if_it_fails():
    assert verify(whole(""), ranks("barrier(group=[0, 1])", ""), ["numeric"]).checks["comm"] == "failed"
    assert verify(None, ranks(""), ["comm"]).checks["structure"] == "skipped"


def test_an_unknown_check():
    with pytest.raises(InputError, match="did you mean 'numeric'"):
        verify(None, ranks(""), ["numerics"])


def test_rank_programs_that_are_refused_as_they_are_read():
    with pytest.raises(IllFormed) as refused:
        ranks("input x : f32[2]; y = add(x)")
    verdict = ill_formed_verdict(refused.value)
    assert (verdict.exit_code, verdict.checks["structure"]) == (1, "failed")
    assert str(verdict.findings[0].location) == "rank0.ir:3"


def printed(verdict):
    console = Console(file=io.StringIO(), width=200)
    console.print(render_verdict(verdict))
    return console.file.getvalue()


def test_the_summary_says_what_ranks_alone_can_show():
    assert "Structure and communication only" in printed(verify(None, ranks("")))


def test_users_text_stays_text():
    verdict = ill_formed_verdict(IllFormed("[bold]<a> & :smile: \x1b[2J[/red]"))
    assert "[bold]<a> & :smile: \\x1b[2J[/red]" in printed(verdict)
    assert "[bold]<a> & :smile:" in ElementTree.fromstring(to_junit(verdict, "p.ir")).find(".//failure").text


def test_every_code_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "verify.md").read_text()
    sources = [
        file
        for package in ("comm", "ir", "runtime/inputs", "verify")
        for file in (Path(ircli.__file__).parent / package).rglob("*.py")
    ]
    codes = {code for file in sources for code in re.findall(r'"([a-z]+(?:-[a-z]+)+)"', file.read_text())}
    assert {code for code in codes - {"system-out", "micro-batch", "zero-bubble"} if f"`{code}`" not in manual} == set()
