"""Any layout to any other: the values are right, and no rank receives more than it lacks."""

import numpy as np
import pytest
from distributed_programs import random_layout, random_mesh, random_places
from draws import RANDOMS
from hypothesis import given, settings

import ircli
from ircli.ir import Builder, Input, Output, Program, TensorType, lookup
from ircli.runtime import simulate


def simulated(rng, pending, kinds=("sum", "avg")):
    mesh = random_mesh(rng)
    places = random_places(rng, mesh)
    places = places[1:] if places[-1].at else places  # beside slices, a layout without `at` leaves the place open
    shape = tuple(rng.choice((1, 5, 7, 12, 24)) for _ in range(rng.randint(0 if pending else 1, 3)))
    source, target = (random_layout(rng, rng.choice(places), len(shape), pending, kinds) for _ in range(2))
    builder = Builder()
    x = builder.value(TensorType(shape, "f64", source), "x")
    (y,) = builder.emit(lookup("reshard"), [x], types=[TensorType(shape, "f64", target)])
    program = Program("p", (Input("x", x),), tuple(builder.ops), (Output("y", y, target),), mesh)
    value = np.random.default_rng(0).uniform(0.5, 2, shape)
    ranks = ircli.partition(program, verify_each=True)
    simulation = simulate(ranks, {"x": value})
    np.testing.assert_allclose(simulation.outputs["y"], value, rtol=1e-12)
    return shape, source, target, simulation


def held(layout, shape, rank):
    mask = np.zeros(shape, bool)
    if rank in layout.mesh:
        mask[tuple(slice(*span) for span in layout.box(shape, rank))] = True
    return mask


@settings(max_examples=300)
@given(RANDOMS)
def test_each_rank_receives_exactly_what_it_lacks(rng):
    shape, source, target, simulation = simulated(rng, pending=0)
    for rank in range(len(simulation.received)):
        lacking = held(target, shape, rank) & ~held(source, shape, rank)
        assert simulation.received[rank] == 8 * lacking.sum(), (source, target, rank)


@pytest.mark.parametrize("kinds", [("sum", "avg"), ("max",), ("min",), ("prod",)])
@settings(max_examples=40)
@given(rng=RANDOMS)
def test_partial_reductions(rng, kinds):
    simulated(rng, 0.4, kinds)


@pytest.mark.parametrize(
    ("source", "target", "collectives"),
    [
        ("[8@a, 8]", "[8, 8] whole", ["all_gather"]),
        ("[8@a*b, 8]", "[8, 8] whole", ["all_gather"]),
        ("[8@a, 8]", "[8, 8@a]", ["all_to_all"]),
        ("[7@a, 8]", "[7, 8@a]", ["exchange"]),
        ("[8@a, 8@b]", "[8@b, 8@a]", ["exchange"]),
        ("[8, 8] whole", "[8@a, 8@b]", []),
        ("[8, 8] whole partial(a=sum, b=sum)", "[8, 8] whole", ["all_reduce"]),
        ("[8, 8] whole partial(a=sum)", "[8@a, 8]", ["reduce_scatter"]),
        ("[8, 8] whole partial(a=sum)", "[8, 8] whole partial(a=avg)", []),
    ],
)
def test_named_collectives(source, target, collectives):
    text = f"ircli 1\nprogram p mesh(a=2, b=2) {{\n input x : f32{source}\n output y\n}}"
    text = text.replace("output y", f"output x : f32{target}")
    (rank,) = ircli.partition(ircli.parse(text), [1])
    assert [op.kind.name for op in rank.ops if op.kind.communicates] == collectives
