"""A step must leave each rank with the new value of all the state that it reads."""

import pytest
from helpers import program
from spelling import alike, ranks, span, whole

import ircli

MEANING = whole("param w : f32[8] aliases(tied); p = exp(w); y = sum(p); next = add(w, p); output y; update w = next")
STEP = "p = exp(w); next = add(w, p); "
OWN = "w = slice(all, start={start}, stop={stop}); " + STEP + "s = sum(p); y = all_reduce(s, group=[0, 1]); output y; "
FULL = STEP + "y = sum(p); output y; "
HALF = "half = slice(next, start={start}, stop={stop}); "


def verdict(body):
    return ircli.verify_ranks(alike(2, lambda r: body.format(start=4 * r, stop=4 * r + 4, own=span(r, 4))), MEANING)


@pytest.mark.parametrize(
    "body",
    [
        "param w : f32[8]; " + FULL + "update w = next",
        "param w : f32[8] name(tied); " + FULL + "update tied = next",
        "param w : f32[8]; " + FULL + HALF + "both = all_gather(half, group=[0, 1]); update w = both",
        "param all : f32[8] name(w); " + OWN + "update w = next piece[{own}]",
        "param w : f32[8]; e = exp(w); n = add(w, e); p = slice(e, start={start}, stop={stop}); s = sum(p); "
        "y = all_reduce(s, group=[0, 1]); output y; " + HALF.replace("next", "n") + "update w = half piece[{own}]",
    ],
    ids=["replicated", "by its other name", "gathered", "reads only its half", "keeps only its half"],
)
def test_state_that_is_written_back(body):
    assert verdict(body).checks["proof"] == "passed"


def test_a_sharded_update_of_a_replicated_weight():
    (finding,) = verdict("param w : f32[8]; " + FULL + HALF + "update w = half piece[{own}]").findings
    assert (finding.code, finding.ranks) == ("stale-state", (0,)) and "'w'[4:8]" in finding.message


@pytest.mark.parametrize("name", ["w", "tied"])
def test_a_copy_that_is_never_updated(name):
    programs = ranks("param w : f32[8]; " + FULL + "update w = next", f"param w : f32[8] name({name}); " + FULL)
    assert [(each.code, each.ranks) for each in ircli.verify_ranks(programs, MEANING).findings] == [
        ("stale-state", (1,))
    ]


def test_a_copy_that_a_broadcast_refreshes_is_not_read():
    body = "param old : f32[8] name(w); w = broadcast(old, group=[0, 1], root=0); " + FULL
    assert ircli.verify_ranks(ranks(body + "update w = next", body), MEANING).checks["proof"] == "passed"


def test_a_term_is_not_the_new_value():
    body = (
        "param w : f32[8]; " + FULL + "half = multiply(next, 0.5); update w = half piece[0:8 of 8] term(sum, {} of 2)"
    )
    assert [each.code for each in ircli.verify_ranks(alike(2, body.format), MEANING).findings] == ["stale-state"]


def test_every_member_of_a_class_is_checked():
    meaning = program("param w : f32[64@dp]\nnext = exp(w)\nupdate w = next", "dp=64")
    (first,) = ircli.partition(meaning, distinct=True)
    (axis,) = first.stands_for
    assert ircli.verify_ranks([first], meaning).ok
    fixed = axis._replace(shifts={key: shift for key, shift in axis.shifts.items() if key != "input w"})
    (finding,) = ircli.verify_ranks([first.replace(stands_for=(fixed,))], meaning).findings
    assert (finding.code, finding.ranks) == ("stale-state", (1,))
