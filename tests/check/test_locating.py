"""Finding a rank's elements by their values, against the indices that they were taken by."""

import numpy as np
import pytest

from ircli.check.locating import Haystack, find_places, fit_index_map, join_keys
from ircli.runtime.arrays import flat_indices

INDICES = np.arange(6 * 8).reshape(6, 8)
CUTS = {
    "all": INDICES,
    "flattened": INDICES.ravel(),
    "rows": INDICES[2:4],
    "columns": INDICES[:, 4:],
    "a box": INDICES[3:, 2:4],
    "every third row": INDICES[1::3],
    "rows of each half": INDICES[[1, 2, 4, 5]],
    "transposed": INDICES[:2].T,
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_shard_is_found(cut):
    whole = np.random.default_rng(0).normal(size=INDICES.shape)
    (place,) = find_places(whole.ravel()[CUTS[cut]], whole)
    assert np.array_equal(place, CUTS[cut])


def test_rows_of_padding_are_no_elements_and_other_values_are_not_found():
    whole = np.random.default_rng(0).normal(size=(5, 2))
    (place,) = find_places(np.pad(whole[3:], [(0, 1), (0, 0)]), whole)
    assert place.tolist() == [[6, 7], [8, 9], [-1, -1]]
    assert not list(find_places(whole[3:] * [[1], [2]], whole))


def test_stretches_of_a_flat_buffer_are_found_among_values_that_repeat():
    whole = np.random.default_rng(0).integers(1, 20, 600).astype(float)
    taken = np.r_[100:200, 250:300, 550:600]
    found = np.full(len(taken), -1)
    haystack = Haystack(join_keys(whole, None, 0), np.array([0, 200, 300, 600]))
    haystack.find_runs(join_keys(whole[taken], None, 0), found, found < 0)
    assert np.array_equal(found, taken)


@pytest.mark.parametrize("taken", [*CUTS.values(), INDICES[:, 4:].ravel()[2:-1], np.array([5, 3, 9, 4])])
def test_index_maps_state_any_indices(taken):
    rest, maps = taken.ravel(), []
    while len(rest):
        maps.append(fit_index_map(rest))
        rest = rest[maps[-1].size :]
    assert np.array_equal(np.concatenate(list(map(flat_indices, maps))), taken.ravel())
    assert all(each.fits(INDICES.shape) for each in maps)
