"""Findings as GitHub annotations."""

import json

import pytest

from ircli.cli import run_command
from ircli.support.errors import Location
from ircli.verify import Finding, Verdict, to_annotations
from ircli.verify.verdict import Outcome


def test_users_text_cannot_end_a_command_or_a_property():
    finding = Finding("deadlock", "50%\r\n::stop-commands::a,b", (0,), Location("a,b::c%\n.ir", 7), "wait")
    assert to_annotations(Verdict({"comm": Outcome("failed", (finding,))})) == (
        "::error file=a%2Cb%3A%3Ac%25%0A.ir,line=7,title=ircli verify%3A deadlock"
        "::50%25%0D%0A::stop-commands::a,b%0Ahint: wait\n"
    )


def test_the_instance_of_a_module_is_named():
    finding = Finding("deadlock", "it waits", (0,), Location("p.yaml", 7, "layers.3.mlp"))
    assert to_annotations(Verdict({"comm": Outcome("failed", (finding,))})).endswith("::in layers.3.mlp: it waits\n")


def test_a_doubt_is_a_warning_and_no_verdict_is_an_error():
    doubt = Outcome("undecided", (Finding("unknown", "cannot tell", (), Location("<stdin>", 3)),))
    verdict = Verdict({"comm": Outcome("passed"), "proof": doubt, "numeric": Outcome("skipped")}, has_meaning=True)
    warning, error = to_annotations(verdict).splitlines()
    assert warning == "::warning title=ircli verify%3A unknown::cannot tell"
    assert error.startswith("::error title=ircli verify::Undecided")


@pytest.mark.parametrize(
    ("actions", "flags", "shown"),
    [("", [], False), ("", ["--github"], True), ("true", [], True), ("true", ["--no-github"], False)],
)
def test_the_command_annotates_beside_clean_json(tmp_path, monkeypatch, capsys, actions, flags, shown):
    (tmp_path / "ranks").mkdir()
    for rank in (0, 1):
        text = f"program p rank({rank}) world(2) {{\n input x : f32[4]\n send(x, peer={1 - rank})\n}}\n"
        (tmp_path / "ranks" / f"rank{rank}.ir").write_text(text)
    monkeypatch.chdir(tmp_path / "ranks")
    monkeypatch.setenv("GITHUB_ACTIONS", actions)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    assert run_command(["verify", ".", "--json", *flags]) == 1
    out, err = capsys.readouterr()
    code = json.loads(out)["findings"][0]["code"]
    assert (f"\n::error file=ranks/rank0.ir,line=3,title=ircli verify%3A {code}::" in err) == shown
