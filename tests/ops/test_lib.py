"""Shared lowerings, at sizes that the readers' fixtures do not reach."""

import numpy as np
import pytest

import ircli
from ircli.ir import Builder, Input, Output, Program, TensorType
from ircli.ops.lib.padding import pad_or_crop


@pytest.mark.parametrize(
    ("mode", "numpy_mode", "before", "after"),
    [
        ("circular", "wrap", 7, 4),
        ("circular", "wrap", -1, 5),
        ("replicate", "edge", 5, -2),
        ("reflect", "reflect", 2, -1),
    ],
)
def test_padding_that_is_wide_or_crops(mode, numpy_mode, before, after):
    x, builder = np.arange(6, dtype="float32").reshape(2, 3), Builder()
    given = builder.value(TensorType(x.shape, "f32"))
    y = pad_or_crop(builder.sym(given), [(before, after)], mode)
    program = Program("pad", (Input("x", given),), tuple(builder.ops), (Output("y", y.value),))
    padded = np.pad(x, [(0, 0), (max(before, 0), max(after, 0))], numpy_mode)
    expected = padded[:, max(-before, 0) : padded.shape[1] + min(after, 0)]
    np.testing.assert_array_equal(ircli.run(program, {"x": x})["y"], expected)
