"""Rank programs of random programs, read back from text, compute what one device does."""

import numpy as np
import pytest
from distributed_programs import random_program
from draws import FORMS, programs
from hypothesis import given, settings

import ircli
from ircli.runtime import random_inputs, run_program, simulate

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")


def check_against_one_device(program, forms):
    program = ircli.parse(ircli.write(program, forms[0]))
    meaning = ircli.meaning(program)
    inputs = random_inputs(meaning)
    expected = run_program(meaning, inputs, widen=True)
    ranks = ircli.partition(program, verify_each=True)
    ranks = [ircli.parse(ircli.write(rank, forms[1])) for rank in ranks]
    got = simulate(ranks, inputs, widen=True).outputs
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-7, atol=1e-8, err_msg=name)


@settings(max_examples=150)
@given(programs(random_program), FORMS)
def test_forward(program, forms):
    check_against_one_device(program, forms)


@settings(max_examples=60)
@given(programs(random_program, control=True), FORMS)
def test_branches_loops_and_writes(program, forms):
    check_against_one_device(program, forms)


@settings(max_examples=60)
@given(programs(random_program, train=True, control=0.5), FORMS)
def test_training_steps(program, forms):
    check_against_one_device(program, forms)
