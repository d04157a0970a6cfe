"""A captured script makes the calls, and gets the numbers, that it does on real gloo processes."""

import ast
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import ircli
from ircli.analysis.aliasing import nbytes

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

SCRIPTS = Path(__file__).parent / "scripts"
SCRIPT = SCRIPTS / "features.py"
FEATURES = ["plain", "objects", "subgroups", "asynchronous", "batched", "autograd", "ddp", "dtensor", "fsdp"]
FEATURES += ["pipelining"]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPTS / "on_gloo.py", SCRIPT, folder]
    ranks = [subprocess.Popen(command, env=os.environ | loopback | {"RANK": str(rank)}) for rank in range(4)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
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


def calls_of(program):
    """As on_gloo.py logs them. Uneven shards are recorded as a barrier and an exchange with the whole group."""
    calls = []
    for op in program.ops:
        if not op.kind.communicates or op.kind.name == "wait":
            continue
        line, kind, attrs = op.origin.location.line, op.kind.name, op.attrs
        if kind == "exchange" and calls[-1][:2] == [line, "barrier"]:
            calls[-1] = [line, "all_to_all", [part.peer for part in attrs["sends"]], None, nbytes(*op.operands)]
        elif kind == "exchange":
            for kind, side, values in (("send", "sends", op.operands), ("recv", "recvs", op.results)):
                calls += [[line, kind, [part.peer], None, nbytes(values[part.tensor])] for part in attrs[side]]
        else:
            size = nbytes(*(op.results if kind in ("recv", "scatter") else op.operands))
            calls.append([line, kind, list(attrs.get("group") or [attrs["peer"]]), attrs.get("root"), size])
    return calls


def test_the_script_has_just_these_features():
    (loop,) = (node for node in ast.parse(SCRIPT.read_text()).body if isinstance(node, ast.For))
    assert [name.id for name in loop.iter.elts] == FEATURES


@pytest.mark.parametrize("rank", range(4))
def test_calls_are_those_of_gloo(real, programs, rank):
    def in_order(calls):  # within one batch, sends and receives have no order
        transfers = [[call for call in calls if call[1] == kind] for kind in ("send", "recv")]
        return [call for call in calls if call[1] not in ("send", "recv")], transfers

    expected = json.loads((real / f"calls{rank}.json").read_text())
    assert len(expected) > 50
    assert in_order(calls_of(programs[rank])) == in_order(expected)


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
