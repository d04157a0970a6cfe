"""Rank programs of random programs, read back from text, compute what one device does."""

import numpy as np
import pytest
from distributed_programs import random_program

import ircli
from ircli.runtime import random_inputs, run_program, simulate

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")


def check_against_one_device(seed, **kinds):
    program = ircli.parse(ircli.write(random_program(seed, **kinds), "yaml" if seed % 2 else "text"))
    meaning = ircli.meaning(program)
    inputs = random_inputs(meaning, seed)
    expected = run_program(meaning, inputs, widen=True)
    ranks = ircli.partition(program, verify_each=True)
    ranks = [ircli.parse(ircli.write(rank, "text" if seed % 2 else "yaml")) for rank in ranks]
    got = simulate(ranks, inputs, widen=True).outputs
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-7, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("seed", range(150))
def test_forward(seed):
    check_against_one_device(seed)


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_branches_loops_and_writes(seed):
    check_against_one_device(seed, control=True)


@pytest.mark.parametrize("seed", range(2000, 2060))
def test_training_steps(seed):
    check_against_one_device(seed, train=True, control=seed % 2 == 0)
