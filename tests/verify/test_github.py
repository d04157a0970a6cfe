"""Findings as GitHub annotations."""

import json
import re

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


def places(findings, workspace="."):
    text = to_annotations(Verdict({"comm": Outcome("failed", tuple(findings))}), workspace)
    return re.findall(r"file=(.*?),line=(\d+)", text)


def test_paths_are_normalised(tmp_path, monkeypatch):
    (tmp_path / "work" / "sub").mkdir(parents=True)
    (tmp_path / "link").symlink_to("work")
    monkeypatch.chdir(tmp_path / "work" / "sub")
    files = {"../src/./a.py": "src/a.py", str(tmp_path / "work/sub/../b.py"): "b.py", "x/../../../c.py": "../../c.py"}
    findings = [Finding("deadlock", "", (), Location(file, 1)) for file in files]
    for workspace in ("..", tmp_path / "work", tmp_path / "link"):
        assert [file for file, _ in places(findings, workspace)] == list(files.values())


def test_the_first_ten_show_every_code_and_line():
    repeated = [Finding("wrong-scale", "", (), Location("a.py", 1, f"layers.{layer}")) for layer in range(12)]
    others = [Finding("wrong-scale", "", (), Location("a.py", 2)), Finding("no-match", "", (), Location("a.py", 3))]
    assert [line for _, line in places(repeated + others)] == ["1", "3", "2", *["1"] * 11]


@pytest.mark.parametrize(
    ("lines", "arguments"),
    [
        ("y = all_reduce(x, group=[0, 1], reduce=REDUCE) | from src/../model.py:12", ["ranks"]),
        ("z = identity(x) | from model.py:11\ny = exp(z) | from model.py:12", ["whole.ir", "ranks"]),
    ],
    ids=["comm", "proof"],
)
def test_a_generated_file_gives_way_to_the_users_line(tmp_path, monkeypatch, capsys, lines, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    (tmp_path / "ranks").mkdir()
    (tmp_path / "whole.ir").write_text("program p {\ninput x : f32[4]\ny = tanh(x)\noutput y\n}")
    for rank, reduce in enumerate(["sum", "max"]):
        text = f"program p rank({rank}) world(2) {{\ninput x : f32[4]\n{lines}\noutput y\n}}"
        (tmp_path / "ranks" / f"rank{rank}.ir").write_text(text.replace("REDUCE", reduce))
    assert run_command(["verify", *arguments, "--github"]) == 1
    assert re.search(r"(?m)^::\w+ file=model\.py,line=12,.*the op is at ranks/rank0\.ir:", capsys.readouterr().err)
