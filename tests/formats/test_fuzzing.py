"""A quick, seeded part of `fuzzing.py`."""

import subprocess
import sys

import fuzzing
import pytest
from fuzzing_seeds import TARGETS

CASES = {"text": 250, "yaml": 120, "plans": 120, "paddle-pir": 100, "paddle-json": 80, "stablehlo": 60, "pt2": 100}


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_file_is_refused_or_sound(target, tmp_path):
    groups = TARGETS[target]()
    outcomes = {fuzzing.try_case(groups, case, tmp_path / "case", seconds=30) for case in range(CASES[target])}
    assert outcomes == {"refused", "accepted"}, "some of the checks saw no case"


def test_the_fuzzer_runs_as_a_script():
    done = subprocess.run([sys.executable, fuzzing.__file__], capture_output=True, text=True)
    assert "TARGET is one of text, " in done.stderr
