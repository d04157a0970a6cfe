"""Shards that are no box: their arithmetic against numpy's, and rank programs that have them."""

import random

import numpy as np
import pytest

import ircli
from ircli.ir import IndexMap
from ircli.ir.index_maps import find_gap
from ircli.runtime.arrays import flat_indices

WHOLE = "ircli 1\nprogram p {\n input x : f32[4, 3]\n y = tanh(x)\n output y\n}"
RANK = """ircli 1
program p rank({rank}) world(2) {{
  input x : f32[{size}] piece([4, 3] {taken})
  y = tanh(x)
  output y piece([4, 3] {given})
}}"""
FLAT = [(5, "from 0, 5 by 1"), (7, "from 5, 7 by 1")]
STRIDED = [(6, "from 0, 2 by 6, 3 by 1"), (6, "from 3, 2 by 6, 3 by 1")]


def ranks(taken, given=None):
    pairs = enumerate(zip(taken, given or taken))
    return [ircli.parse(RANK.format(rank=rank, size=a[0], taken=a[1], given=b[1])) for rank, (a, b) in pairs]


def test_slices_come_back_from_their_map():
    rng = random.Random(0)
    for _ in range(300):
        shape = tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 4)))
        whole = np.arange(np.prod(shape)).reshape(shape)
        view = whole[tuple(slice(rng.randrange(size), None, rng.randint(1, 3)) for size in shape)]
        elements = IndexMap.of(int(view.flat[0]), zip(view.shape, (stride // 8 for stride in view.strides)))
        assert elements.fits(shape) and np.array_equal(flat_indices(elements), view.ravel())
        assert sorted(i for run in elements.runs() for i in range(*run)) == view.ravel().tolist()
        if (slices := elements.to_slices(shape)) is not None:
            assert np.array_equal(whole[np.ix_(*slices)].ravel(), view.ravel())
        assert IndexMap.of_box(shape, tuple((size // 2, size) for size in shape)).to_slices(shape)


def test_a_gap():
    assert find_gap([(0, 10)], [(4, 10), (0, 3)]) == (3, 4)
    assert find_gap([(2, 4), (6, 8)], [(0, 5), (5, 8)]) is None


@pytest.mark.parametrize("shards", [FLAT, STRIDED])
@pytest.mark.parametrize("form", ["text", "yaml"])
def test_they_are_stored_run_and_verified(shards, form):
    programs = [ircli.parse(ircli.write(each, form)) for each in ranks(shards)]
    x = np.random.default_rng(0).normal(size=(4, 3)).astype("f4")
    np.testing.assert_allclose(ircli.run(programs, {"x": x})["y"], np.tanh(x), rtol=1e-6)
    assert ircli.verify_ranks(programs, ircli.parse(WHOLE)).ok


def test_swapped_shards_and_holes_fail():
    assert ircli.verify_ranks(ranks(STRIDED, STRIDED[::-1]), ircli.parse(WHOLE)).exit_code == 1
    (finding,) = ircli.verify_ranks(ranks([FLAT[0], (6, "from 6, 6 by 1")]), ircli.parse(WHOLE)).findings
    assert finding.message == "no rank holds the elements 5:6 of output 'y'"


@pytest.mark.parametrize("elements", ["from 7, 6 by 1", "from 0, 5 by 1", "from 0, 2 by 1, 3 by 1"])
def test_elements_that_do_not_fit_are_refused(elements):
    with pytest.raises(ircli.IllFormed, match="which is not the elements"):
        ranks([(6, elements)])
