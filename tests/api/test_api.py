"""The public functions, as the manual shows them."""

import doctest
import json
import re

import pytest
from helpers import SAMPLES

import ircli
from ircli.cli import cli, run_command

DOCS = SAMPLES.parent / "docs"


def test_the_examples_of_the_manual(monkeypatch):
    monkeypatch.chdir(SAMPLES.parent)
    examples = "\n".join(re.findall(r"(?ms)^```pycon\n(.*?)^```", (DOCS / "api.md").read_text()))
    failed, tried = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(examples, {}, "api.md", None, 0))
    assert failed == 0 and tried > 15


def test_the_manual_has_every_public_name_and_every_command():
    api, commands = (DOCS / "api.md").read_text(), (DOCS / "commands.md").read_text()
    assert [name for name in ircli.__all__ if not re.search(rf"`{name}[`(]", api)] == []
    assert [name for name in cli.list_commands(None) if f"`ircli {name} " not in commands] == []


def test_a_partition_report_is_the_commands(tmp_path):
    path, file = str(SAMPLES / "prog.yaml"), tmp_path / "report.json"
    assert run_command(["partition", path, "--rank", "5", "-q", "--report", str(file)]) == 0
    assert json.loads(ircli.report_partition(ircli.load(path), [5]).render(".json")) == json.loads(file.read_text())


@pytest.mark.parametrize(
    "call", [lambda: ircli.diff([], []), lambda: ircli.report_cost([]), lambda: ircli.listing("op")]
)
def test_bad_arguments_are_input_errors(call):
    with pytest.raises(ircli.InputError):
        call()
