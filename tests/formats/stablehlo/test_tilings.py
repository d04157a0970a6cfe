"""GSPMD's tilings put on each rank what XLA puts on that device, and share one mesh where they can."""

import json
import random
import re
from math import prod

import numpy as np
import pytest
from formats.stablehlo.jax_fixtures import FOLDER
from formats.stablehlo.mlir import MESH, module, read

import ircli
from ircli.support.errors import InputError

T = "tensor<4x8xf32>"
ROWS = "{devices=[2,1,2]<=[4] last_tile_dim_replicate}"
COLUMNS = "{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate}"


def with_args(shardings, ndims=None, size=48, meshes=""):
    """A function that returns its arguments' negatives."""
    types = [f"tensor<{f'{size}x' * ndim}f32>" for ndim in ndims or [2] * len(shardings)]
    args = ", ".join(f'%arg{i}: {types[i]} {{mhlo.sharding = "{text}"}}' for i, text in enumerate(shardings))
    body = "".join(f"%{i} = stablehlo.negate %arg{i} : {type_}\n" for i, type_ in enumerate(types))
    names = ", ".join(f"%{i}" for i in range(len(types)))
    return module(f"{body}return {names} : {', '.join(types)}", args, ", ".join(types), meshes)


def layouts(program):
    return [str(entry.value.layout) for entry in program.inputs]


def boxes(entry, ranks):
    return [[list(span) for span in entry.value.layout.box(entry.value.shape, rank)] for rank in ranks]


def list_devices(text, names, rng):
    """The same tiling with its devices renamed and listed, and its replicas in another order."""
    found = re.search(r"\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text)
    if not found:
        return text
    tiles, shape, order = (part and json.loads(f"[{part}]") for part in found.groups())
    groups = np.array(names).reshape(shape).transpose(order or range(len(shape)))
    groups = groups.reshape(-1, tiles[-1] if "replicate" in text else 1).tolist()
    listed = ",".join(str(device) for group in groups for device in rng.sample(group, len(group)))
    return text.replace(found[0], f"[{found[1]}]{listed}")


@pytest.mark.parametrize("permuted", [False, True])
def test_ranks_hold_what_jax_gives_each_device(permuted):
    draws, rng = [*map(json.loads, (FOLDER / "tilings.jsonl").read_text().splitlines())], random.Random(0)
    assert len(draws) >= 40
    for draw in draws:
        texts, ranks = draw["shardings"], [*range(len(draw["boxes"][0]))]
        if permuted:
            rng.shuffle(ranks)
            texts = [list_devices(text, ranks, rng) for text in texts]
        text = with_args(texts, [len(held[0]) for held in draw["boxes"]])
        program = read(text.replace("@m", f"@m attributes {{mhlo.num_partitions = {len(ranks)} : i32}}", 1))
        assert [boxes(entry, ranks) for entry in program.inputs] == draw["boxes"], texts
        assert {entry.value.layout.mesh for entry in program.inputs} == {program.mesh}, texts


def test_unrelated_tilings_get_further_meshes():
    rng = random.Random(1)
    for _ in range(20):
        tilings = [(rng.choice([(2, 3, 1), (3, 1, 2), (1, 2, 3), (6, 1, 1), (2, 1, 2)])) for _ in range(3)]
        grids = [np.array(rng.sample(range(6), prod(tiles))).reshape(tiles) for tiles in tilings]
        texts = [
            f"{{devices={list(grid.shape)}{','.join(map(str, grid.flat))} last_tile_dim_replicate}}" for grid in grids
        ]
        program = read(with_args(texts, size=6))
        for entry, grid in zip(program.inputs, grids):
            for index, rank in np.ndenumerate(grid):
                expected = [[i * 6 // count, (i + 1) * 6 // count] for i, count in zip(index, grid.shape[:2])]
                assert boxes(entry, [rank]) == [expected]
        x = np.arange(36, dtype="f4").reshape(6, 6)
        outputs = ircli.run(ircli.partition(program), {f"arg{i}": x + i for i in range(3)})
        assert all((outputs[f"out{i}"] == -x - i).all() for i in range(3))


@pytest.mark.parametrize(
    ("sharding", "layout"),
    [
        ("{replicated}", "[-, -]"),
        ("", "[-, -]"),
        ("{unknown}", "None"),
        ("{unknown shard_as 3}", "None"),
        ("{maximal device=6}", "[-, -] at(dp=1, tp=2)"),
        ("{devices=[8,1]<=[2,4]T(1,0)}", "[tp*dp, -]"),
        ("{devices=[4,2]<=[8] shard_like 1}", "[dp*tp:(1)2, tp:(2)2]"),
        ("{devices=[2,1,4]<=[8] last_tile_dims={replicated}}", "[dp, -]"),
        ("{devices=[1,1,4,2]<=[2,4]T(1,0) last_tile_dims={unreduced, replicated}}", "[-, -] partial(tp=sum)"),
        ("{devices=[2,4]<=[8] metadata={op_name=\\22a}b\\22 source_line=3}}", "[dp, tp]"),
        ("{devices=[1,2]5,4}", "[-, axis0] on(tiling1)"),
    ],
)
def test_tilings_take_the_axes_of_a_declared_mesh(sharding, layout):
    assert layouts(read(with_args([sharding], meshes=MESH))) == [layout]


@pytest.mark.parametrize(
    ("mesh", "sizes", "expected"),
    [
        ({}, {"axis0": 2, "axis1": 2}, ["[axis0, -]", "[-, axis1]"]),
        ({"axis1": 4, "pp": 2}, {"axis0": 2, "axis1": 4, "pp": 2}, ["[axis0, -]", "[-, axis1]"]),
        ({"dp": 2, "tp": 2}, {"dp": 2, "tp": 2}, ["[dp, -]", "[-, tp]"]),
        ({"x": 4}, {"x": 4}, ["[x:(1)2, -]", "[-, x:(2)2]"]),
    ],
)
def test_the_mesh_option_resizes_or_names_the_axes(mesh, sizes, expected):
    program = read(with_args([ROWS, COLUMNS]), mesh=mesh)
    assert (program.mesh.sizes, layouts(program)) == (sizes, expected)


@pytest.mark.parametrize(
    ("shardings", "mesh", "message"),
    [
        ([ROWS], {"dp": 2, "tp": 4}, "tilings, which need axis0=2,axis1=2"),
        (["{devices=[2,3]<=[6]}"], {"dp": 3, "tp": 2}, "tilings, which need axis0=2,axis1=3"),
        (["{devices=[2,3]<=[6]}", "{devices=[3,2]<=[6]}"], {"axis0": 4}, "cannot be resized"),
        (["{maximal device=3}"], {"x": 2}, "names device 3"),
        (["{devices=[2,2]0,1,2}"], {}, "a different device for each of its tiles"),
        (["{devices=[2,1]1,1}"], {}, "a different device for each of its tiles"),
        (["{devices=[2,2]<=[2,2]T(1,1)}"], {}, "do not fit together"),
        (["{devices=[4]<=[4]}"], {}, "is for 1 dimensions, not 2"),
        (["{devices=[99999,99999]<=[99999,99999]}"], {}, "than the limit"),
        (["{{replicated}, {replicated}}"], {}, "2 shardings for 1 values"),
        (["{diagonal}"], {}, "unsupported\n  a sharding of the form {diagonal}: once"),
        (["\\08\\03\\1A\\02"], {}, "a sharding as a serialized protobuf"),
    ],
)
def test_what_cannot_be_honoured_is_refused(shardings, mesh, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        read(with_args(shardings), mesh=mesh)
    assert "m.mlir:3" in str(raised.value)


def test_partitions_without_layouts_give_as_many_ranks():
    text = module(f"return %arg0 : {T}").replace("@m", "@m attributes {mhlo.num_partitions = 4 : i32}", 1)
    assert len(ircli.partition(read(text))) == 4
    assert read(text, mesh={"dp": 2}).mesh.sizes == {"dp": 2}
    inline = text.replace(T, f'{T} {{sdy.sharding = #sdy.sharding<mesh<["x"=4]>, [{{"x"}}, {{}}]>}}', 1)
    assert layouts(read(inline)) == ["[x, -]"]


def test_on_one_device_a_sharding_says_nothing():
    assert layouts(read(with_args(["{replicated}", "{maximal device=0}"]), mesh={"x": 2})) == ["None", "None"]
