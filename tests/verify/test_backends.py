"""The rules of NCCL and gloo, each on rank programs that break it and on their twins that keep it."""

import re
from pathlib import Path

import numpy as np
import pytest
from spelling import alike, ranks, whole

import ircli
from ircli.comm.backends import RULES
from ircli.runtime import simulate
from ircli.support.errors import CheckFailed
from ircli.verify import verify

HEAD = "input x : f32[2, 3] piece[0:2 of 2, 0:3 of 3]; t = reshape(x, shape=[3, 2]); part = slice(x, stop=1); "
X = np.arange(6, dtype=np.float32).reshape(2, 3)
G, LATER = "group=[0, 1], B", "use_calc_stream=false"
SEND, RECV = "send(x, PEER, B)", "r = recv(PEER, B) : f32[2, 3]"
ISEND, IRECV = f"send(x, PEER, {LATER}, B)", f"r = recv(PEER, {LATER}, B) : f32[2, 3]"
SUM = f"s = all_reduce(x, {G})"
BOX = "[{peer: 1, box: [[0, 2], [0, 3]]}]"
BATCH = f"r = exchange(x, sends={BOX}, recvs={BOX}, B) : f32[2, 3]"
PAIRWISE = f"connect({G}, comm=7, by=first_transfer); r = recv(PEER, comm=7, B) : f32[2, 3]; send(x, PEER, comm=7, B)"
FIRST_CALL = f"connect({G}, comm=1, by=first_call); s = all_reduce(x, {G}, comm=1, {LATER})"
SPLIT = f"connect({G}, by=split)"
ON_ONE, ON_TWO = (f"s{comm} = all_reduce(x, {G}, comm={comm}, {LATER})" for comm in (1, 2))


def spell(backend, *bodies):
    """`B` is the backend, and `PEER` the other of ranks 0 and 1."""
    stated = f", backend={backend}" if backend else ""
    return ranks(*(HEAD + re.sub(r", B\b", stated, b).replace("PEER", f"peer={1 - r}") for r, b in enumerate(bodies)))


# The rule, the code, rank 0, and rank 1 as it breaks the rule and as it keeps it.
CASES = [
    ("N1", "deadlock", f"{ISEND}; {RECV}", f"{ISEND}; {RECV}", f"{IRECV}; {SEND}"),
    ("N1", "deadlock", f"{IRECV}; {SUM}", f"{SUM}; {SEND}", f"{SEND}; {SUM}"),
    ("N2", "deadlock", BATCH, PAIRWISE, BATCH.replace("peer: 1", "peer: 0")),
    ("N3", "deadlock", f"{FIRST_CALL}; {SEND}", f"{RECV}; {FIRST_CALL}", f"{FIRST_CALL}; {RECV}"),
    ("N5", "deadlock", f"{ON_ONE}; {ON_TWO}", f"{ON_TWO}; {ON_ONE}", f"{ON_ONE}; {ON_TWO}"),
    ("N8", "size-mismatch", SUM, f"s = all_reduce(part, {G})", f"s = all_reduce(t, {G})"),
    ("N8", "size-mismatch", SEND, "r = recv(PEER, B) : f32[7]", "r = recv(PEER, B) : f32[6]"),
    ("N8", "dtype-mismatch", SEND, "r = recv(PEER, B) : i32[2, 3]", RECV),
    ("N9", "missing-participant", SPLIT, "", SPLIT),
    ("G2", "deadlock", f"{SEND}; {RECV}", f"{SEND}; {RECV}", f"{ISEND}; {RECV}"),
    ("G5", "kind-mismatch", f"monitored_barrier({G})", f"barrier({G})", f"monitored_barrier({G})"),
    ("G7", "size-mismatch", SEND, "r = recv(PEER, B) : f32[5]", "r = recv(PEER, B) : f32[7]"),
    ("G7", "size-mismatch", SUM, f"s = all_reduce(part, {G})", f"s = all_reduce(t, {G})"),
    ("G8", "deadlock", f"connect({G}, comm=1)", f"connect({G}, comm=2)", f"connect({G}, comm=1)"),
]


@pytest.mark.parametrize(("rule", "code", "first", "broken", "kept"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_is_cited_where_it_is_broken(rule, code, first, broken, kept):
    backend = {"N": "nccl", "G": "gloo"}[rule[0]]
    wrong, right = spell(backend, first, broken), spell(backend, first, kept)
    (finding,) = verify(None, wrong).findings
    assert (finding.code, re.findall(r"rule (\w\d):", finding.hint)) == (code, [rule])
    with pytest.raises(CheckFailed, match=f"rule {rule}:"):
        simulate(wrong, {"x": X})
    assert verify(None, right).checks["comm"] == "passed"
    simulate(right, {"x": X})


@pytest.mark.parametrize(
    ("first", "second", "passing"),
    [
        (f"{ISEND}; {RECV}", f"{ISEND}; {RECV}", ["gloo"]),
        (f"{ON_ONE}; {ON_TWO}", f"{ON_TWO}; {ON_ONE}", ["gloo"]),
        (SEND, "r = recv(PEER, B) : f32[7]", ["gloo"]),
        (SEND, "r = recv(PEER, B) : f32[6]", ["nccl", "gloo"]),
        (f"s = all_gather(x, {G})", f"s = all_gather(t, {G})", ["nccl", "gloo"]),
        (f"s = all_gather(x, {G}, axis=1)", f"s = all_gather(t, {G}, axis=1)", []),
    ],
)
def test_an_op_without_a_backend_gets_the_stricter_rule(first, second, passing):
    assert [each for each in (None, "nccl", "gloo") if verify(None, spell(each, first, second)).ok] == passing


def test_groups_that_overlap_are_different_communicators():
    def body(rank):
        after, before = sorted([rank, (rank + 1) % 3]), sorted([rank, (rank - 1) % 3])
        return f"barrier(group={after}, backend=nccl, {LATER}); barrier(group={before}, backend=nccl)"

    assert "rule N5:" in verify(None, alike(3, body)).findings[0].hint


def test_ops_of_different_backends_do_not_meet():
    (finding,) = verify(None, spell("nccl", SUM, SUM.replace("B", "backend=gloo"))).findings
    assert finding.code == "deadlock" and "these state gloo and nccl" in finding.hint


@pytest.mark.parametrize(("world", "by_class"), [(4, False), (40, None)])
@pytest.mark.parametrize("numbered", [True, False])
def test_two_groups_may_not_have_one_name(world, by_class, numbered):
    """Unless they are `numbered`, each rank has made only its own group."""

    def body(rank):
        return f"connect(group={[rank // 2 * 2, rank // 2 * 2 + 1]}, comm={1 + numbered * (rank // 2)}, backend=nccl)"

    found = [(each.code, each.hint[:8]) for each in verify(None, alike(world, body), by_class=by_class).findings]
    assert found == ([] if numbered else [("group-name", "rule G8:")])


def test_each_rank_gets_the_elements_in_its_own_shape():
    first = f"g = all_gather(x, {G}); {SEND}; output g0 = g"
    second = f"g = all_gather(t, {G}); r = recv(PEER, B) : f32[2, 4]; output g1 = g; output r"
    outputs = simulate(spell("gloo", first, second), {"x": X}).outputs
    assert outputs["g0"].tolist() == [[0, 1, 2], [3, 4, 5]] * 2
    assert outputs["g1"].tolist() == [[0, 1], [2, 3], [4, 5]] * 2
    assert outputs["r"].tolist() == [[0, 1, 2, 3], [4, 5, 0, 0]]


def test_a_tensor_that_arrives_padded_is_not_the_one_that_was_sent():
    def decide(name):
        return f"m = mean({name}); c = greater(m, 2); if(c) then {{; barrier({G}); }} else {{; }}"

    for shape, status in (("2, 3", "passed"), ("4, 3", "undecided")):
        programs = spell("gloo", f"{SEND}; {decide('x')}", f"r = recv(PEER, B) : f32[{shape}]; {decide('r')}")
        assert verify(None, programs).checks["comm"] == status


def test_the_proof_follows_connects_but_not_a_change_of_shape():
    reference = whole("input x : f32[2, 3]; y = exp(x); output y")
    start = f"connect({G}); monitored_barrier({G}); "
    for shape, proof in (("2, 3", "passed"), ("3, 2", "undecided")):
        second = f"r = recv(PEER, B) : f32[{shape}]; u = reshape(r, shape=[2, 3]); y = exp(u); output y"
        checks = ircli.verify_ranks(spell("gloo", start + SEND, start + second), reference).checks
        assert (checks["proof"], checks["numeric"]) == (proof, "passed")


def test_a_misuse_fails_the_check_and_the_run():
    body = 'misuse(rule="G3", how="it waits twice") | from train.py:7; misuse(rule="G4", how="it drops a handle")'
    first, *others = verify(None, ranks(body, body)).findings
    assert (first.code, first.ranks, str(first.location)) == ("backend-rule", (0, 1), "train.py:7")
    assert first.hint == str(RULES["G3"]) and len(others) == 2
    with pytest.raises(CheckFailed, match=r"it waits twice\n.*rule G3:"):
        ircli.run(ranks(body, body), {})


def test_the_manual_lists_the_rules():
    manual = (Path(__file__).parents[2] / "docs" / "communication.md").read_text()
    assert re.findall(r"(?m)^\| ([A-Z]\d+) \| (.*) \| (.*) \|$", manual) == list(RULES.values())
