"""The proof follows chains far longer than Python's stack is deep."""

import pytest
from spelling import alike, span, whole

from ircli import verify_ranks

DEPTH = 3000
CHAIN = "; ".join(f"h{i + 1} = matmul(h{i}, m)" for i in range(DEPTH))


@pytest.mark.parametrize(("last", "proof"), [("all_reduce(H, group=[0, 1])", "passed"), ("identity(H)", "failed")])
def test_a_partial_sum_through_a_chain_of_linear_ops(last, proof):
    rest = f"input m : f32[2, 2] PIECE; h0 = matmul(x, w); {CHAIN}; y = LAST; output y PIECE"
    one = "input x : f32[2, 4]; input w : f32[4, 2]; " + rest.replace("LAST", f"identity(h{DEPTH})")
    ranks = alike(
        2,
        lambda r: (
            f"input x : f32[2, 2] piece[0:2 of 2, {span(r, 2)}]; input w : f32[2, 2] piece[{span(r, 2)}, 0:2 of 2]; "
            + rest.replace("LAST", last.replace("H", f"h{DEPTH}")).replace("PIECE", "piece[0:2 of 2, 0:2 of 2]")
        ),
    )
    verdict = verify_ranks(ranks, whole(one.replace("PIECE", "")), checks=["structure", "comm", "proof"])
    assert verdict.checks["proof"] == proof


def test_a_chain_of_concatenations():
    grown = "; ".join(f"h{i + 1} = concat(h{i}, x, axis=0)" for i in range(DEPTH))
    body = f"input x : f32[1]; h0 = tanh(x); {grown}; y = multiply(h{DEPTH}, 2.0); output y"
    verdict = verify_ranks(alike(1, lambda _: body), whole(body), checks=["structure", "comm", "proof"])
    assert verdict.checks["proof"] == "passed"
