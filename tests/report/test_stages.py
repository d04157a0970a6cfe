"""The stages that reports show are those that the plan asks for."""

from pathlib import Path

import pytest
from helpers import SAMPLES

import ircli
from ircli.report.stages import stages_of

LAYER_BYTES = 2 * 8 * 16 * 4


def stages(path, **reading):
    (run,) = ircli.partition_stages(ircli.load(path, **reading), [0])
    shared = [stage.program for stage in run if stage.program.rank is None]
    return [(stage.place, *stage[1:]) for stage in stages_of(shared[-1])]


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["train.micro_batches=2"],
        ["train.micro_batches=2", "train.precision=bf16", "train.zero={stage: 3, axis: dp}"],
    ],
)
def test_modules_are_folded_over_layers(model, settings):
    assert stages(model(5), mesh={"pp": 2, "dp": 2}, settings=["stages.starts=[layers.3]", *settings]) == [
        ("pp=0", ("layers.{0-2}",), "layers.0", "layers.2", 3 * LAYER_BYTES),
        ("pp=1", ("layers.{3-4}",), "layers.3", "layers.4", 2 * LAYER_BYTES),
    ]


def test_chunks_on_one_mesh_are_one_stage(model):
    settings = ["stages.chunks=2", "train.micro_batches=2", "train.schedule=interleaved"]
    found = stages(model(8), mesh={"pp": 2}, settings=settings)
    assert [stage[1] for stage in found] == [("layers.{0-1, 4-5}",), ("layers.{2-3, 6-7}",)]


def test_a_layer_that_is_split_shows_its_parts(model):
    text = Path(model(2)).read_text()
    for weight in ("up", "down"):
        text = text.replace(f"layers.1.{weight}) | in layers.1", f"layers.1.{weight}) | in layers.1.{weight}")
    Path("split.ir").write_text(text)
    found = stages("split.ir", mesh={"pp": 2}, settings=["stages.starts=[layers.1.down]"])
    assert [stage[1] for stage in found] == [("layers.0", "layers.1.up"), ("layers.1.down",)]


def test_without_modules_the_weights_stand_in():
    assert [stage[1] for stage in stages(SAMPLES / "prog.yaml")] == [("up0", "down0"), ("up1", "down1")]


def test_no_pipeline_has_no_stages(model):
    assert stages(model(2), mesh={"dp": 2, "tp": 2}) == []
