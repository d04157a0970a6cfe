"""Layouts that are chosen for one layer of each kind are those that a search of all layers finds."""

import pytest
from helpers import SAMPLES
from ircli.passes import propagate

import ircli
from ircli.ir import Origin
from ircli.sharding.propagation.layers import shorten

BEFORE = ["functionalize", "place", "precision", "backward", "recompute", "zero", "optimizer", "cse"]


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ({"pp": 1}, ["train.zero.stage=3", "train.precision=bf16"]),
        ({"pp": 4}, ["train.recompute=selective"]),
        ({"pp": 4}, ["stages.chunks=4", "train.schedule=interleaved"]),
    ],
)
def test_the_layouts_are_those_of_the_whole_search(mesh, settings, monkeypatch):
    whole = ircli.load(SAMPLES / "llama.yaml", dims={"layers": 16}, mesh=mesh, settings=settings)
    step = ircli.optimize(whole, BEFORE)
    placed = propagate.place(step)
    assert len(shorten(placed).program.ops) < 0.7 * len(placed.ops)
    monkeypatch.setattr(propagate, "MANY_OPS", 0)
    reused = ircli.write(ircli.optimize(step, ["propagate"], verify_each=True))
    monkeypatch.setattr(propagate, "MANY_OPS", 1 << 30)
    assert reused == ircli.write(ircli.optimize(step, ["propagate"]))


@pytest.mark.parametrize("clip_norm", ["null", "1.0"])
def test_the_layers_of_a_dump_are_found_without_modules_phases_or_params(clip_norm, monkeypatch):
    settings = [f"train.clip_norm={clip_norm}", "train.zero=null", "train.micro_batches=1", "stages=null"]
    step = ircli.optimize(ircli.load(SAMPLES / "llama.yaml", dims={"layers": 16}, settings=settings), BEFORE)
    dump = step.replace(
        inputs=tuple(entry._replace(param=False) for entry in step.inputs),
        ops=tuple(op.replace(origin=Origin()) for op in step.ops),
    )
    assert len(shorten(dump).program.ops) < 0.5 * len(dump.ops)
    monkeypatch.setattr(propagate, "MANY_OPS", 0)
    reused = ircli.write(ircli.optimize(dump, ["propagate"], verify_each=True))
    monkeypatch.setattr(propagate, "MANY_OPS", 1 << 30)
    assert reused == ircli.write(ircli.optimize(dump, ["propagate"]))
