"""A collective that a plug-in declares by its movement is typed, simulated, costed, matched and proved."""

import json
import subprocess
import sys

import numpy as np
import pytest

HEAD = """
from ircli.ir.attrs import AXIS, INT, RANKS
from ircli.ops.collectives import Movement, collective, communication
from ircli.runtime import kernel

def before(rank, group, **attrs):
    return group[: group.index(rank)]

def previous(rank, group, shift, **attrs):
    return [group[(group.index(rank) - shift) % len(group)]]

def neighbours(rank, group, **attrs):
    return [*previous(rank, group, 1), rank, *previous(rank, group, -1)]
"""
PLUGIN = f"""{HEAD}
collective("prefix_sum", "x", "", Movement(before, reduces=True))
collective("shift", "xs...", "", Movement(previous), shift=INT(1))
collective("halo", "x", "", Movement(neighbours, concat="axis"), axis=AXIS(0))

rounded = communication("rounded_sum", "x", "", group=RANKS)
rounded.types(lambda x, **attrs: x)
rounded.received(lambda results, x, group, **attrs: x.size * (len(group) - 1))
kernel(rounded)(lambda members, **attrs: [[sum(x.round() for (x,) in members)]] * len(members))
"""
X = np.arange(6, dtype=np.float32).reshape(3, 2) + 0.25
A, B, C = X[:1], X[1:2], X[2:]


@pytest.fixture
def ircli(tmp_path):
    def run(command, *arguments, plugin=PLUGIN):
        (tmp_path / "plugin.py").write_text(plugin)
        line = [sys.executable, "-m", "ircli", command, *arguments, "--load", "plugin.py"]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    np.savez(tmp_path / "x.npz", x=X)
    return run


def write_ranks(folder, body):
    (folder / "ranks").mkdir()
    for rank in range(3):
        lines = f"input x : f32[1, 2] piece[{rank}:{rank + 1} of 3, 0:2 of 2]; {body(rank)}".replace("; ", "\n")
        (folder / "ranks" / f"rank{rank}.ir").write_text(f"program p rank({rank}) world(3) {{\n{lines}\n}}\n")


@pytest.mark.parametrize(
    ("op", "expected", "most_bytes"),
    [
        ("prefix_sum", [0 * A, A, A + B], 16),
        ("shift", [C, A, B], 8),
        ("halo", [np.vstack(rows) for rows in ((C, A, B), (A, B, C), (B, C, A))], 16),
        ("rounded_sum", [[[6, 9]]] * 3, 4),
    ],
)
def test_values_and_bytes(ircli, tmp_path, op, expected, most_bytes):
    write_ranks(tmp_path, lambda rank: f"y{rank} = {op}(x, group=[0, 1, 2]); output y{rank}")
    assert ircli("run", "ranks", "--inputs", "x.npz", "-o", "y.npz").returncode == 0
    for rank, wanted in enumerate(expected):
        np.testing.assert_array_equal(np.load(tmp_path / "y.npz")[f"y{rank}"], wanted)
    assert ircli("report", "ranks", "--max-recv", str(most_bytes)).returncode == 0
    assert ircli("report", "ranks", "--max-recv", str(most_bytes - 1)).returncode == 1


@pytest.mark.parametrize(("shift", "proof"), [(1, "passed"), (2, "undecided")])
def test_the_proof_follows_the_movement(ircli, tmp_path, shift, proof):
    (tmp_path / "whole.ir").write_text("program p {\ninput x : f32[3, 2]\ny = tanh(x)\noutput y\n}\n")
    shard = lambda rank: f"piece[{(rank - 1) % 3}:{(rank - 1) % 3 + 1} of 3, 0:2 of 2]"  # noqa: E731
    write_ranks(tmp_path, lambda r: f"s = shift(x, group=[0, 1, 2], shift={shift}); y = tanh(s); output y {shard(r)}")
    verdict = json.loads(ircli("verify", "whole.ir", "ranks", "--checks", "structure,comm,proof", "--json").stdout)
    assert (verdict["checks"]["comm"], verdict["checks"]["proof"]) == ("passed", proof)


def test_members_must_agree(ircli, tmp_path):
    write_ranks(tmp_path, lambda rank: f"y{rank} = shift(x, group=[0, 1, 2], shift={1 + rank // 2}); output y{rank}")
    verdict = json.loads(ircli("verify", "ranks", "--json").stdout)
    assert [finding["code"] for finding in verdict["findings"]] == ["attribute-mismatch"]


@pytest.mark.parametrize(
    ("declaration", "told"),
    [
        ('collective("op", "x", "", Movement(concat="axis"))', "names the attribute 'axis'"),
        ('collective("op", "x", "", Movement(concat="axis", reduces=True), axis=AXIS(0))', "concatenates and reduces"),
        ('collective("op", "x", "", Movement(neighbours))', "has 3 senders, but the op neither"),
        ('collective("op", "x", "", Movement(lambda **attrs: [7]))', "the sender 7 is not in the group"),
        ('collective("op", "x", "", Movement(lambda rank: [rank]))', "the senders rule of op is called with"),
        ('kernel(collective("op", "x", "", Movement(reduces=True)))(print)', "follows from its movement"),
    ],
)
def test_a_wrong_declaration_is_refused(ircli, tmp_path, declaration, told):
    write_ranks(tmp_path, lambda rank: f"y{rank} = op(x, group=[0, 1, 2]); output y{rank}")
    done = ircli("opt", "ranks/rank0.ir", plugin=HEAD + declaration)
    assert done.returncode == (1 if "rank0.ir" in done.stderr else 2)  # an ill-formed rank program, or a bad plug-in
    assert told in done.stderr
