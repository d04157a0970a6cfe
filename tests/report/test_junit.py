"""The JUnit files of one CI job do not overwrite each other's cases."""

import io
from pathlib import Path
from xml.etree import ElementTree

import pytest


@pytest.mark.parametrize("command", ["verify", "report"])
def test_class_names_tell_programs_apart(cli, layers, monkeypatch, command):
    Path("other").mkdir()
    Path("plan.yaml").write_text("mesh: {dp: 2, tp: 1}")
    first, second = layers("p.ir", 1), layers("other/p.ir", 1)

    def class_name(*arguments, junit="j.xml"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path(first).read_bytes())))
        assert cli(command, *arguments, "--junit", junit).code == 0
        (name,) = {case.get("classname") for case in ElementTree.parse(junit).iter("testcase")}
        return name.removeprefix(f"ircli.{command}.")

    assert (class_name(first), class_name(second)) == ("p.ir", "other/p.ir")
    assert class_name(first, "--plan", "plan.yaml", "--mesh", "tp=2") == "p.ir plan.yaml tp=2"
    assert class_name("-", junit="piped.xml") == "piped.xml"
