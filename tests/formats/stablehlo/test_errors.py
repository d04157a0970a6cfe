"""Text that cannot be read gets one located error, and plug-ins can add ops."""

import random
import re

import numpy as np
import pytest
from formats.stablehlo.jax_fixtures import Fixture
from formats.stablehlo.mlir import MESH, module, read

import ircli
from ircli.formats import ReadOptions, stablehlo
from ircli.formats.stablehlo.registry import LOWERINGS
from ircli.formats.unsupported import Omissions
from ircli.ir import check_program
from ircli.support.errors import InputError

T = "tensor<4x8xf32>"
RETURN = f"\nreturn %0 : {T}"
UNREADABLE = module(
    f"""%0 = stablehlo.cholesky %arg0, lower = true : {T}
    %1 = stablehlo.custom_call @mine(%0) {{backend_config = "50% {{"}} : ({T}) -> {T}
    %2 = stablehlo.cholesky %1, lower = true : {T}
    %3 = stablehlo.convert %2 : ({T}) -> tensor<4x8xcomplex<f32>>
    %4 = stablehlo.reduce_precision %2, format = e4m3 : {T}
    %5 = stablehlo.custom_call @xla_python_cpu_callback(%4) : ({T}) -> {T}
    return %5 : {T}""",
    meshes=MESH,
)


def test_one_error_lists_every_op_that_cannot_be_read():
    with pytest.raises(InputError) as raised:
        read(UNREADABLE)
    assert [line.partition(" (")[0] for line in raised.value.message.split("\n")] == [
        "cannot read 5 kinds of op: they are unsupported",
        "  stablehlo.cholesky: 2 times, first at m.mlir:4",
        "  @mine: once, at m.mlir:5",
        "  stablehlo.convert on complex<f32>: once, at m.mlir:7",
        "  stablehlo.reduce_precision to a format that is no dtype: once, at m.mlir:8",
        "  @xla_python_cpu_callback: once, at m.mlir:9",
    ]
    assert "jax.debug.print" in raised.value.message and "--load" in raised.value.hint


def test_a_survey_does_not_fail():
    omissions = Omissions()
    program = stablehlo.read(UNREADABLE.replace("4x8", "?x8"), "m.mlir", ReadOptions(omissions=omissions))
    assert [(op.name, op.uses) for op in omissions.unsupported[:2]] == [("stablehlo.cholesky", 2), ("@mine", 1)]
    assert ([entry.value.shape for entry in program.inputs], omissions.dynamic) == ([(8, 8)], {"arg0": (None, 8)})
    omissions = Omissions()
    stablehlo.read(Fixture("exported").texts["printed"], "m.mlir", ReadOptions(omissions=omissions))
    assert omissions.unsupported == []


def test_a_plug_in_adds_an_op(tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "@scale", None)  # so that it is taken out again
    (tmp_path / "mine.py").write_text(
        "from ircli.formats.stablehlo import lowering\n"
        "lowering('@scale')(lambda op, x: x * op.attrs['mhlo.backend_config']['by'])\n"
    )
    ircli.load_plugin(tmp_path / "mine.py")
    call = f"%0 = stablehlo.custom_call @scale(%arg0) {{mhlo.backend_config = {{by = 2.5 : f32}}}} : ({T}) -> {T}"
    assert (ircli.run(read(module(call + RETURN)), {"arg0": np.ones((4, 8), "f4")})["out0"] == 2.5).all()


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (f"stablehlo.tanh %9 : {T}", "%9 is not defined here"),
        ("stablehlo.tanh %arg0 : tensor<8x4xf32>", "operand 0 is a f32[4, 8], but is declared a tensor<8x4xf32>"),
        (f"stablehlo.transpose %arg0, dims = [1, 0] : ({T}) -> {T}", "result 0 is a f32[8, 4], but is declared"),
        (f"stablehlo.transpose %arg0, dims = [1, 1] : ({T}) -> {T}", "must be different dimensions"),
        (f"stablehlo.concatenate %arg0 : ({T}) -> {T}", "the attribute dimension is missing"),
        (f"stablehlo.slice %arg0 [0:4, 1:9] : ({T}) -> {T}", "1:9:1 is no slice of a dimension of 8"),
        (f"stablehlo.constant dense<[1.0, 2.0]> : {T}", "has 32 elements, but 2 are given"),
        (f"stablehlo.constant dense_resource<__elided__> : {T}", "left out when the module was printed"),
        (f"call @main(%arg0) : ({T}) -> {T}", "@main calls itself"),
        (f"call @mian(%arg0) : ({T}) -> {T}", "there is no function @mian"),
        (f'sdy.sharding_constraint %arg0 <@mesh, [{{"pp"}}, {{}}]> : {T}', "unknown mesh axis 'pp'"),
        (f'sdy.sharding_constraint %arg0 <@mesh, [{{"dp"}}]> : {T}', "has 1 entries"),
        (f"stablehlo.tanh %arg0 : tensor<{10**17}x{10**17}xf32>", "beyond the limit"),
        (f"stablehlo.tanh %arg0 : {T} loc(#loc7)", "the location #loc7 is not defined"),
        ("stablehlo.tanh %arg0 ;", "expected an attribute, but found ';'"),
    ],
)
def test_errors_name_the_line(op, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        read(module(f"%0 = {op}{RETURN}", meshes=MESH))
    assert raised.value.location[:2] == ("m.mlir", 4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, "--shape arg0=8,6"),
        ({"arg0": (5, 7)}, "is given the shape [5, 7], but is a tensor<?x6xf32>"),
        ({"arg0": (1, 6)}, "'n' = 1"),
        ({"x": (5, 6)}, "no such input"),
    ],
)
def test_dynamic_sizes_must_be_given_and_fit(shapes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(Fixture("exported").texts["printed"], shapes=shapes)


@pytest.mark.parametrize("form", ["printed", "generic"])
def test_text_that_is_cut_short(form):
    text = Fixture("running").texts[form].rstrip()
    for length in range(20, len(text), len(text) // 60):
        with pytest.raises(InputError) as raised:
            read(text[:length])
        assert 0 < raised.value.location.line <= text.count("\n", 0, length) + 1


@pytest.mark.parametrize("name", ["drawn_scatter_1", "drawn_convolution_1", "drawn_window_1", "unreduced", "running"])
def test_damaged_text_is_refused_or_well_formed(name):
    rng, refused = random.Random(name), 0
    for text in Fixture(name).texts.values():
        tokens = re.findall(r"\w+|\s+|.", text)
        for _ in range(25):
            at = rng.randrange(8, len(tokens))
            try:
                check_program(
                    read("".join([*tokens[:at], rng.choice(["", *rng.sample(tokens, 2)]), *tokens[at + 1 :]]))
                )
            except InputError as error:
                assert error.location.file == "m.mlir"
                refused += 1
    assert refused > 25


def test_a_misspelt_attribute_is_not_taken_for_an_absent_one():
    with pytest.raises(InputError, match=r"stablehlo\.reverse with the attribute dimz: once, at m\.mlir:4"):
        read(module(f"%0 = stablehlo.reverse %arg0, dimz = [0] : {T}{RETURN}"))


def test_a_gather_whose_index_vector_lies_outside_the_indices():
    text = re.sub(r"index_vector_dim = \d+", f"index_vector_dim = {10**9}", Fixture("gathers").texts["printed"])
    with pytest.raises(InputError, match="is outside indices of"):
        read(text)
