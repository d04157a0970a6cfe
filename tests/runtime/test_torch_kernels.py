"""The torch kernels give what the numpy ones do, which are held against independent answers."""

import math

import numpy as np
import pytest
from ops.examples import Applied, over_examples

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import IllFormed, Input, Output, Program, lookup
from ircli.runtime.backends import find_backend
from ircli.runtime.interpreter import Interpreter
from ircli.support.errors import InputError

pytest.importorskip("torch")

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def assert_backends_agree(kind, operands, attrs):
    applied = Applied(kind, operands, attrs)
    inputs = tuple(Input(value.name, value) for value in applied.tensors)
    outputs = tuple(Output(value.name, value) for value in applied.op.results)
    tensors = {value.name: x for value, x in applied.tensors.items()}
    got = Interpreter(backend=find_backend("torch")).evaluate(Program("p", inputs, (applied.op,), outputs), tensors)
    for ours, theirs in zip(got.values(), applied.run(), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if tolerance := TOLERANCES.get(ours.dtype.name):
            ours, theirs = ours.astype(float), theirs.astype(float)
            scale = np.abs(theirs).max(initial=1, where=np.isfinite(theirs))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def recast(operands, old, new):
    with np.errstate(all="ignore"):
        return [x.astype(numpy_dtype(new)) if getattr(x, "dtype", None) == old else x for x in operands]


@over_examples()
def test_every_example_in_every_dtype(kind, example):
    assert_backends_agree(kind, example.draw(), example.attrs)
    casts = [("float64", new) for new in ("f32", "f16", "bf16")] + [("int32", new) for new in ("i8", "u8", "u32")]
    for old, new in casts:
        try:
            assert_backends_agree(kind, recast(example.draw(), old, new), example.attrs)
        except IllFormed:
            assert old == "int32" or kind.name == "bitcast"


EDGES = np.array([0.0, -0.0, 0.5, 1.5, -2.5, math.inf, -math.inf, math.nan])
WHOLES = np.array([0, 1, -1, 2, -7, 127, -128], np.int8)


@pytest.mark.parametrize(
    "name", ["sign", "round", "relu", "sqrt", "log", "sigmoid", "max", "min", "argmax", "argmin", "argsort", "softmax"]
)
def test_edge_values(name):
    assert_backends_agree(lookup(name), [EDGES], {})


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "power", "maximum", "minimum", "divide", "less"])
@pytest.mark.parametrize("values", [EDGES, WHOLES], ids=["floats", "integers"])
def test_pairs_of_edge_values(name, values):
    assert_backends_agree(lookup(name), [values[:, None], values], {})


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(InputError, match="index -1 is outside a dimension of 3"):
        assert_backends_agree(lookup("embedding"), [np.ones(3), np.array([0, -1])], {})
