"""Taking merged dimensions apart changes no value, and is left undone where an op needs them as one."""

import numpy as np
import pytest
from helpers import program

import ircli
from ircli.ops.lib.merged_dims import unmerge_dims
from ircli.runtime import random_inputs

START = """input x : f32[2, 3, 4, 4]
    input flat : f32[6, 1, 4]
    input shared : f32[1, 4, 4]
    param w : f32[4, 4]
    m = reshape(x, shape=[6, 4, 4])
    ids = argmax(m, axis=2)
    """


def unmerged(line, plan=""):
    whole = program(f"{plan}\n{START}{line}\noutput y")
    result = ircli.parse(ircli.write(unmerge_dims(whole)))
    inputs = random_inputs(whole)
    expected, got = ircli.run(whole, inputs), ircli.run(result, inputs)
    for name, value in expected.items():
        assert got[name].shape == value.shape
        np.testing.assert_allclose(got[name], value, rtol=1e-5, atol=1e-6)
    return whole, result


@pytest.mark.parametrize(
    "line",
    [
        "y = add(multiply(m, flat), shared)",
        "y = dropout(m)",
        "y = add(m, add(broadcast_to(shared, shape=[6, 4, 4]), full(shape=[6, 1, 1], value=2)))",
        "y = cumsum(softmax(transpose(m, axes=[1, 0, 2]), axis=2), axis=0)",
        "y = concat(flip(m, axis=[1, 2]), slice(m, axis=1, start=1), axis=1)",
        "a, y = split(m, sections=2, axis=2)",
        "y = take_along_axis(shared, argsort(m, axis=1), axis=1)",
        "y = pad(layer_norm(m, axis=1), widths=[[0, 0], [1, 0], [0, 2]], interior=[0, 0, 1])",
        "y = attention(m, m, m, shared)",
        "y = matmul(linear(matmul(m, w), w), shared)",
        'y = einsum(m, flat, w, equation="bij,bik,kl->jbl")',
        "y = embedding(w, ids)",
        "y = cross_entropy(m, ids, reduction=none)",
        "y = subtract(m, mean(m, axis=[0, 2], keepdims=true))",
        "y = sum(tanh(reshape(tanh(m), shape=[24, 4])), axis=0)",
    ],
)
def test_ops_work_on_the_parts(line):
    _, result = unmerged(line)
    assert not [op for op in result.ops if op.kind.name != "reshape" and {6, 24} & set(op.results[0].shape)]


@pytest.mark.parametrize(
    "line",
    [
        "y = cumsum(m, axis=0)",
        "y = argmax(m, axis=0)",
        "y = embedding(m, ids)",
        "y = pad(m, widths=[[1, 0], [0, 0], [0, 0]])",
        "y = layer_norm(m, axis=0)",
        "param gain : f32[6, 1, 1]\ny = multiply(m, gain)",
        "y = add(m, reshape(transpose(x, axes=[1, 0, 2, 3]), shape=[6, 4, 4]))",
        "y = tanh(m) : f32[6, 4, 4] whole",
    ],
)
def test_a_dimension_stays_merged(line):
    whole, _ = unmerged(line)
    assert unmerge_dims(whole) is whole


LOSS = """plan train = {loss: y}
    input x : f32[4@dp, 3, 4]
    input labels : i64[4@dp, 3]
    param w : f32[4, 6@tp]
    y = cross_entropy(reshape(matmul(x, w), shape=[12, 6]), reshape(%s, shape=[12]))
    output y"""


@pytest.mark.parametrize(("labels", "proof"), [("labels", "passed"), ("flip(labels, axis=1)", "undecided")])
def test_ranks_are_proved_whichever_side_has_flattened_the_loss(labels, proof):
    right, given = (program(LOSS % each, "dp=2, tp=2") for each in ("labels", labels))
    for ranks, whole in ((given, unmerge_dims(right)), (unmerge_dims(given), right)):
        verdict = ircli.verify_ranks(ircli.partition(ranks), whole, checks=["structure", "comm", "proof"])
        assert verdict.checks["proof"] == proof
