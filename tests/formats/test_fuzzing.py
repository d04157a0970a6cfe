"""A quick, seeded part of `fuzzing.py`."""

import pytest
from fuzzing import try_case
from fuzzing_seeds import TARGETS

CASES = {"text": 250, "yaml": 120, "plans": 120, "paddle-pir": 100, "paddle-json": 80, "stablehlo": 60, "pt2": 100}


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_file_is_refused_or_sound(target, tmp_path):
    groups = TARGETS[target]()
    outcomes = {try_case(groups, number, tmp_path / "case", seconds=30) for number in range(CASES[target])}
    assert outcomes == {"refused", "accepted"}, "some of the checks saw no case"
