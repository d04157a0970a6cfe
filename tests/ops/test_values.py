"""Every op gives an independent answer, in every float dtype."""

import math

import numpy as np
import pytest
from ops.answers import ANSWERS
from ops.examples import COMPUTING, EXAMPLES, Applied, evaluate, over_examples

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import lookup
from ircli.support.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def answers(applied, operands):
    expected = ANSWERS[applied.op.kind.name](*operands, **applied.op.attrs)
    return [np.asarray(x, np.float64) for x in (expected if isinstance(expected, list) else [expected])]


def test_every_op_has_examples_and_an_answer():
    assert {kind.name for kind in COMPUTING} == {name for name in EXAMPLES if EXAMPLES[name]} == set(ANSWERS)


@over_examples()
def test_value(kind, example):
    operands = example.draw()
    applied = Applied(kind, operands, example.attrs)
    for got, expected in zip(applied.run(widen=True), answers(applied, operands), strict=True):
        np.testing.assert_allclose(got.astype(np.float64), expected, rtol=1e-12, atol=1e-12, strict=True)


@over_examples()
def test_narrow_floats_give_the_declared_types(kind, example):
    for dtype, tolerance in (("f32", 1e-5), ("f16", 1e-2), ("bf16", 5e-2)):
        operands = [x.astype(numpy_dtype(dtype)) if np.asarray(x).dtype == float and hasattr(x, "shape") else x
                    for x in example.draw()]  # fmt: skip
        applied = Applied(kind, operands, example.attrs)
        for got, wide, value in zip(applied.run(), applied.run(widen=True), applied.op.results, strict=True):
            assert (got.dtype, got.shape) == (numpy_dtype(value.dtype), value.shape)
            scale = np.abs(wide, dtype=float).max(initial=1, where=np.isfinite(wide))
            np.testing.assert_allclose(got.astype(float), wide, rtol=0, atol=tolerance * scale)


def one(name, *operands, **attrs):
    (result,) = evaluate(lookup(name), operands, attrs, widen=False)
    return result


def test_erf_is_accurate_to_the_last_digits():
    x = np.concatenate([np.linspace(-7, 7, 20_001), 10.0 ** np.arange(-300, 300, 7), [math.inf, -math.inf, math.nan]])
    np.testing.assert_allclose(one("erf", x), [math.erf(value) for value in x], rtol=6e-16)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_halves_accumulate_in_f32(dtype):
    ones = np.ones((4096, 2), numpy_dtype(dtype))
    assert one("sum", ones, axis=0).tolist() == [4096, 4096]
    assert one("cumsum", ones, axis=0)[-1].tolist() == [4096, 4096]
    assert one("matmul", ones.T, ones).tolist() == [[4096, 4096]] * 2
    assert one("segment_sum", ones, np.zeros(4096, int), size=1).tolist() == [[4096, 4096]]


def test_literals_are_weak():
    assert one("multiply", np.array([3], np.float16), 0.5).dtype == np.float16
    assert one("divide", np.array([1024], np.float16), 131072.0) == 2**-7
    assert one("add", np.array([250], np.uint8), 10).tolist() == [4]
    assert one("equal", np.array([0.1], np.float32), 0.1).all()
    assert one("equal", np.array([0.1], np.float16), 0.1).all()
    assert one("multiply", np.array([1.0]), 0.1) == 0.1


def test_bad_arithmetic_warns_of_nothing():
    assert np.isnan(one("log", np.array(-1.0)))
    assert one("divide", np.array(1.0), 0) == math.inf
    assert one("sigmoid", np.array([-1e4, 1e4])).tolist() == [0, 1]
    assert one("power", np.array([2, 1, -1, -1]), np.array([-1, -2, -2, -3])).tolist() == [0, 1, 1, -1]


@pytest.mark.parametrize("index", [-1, 5])
@pytest.mark.parametrize(
    ("name", "attrs"),
    [("embedding", {}), ("take_along_axis", {}), ("segment_sum", {"size": 5}), ("sum_along_axis", {"size": 5})],
)
def test_an_index_out_of_range_is_an_error(name, attrs, index):
    with pytest.raises(InputError, match=f"index {index} is outside a dimension of 5"):
        one(name, np.ones(5), np.array([0, 1, index, 3, 4]), **attrs)


def test_dropout_drops_its_share_afresh_for_each_seed_and_step():
    x = np.ones((200, 100))
    masks = [one("dropout", x, np.array(step), rate=0.3, seed=seed) == 0 for seed in (0, 1) for step in (0, 1)]
    for number, mask in enumerate(masks):
        assert mask.mean() == pytest.approx(0.3, abs=0.015)
        for other in masks[:number]:
            assert (mask & other).mean() == pytest.approx(0.09, abs=0.01)
