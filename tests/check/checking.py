"""Runs `ircli check` on a script's text."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from ircli.cli import run_command

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")


def check(script, capfd, *options, arguments=()):
    """The exit code, and the verdict as JSON."""
    Path("train.py").write_text(script)
    capfd.readouterr()
    code = run_command(["check", "--world", "2", "--json", *options, "train.py", *arguments])
    printed = capfd.readouterr()
    return code, json.loads(printed.out) if printed.out else printed.err
