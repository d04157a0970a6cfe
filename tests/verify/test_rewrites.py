"""Rewrites that keep the meaning stay proved, and a slip in one is not proved unless it changes nothing."""

from collections import Counter

import pytest
from damage import agrees
from rewrites import PROVED_AT_LEAST, campaign, make_case

import ircli

COUNT = 200


@pytest.fixture(scope="module")
def verdicts():
    return Counter(status for _, status in campaign(0, COUNT))


def test_right_rewrites_are_never_called_wrong(verdicts):
    assert verdicts["passed"] + verdicts["undecided"] == COUNT


def test_right_rewrites_stay_proved(verdicts):
    assert verdicts["passed"] >= PROVED_AT_LEAST * COUNT


def test_a_slip_is_proved_only_if_the_simulation_agrees():
    counts = Counter(status for _, status in campaign(0, COUNT, slipped=True))
    assert counts["failed"] + counts["undecided"] > 0.8 * COUNT, "too few slips reached the proof"


def test_most_slips_change_the_result():
    cases = [make_case(seed, slipped=True) for seed in range(40)]
    harmless = [c for c in cases if agrees(ircli.parse(c.whole), list(map(ircli.parse, c.ranks)), c.seed)]
    assert len(harmless) < 0.2 * len(cases)
