"""Outputs are whole or absent, and neither an input nor a stranger's file is ever replaced."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ENVIRONMENT, SAMPLES

PROG = SAMPLES / "prog.yaml"
BY_HAND = "ircli 1\nprogram mine rank(9) world(10) {\n}\n"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_folder_holds_the_ranks_of_the_last_run_and_all_that_others_put_there(cli):
    cli("partition", PROG, "--all-ranks", "-o", "ranks", "--format", "yaml")
    Path("ranks/notes.txt").write_text("mine")
    cli("partition", PROG, "--all-ranks", "-o", "ranks", "--mesh", "dp=1,tp=1")
    assert sorted(os.listdir("ranks")) == ["notes.txt", "rank0.ir", "rank1.ir", "report.md"]


def test_a_rank_program_by_someone_else_is_not_replaced(cli):
    Path("rank3.ir").write_text(BY_HAND)
    assert "rank3.ir: ircli did not write this" in cli("partition", PROG, "--all-ranks", "-o", ".", exits=2).err
    assert contents() == {Path("rank3.ir"): BY_HAND.encode()}


def test_a_report_by_someone_else_stays(cli):
    Path("report.md").write_text("# My thesis\n")
    assert "report.md: ircli did not write this" in cli("partition", PROG, "--all-ranks", "-o", ".").err
    assert Path("report.md").read_text() == "# My thesis\n" and Path("rank7.ir").exists()


@pytest.mark.parametrize(
    "command",
    [
        "opt prog.yaml -o prog.yaml",
        "opt prog.yaml -o link.yaml",
        "opt ranks -o ranks/rank1.ir",
        "partition prog.yaml --rank 0 -o ./ranks/../prog.yaml",
        "partition prog.yaml --plan train.yaml --rank 0 -o train.yaml",
        "partition prog.yaml --rank 0 -o both.md --report both.md",
        "verify prog.yaml ranks --junit ranks/rank0.ir",
        "report prog.yaml --html prog.yaml",
        "run prog.yaml --seed 0 -o prog.yaml",
        "run prog.yaml --seed 0 --inputs in.npz -o in.npz",
        "init",
    ],
)
def test_an_input_is_not_overwritten(cli, command):
    for name in ("prog.yaml", "train.yaml"):
        shutil.copy(SAMPLES / name, name)
    os.symlink("prog.yaml", "link.yaml")
    np.savez("in.npz", x=np.ones((8, 16), "f4"))
    cli("partition", "prog.yaml", "--all-ranks", "-o", "ranks")
    before = contents()
    told = cli(*command.split(), exits=2).err
    assert contents() == before and any(cause in told for cause in ("overwritten", "one name", "exists already"))


def test_a_file_on_standard_input_is_an_input(tmp_path):
    with open(shutil.copy(PROG, tmp_path / "p.yaml")) as file:
        done = subprocess.run(["ircli", "opt", "-", "-o", file.name], stdin=file, capture_output=True, env=ENVIRONMENT)
    assert done.returncode == 2 and (tmp_path / "p.yaml").read_text() == PROG.read_text()


@pytest.mark.parametrize(
    ("failure", "code"), [(OSError(errno.ENOSPC, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_failure_halfway_leaves_the_earlier_ranks(cli, monkeypatch, failure, code):
    cli("partition", PROG, "--all-ranks", "-o", "ranks")
    before, write, written = contents(), Path.write_bytes, []

    def fail_at_the_third(path, data):
        written.append(write(path, data[:100]))
        if len(written) == 3:
            raise failure

    monkeypatch.setattr(Path, "write_bytes", fail_at_the_third)
    cli("partition", PROG, "--all-ranks", "-o", "ranks", "--mesh", "dp=1", exits=code)
    assert contents() == before


def test_ctrl_c_while_files_are_renamed_waits_for_the_last(cli, monkeypatch):
    cli("partition", PROG, "--all-ranks", "-o", "ranks")
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (signal.raise_signal(signal.SIGINT), replace(*paths)))
    cli("partition", PROG, "--all-ranks", "-o", "ranks", "--mesh", "dp=1", exits=130)
    assert len(os.listdir("ranks")) == 5
    cli("verify", PROG, "ranks", "--mesh", "dp=1")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_command_leaves_no_temporary_file(tmp_path, number):
    stop = f"lambda *_: (write(*_), os.kill(os.getpid(), {number:d}), time.sleep(60))"
    code = f"import os, time, pathlib, ircli.cli; P = pathlib.Path; write = P.write_bytes; P.write_bytes = {stop}"
    command = [sys.executable, "-P", "-c", f"{code}; ircli.cli.main()", "opt", PROG, "-o", tmp_path / "out.ir"]
    done = subprocess.run(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    assert done.returncode == 128 + number and not os.listdir(tmp_path)


def test_a_signal_while_files_are_renamed_does_not_turn_success_into_failure(tmp_path):
    stop = "lambda *_: (rename(*_), os.kill(os.getpid(), 15))"
    code = f"import os, ircli.cli; rename = os.replace; os.replace = {stop}; ircli.cli.main()"
    command = [sys.executable, "-P", "-c", code, "opt", PROG, "-o", tmp_path / "out.ir"]
    assert subprocess.run(command).returncode == 0 and os.listdir(tmp_path) == ["out.ir"]


PRINTING = [["opt", PROG], ["list", "ops"], ["report", PROG], ["verify", PROG, "--json"], ["inspect", PROG]]


@pytest.mark.parametrize("command", PRINTING, ids=lambda command: command[0])
def test_a_closed_pipe_ends_quietly(command):
    ours, theirs = os.pipe()
    os.close(ours)
    done = subprocess.run(["ircli", *command], stdout=theirs, stderr=subprocess.PIPE, env=ENVIRONMENT)
    os.close(theirs)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("command", PRINTING, ids=lambda command: command[0])
def test_a_full_disk_behind_standard_output_is_one_error(command):
    with open("/dev/full", "w") as full:
        done = subprocess.run(["ircli", *command], stdout=full, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "no space left" in done.stderr


def shell(line, folder):
    command = ["sh", "-c", f"ircli {line}".replace("PROG", f"'{PROG}'")]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=ENVIRONMENT)


@pytest.mark.parametrize(
    "line",
    [
        "--version",
        "opt PROG -o /dev/stdout",
        "list ops",
        "inspect PROG",
        "partition PROG --rank 0 --report r.md",
        "verify PROG --checks structure --json --junit j.xml",
        "report PROG --html r.html",
        "run PROG --seed 0 --save ck -o -",
    ],
)
def test_output_for_a_closed_stream_is_one_error_and_no_file_is_written(tmp_path, line):
    done = shell(f"{line} >&-", tmp_path)
    assert (done.returncode, done.stderr.count("\n"), os.listdir(tmp_path)) == (2, 1, []), done.stderr


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2</dev/null"])
def test_a_command_that_needs_no_stream_does_without(tmp_path, redirection):
    assert shell(f"partition PROG --all-ranks -o ranks {redirection}", tmp_path).returncode == 0
    assert shell(f"verify PROG ranks --checks comm {redirection}", tmp_path).returncode == 0
    assert shell(f"opt - {redirection}", tmp_path).returncode == 2


def test_a_failed_check_still_writes_its_report(cli):
    cli("report", PROG, "--html", "r.html", "--max-recv", "1", exits=1)
    assert os.listdir() == ["r.html"]


def test_a_name_in_an_error_steers_neither_terminal_nor_runner(cli):
    told = cli("opt", "\x1b[2J\n::error::x", exits=2).err
    assert "\x1b" not in told and "\n::" not in told
