"""The plan's `stages` and `activations`."""

import itertools
import random

import pytest
from helpers import checked_ranks, collectives, program

import ircli
from ircli.sharding.balancing import split_evenly


def model(plan, widths=(8, 8, 8, 8), mesh="pp=2"):
    lines = [plan, "input h0 : f32[4, 8]", "input mask : f32[4, 8]", "gate = sigmoid(mask)"]
    for n, width in enumerate(widths):
        lines += [
            f"param up{n} : f32[8, {width}]\nparam down{n} : f32[{width}, 8]",
            f"n{n} = rms_norm(h{n}) | in layers.{n}.norm",
            f"u{n} = matmul(n{n}, up{n}) | in layers.{n}.up",
            f"d{n} = matmul(u{n}, down{n}) | in layers.{n}.down",
            f"h{n + 1} = multiply(d{n}, gate) | in layers.{n}",
        ]
    return program("\n".join([*lines, f"loss = mean(h{len(widths)})", "output loss"]), mesh)


def layers_held(ranks):
    return [[int(entry.name[2:]) for entry in rank.inputs if entry.name.startswith("up")] for rank in ranks]


def test_named_starts_send_one_activation_and_repeat_the_mask():
    ranks = checked_ranks(model("plan stages = {axis: pp, starts: [layers.3]}"))
    assert layers_held(ranks) == [[0, 1, 2], [3]]
    assert [collectives(rank) for rank in ranks] == [{"send": 1}, {"recv": 1}]


def test_stages_are_balanced_by_cost():
    assert layers_held(checked_ranks(model("plan stages = {axis: pp}", (64, 16, 16, 16)))) == [[0], [1, 2, 3]]


def test_chunks_go_round_the_axis_and_gradients_follow():
    plan = "plan stages = {axis: pp, chunks: 2}\nplan train = {loss: loss, optimizer: {kind: sgd}}"
    ranks = checked_ranks(model(plan))
    assert layers_held(ranks) == [[0, 2], [1, 3]]
    assert collectives(ranks[0], "backward") == {"recv": 2, "send": 1}


def test_the_number_of_starts_must_fit():
    with pytest.raises(ircli.InputError, match="3 stages need 2 starts, not 1"):
        ircli.partition(model("plan stages = {axis: pp, starts: [layers.1]}", mesh="pp=3"))


@pytest.mark.parametrize("seed", range(60))
def test_cuts_are_the_best_of_all(seed):
    rng = random.Random(seed)
    totals = [0, *itertools.accumulate(rng.choice((0, 1, 5, 40)) for _ in range(rng.randint(2, 8)))]
    count = rng.randint(2, len(totals) - 1)

    def dearest(cuts):
        return max(totals[b] - totals[a] for a, b in itertools.pairwise([0, *cuts, len(totals) - 1]))

    choices = list(itertools.combinations(range(1, len(totals) - 1), count - 1))
    assert tuple(split_evenly(totals, count)) in choices
    assert dearest(split_evenly(totals, count)) == min(map(dearest, choices))


@pytest.mark.parametrize(("port", "op"), [("*.norm:in", "rms_norm"), ("*.down:out", "multiply")])
def test_an_activation_takes_the_layout_of_its_pattern(port, op):
    ranks = checked_ranks(model(f'plan activations = {{"{port}": [sp, null]}}', mesh="sp=2"))
    assert [each.results[0].shape for each in ranks[0].ops if each.kind.name == op] == [(2, 8)] * 4
