"""Every gradient, by rule or through a decomposition, agrees with finite differences."""

import numpy as np
import pytest
from ops.examples import COMPUTING, Example, over_examples

from ircli.ir import lookup
from ircli.ir.rewriting.gradients import is_differentiable
from ircli.verify.rules.examining import examine
from ircli.verify.rules.gradients import gradients, slopes
from ircli.verify.rules.uses import Need

WITH_GRADIENTS = [kind for kind in COMPUTING if kind.operands and kind.name not in ("stop_gradient", "lost_gradient")]


@over_examples(WITH_GRADIENTS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the maximum of nothing is infinite
def test_gradient(kind, example):
    trial, rng = example.trial(kind), np.random.default_rng(1)
    for at, value in enumerate(trial.op.operands):
        if is_differentiable(value) and value.tensor.size and np.isfinite(trial.operands[at]).all():
            assert slopes(trial, at, rng).agree, f"operand {at}"


@over_examples(WITH_GRADIENTS)
def test_seeded_inputs_raise_no_alarm(kind, example):
    use = example.trial(kind).use
    assert examine(use, Need(sharded=False, gradients=frozenset(range(len(use.operands))))) == {}


def test_a_result_that_nothing_reads_has_a_gradient_of_zero():
    trial = Example(np.arange(3.0), sections=3).trial(lookup("split"))
    assert gradients(trial, [np.array([2.0]), None, np.array([5.0])])[0].tolist() == [2, 0, 5]


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "expected"),
    [
        ("stop_gradient", [[1, 2]], {}, [[0, 0]]),
        ("maximum", [[1, 2, 3], [2, 2, 2]], {}, [[0, 0.5, 1], [1, 0.5, 0]]),
        ("minimum", [[1, 2, 3], [2, 2, 2]], {}, [[1, 0.5, 0], [0, 0.5, 1]]),
        ("max", [[3, 1, 3]], {}, [[0.5, 0, 0.5]]),
        ("relu", [[-1, 0, 1]], {}, [[0, 0, 1]]),
        ("abs", [[-1, 0, 1]], {}, [[-1, 0, 1]]),
        ("prod", [[[2, 0, 3], [0, 0, 3]]], {"axis": 1}, [[[0, 6, 0], [0, 0, 0]]]),
        ("power", [[0, 0], [0, 2]], {}, [[0, 0], [0, 0]]),
        ("max_pool", [[[[5, 5]]]], {"size": 2}, [[[[1, 0]]]]),
    ],
)
def test_conventions_where_differences_say_nothing(name, operands, attrs, expected):
    trial = Example(*(np.array(x, float) for x in operands), **attrs).trial(lookup(name))
    got = gradients(trial, [np.ones(trial.op.results[0].shape)])
    assert [gradient.tolist() for gradient in got] == expected
