"""Programs that JAX or PyTorch/XLA printed give its results: on one device, in every form, and partitioned."""

import random

import pytest
from formats.stablehlo.jax_fixtures import FOLDER, NAMES, Fixture

import ircli
from ircli.formats.plan.apply import apply_plan, load_plan
from ircli.ir import check_program
from ircli.ir.rewriting.rewriter import remove_dead_ops

over_fixtures = pytest.mark.parametrize("name", NAMES)


@over_fixtures
def test_one_device(name):
    fixture = Fixture(name, FOLDER)
    program = fixture.program()
    check_program(program)
    assert len([*remove_dead_ops(program).walk()]) == len([*program.walk()])
    fixture.check(ircli.run(program, fixture.inputs))


@over_fixtures
def test_other_forms(name):
    fixture = Fixture(name, FOLDER)
    for form in fixture.texts:
        stored = ircli.parse(ircli.write(fixture.program(form), "yaml" if form == "generic" else "text"))
        fixture.check(ircli.run(stored, fixture.inputs))


@over_fixtures
def test_partitioned(name):
    """A program without shardings gets seeded ones."""
    fixture, rng = Fixture(name, FOLDER), random.Random(name)
    program = fixture.program()
    if not program.mesh.axes:
        settings = []
        for key, x in fixture.inputs.items():
            shard = rng.sample(["a", "b", *["null"] * (x.ndim - 1)], x.ndim)
            settings.append(f"shard.{key}=[{', '.join(shard)}]")
        program = apply_plan(fixture.program(mesh={"a": 2, "b": 2}), load_plan(None, settings))
    ranks = ircli.partition(program)
    assert len(ranks) >= 4
    fixture.check(ircli.run(ranks, fixture.inputs))
