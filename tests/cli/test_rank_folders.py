"""Edits to rank files are kept, and a folder never holds the ranks of two partitions."""

import gzip
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ENVIRONMENT

import ircli
from ircli.capture import Capture
from ircli.capture.link import Recording
from ircli.capture.paddle import merge_recordings
from ircli.formats import detect

ALL = "partition old.ir --all-ranks -q -o ranks"
NEW = "partition new.ir --all-ranks -q -o ranks"


@pytest.fixture
def do(cli):
    for name, factor in (("old", 2), ("new", 3)):
        Path(f"{name}.ir").write_text(
            f"program p mesh(dp=2) {{\ninput x : f32[4@dp]\ny = multiply(x, {factor})\noutput y\n}}"
        )
    return lambda line, exits=0: cli(*line.split(), exits=exits)


def contents(folder="."):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def rewrite(name, change):
    packed, path = name.endswith(".gz"), Path(name)
    text = change((gzip.decompress(path.read_bytes()) if packed else path.read_bytes()).decode()).encode()
    path.write_bytes(gzip.compress(text) if packed else text)


def refused(do, line, cause):
    before = contents()
    assert cause in do(line, exits=2).err
    assert contents() == before


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ("--all-ranks -o ranks", "ranks/rank1.ir"),
        ("--all-ranks -o ranks", "ranks/report.md"),
        ("--distinct -o ranks --format yaml", "ranks/rank0.yaml"),
        ("--rank 1 -o ranks/", "ranks/rank1.ir"),
        ("--rank 1 -o ranks/rank1.ir", "ranks/rank1.ir"),
        ("--rank 1 -o one.txt", "one.txt"),
        ("--all-ranks -o all.ir", "all.ir"),
        ("--all-ranks -o all.yaml.gz", "all.yaml.gz"),
    ],
)
def test_a_checkout_is_no_edit_and_a_comment_is_one(do, options, file):
    do(f"partition new.ir {options}")
    rewrite(file, lambda text: "\ufeff" + text.replace("\n", "\r\n"))
    do(f"partition old.ir {options}")
    rewrite(file, lambda text: text + "# mine\n")
    for source in ("old.ir", "new.ir"):
        refused(do, f"partition {source} {options} --report r.json", "was edited")


def test_an_edited_rank_is_judged_by_its_content_and_no_command_replaces_it(do):
    do(ALL)
    rewrite("ranks/rank1.ir", lambda text: text.replace("multiply(x, 2)", "multiply(2, x)"))
    do("verify old.ir ranks")
    for line in (
        f"{ALL} --mesh dp=1",
        f"{ALL} --format yaml",
        "opt new.ir -o ranks/rank1.ir",
        "run new.ir --seed 0 -o ranks/rank1.ir",
    ):
        refused(do, line, "was edited")
    do("opt ranks/rank1.ir -o ranks/rank1.yaml")
    os.remove("ranks/rank1.ir")
    refused(do, ALL, "cannot tell")
    do("opt ranks/rank1.yaml -o mine.ir")
    do("opt ranks/rank0.ir -p dce -o mine.ir")


def test_a_stream_without_its_comment_is_not_replaced(do):
    do("partition old.ir --all-ranks -o all.yaml")
    rewrite("all.yaml", lambda text: re.sub("  # written.*", "", text))
    refused(do, "partition old.ir --all-ranks -o all.yaml", "did not write")


def test_a_file_without_a_digest_is_replaced_only_by_its_equal(do):
    do(ALL)
    signed = contents()
    for name in os.listdir("ranks"):
        rewrite(f"ranks/{name}", lambda text: re.sub(r", digest \w+", "", text))
    refused(do, NEW, "cannot tell")
    do(ALL)
    assert contents() == signed


@pytest.mark.parametrize("name", ["rank9.ir", "rank0.ir.bak"])
def test_a_file_that_would_be_read_with_the_new_ranks_is_in_the_way(do, name):
    do(ALL)
    Path("ranks", name).write_text("program mine rank(9) world(10) {\n}\n")
    refused(do, NEW, name)


@pytest.mark.parametrize("output", ["ranks", "ranks/rank1.ir"])
def test_one_rank_joins_only_its_own_partition(do, output):
    do(ALL)
    do(f"partition ./old.ir --rank 1 -o {output}")
    refused(do, f"partition new.ir --rank 1 -o {output}", "another partition")


def test_a_capture_knows_its_table_of_groups(tmp_path):
    def save(ring):
        files = {"program.pir": "{\n}\n", "rank0.pir": "{\n}\n", "groups.json": f'{{"{ring}": [0]}}'}
        Capture(merge_recordings({0: Recording(files)}), {}).save(tmp_path)

    save(1), save(2)
    rewrite(str(tmp_path / "groups.json"), lambda text: text.replace("2", "7"))
    with pytest.raises(ircli.InputError, match=r"groups\.json"):
        save(2)


def test_a_kill_at_any_moment_leaves_no_mixture_that_is_read(do, monkeypatch):
    do(ALL)
    old, moments = contents("ranks"), []

    def watched(call):
        return lambda *a, **k: (moments.append(shutil.copytree("ranks", f"at{len(moments)}")), call(*a, **k))[1]

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "link", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        do(NEW)
    new, kinds = contents("ranks"), set()
    for folder in moments:
        left = {name: data for name, data in contents(folder).items() if name.startswith("rank")}.items()
        assert left <= old.items() or left <= new.items()
        kinds.add(unfinished := Path(folder, ".ircli-unfinished").exists())
        assert unfinished or len(left) == 2
        do(f"report {folder}", exits=2 * unfinished)
        do(NEW.replace("-o ranks", f"-o {folder}"))
        assert contents(folder) == new
    assert kinds == {False, True}


@pytest.mark.parametrize("failing", range(5))
def test_a_rename_that_fails_undoes_the_others(do, monkeypatch, failing):
    do(f"{ALL} --report r.md")
    replace, calls = os.replace, iter(range(100))
    monkeypatch.setattr(os, "replace", lambda *a: replace(*a) if next(calls) != failing else os.mkdir("."))
    refused(do, f"{NEW} --report r.md", "cannot write")


def test_a_folder_that_is_written_while_it_is_read_is_refused(do, monkeypatch):
    do(ALL)
    read = detect.read_bytes

    def overtaken(path):
        if path.name == "rank1.ir":
            subprocess.run(["ircli", *NEW.split()], env=ENVIRONMENT, check=True)
        return read(path)

    monkeypatch.setattr(detect, "read_bytes", overtaken)
    assert "while it was read" in do("verify ranks", exits=2).err


def test_a_second_writer_waits_for_the_first(do):
    pause = "lambda *_: (print(flush=True), sys.stdin.read(), rename(*_))"
    code = f"import os, sys, ircli.cli; rename = os.replace; os.replace = {pause}; ircli.cli.main()"
    command = [sys.executable, "-P", "-c", code, *ALL.split(), "--mesh", "dp=4"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        do("opt old.ir -o ranks/whole.ir")  # must leave a live writer's temporary files alone
        second = subprocess.Popen(["ircli", *NEW.split()], env=ENVIRONMENT)
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(2)
        first.communicate()
    assert (first.returncode, second.wait()) == (0, 0)
    assert sorted(os.listdir("ranks")) == ["rank0.ir", "rank1.ir", "report.md", "whole.ir"]
    do("verify new.ir ranks")


def test_private_ranks_are_private_from_the_first_byte(do, monkeypatch):
    do(ALL)
    for path in Path("ranks").iterdir():
        path.chmod(0o600)
    write, modes = Path.write_bytes, []
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: (modes.append(path.stat().st_mode), write(path, data)))
    do(f"{NEW} --mesh dp=4")
    assert {mode & 0o777 for mode in [*modes, *(path.stat().st_mode for path in Path("ranks").iterdir())]} == {0o600}
