"""Release 0915b38 left out a seed of 0, and drew one mask for all iterations. What it made of forward.ir still does."""

from pathlib import Path

import numpy as np
import pytest

import ircli

CASE = Path(__file__).with_name("dropout")


def assert_unchanged(programs):
    results, stored = ircli.run(programs, {}), ircli.load_tensors(CASE / "expected.npz")
    assert results.keys() == stored.keys()
    for name in stored:
        np.testing.assert_allclose(results[name], stored[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", ["ranks.ir", "ranks.yaml"])
def test_rank_programs_keep_their_masks(name):
    ranks = ircli.load_all(CASE / name)
    assert_unchanged(ranks)
    assert ircli.verify_ranks(ranks, ircli.load(CASE / "step.ir")).checks["proof"] == "passed"


def test_a_step_keeps_one_mask_for_both_passes():
    step = ircli.load(CASE / "step.ir")
    assert_unchanged(step)
    assert_unchanged(ircli.parse(ircli.write(step)))


def test_the_program_that_they_came_from_draws_other_masks_now():
    assert ircli.verify_ranks(ircli.load_all(CASE / "ranks.ir"), ircli.load(CASE / "forward.ir")).exit_code == 1
