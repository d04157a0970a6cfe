"""What StableHLO becomes: layouts, origins, sizes, spellings, and the shape of the IR."""

import subprocess
import sys

import numpy as np
import pytest
from formats.stablehlo.jax_fixtures import Fixture
from formats.stablehlo.mlir import MESH, module, read
from helpers import SAMPLES, checked_ranks, collectives

import ircli
from ircli.ir import Literal

T = "tensor<4x8xf32>"


def kinds(program):
    return [op.kind.name for op in program.walk()]


def test_the_sample_is_megatrons_mlp():
    program = ircli.load(SAMPLES / "jax_mlp.mlir")
    assert [str(entry.value.type) for entry in program.inputs] == [
        "f32[16@dp, 32]",
        "f32[32, 64@tp]",
        "f32[64@tp, 32]",
    ]
    assert kinds(program) == ["einsum", "maximum", "einsum", "reshard"]
    assert collectives(checked_ranks(program)[0]) == {"all_reduce tp": 1}


def test_reading_imports_no_numpy():
    code = f"import sys, ircli; ircli.load({str(SAMPLES / 'jax_mlp.mlir')!r}); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_mesh_is_resized_or_supplied():
    assert ircli.load(SAMPLES / "jax_mlp.mlir", mesh={"tp": 2}).mesh.sizes == {"dp": 2, "tp": 2}
    assert read(module(f"return %arg0 : {T}"), mesh={"x": 3}).mesh.sizes == {"x": 3}


@pytest.mark.parametrize(
    ("sharding", "layout"),
    [
        ('@mesh, [{"dp", "tp"}, {}]', "[dp*tp, -]"),
        ('@mesh, [{?}, {"tp"}p1]', "[?, tp]"),
        ('@mesh, [{"dp", ?}p0, {}], replicated={"tp"}', "[dp, -]"),
        ('@mesh, [{"tp":(1)2}, {"tp":(2)2}]', "[tp:(1)2, tp:(2)2]"),
        ('@mesh, [{"dp"}, {}], unreduced={"tp"}', "[dp, -] partial(tp=sum)"),
        ('mesh<["dp"=2, "tp"=4]>, [{}, {"dp"}]', "[-, dp]"),
        ('@other, [{"a-b"}, {}]', "[a_b, -] on(other)"),
        ("@mesh, [{?}, {?}]", None),
        ("@empty_mesh, [{}, {}]", None),
    ],
)
@pytest.mark.parametrize(
    "op",
    [
        "sdy.sharding_constraint %arg0 <{}> : " + T,
        "stablehlo.tanh %arg0 {{sdy.sharding = #sdy.sharding_per_value<[<{}>]>}} : " + T,
    ],
)
def test_shardings(op, sharding, layout):
    meshes = f'sdy.mesh @empty_mesh = <[]>\n{MESH}\nsdy.mesh @other = <["a-b"=2], device_ids=[1, 0]>'
    program = read(module(f"%0 = {op.format(sharding)}\nreturn %0 : {T}", meshes=meshes))
    assert str(program.outputs[0].value.layout) == str(layout)
    checked_ranks(program)


def test_locations_give_source_lines_modules_and_phases():
    program = Fixture("attention_step").program("located")
    products = {(op.origin.module, op.origin.phase) for op in program.walk() if op.kind.name == "einsum"}
    assert products == {(path, phase) for path in ("", "block", "block.attention") for phase in ("forward", "backward")}
    assert "recompute" in {op.origin.phase for op in program.walk()}
    assert {op.origin.location.file for op in program.walk() if op.kind.name == "einsum"} == {"jax_cases.py"}


def test_without_locations_an_op_has_its_line():
    (op,) = read(module(f"%0 = stablehlo.tanh %arg0 : {T}\nreturn %0 : {T}")).ops
    assert op.origin.location[:2] == ("m.mlir", 4)


def test_dynamic_sizes_follow_the_given_shape():
    program = Fixture("exported").program(shapes={"arg0": (9, 6)})
    assert [output.value.shape for output in program.outputs[1:4]] == [(54,), (8, 6), (5, 6)]


def test_broadcasts_and_neutral_numbers_leave_no_ops():
    body = f"""%zero = stablehlo.constant dense<0.0> : tensor<f32>
    %0 = stablehlo.reduce(%arg0 init: %zero) applies stablehlo.add across dimensions = [1] : ({T}, tensor<f32>) -> tensor<4xf32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [0] : (tensor<4xf32>) -> tensor<4x1xf32>
    %2 = stablehlo.broadcast_in_dim %1, dims = [0, 1] : (tensor<4x1xf32>) -> {T}
    %3 = stablehlo.constant dense<8.0> : {T}
    %4 = stablehlo.divide %2, %3 : {T}
    %5 = stablehlo.subtract %arg0, %4 : {T}
    %unread = stablehlo.exponential %5 : {T}
    return %5 : {T}"""  # noqa: E501
    program = read(module(body))
    assert kinds(program) == ["sum", "reshape", "divide", "subtract"]
    assert program.ops[2].results[0].shape == (4, 1) and isinstance(program.ops[2].operands[1], Literal)


def test_look_ups_keep_their_dimensions():
    program = Fixture("attention_step").program()
    shapes = {op.kind.name: [x.shape for x in op.operands] for op in program.walk()}
    assert shapes["embedding"] == [(12, 16), (4, 8)]
    assert shapes["segment_sum"] == [(4, 8, 16), (4, 8)]
    assert shapes["take_along_axis"] == [(4, 8, 12), (4, 8, 1)]


def test_usual_reducers_are_recognised():
    assert {"argmax", "argmin", "sum", "prod", "max", "min"} <= set(kinds(Fixture("reductions").program("generic")))
    assert kinds(Fixture("running").program()).count("cumsum") == 3


@pytest.mark.parametrize(
    ("dense", "type_", "expected"),
    [
        ("[[1.5, -2.0E+1], [0xFF800000, 0x7FC00000]]", "2x2xf32", [[1.5, -20], [-np.inf, np.nan]]),
        ("0xFF80", "2xbf16", [-np.inf] * 2),
        ("0x7C00", "f16", np.inf),
        ('"0x0000803F"', "3xf32", [1] * 3),
        ('"0x803F00C0"', "2xbf16", [1, -2]),
        ('"0x010001"', "3xi1", [1, 0, 1]),
        ('"0x0501"', "9xi1", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ("[true, false]", "2xi1", [1, 0]),
        ("4294967295", "ui32", 2**32 - 1),
        ("-3", "1xi8", [-3]),
        ("", "0x2xi32", np.zeros((0, 2))),
    ],
)
def test_constants(dense, type_, expected):
    type_ = f"tensor<{type_}>"
    program = read(module(f"%0 = stablehlo.constant dense<{dense}> : {type_}\nreturn %0 : {type_}", "", type_))
    np.testing.assert_array_equal(ircli.run(program, {})["out0"].astype(float), np.array(expected, float), strict=True)


def test_ops_that_jax_does_not_print():
    body = f"""%0 = stablehlo.broadcast %arg1, sizes = [4] : (tensor<8xf32>) -> {T}
    %1 = "stablehlo.map"(%arg0, %0) <{{dimensions = array<i64: 0, 1>}}> ({{
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.subtract %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
    }}) : ({T}, {T}) -> {T}
    %2 = "stablehlo.if"(%arg2) ({{
      stablehlo.return %1 : {T}
    }}, {{
      stablehlo.return %arg0 : {T}
    }}) : (tensor<i1>) -> {T}
    %gate = stablehlo.logistic %2 : {T}
    %3 = stablehlo.dot %gate, %arg1 : ({T}, tensor<8xf32>) -> tensor<4xf32>  // a comment
    return %3 : tensor<4xf32>"""
    program = read(module(body, f"%arg0: {T}, %arg1: tensor<8xf32>, %arg2: tensor<i1>", "tensor<4xf32>"))
    x, v = np.arange(32, dtype="f4").reshape(4, 8), np.arange(8, dtype="f4")
    for chosen, gated in ((True, x - v), (False, x)):
        got = ircli.run(program, {"arg0": x, "arg1": v, "arg2": np.array(chosen)})["out0"]
        np.testing.assert_allclose(got, 1 / (1 + np.exp(-gated)) @ v, rtol=1e-6)


@pytest.mark.parametrize("padding", [0, 1])
def test_padding_never_wins_a_window(padding):
    """JAX pads the operand itself on a CPU, so no fixture has this form."""
    count = f"tensor<{1 + 2 * padding}xf32>"
    body = f"""%zero = stablehlo.constant dense<0.0> : tensor<f32>
    %ones = stablehlo.constant dense<1.0> : {count}
    %0 = "stablehlo.select_and_scatter"(%arg0, %ones, %zero) <{{padding = dense<{padding}> : tensor<1x2xi64>, window_dimensions = array<i64: 2>}}> ({{
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.compare GE, %a, %b, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %c : tensor<i1>
    }}, {{
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
    }}) : (tensor<2xf32>, {count}, tensor<f32>) -> tensor<2xf32>
    return %0 : tensor<2xf32>"""  # noqa: E501
    program = read(module(body, "%arg0: tensor<2xf32>", "tensor<2xf32>"))
    assert ircli.run(program, {"arg0": np.float32([-np.inf] * 2)})["out0"].tolist() == [1 + padding, padding]
