"""Manual regions, against what JAX computed on eight devices. shard_map_cases.py records the cases."""

from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import pytest
from helpers import SAMPLES, program

import ircli
from ircli.support.errors import InputError

FOLDER = Path(__file__).parent / "shard_map"
CASES = sorted(path.stem for path in FOLDER.glob("*.npz"))


def recorded(name, **options):
    tensors = dict(np.load(FOLDER / f"{name}.npz"))
    with NamedTemporaryFile(suffix=".mlir", buffering=0) as file:
        file.write(tensors.pop("text").tobytes())
        whole = ircli.load(file.name, **options)
    return whole, *({key: x for key, x in tensors.items() if key.startswith(side)} for side in ("arg", "out"))


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_one_device_and_the_ranks_compute_what_jax_does(name):
    whole, inputs, expected = recorded(name)
    assert_same(ircli.run(whole, inputs), expected)
    for distinct in (False, True):
        assert_same(ircli.run(ircli.partition(whole, distinct=distinct), inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_a_right_region_passes(name):
    assert ircli.verify_program(recorded(name)[0]).exit_code == 0


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", ["text", "yaml"])
def test_a_region_is_kept_in_both_forms(name, form):
    whole, inputs, expected = recorded(name)
    assert_same(ircli.run(ircli.partition(ircli.parse(ircli.write(whole, form))), inputs), expected)


def test_automatic_axes_are_partitioned_and_may_be_resized():
    whole, inputs, expected = recorded("some_axes", mesh={"tp": 2})
    ranks = ircli.partition(whole)
    assert [entry.value.shape for entry in ranks[0].inputs][1:] == [(8, 4), (4, 4)]
    assert_same(ircli.run(ranks, inputs), expected)
    with pytest.raises(InputError, match="written for dp=2"):
        recorded("some_axes", mesh={"dp": 4})


OWN = "input x : f32[8, 4]\nown = manual.split(x, over=tp, size=2, axis=0)\n"
DECLARED = "y = manual.replicated(z, over=tp, size=2)\noutput y"


@pytest.mark.parametrize("checks", [None, ["proof"]])
@pytest.mark.parametrize("size", [4, 2**40])
def test_a_missing_psum_is_found_at_any_size(size, checks):
    whole = program(OWN.replace("4]", f"{size}]") + "z = exp(own)\n" + DECLARED, "tp=2")
    verdict = ircli.verify_program(whole, checks=checks)
    assert verdict.exit_code == 1 and verdict.blame is None
    assert "not-replicated" in [finding.code for finding in verdict.findings]


def test_a_flag_that_is_rarely_raised_is_not_called_replicated():
    """Only the second rank raises it, and only on inputs that no search finds."""
    body = """input x : i32[2, 4]
        own = manual.split(x, over=tp, size=2, axis=0)
        square = multiply(own, own)
        total = sum(square)
        rest = remainder(total, 1000003)
        z = floor_divide(rest, 1000002)
        """
    whole = program(body + DECLARED, "tp=2")
    verdict = ircli.verify_program(whole, checks=["numeric"])
    assert verdict.exit_code == 3 and "not-replicated" in [finding.code for finding in verdict.findings]
    raising = np.array([[0, 0, 0, 0], [1000, 1, 1, 0]], "i4")
    assert ircli.verify_program(whole, inputs={"x": raising}).exit_code == 1


def test_products_of_the_ranks_own_shards_are_not_repeated_work(cli):
    assert "repeated-work" not in cli("report", SAMPLES / "jax_manual.mlir").err


def test_what_ranks_pass_round_is_not_called_wrong_without_a_run():
    passed = "got = manual.permute(own, over=tp, size=2, pairs=[[0, 1], [1, 0]])\nz = subtract(own, got)\n"
    codes = [
        ircli.verify_program(program(OWN.replace("4]", f"{size}]") + passed + DECLARED, "tp=2")).exit_code
        for size in (4, 2**40)
    ]
    assert codes == [1, 3]


def test_a_collective_in_one_ranks_branch_is_a_hang():
    body = """i = manual.axis_index(over=tp, size=2)
        c = equal(i, 0)
        z = if(c) then {
          s = manual.all_reduce(own, over=tp, size=2)
          yield s
        } else {
          yield own
        }
        y = manual.join(z, over=tp, size=2, axis=0)
        output y"""
    whole = program(OWN + body, "tp=2")
    assert ircli.verify_program(whole).checks["comm"] == "failed"
    with pytest.raises(InputError, match="under a condition that varies over tp"):
        ircli.run(whole, {"x": np.ones((8, 4), "f4")})


@pytest.mark.parametrize(
    ("body", "mesh", "message"),
    [
        ("output own", "tp=2", "output own varies over tp"),
        ("z = exp(own) : f32[4, 4@tp]\n" + DECLARED, "tp=2", "cannot also shard it"),
        ("z = manual.split(own, over=tp, size=2, axis=1)\n" + DECLARED, "tp=2", "varies over tp already"),
        ("z = exp(own)\n" + DECLARED, "tp=4", "is written for 2 ranks along tp"),
        ("z = manual.permute(own, over=tp, size=2, pairs=[[0, 1], [1, 1]])", "tp=2", "a target once"),
        ("z = manual.all_reduce(own, over=tp, size=2, groups=[[0], [0]])", "tp=2", "each of the 2 ranks once"),
    ],
)
def test_refusals(body, mesh, message):
    with pytest.raises(InputError, match=message):
        ircli.partition(program(OWN + body, mesh))


def test_the_ranks_are_held_against_the_plain_function():
    ranks = ircli.partition(ircli.load(SAMPLES / "jax_manual.mlir"))
    assert ircli.verify_ranks(ranks, ircli.load(SAMPLES / "jax_mlp.mlir")).exit_code == 1


WRAPPED = "n = less({0}, 0)\nm = add({0}, {1})\nj = where(n, m, {0})\ny = embedding(t, j)\noutput y"


@pytest.mark.parametrize(("own", "code"), [("y = embedding(t, i)\noutput y", 0), (WRAPPED.format("i", 3), 1)])
def test_negative_indices_count_only_if_the_ranks_take_them_from_the_end_too(own, code):
    ports = "input t : f32[4, 2]\ninput i : i32[3]\n"
    whole = program(ports + WRAPPED.format("i", 4))
    rank = ircli.parse(f"program p rank(0) world(1) {{\n{ports}{own}\n}}")
    assert ircli.verify_ranks([rank], whole).exit_code == code
    given = {"i": np.array([-1, 0, 1], "i4")}
    assert ircli.verify_ranks([rank], whole, inputs=given).exit_code == 1
