"""overlap-comm changes when a rank waits, and nothing else."""

import numpy as np
import pytest
from helpers import SAMPLES, program
from spelling import ranks

import ircli
from ircli.ops.collectives import is_asynchronous
from ircli.support.errors import InputError


def overlapped(rank):
    return ircli.optimize(rank, ["overlap-comm"], verify_each=True)


def order(rank):
    return [(op.kind.name, op.results) for op in rank.walk() if op.kind.communicates and op.kind.name != "wait"]


@pytest.mark.parametrize("sample", ["prog.yaml", "transformer.ir"])
@pytest.mark.parametrize("every", [1, 2])
def test_ranks_still_agree_whichever_are_overlapped(sample, every):
    whole = ircli.load(SAMPLES / sample, plan=SAMPLES / "train.yaml" if sample == "prog.yaml" else None)
    before = ircli.partition(whole)
    after = [rank if rank.rank % every else ircli.parse(ircli.write(overlapped(rank), "yaml")) for rank in before]
    assert [order(overlapped(rank)) for rank in before] == list(map(order, before))
    verdict = ircli.verify_ranks(after, whole)
    assert (verdict.checks["comm"], verdict.checks["numeric"]) == ("passed", "passed")
    assert verdict.checks["proof"] == ircli.verify_ranks(before, whole, checks=["proof"]).checks["proof"]
    assert sample != "prog.yaml" or any(is_asynchronous(op) for rank in after for op in rank.ops)


def spelled(body):
    (rank,) = ranks("param x : f32[2]; input c : bool[]; " + body.replace("G", "group=[0]"))
    after = overlapped(rank)
    assert ircli.write(overlapped(after), "text") == ircli.write(after, "text")
    inputs = {"x": np.array([1.0, 2]), "c": np.array(True)}
    np.testing.assert_equal(ircli.run(after, inputs), ircli.run(rank, inputs))
    return " ".join(op.kind.name + "*" * is_asynchronous(op) for op in after.walk())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = exp(x); s = all_reduce(a, G); y = tanh(s); output y", "exp all_reduce tanh"),
        ("a = exp(x); s = all_reduce(x, G); output s", "all_reduce* exp wait"),
        (
            "a = exp(x); g = all_gather(x, G); b = add(a, g); h = all_gather(x, G); y = add(b, h); output y",
            "all_gather* exp all_gather* wait add wait add",
        ),
        (
            "a = exp(x); w = assign_out_(a, x); s = all_reduce(x, G); b = tanh(a); v = assign_out_(b, x); output s",
            "exp assign_out_ all_reduce* tanh wait assign_out_",
        ),
        (
            "s = all_reduce(x, G); a = exp(x); y = if(c) then {; b = exp(s); t = all_reduce(s, G); yield t; } "
            "else {; yield a; }; output y",
            "all_reduce* exp wait if all_reduce* exp wait",
        ),
        ("a = exp(x); barrier(G); b = tanh(x); output b", "exp barrier tanh"),
        ("a = exp(x); connect(G); monitored_barrier(G); b = tanh(x); output b", "exp connect monitored_barrier tanh"),
    ],
)
def test_where_ops_come_to_stand(body, expected):
    assert spelled(body) == expected


def test_it_needs_a_rank_program():
    with pytest.raises(InputError, match="to-local"):
        overlapped(program("input x : f32[2]\noutput x"))
