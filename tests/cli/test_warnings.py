"""A warning is accepted, or made fatal, by its code."""

import json
import re
import warnings
from pathlib import Path

import pytest
from helpers import SAMPLES

import ircli
from ircli.support.warning_policy import CODES

ROOT = SAMPLES.parent
UNREACHED = "unreached-parameter"


@pytest.fixture(autouse=True)
def programs(cli):
    """`spare.ir` warns in a pass, and `gathers.ir` has a lint in each of two modules."""
    Path("spare.ir").write_text("""program p {
        plan train = {loss: loss}
        param w : f32[4]
        param spare : f32[4]
        loss = sum(w)
        output loss
    }""")
    Path("gathers.ir").write_text("""program p mesh(tp=2) {
        param v : f32[8@tp]
        param w : f32[8@tp]
        a = exp(v) : f32[8] whole | in layers.0.attn
        b = reshard(w) : f32[8] whole | in layers.0.mlp
        c = reshard(v) : f32[8] whole | in layers.0.attn
        output b, c
    }""")


@pytest.mark.parametrize(
    "command", ["partition --rank 0", "verify", "report", "run --seed 0", "opt --pipeline meaning"]
)
def test_on_each_command(cli, command):
    command = [*command.split(), "spare.ir"]
    assert re.search(rf"(?m)^warning: spare.ir:4: .* \[{UNREACHED}\]$", cli(*command).err)
    assert UNREACHED not in cli(*command, "--accept", UNREACHED, "--fatal", "all").err
    assert "warning: spare.ir:4" in cli(*command, "--fatal", "newer-schema").err
    for code in (UNREACHED, "all"):
        told = cli(*command, "-q", "--fatal", code, exits=1).err
        assert told.startswith("error: fatal warning: spare.ir:4") and told.count(UNREACHED) == 1


def test_a_lint_is_accepted_for_one_module(cli):
    def modules(*flags, exits):
        report = json.loads(
            cli("report", "gathers.ir", "--json", "--fatal", "parameter-gathered", *flags, exits=exits).out
        )
        assert report["ok"] == (not exits)
        return [warning["module"] for warning in report["warnings"]]

    assert modules(exits=1) == ["layers.*.mlp", "layers.*.attn"]
    assert modules("--accept", "parameter-gathered:layers.*.attn", exits=1) == ["layers.*.mlp"]
    assert modules("--accept", "parameter-gathered:layers.*", exits=0) == []


def test_a_fatal_warning_is_in_every_output_and_beside_other_failures(cli):
    flags = ("--fatal", "all", "--max-memory", 1, "--markdown", "c.md", "--junit", "j.xml", "--github", "-q")
    told = cli("report", "spare.ir", *flags, exits=1).err
    assert "over the budget" in told and "\nfatal warning: spare.ir:4" in told
    assert f"::error file=spare.ir,line=4,title=ircli report%3A {UNREACHED}::" in told
    assert f"**Fatal:** `{UNREACHED}` at `spare.ir:4`" in Path("c.md").read_text()
    assert f'<failure type="{UNREACHED}"' in Path("j.xml").read_text()
    assert "::warning file=spare.ir" in cli("report", "spare.ir", "--github").err
    assert not cli("report", "spare.ir", "--github", "-q").err


def test_verify_has_a_fatal_warning_in_every_output(cli):
    flags = ("verify", "spare.ir", "--json", "--junit", "j.xml", "--github", "-q", "--fatal")
    result = cli(*flags, "all", exits=1)
    verdict = json.loads(result.out)
    assert (verdict["ok"], verdict["checks"]["proof"], verdict["checks"]["warnings"]) == (False, "passed", "failed")
    assert [(each["code"], each["location"]) for each in verdict["findings"]] == [(UNREACHED, "spare.ir:4")]
    assert f'<failure type="{UNREACHED}"' in Path("j.xml").read_text()
    assert "::error file=spare.ir,line=4," in result.err
    assert json.loads(cli(*flags, "newer-schema").out)["ok"]


def test_a_lint_that_is_accepted_leaves_the_partition_report(cli):
    command = ("partition", "gathers.ir", "--rank", 0, "--report", "r.md")
    for accepted, left in [((), 2), (("--accept", "parameter-gathered:*.attn"), 1)]:
        cli(*command, *accepted)
        assert Path("r.md").read_text().count("**Warning** `parameter-gathered`") == left


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("report --fatal falback", "did you mean 'fallback'"),
        ("report --accept all", "no warning has the code 'all'"),
        ("report --fatal fallback:layers.*", "no warning has the code"),
        ("report --accept fallback:", "lacks its pattern"),
        (f"report --accept {UNREACHED}:layers.*", "names no module"),
        ("report --accept fallback --fatal fallback", "both accepted and fatal"),
        ("report --fatal fallback --accept fallback", "both accepted and fatal"),
        ("verify --fatal logits-gathered", "only `ircli report` gives"),
    ],
)
def test_a_code_that_can_take_no_effect_is_refused(cli, command, words):
    assert words in cli(*command.split(), "spare.ir", exits=2).err


def test_rank_programs_cannot_show_repeated_work(cli):
    cli("partition", "gathers.ir", "--all-ranks", "-o", "ranks")
    assert "can take no effect" in cli("report", "ranks", "--fatal", "repeated-work", exits=2).err


def test_in_python():
    with warnings.catch_warnings(action="error"), ircli.handle_warnings(accept=[UNREACHED]):
        ircli.meaning(ircli.load("spare.ir"))
    report = ircli.report_cost(ircli.load("gathers.ir"))
    fatal = ircli.handle_warnings(accept="parameter-gathered:*.mlp", fatal="all")
    with pytest.raises(ircli.CheckFailed, match=r"^[^\n]*attn[^\n]*$"), warnings.catch_warnings(action="ignore"), fatal:
        verdict = report.judge()
        report.warn()
    assert verdict.checks == {"warnings": "failed"} and report.judge().ok


def test_a_fatal_warning_decides_what_was_undecided():
    with pytest.raises(ircli.CheckFailed, match=r"cannot tell\nfatal warning"), ircli.handle_warnings(fatal="all"):
        ircli.meaning(ircli.load("spare.ir"))
        raise ircli.Undecided("cannot tell")


def test_the_source_and_the_manual_have_the_same_codes():
    source = "".join(path.read_text() for folder in ("ircli", "passes") for path in (ROOT / folder).rglob("*.py"))
    assert set(re.findall(r'\b(?:warn|_lint_at)\(\s*"([^"]*)"', source)) == set(CODES)
    section = (ROOT / "docs/commands.md").read_text().partition("## Warnings")[2].partition("\n## ")[0]
    assert set(re.findall(r"(?m)^\| `([a-z][a-z-]*)` \|", section)) == set(CODES)
