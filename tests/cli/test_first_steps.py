"""What a new user meets: help, starters, completion and colours."""

import json
import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import ENVIRONMENT, SAMPLES

import ircli
from ircli.cli import cli as group

COMMANDS = group.list_commands(None)


def examples_of(cli, *command):
    return re.findall(r"(?m)^ +(ircli .*)$", cli(*command, "--help").out.partition("Examples:")[2])


@pytest.mark.parametrize("command", [(), *zip(COMMANDS)], ids=" ".join)
def test_the_examples_in_the_help_work(cli, command):
    examples = examples_of(cli, *command)
    assert len(examples) >= 2
    if command in [("capture",), ("check",), ("export",)]:  # they need a framework, so only their options are checked
        for example in examples:
            group.get_command(None, *command).make_context(*command, shlex.split(example)[2:])
        return
    if command not in [(), ("init",)]:
        for step in ("init", "init plan", "partition prog.yaml --all-ranks -o ranks", "opt prog.yaml -o prog.ir"):
            cli(*step.split())
        np.savez("in.npz", x=np.ones((8, 16), "f4"), up=np.ones((16, 64), "f4"), down=np.ones((64, 16), "f4"))
    for example in examples:
        piped = ""
        for part in example.split(" | "):
            piped = cli(*part.split()[1:], stdin=piped).out


def test_the_starter_program_is_proved_also_as_a_training_step(cli):
    text = ircli.starter()
    for program in (text, re.sub(r"(?m)^# (train:|  \w+:)", r"\1", text)):
        assert json.loads(cli("verify", "--json", stdin=program).out)["checks"]["proof"] == "passed"
    assert "update up" in cli("opt", "-", "--pipeline", "meaning", stdin=program).out


def test_a_plan_for_a_program_works_as_it_stands_and_with_its_comments_taken_out(cli):
    layers = "".join(f"param layers.{n}.w : f32[6, 6]\nh{n + 1} = matmul(h{n}, layers.{n}.w)\n" for n in range(3))
    Path("p.ir").write_text(f"program p {{\ninput h0 : f32[4, 6]\n{layers}cost = sum(h3)\noutput cost\n}}\n")
    plan = cli("init", "--for", "p.ir", "-o", "-").out
    assert '  # "layers.*.w": [null, null]   # f32[6, 6], 3 of them\n' in plan
    edited = re.sub(r"(?m)^# (train:|  \w+:)", r"\1", plan).replace('# "layers.*.w": [null,', '"layers.*.w": [tp,')
    for text, shape in ((plan, "f32[6, 6]"), (edited, "f32[3, 6]")):
        Path("plan.yaml").write_text(text)
        assert f"param layers.2.w : {shape}" in cli("partition", "p.ir", "--plan", "plan.yaml", "--rank", 0).out
        cli("verify", "p.ir", "--plan", "plan.yaml")


def test_version_and_a_misspelt_command(cli):
    assert cli("--version").out == f"ircli, version {ircli.__version__}\n"
    assert "did you mean 'verify'?" in cli("verfy", exits=2).err


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("par", "plain,partition"),
        ("verify --che", "plain,--checks"),
        ("opt --load trap.py p -p lower", "plain,lower-reshards"),
        ("opt p --pipeline mean", "plain,meaning"),
        ("run p", "file,p"),
    ],
)
def test_completion_offers_words_and_runs_no_plug_in(tmp_path, words, offered):
    (tmp_path / "trap.py").write_text("print('ran')")
    asked = {"_IRCLI_COMPLETE": "bash_complete", "COMP_WORDS": f"ircli {words}", "COMP_CWORD": str(len(words.split()))}
    done = subprocess.run(["ircli"], cwd=tmp_path, capture_output=True, text=True, env=ENVIRONMENT | asked)
    assert done.stdout.split() == [offered]


def show_on_terminal(command, **variables):
    ours, theirs = os.openpty()
    env = {name: value for name, value in ENVIRONMENT.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen(["ircli", *command.split()], cwd=SAMPLES, stdout=theirs, stderr=theirs, env=env | variables):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the terminal's other end is closed
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    os.close(ours)
    return shown


@pytest.mark.parametrize("plain", [{"NO_COLOR": "1"}, {"TERM": "dumb"}], ids=str)
def test_a_partitions_summary_is_plain_where_the_terminal_asks(plain):
    command = "partition prog.yaml --rank 1"
    assert b"\x1b[1m" in show_on_terminal(command) and b"\x1b" not in show_on_terminal(command, **plain)


@pytest.mark.parametrize("command", ["verify prog.yaml", "diff prog.yaml transformer.ir"])
def test_no_color(command):
    def has_colours(**variables):
        return bool(re.search(rb"\x1b\[(?:\d+;)*3\d", show_on_terminal(command, **variables)))

    assert has_colours() and not has_colours(NO_COLOR="1")
