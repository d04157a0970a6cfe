"""Every factor rule holds against its op, by the test that `verify` puts a plug-in's to."""

from ops.examples import COMPUTING, over_examples

from ircli.verify.rules.examining import examine
from ircli.verify.rules.factors import check_linearity, check_seam, check_shards
from ircli.verify.rules.uses import Need

WITH_RULES = [kind for kind in COMPUTING if kind.factor_rule]


@over_examples(WITH_RULES)
def test_shards_make_the_whole(kind, example):
    assert check_shards(example.trial(kind))


@over_examples(WITH_RULES)
def test_linear_groups_are_linear(kind, example):
    check_linearity(example.trial(kind), example.draw(1))


@over_examples(WITH_RULES)
def test_strips_make_the_results(kind, example):
    check_seam(example.trial(kind))


@over_examples()
def test_seeded_inputs_raise_no_alarm(kind, example):
    assert examine(example.trial(kind).use, Need()) == {}
