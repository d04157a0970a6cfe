"""The rooted collectives, buckets and asynchronous ops."""

import numpy as np
import pytest
from spelling import alike, ranks

from ircli.cost.traffic import traffic_of
from ircli.ir import IllFormed
from ircli.runtime import simulate
from ircli.support.errors import CheckFailed
from ircli.verify import verify

GROUP = [2, 0, 1]
LATER = "use_calc_stream=false"
XS = {f"x{rank}": np.arange(6.0).reshape(3, 2) * (rank + 1) + rank for rank in range(3)}
X0, X1, X2 = XS.values()
ZEROS = np.zeros((3, 2))


def each_rank(call, shapes=("3, 2",) * 3):
    return alike(3, lambda r: f"input x{r} : f64[{shapes[r]}]; y{r} = {call.replace('X', f'x{r}')}; output y{r}")


@pytest.mark.parametrize(
    ("call", "expected", "received"),
    [
        ("broadcast(X, group=G, root=1)", [X1, X1, X1], (48, 0, 48)),
        ("reduce(X, group=G, root=0)", [X0 + X1 + X2, ZEROS, ZEROS], (96, 0, 0)),
        ("reduce(X, group=G, root=2, reduce=min)", [ZEROS, ZEROS, X0], (0, 0, 96)),
        (
            "gather(X, group=G, root=1, axis=1)",
            [np.zeros((3, 6)), np.hstack([X2, X0, X1]), np.zeros((3, 6))],
            (0, 96, 0),
        ),
        ("scatter(X, group=G, root=0)", [X0[1:2], X0[2:], X0[:1]], (0, 16, 16)),
        ("scatter(X, group=G, root=1, sizes=[2, 0, 1])", [X1[:0], X1[2:], X1[:2]], (0, 0, 32)),
    ],
)
def test_rooted_collectives_follow_the_group_order(call, expected, received):
    programs = each_rank(call.replace("G", str(GROUP)))
    simulation = simulate(programs, XS)
    for rank, wanted in enumerate(expected):
        np.testing.assert_array_equal(simulation.outputs[f"y{rank}"], wanted)
    assert simulation.received == received == tuple(traffic_of(program).recv_bytes for program in programs)


def test_the_root_must_be_a_member():
    with pytest.raises(IllFormed, match=r"the root 2 is not in the group \[0, 1\]"):
        ranks("input x : f32[2]; y = broadcast(x, group=[0, 1], root=2)", "", "")


def test_gathers_and_scatters_take_buckets():
    programs = alike(
        2,
        lambda r: (
            f"""input a : f64[2] piece[{2 * r}:{2 * r + 2} of 4]; input b : f64[1, 3] piece[{r}:{r + 1} of 2, 0:3 of 3]
        c, d = all_gather(a, b, group=[0, 1]); e{r}, f{r} = reduce_scatter(c, d, group=[0, 1])
        output c; output d; output e{r}; output f{r}"""
        ),
    )
    a, b = np.arange(4.0), np.arange(6.0).reshape(2, 3)
    outputs = simulate(programs, {"a": a, "b": b}).outputs
    for name, wanted in {"c": a, "d": b, "e0": 2 * a[:2], "e1": 2 * a[2:], "f0": 2 * b[:1], "f1": 2 * b[1:]}.items():
        np.testing.assert_array_equal(outputs[name], wanted)


def pair(*bodies):
    """`PEER` is the other rank. One body serves both."""
    head = "input x : f64[2] piece[{}:{} of 4]; input c : bool[] piece[]; "
    bodies = [body.replace("PEER", f"peer={1 - rank}") for rank, body in enumerate((bodies * 2)[:2])]
    return ranks(*(head.format(2 * rank, 2 * rank + 2) + body for rank, body in enumerate(bodies)))


SUM = f"y = all_reduce(x, group=[0, 1], {LATER}"
RECV = "y = recv(PEER) : f64[2]"
RECV_LATER = f"y = recv(PEER, {LATER}) : f64[2]"
BOTH = "if(c) then {{; {}; }} else {{; {}; }}"
INPUTS = {"x": np.array([1.0, 2, 30, 40]), "c": np.array(True)}


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        ([f"{SUM}); z = exp(x); wait(y)"], [31, 42]),
        ([f"{SUM}); wait()", "y = all_reduce(x, group=[0, 1])"], [31, 42]),
        ([f"{SUM}, comm=3); wait(comm=3)"], [31, 42]),
        ([f"{SUM}); barrier(group=[0, 1], comm=1); wait(y)"], [31, 42]),
        ([f"{SUM}); " + BOTH.format("wait(y)", "wait()")], [31, 42]),
        ([f"send(x, PEER, {LATER}); {RECV}; wait(x)", f"{RECV_LATER}; send(x, PEER); wait(y)"], [30, 40]),
        ([f"{RECV_LATER}; send(x, PEER); wait(y)", f"send(x, PEER, {LATER}); {RECV}"], [30, 40]),
        (
            [
                f"{RECV_LATER}; z = recv(PEER) : f64[2]; wait()",
                f"y = negative(x); send(y, PEER, {LATER}); send(x, PEER)",
            ],
            [-30, -40],
        ),
    ],
)
def test_asynchronous_ops_run_beside_the_rank(bodies, expected):
    programs = pair(bodies[0] + "; output y", bodies[-1])
    assert verify(None, programs).checks["comm"] == "passed"
    np.testing.assert_array_equal(simulate(programs, INPUTS).outputs["y"], expected)


@pytest.mark.parametrize(
    ("bodies", "code"),
    [
        ([f"{SUM}); z = exp(y); wait(y)"], "read-before-wait"),
        ([f"{SUM}); output y"], "read-before-wait"),
        ([f"{SUM}, comm=1); wait(comm=2); output y"], "read-before-wait"),
        ([f"{SUM}); z = all_reduce(x, group=[0, 1], {LATER}); wait(z); output y"], "read-before-wait"),
        ([f"{SUM}); " + BOTH.format("wait(y)", "z = exp(x)") + "; output y"], "read-before-wait"),
        ([f"{SUM}); " + BOTH.format("wait(y)", "z = exp(y)")], "read-before-wait"),
        ([f"send(x, PEER, {LATER}); wait(x); {RECV}"], "deadlock"),
        ([f"send(x, PEER, {LATER}); {RECV_LATER}; wait()"], "deadlock"),  # one stream runs them in order
        ([f"send(x, PEER, {LATER}); {RECV}; wait(x)"], "deadlock"),
        ([f"{RECV_LATER}; send(x, PEER); wait(y)"], "deadlock"),
        ([f"{SUM}); barrier(group=[0, 1], comm=1); wait(y)", f"barrier(group=[0, 1], comm=1); {SUM})"], "deadlock"),
        ([f"{SUM}); barrier(group=[0, 1]); wait()", f"barrier(group=[0, 1]); {SUM}); wait()"], "kind-mismatch"),
        ([f"{SUM})", ""], "missing-participant"),
        ([f"send(x, PEER, {LATER})", ""], "unmatched-transfer"),
        (["y = broadcast(x, group=[0, 1], root=0)", "y = broadcast(x, group=[0, 1], root=1)"], "root-mismatch"),
    ],
)
def test_both_the_check_and_the_simulator_find(bodies, code):
    programs = pair(*bodies)
    assert [finding.code for finding in verify(None, programs).findings] == [code]
    with pytest.raises(CheckFailed) as failure:
        simulate(programs, INPUTS)
    assert failure.value.code == code


def test_an_op_in_flight_across_a_region_is_not_taken_for_matched():
    inner = BOTH.format("barrier(group=[0, 1])", "z = exp(x)")
    assert verify(None, pair(f"{SUM}); {inner}; wait()", f"{inner}; {SUM}); wait()")).checks["comm"] != "passed"


def test_a_broadcast_condition_is_the_same_on_all_members():
    body = "s = sum(x); own = greater(s, 0); k = broadcast(own, group=[0, 1], root=1); "
    branch = BOTH.format("barrier(group=[0, 1])", "z = exp(x)")
    assert verify(None, pair(body + branch.replace("(c)", "(k)"))).checks["comm"] == "passed"
    assert verify(None, pair(body + branch.replace("(c)", "(own)"))).checks["comm"] == "undecided"
