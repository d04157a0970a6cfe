"""Summing and joining a whole class at once gives the facts that taking its members one by one gives."""

from collections import Counter

import pytest
from damage import campaign
from distributed_programs import random_program

from ircli.verify.proof import class_sums, collective_rules
from ircli.verify.proof.facts import at_member
from ircli.verify.proof.partial_sums import Partial
from ircli.verify.proof.reductions import reduce_tensors
from ircli.verify.proof.views import concat_tensors
from ircli.verify.symmetry.affine import coordinate, names_in, substitute


def complete(known):
    return {(node, *fact) for node, facts in known.facts.items() for fact in facts if not isinstance(fact[1], Partial)}


@pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")
def test_on_right_and_damaged_programs(monkeypatch):
    compared = Counter()

    def sum_over_class(known, name, size):
        if at_once := class_sums.sum_over_class(known, name, size):
            assert complete(at_once) == complete(
                reduce_tensors([at_member(known, {name: i}) for i in range(size)], "sum")
            )
            compared["sums"] += 1
        return at_once

    def gather_over_class(known, type_, axis, index, names):
        at_once = class_sums.gather_over_class(known, type_, axis, index, names)
        if at_once and len(names) == 1 and names_in(index):
            (name,), count = names, type_.shape[axis] // known.type.shape[axis]
            order = sorted(range(count), key=lambda i: substitute(index, {name: i}))
            assert index in (coordinate(name, count), count - 1 - coordinate(name, count))
            assert at_once.facts == concat_tensors(type_, [at_member(known, {name: i}) for i in order], axis).facts
            compared["joins"] += 1
        return at_once

    monkeypatch.setattr(collective_rules, "sum_over_class", sum_over_class)
    monkeypatch.setattr(collective_rules, "gather_over_class", gather_over_class)
    campaign(40, random_program, by_class=True, control=0.35, train=0.25, even=True)
    assert min(compared["sums"], compared["joins"]) > 20
