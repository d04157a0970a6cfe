"""The role `expert`: each token makes one trip, costs assume even routing, and no slip in the routing is proved."""

import re

import numpy as np
import pytest
from damage import judge_mutants
from helpers import checked_ranks, collectives, program, random_inputs

import ircli
from ircli.support.errors import InputError
from ircli.verify.driver import verify

MIXTURE = """input x : f32[{batch}, 4, 6]
    input other : i64[{batch}, 8]
    param dense : f32[6, 6]
    param router : f32[4, 6]
    param up : f32[4, 6, 16]
    param bias : f32[4, 16]
    param down : f32[4, 8, 6]
    h = linear(x, dense)
    gates, chosen = top_k(softmax(linear(h, router)), k=2)
    ids = reshape(chosen, shape=[{batch}, 8])
    copies = broadcast_to(reshape(h, shape=[{batch}, 4, 1, 6]), shape=[{batch}, 4, 2, 6])
    rows = reshape(copies, shape=[{batch}, 8, 6])
    a, b = split(add(gather_matmul(rows, up, {ids}), embedding(bias, {ids})), sections=2, axis=2)
    y = reshape(gather_matmul(multiply(silu(a), b), down, {ids}), shape=[{batch}, 4, 2, 6])
    z = sum(multiply(y, reshape(gates, shape=[{batch}, 4, 2, 1])), axis=[2])
    loss = mean(square(add(h, z)))
    output loss
    plan parallel = {parallel}
    plan train = {{loss: loss, optimizer: {{kind: sgd, lr: 1}}{train}}}"""
SHARED = "dp=2, ep=2", "{data: [dp, ep], expert: ep}"
TRIP = {"all_to_all ep": 1, "global_scatter ep": 2, "global_gather ep": 2}


def mixture(mesh, parallel, train="", batch=8, ids="ids"):
    return program(MIXTURE.format(parallel=parallel, train=train, batch=batch, ids=ids), mesh)


def is_proved(ranks, whole, by_class=False):
    return verify(ircli.meaning(whole), ranks, ["proof"], by_class=by_class).checks["proof"] == "passed"


@pytest.mark.parametrize(
    ("mesh", "parallel", "train"),
    [
        (*SHARED, ""),
        (*SHARED, ", zero: {stage: 3, axis: [dp, ep]}, clip_norm: 1"),
        ("ep=4", "{data: ep, expert: ep}", ""),
        ("dp=2, ep=2", "{data: dp, expert: ep}", ""),
        ("ep=2, cp=2", "{data: ep, expert: ep, context: cp}", ""),
        ("ep=2, tp=2", "{data: ep, expert: ep, tensor: tp, sequence: true}", ""),
    ],
)
def test_a_token_goes_out_and_back_once_in_each_direction(mesh, parallel, train):
    whole = mixture(mesh, parallel, train)
    ranks = checked_ranks(whole)
    assert collectives(ranks[0]).items() >= TRIP.items()
    assert next(entry.value.shape[0] for entry in ranks[0].inputs if entry.name == "bias") < 4
    assert is_proved(ranks, whole) and is_proved(ranks, whole, by_class=True)


@pytest.mark.parametrize("ids", ["ids", "other"])
def test_micro_batches_route_their_own_tokens_even_if_the_data_chooses(ids):
    whole = mixture(*SHARED, ", micro_batches: 2", batch=12, ids=ids)
    assert is_proved(checked_ranks(whole), whole)


def test_the_ops_that_the_role_writes_are_read_back():
    whole = mixture(*SHARED)
    placed = ircli.parse(ircli.write(ircli.optimize(whole, ["place"])))
    assert collectives(checked_ranks(placed)[0]).items() >= TRIP.items()


@pytest.mark.parametrize(("expert", "backend"), [(0, "numpy"), (3, "numpy"), (1, "torch")])
def test_no_token_is_dropped_if_all_go_to_one_expert(expert, backend):
    pytest.importorskip(backend)
    whole = mixture("ep=2", "{data: ep, expert: ep}", ids="other")
    inputs = {**random_inputs(ircli.meaning(whole)), "other": np.full((8, 8), expert)}
    got, expected = ircli.run(ircli.partition(whole), inputs, backend=backend), ircli.run(whole, inputs)
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-3, atol=1e-5 * np.abs(value).max(), err_msg=name)
    assert [i for i in range(4) if (got["up"][i] != inputs["up"][i]).any()] == [expert]


@pytest.mark.parametrize("train", ["", ", micro_batches: 2"])
def test_costs_are_those_of_even_routing(train):
    routed = ircli.report_cost(mixture("ep=4", "{data: ep, expert: ep}", train))
    plain = ircli.report_cost(mixture("ep=4", "{data: ep}", train))
    assert routed.matmul_flops == plain.matmul_flops
    assert routed.memory["activations"] < 1.5 * plain.peak_memory_bytes
    travel = [row for row in routed.to_json()["collectives"] if row["kind"].startswith("global_")]
    assert sum(row["bytes"] for row in travel) == 4 * (2 * 8 * 6 * 4) * 3 // 4
    assert any("even routing" in note for note in routed.notes) and not any("routing" in note for note in plain.notes)


@pytest.mark.parametrize(
    ("mesh", "parallel", "batch", "message"),
    [
        ("ep=3", "{data: ep, expert: ep}", 6, "4 experts do not divide evenly over ep=3"),
        ("ep=2", "{data: ep, expert: ep}", 3, "do not divide evenly over ep=2"),
    ],
)
def test_what_does_not_divide_is_refused(mesh, parallel, batch, message):
    with pytest.raises(InputError, match=message):
        ircli.partition(mixture(mesh, parallel, batch=batch))


NAME = r"([\w.]+)"
OTHER = "slice(other, axis=0, stop=2)"
SLIPS = {
    "counts swapped": (rf"global_scatter\({NAME}, {NAME}, {NAME},", r"global_scatter(\1, \3, \2,"),
    "counts swapped on the way back": (rf"global_gather\({NAME}, {NAME}, {NAME},", r"global_gather(\1, \3, \2,"),
    "counts not exchanged": (rf"all_to_all\({NAME},[^)]*\)", r"identity(\1)"),
    "counts of other ids": (rf"route.count\({NAME},", f"route.count({OTHER},"),
    "ids from the own counts": (rf"(?s)({NAME} = route.count.*?route.ids\(){NAME}", r"\1\2"),
    "not sorted": (rf"route.sort\({NAME}, {NAME}\)", r"reshape(\1, shape=[16, 6])"),
    "sorted by other ids": (rf"route.sort\({NAME}, {NAME}\)", rf"route.sort(\1, {OTHER})"),
    "not unsorted": (rf"route.unsort\({NAME}, {NAME}\)", r"reshape(\1, shape=[2, 8, 6])"),
    "unsorted by other ids": (rf"route.unsort\({NAME}, {NAME}\)", rf"route.unsort(\1, {OTHER})"),
    "offset of a product": (r"(gather_matmul\([^)]*)offset=0", r"\1offset=1"),
    "no offset": (r"(gather_matmul\([^)]*), offset=0", r"\1"),
    "offset of a bias": (r"(embedding\([^)]*)offset=0", r"\1offset=1"),
    "offset of a gradient": (r"(segment_matmul\([^)]*)offset=0", r"\1offset=1"),
    "members": ("members=2", "members=1"),
    "group of the counts": (r"(all_to_all\([^)]*)group=ep", r"\1group=dp"),
    "group of the way out": (r"(global_scatter\([^)]*)group=ep", r"\1group=dp"),
    "group of the way back": (r"(global_gather\([^)]*)group=ep", r"\1group=dp"),
    "group of all": (r"group ep = \[(\d), (\d)\]", r"group ep = [\2, \1]"),
    "capacity": (r"(global_scatter\([^)]*)capacity=32([^)]*\))", r"pad(\1capacity=16\2, widths=[[0, 16], [0, 0]])"),
    "no way back": (rf"global_gather\({NAME},[^)]*\)", r"slice(\1, axis=0, stop=16)"),
    "rows moved among the slots": (rf"global_gather\({NAME},", r"global_gather(flip(\1, axis=0),"),
    "rows mixed with the experts": (rf"silu\({NAME}\)", r"silu(cumsum(\1, axis=1))"),
}


@pytest.fixture(scope="module")
def written():
    whole = mixture(*SHARED)
    texts = list(map(ircli.write, ircli.partition(whole)))
    assert is_proved(list(map(ircli.parse, texts)), whole)
    return whole, texts


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_the_routing_is_never_proved(written, slip):
    whole, texts = written
    changed = [re.sub(*SLIPS[slip], text, count=1) for text in texts]
    assert changed[3] != texts[3]
    ranks = list(map(ircli.parse, changed))
    assert not is_proved(ranks, whole) and not is_proved(ranks, whole, by_class=True)
    assert not is_proved([*map(ircli.parse, texts[:3]), ranks[3]], whole)


@pytest.mark.parametrize("by_class", [False, True])
def test_a_random_mutant_is_proved_only_if_it_is_right(by_class):
    counts = judge_mutants(mixture(*SHARED), by_class)
    assert counts.total() > counts["passed"]


def test_all_ranks_are_one_class_even_with_a_fused_weight():
    whole = mixture("dp=2, ep=2, tp=2", "{data: [dp, ep], expert: ep, tensor: tp}")
    (first,) = ircli.partition(whole, distinct=True)
    assert is_proved([ircli.parse(ircli.write(first))], whole, by_class=True)
