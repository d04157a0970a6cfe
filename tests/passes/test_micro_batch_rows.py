"""Micro-batches follow the batch on any dimension, over uneven shards, and through changes of its layout."""

import pytest
from helpers import checked_ranks, collectives, program

import ircli

STEP = "plan train = {loss: loss, micro_batches: %d}\n%s\noutput loss"


def proved_ranks(body, mesh="dp=1", count=2):
    whole = program(STEP % (count, body), mesh)
    ranks = [ircli.parse(ircli.write(rank)) for rank in checked_ranks(whole)]
    assert ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"]).checks["proof"] == "passed"
    return ranks


def slices(rank):
    """Of each input, the shape that each micro-batch takes."""
    found = {entry.value: [] for entry in rank.inputs}
    for op in rank.ops:
        if op.kind.name == "slice" and op.operands[0] in found:
            found[op.operands[0]].append(op.results[0].shape)
    return {value.name: shapes for value, shapes in found.items() if shapes}


def mlp(rows, weights="", hidden=""):
    size = rows.partition("@")[0]
    return f"""input x : f32[{rows}, 3, 8]
        param w1 : f32[8{weights}, 64]
        param w2 : f32[64{weights}, 8]
        h = matmul(x, w1) {hidden}
        a = reshape(dropout(reshape(h, shape=[{size}, 3, 2, 32])), shape=[{size}, 3, 64])
        loss = mean(square(matmul(a, w2)))"""


@pytest.mark.parametrize(
    ("batch", "count", "rows"),
    [(5, 2, [[1, 2], [1, 1]]), (3, 2, [[1, 1], [1, 0]]), (10, 3, [[1, 1, 1]] * 3 + [[1, 0, 0]])],
)
def test_uneven_rows_stay_on_their_ranks(batch, count, rows):
    ranks = proved_ranks(mlp(f"{batch}@dp"), f"dp={len(rows)}", count)
    taken = [[shape[0] for shape in slices(rank)["x"] if shape[0]] for rank in ranks]
    assert taken == [list(filter(None, each)) for each in rows]
    assert collectives(ranks[0]) == {"all_reduce dp": 3}


@pytest.mark.parametrize(("batch", "ranks", "count"), [(8, 2, 3), (7, 3, 3), (3, 2, 2)])
def test_rows_that_change_their_layout(batch, ranks, count):
    proved_ranks(mlp(f"{batch}@dp", "@dp", f": f32[{batch}, 3, 64@dp]"), f"dp={ranks}", count)


@pytest.mark.parametrize(("rows", "hidden"), [("9@a*b", ""), ("8@b*a", ": f32[8@a, 3, 64@b]")])
def test_rows_over_two_axes(rows, hidden):
    proved_ranks(mlp(rows, hidden=hidden), "a=2, b=2")


TOKENS_FIRST = "input x : f32[6, 4@dp, 8]\nparam w : f32[8, 8]\nparam v : f32[8, 5]\nh = matmul(x, w)\n"


@pytest.mark.parametrize(
    "rest",
    [
        "loss = mean(square(matmul(cumsum(h, axis=0), v)))",
        "loss = mean(square(matmul(tanh(sum(h, axis=0)), v)))",
        """input labels : i64[6, 4@dp]
        logits = matmul(reshape(cumsum(h, axis=0), shape=[24, 8]), v)
        loss = cross_entropy(logits, reshape(labels, shape=[24]))""",
    ],
    ids=["mixed", "pooled", "flattened"],
)
def test_the_batch_is_the_dimension_that_is_never_mixed(rest):
    rank = proved_ranks(TOKENS_FIRST + rest, "dp=2")[0]
    assert slices(rank)["x"] == [(6, 1, 8)] * 2
    assert set(collectives(rank)) == {"all_reduce dp"}


def test_each_input_has_the_batch_where_it_is_used():
    body = """input places : f32[4, 4, 2]
        input x : f32[4, 4]
        input other : f32[4, 2]
        param w : f32[4, 4]
        param v : f32[2, 2]
        angles = transpose(sum(places, axis=2), axes=[1, 0])
        y = matmul(multiply(tanh(matmul(x, w)), angles), w)
        loss = add(mean(square(y)), mean(square(matmul(other, v))))"""
    expected = {"places": [(4, 2, 2)] * 2, "x": [(2, 4)] * 2, "other": [(2, 2)] * 2}
    assert slices(proved_ranks(body)[0]) == expected
