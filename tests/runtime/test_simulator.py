import numpy as np
import pytest
from spelling import alike, ranks, span

from ircli.runtime import simulate
from ircli.support.errors import CheckFailed, InputError

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(36, dtype=np.float32).reshape(6, 6) % 7 - 3
ROWS = [X[0:2], X[2:4], X[4:6]]


def each_rank_yields(op, inputs=None):
    """Three ranks hold two rows of X each, and yield the op's result under a name of their own."""

    def body(rank):
        return f"input x : f32[2, 6] piece[{span(rank, 2, 3)}, 0:6 of 6]; y = {op}; output y{rank} = y"

    simulation = simulate(alike(3, body), {"x": X})
    return [simulation.outputs[f"y{rank}"].tolist() for rank in range(3)], simulation.received


@pytest.mark.parametrize(
    ("reduce", "function"), [("sum", np.sum), ("avg", np.mean), ("max", np.max), ("min", np.min), ("prod", np.prod)]
)
def test_all_reduce(reduce, function):
    results, received = each_rank_yields(f"all_reduce(x, group=[0, 1, 2], reduce={reduce})")
    assert results == [function(ROWS, axis=0).tolist()] * 3
    assert received == (64,) * 3


def test_all_gather_joins_in_group_order():
    results, received = each_rank_yields("all_gather(x, group=[2, 0, 1], axis=1)")
    assert results == [np.hstack([ROWS[2], ROWS[0], ROWS[1]]).tolist()] * 3
    assert received == (96,) * 3


def test_reduce_scatter_with_uneven_and_empty_shards():
    results, received = each_rank_yields("reduce_scatter(x, group=[1, 2, 0], axis=1, sizes=[4, 2, 0])")
    assert results == [[[], []], sum(ROWS)[:, :4].tolist(), sum(ROWS)[:, 4:].tolist()]
    assert received == (0, 64, 32)


def test_all_to_all():
    results, received = each_rank_yields("all_to_all(x, group=[0, 1, 2], split_axis=1, concat_axis=0)")
    assert results == [X[:, start : start + 2].tolist() for start in (0, 2, 4)]
    assert received == (32,) * 3


def test_buckets_barriers_and_uneven_gathers():
    def body(rank):
        return f"""
            input x : f32[{2 - rank}] piece[{2 * rank}:{2 + rank} of 3]
            one = full(shape=[], value=1, dtype=i32)
            y = all_gather(x, group=[0, 1], sizes=[2, 1])
            count = barrier(one, group=[0, 1])
            barrier(group=[0, 1])
            a, b = all_reduce(y, count, group=[0, 1])
            output a, b
        """

    simulation = simulate(alike(2, body), {"x": np.array([1, 2, 3])}, widen=True)
    assert (simulation.outputs["a"].tolist(), simulation.outputs["b"]) == ([2, 4, 6], 4)
    assert simulation.received == (4 + 4 + 16, 8 + 4 + 16)


def test_an_exchange_pairs_with_sends_and_recvs_in_order():
    sends, recvs = [[1, [[0, 1]]], [1, [[1, 2]]], [0, [[2, 4]]]], [[1, [[2, 3]]], [0, [[0, 2]]]]
    programs = ranks(
        f"input x : f32[4]; y = exchange(x, sends={sends}, recvs={recvs}) : f32[3]; output y",
        "a = recv(peer=0) : f32[1]; b = recv(peer=0) : f32[1]; d = subtract(a, b); send(d, peer=0)",
    )
    simulation = simulate(programs, {"x": np.array([1, 10, 100, 1000])})
    assert simulation.outputs["y"].tolist() == [100, 1000, -9]
    assert simulation.received == (4, 8)


@pytest.mark.parametrize("dtype", ["f32", "f64", "i32", "u8", "bool"])
@pytest.mark.parametrize("reduce", ["sum", "avg", "max", "min", "prod"])
def test_a_partial_input_is_split_into_unequal_terms(reduce, dtype):
    def body(rank):
        shard = f"piece[0:6 of 6, 0:6 of 6] term({reduce}, {rank % 3} of 3)"
        return f"input x : {dtype}[6, 6] {shard}; output again = x {shard}; output term{rank} = x"

    x = {"u8": X + 3, "bool": X > 0}.get(dtype, X)
    outputs = simulate(alike(4, body), {"x": x}).outputs
    terms = [outputs[f"term{rank}"] for rank in range(3)]
    combined = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "prod": np.prod}[reduce](terms, axis=0)
    np.testing.assert_allclose(combined, x, atol=1e-5)
    np.testing.assert_allclose(outputs["again"], x, atol=1e-5)
    assert np.array_equal(outputs["term3"], terms[0])
    if reduce != "avg" or dtype not in ("u8", "bool"):
        assert not np.array_equal(terms[0], terms[1])


def test_a_sum_mixed_with_an_average():
    def body(rank):
        shard = f"piece[0:6 of 6, 0:6 of 6] term(sum, {rank // 2} of 2) term(avg, {rank % 2} of 2)"
        return f"input x : f32[6, 6] {shard}; y = all_reduce(x, group=[0, 1, 2, 3]); output y; output x {shard}"

    outputs = simulate(alike(4, body), {"x": X}, widen=True).outputs
    np.testing.assert_allclose(outputs["y"], 2 * X)
    np.testing.assert_allclose(outputs["x"], X)


def test_terms_have_mixed_signs():
    def body(rank):
        return (
            f"input x : f32[99] piece[0:99 of 99] term(sum, {rank} of 2); a = abs(x); y = all_reduce(a, group=[0, 1])"
        )

    assert simulate(alike(2, lambda rank: body(rank) + "; output y"), {"x": np.ones(99)}).outputs["y"].max() > 2


def test_an_update_is_assembled_from_the_ranks_that_hold_it():
    def holder(rank):
        shard = f"piece[{span(rank, 1)}]"
        return f"param w : f32[1] aliases(tied) {shard}; new = negative(w); update w = new {shard}"

    outputs = simulate(ranks("", holder(1), holder(0)), {"tied": np.array([1, 2])}).outputs
    assert outputs["w"].tolist() == outputs["tied"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (("output x", "output x = z"), r"rank1.ir:4: replicas of output 'x' differ at \[0\]: rank 0 has 1 and rank 1"),
        (("output x piece[0:2 of 3]", "output x piece[1:3 of 3]"), r"differ at \[1\]: rank 0 has 2 and rank 1 has 1"),
        (("output x piece[0:2 of 5]", "output x piece[3:5 of 5]"), r"no rank holds \[2:3\] of output 'x'"),
        (("output x piece[0:2 of 2] term(sum, 0 of 2)",) * 2, "ranks hold 1 of the 2 terms"),
        (("output x piece[0:2 of 4]", "output x"), r"is a f32\[4\] on rank 0, but a f32\[2\] on rank 1"),
        (("send(x, peer=1)", "send(x, peer=0)"), r"rank 1 waits in send \(rank1.ir:4\) for rank 0"),
        (("y = all_reduce(x, group=[0, 1])", "y = all_gather(x, group=[0, 1])"), "differ in kind"),
        (("send(x, peer=2)", ""), "names rank 2"),
    ],
)
def test_faults_are_failed_checks(outputs, message):
    programs = ranks(*(f"input x : f32[2]; z = multiply(x, 1.001); {last}" for last in outputs))
    with pytest.raises(CheckFailed, match=message):
        simulate(programs, {"x": np.array([1, 2])})


def test_replicas_may_differ_by_rounding_and_agree_on_nan():
    programs = ranks("input x : f32[2]; output y = x", "input x : f32[2]; y = multiply(x, 1.0000002); output y")
    assert simulate(programs, {"x": np.array([1, np.nan])}).outputs["y"][0] == 1


def test_a_ranks_error_names_the_rank():
    programs = ranks("", "input x : f32[2]; y = embedding(x, 2); output y")
    with pytest.raises(InputError, match=r"rank1.ir:3: on rank 1, index 2 is outside"):
        simulate(programs, {"x": np.ones(2)})
