"""Whole backward passes, through branches, loops and writes, against finite differences."""

import numpy as np
import pytest
from distributed_programs import random_program
from draws import programs
from hypothesis import given, settings

import ircli
from ircli.runtime import random_inputs, run_program

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")


@settings(max_examples=80)
@given(programs(random_program, control=True, train=True))
def test_gradient_along_a_random_direction(program):
    forward = ircli.optimize(program, ["functionalize"])
    backward = ircli.optimize(forward, ["backward"], verify_each=True)
    rng = np.random.default_rng(1)
    inputs = random_inputs(forward)
    directions = {entry.name: rng.normal(size=entry.value.shape) for entry in forward.inputs if entry.param}

    def loss(step):
        moved = {name: inputs[name].astype("f8") + step * direction for name, direction in directions.items()}
        return run_program(forward, inputs | moved, widen=True)["loss"]

    results = run_program(backward, inputs, widen=True)
    slope = sum((results.get(f"{name}.grad", 0) * direction).sum() for name, direction in directions.items())
    assert slope == pytest.approx((loss(1e-7) - loss(-1e-7)) / 2e-7, rel=1e-4, abs=1e-7)
