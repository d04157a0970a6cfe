"""A captured script makes the calls, and gets the numbers, that it does on real gloo processes."""

import ast
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from gloo_peer import ON_GLOO, logged_calls, recorded_calls, run_on_gloo

import ircli

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

SCRIPTS = Path(__file__).parent / "scripts"
SCRIPT = SCRIPTS / "features.py"
FEATURES = ["plain", "objects", "subgroups", "asynchronous", "batched", "autograd", "ddp", "dtensor", "fsdp"]
FEATURES += ["pipelining"]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    run_on_gloo([ON_GLOO, folder, SCRIPT, folder], 4)
    return folder


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    capture = ircli.capture_script(SCRIPT, [str(folder)], world=4, timeout=120)
    assert not capture.stuck
    capture.save(folder)
    return folder


@pytest.fixture(scope="module")
def programs(captured):
    return ircli.load_all(captured)


def test_the_script_has_just_these_features():
    (loop,) = (node for node in ast.parse(SCRIPT.read_text()).body if isinstance(node, ast.For))
    assert [name.id for name in loop.iter.elts] == FEATURES


@pytest.mark.parametrize("rank", range(4))
def test_calls_are_those_of_gloo(real, programs, rank):
    expected = logged_calls(real, rank)
    assert len(expected[0]) > 40
    assert recorded_calls(programs[rank]) == expected


@pytest.mark.parametrize("feature", FEATURES)
def test_numbers_are_those_of_gloo(real, captured, feature):
    for rank in range(4):
        got, expected = (json.loads((folder / f"numbers{rank}.json").read_text()) for folder in (captured, real))
        assert expected[feature]
        assert got[feature] == pytest.approx(expected[feature], rel=1e-4, abs=1e-6)


def test_it_verifies_in_both_forms(programs):
    for ranks in (programs, [ircli.parse(ircli.write(program, "yaml")) for program in programs]):
        outcomes = ircli.verify_ranks(ranks).outcomes
        assert (outcomes["structure"].status, outcomes["comm"].status) == ("passed", "passed")


def test_a_collective_in_an_autograd_function_is_of_the_backward_pass(programs):
    line = 1 + SCRIPT.read_text().splitlines().index("            dist.all_reduce(gradient)")
    (op,) = (op for op in programs[0].ops if op.kind.communicates and op.origin.location.line == line)
    assert op.origin.phase == "backward"
