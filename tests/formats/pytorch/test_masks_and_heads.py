"""Masks and repeated heads become attention's own only where every result stays the same."""

import numpy as np
import pytest
from helpers import program

import ircli
from ircli.formats.pytorch.attention import simplify_attention

TEXT = """input q : f32[2, 4, 6, 2]
    input k : f32[2, 2, 6, 2]
    input padding : bool[2, 1, 1, 6]
    at = arange(size=6)
    row = reshape(at, shape=[6, 1])
    column = reshape(at, shape=[1, 6])
    causal = less_equal(column, row)
    steps = concat(subtract(slice(at, stop=1), 1), at)
    documents = cumsum(cast(not_equal(subtract(slice(steps, start=1), slice(steps, stop=6)), 1), dtype=i64), axis=0)
    keys = {keys}
    y = attention(q, keys, keys, {mask})
    output y"""
REPEATED = "reshape(broadcast_to(reshape(k, shape=[{}]), shape=[2, 2, 2, 6, 2]), shape=[2, 4, 6, 2])"


def simplified(mask="causal", keys="identity(k)"):
    before = program(TEXT.format(mask=mask, keys=keys), "dp=1")
    after, random = simplify_attention(before), np.random.default_rng(0)
    inputs = {entry.name: random.normal(size=entry.value.shape).astype("f4") for entry in before.inputs}
    inputs["padding"] = inputs["padding"] > 0
    np.testing.assert_allclose(ircli.run(after, inputs)["y"], ircli.run(before, inputs)["y"], atol=1e-6)
    return after.ops[-1]


@pytest.mark.parametrize(
    ("mask", "causal", "masks"),
    [
        ("broadcast_to(causal, shape=[2, 1, 6, 6])", (0, None), []),
        ("bitwise_and(causal, equal(documents, reshape(documents, shape=[6, 1])))", (0, None), []),
        ("bitwise_and(causal, greater(column, subtract(row, 3)))", (0, 3), []),
        ("logical_not(greater(column, add(row, 2)))", (2, None), []),
        ("equal(row, column)", (0, 1), []),
        ("where(causal, full(shape=[6, 6], value=true, dtype=bool), false)", (0, None), []),
        ("logical_and(causal, padding)", (0, None), [(2, 1, 1, 6)]),
        ("logical_and(greater_equal(row, 0), padding)", None, [(2, 1, 1, 6)]),
        ("transpose(causal)", None, [(6, 6)]),
        ("less(column, row)", None, [(6, 6)]),
        ("logical_or(causal, padding)", None, [(2, 1, 6, 6)]),
        ("less_equal(column, multiply(row, 2))", None, [(6, 6)]),
        ("less_equal(column, concat(slice(row, start=1), slice(row, stop=1)))", None, [(6, 6)]),
        ("less_equal(add(column, 125), add(cast(row, dtype=i8), 125))", None, [(6, 6)]),  # it wraps round
        ("less_equal(add(column, 256), cast(add(row, 256), dtype=bf16))", None, [(6, 6)]),  # it rounds
        ("cast(causal, dtype=f32)", None, [(6, 6)]),
    ],
)
def test_a_mask_of_positions_becomes_attributes(mask, causal, masks):
    op = simplified(mask)
    assert ((op.attrs["offset"], op.attrs["window"]) if op.attrs["causal"] else None) == causal
    assert [x.shape for x in op.operands[3:]] == masks


@pytest.mark.parametrize(("shape", "heads"), [("2, 2, 1, 6, 2", 2), ("2, 1, 2, 6, 2", 4), ("1, 2, 2, 6, 2", 4)])
def test_only_neighbouring_heads_share_their_keys(shape, heads):
    assert simplified(keys=REPEATED.format(shape)).operands[1].shape == (2, heads, 6, 2)
