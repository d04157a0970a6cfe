"""A folder with a file for every rank is read once per class, and no file is taken on trust."""

import json

import pytest
from helpers import SAMPLES

import ircli
from ircli.cli import run_command
from ircli.formats import class_folders
from ircli.ir.rank_classes import expand_classes

WHOLE = [str(SAMPLES / "prog.yaml"), "--mesh", "dp=4,tp=4"]


@pytest.fixture
def folder(tmp_path):
    assert run_command(["partition", *WHOLE, "--all-ranks", "-q", "-o", str(tmp_path)]) == 0
    return tmp_path


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def test_few_files_are_parsed_and_the_classes_are_the_ranks(folder, monkeypatch):
    parsed, read_rank = [], class_folders.read_rank
    monkeypatch.setattr(class_folders, "read_rank", lambda *given: parsed.append(given) or read_rank(*given))
    classes = class_folders.read_classes(folder)
    assert len(parsed) == 2 * len(classes) == 16
    assert ircli.diff(expand_classes(classes), ircli.load_all(folder)).equal


def test_a_comment_changes_nothing(folder):
    edit(folder / "rank31.ir", "\n}", "\n  # mine\n}")
    assert ircli.diff(expand_classes(class_folders.read_classes(folder)), ircli.load_all(folder)).equal


@pytest.mark.parametrize("rank", [16, 17, 31])
@pytest.mark.parametrize(("old", "new"), [("reduce=sum", "reduce=max"), ("world(32)", "world(33)")])
def test_one_damaged_rank_is_found(folder, capsys, rank, old, new):
    edit(folder / f"rank{rank}.ir", old, new)
    assert run_command(["verify", *WHOLE, str(folder), "--json"]) == 1
    assert rank in json.loads(capsys.readouterr().out)["findings"][0]["ranks"]
