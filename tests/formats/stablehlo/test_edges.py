"""Legal forms that JAX seldom writes, against NumPy."""

import numpy as np
import pytest
from formats.stablehlo.mlir import module, read

import ircli

X = np.array([1, 2, 3], "f4")


def run(body, args, result, *inputs):
    ports = ", ".join(f"%arg{index}: {type_}" for index, type_ in enumerate(args))
    program = read(module(f"{body} -> {result}\nreturn %0 : {result}", ports, result))
    (got,) = ircli.run(program, {f"arg{index}": x for index, x in enumerate(inputs)}).values()
    return got.ravel().tolist()


@pytest.mark.parametrize(("low", "high"), [(1, 0), (0, 4), (3, -2), (9, -8), (-8, 11)])
def test_a_convolution_of_a_dilated_operand_may_crop_into_its_padding(low, high):
    spread = np.pad([1, 0, 2, 0, 3], 20)[20 - low : 25 + high]
    expected = np.correlate(spread, X[:2])
    window = f"window = {{stride = [1], pad = [[{low}, {high}]], lhs_dilate = [2]}}"
    x, w, y = (f"tensor<1x1x{size}xf32>" for size in (3, 2, len(expected)))
    body = f"""%0 = stablehlo.convolution(%arg0, %arg1) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], {window}
        {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}} : ({x}, {w})"""
    assert run(body, [x, w], y, X[None, None], X[None, None, :2]) == expected.tolist()


def test_a_scatter_whose_indices_have_no_entries_adds_every_update():
    body = """%i = stablehlo.constant dense<> : tensor<2x0xi32>
        %0 = "stablehlo.scatter"(%arg0, %i, %arg1) <{scatter_dimension_numbers =
        #stablehlo.scatter<update_window_dims = [1], index_vector_dim = 1>}> ({
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %r = stablehlo.add %a, %b : tensor<f32>
        stablehlo.return %r : tensor<f32>
        }) : (tensor<3xf32>, tensor<2x0xi32>, tensor<2x3xf32>)"""
    args = ["tensor<3xf32>", "tensor<2x3xf32>"]
    assert run(body, args, args[0], X, np.stack([X, 10 * X])) == [12, 24, 36]
