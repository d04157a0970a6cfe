import pytest
from spelling import alike, ranks, span, whole

from ircli.ir import Output, TensorType, Value
from ircli.verify import verify

MEANING = whole("input x : f32[4]; param w : f32[] aliases(tied); y = exp(x); output y; update w")


def right(rank):
    shard = f"piece[{span(rank, 2)}]"
    return f"input x : f32[2] {shard}; param w : f32[]; y = exp(x); output y {shard}; update w"


def codes(programs, meaning=None):
    verdict = verify(meaning, programs, ["structure"])
    assert verdict.checks["structure"] == ("failed" if verdict.findings else "passed")
    return [finding.code for finding in verdict.findings]


def test_every_rank_is_there_once_in_one_world():
    first, second = alike(2, right)
    assert codes([second, first], MEANING) == []
    assert codes([]) == codes([first]) == ["missing-rank"]
    assert codes([first, second, second]) == ["duplicate-rank"]
    assert codes([first, second.replace(world=3)]) == ["world-mismatch"]
    assert codes([first, second, second.replace(rank=2)]) == ["unknown-rank"]
    assert codes([MEANING]) == ["not-a-rank"]


def test_groups_and_peers_exist():
    first, second = alike(2, right)
    assert codes([first, second.replace(groups={"tp": (1, 2)})]) == ["unknown-rank"]
    stranger = ranks("barrier(group=[0, 2])", "", "")[0]
    assert codes([stranger.replace(world=2), second]) == ["unknown-rank"]


@pytest.mark.parametrize("op", ["reshard(x)", "remote() : f32[2]"])
def test_nothing_distributed_is_left(op):
    (finding,) = verify(None, ranks(f"input x : f32[2]; y = {op}")).findings
    assert (finding.code, str(finding.location)) == ("not-local", "rank0.ir:3")


def test_each_rank_is_well_formed():
    first, second = alike(2, right)
    broken = second.replace(outputs=(Output("y", Value("ghost", TensorType((2,)))),))
    verdict = verify(MEANING, [first, broken])
    assert [(finding.code, finding.ranks) for finding in verdict.findings] == [("ill-formed", (1,))]
    assert verdict.checks == {"structure": "failed", "comm": "skipped", "proof": "skipped", "numeric": "skipped"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("; update w", "", ["missing-output"]),
        ("update w", "update w; output x2 = w", ["extra-output"]),
        ("output y piece[2:4", "output y piece[0:2", ["output-hole"]),
        ("exp(x)", "cast(x, dtype=f16)", ["output-type"]),
        ("y = exp", "input z : f32[]; y = exp", ["unknown-input"]),
        ("y = exp", "input z : f32[] init(1); y = exp", []),
        ("f32[2] piece[2:4 of 4]", "f32[2]", ["input-type"]),
        ("w : f32[]; y = exp(x)", "w : f32[] name(tied) aliases(w); y = exp(x)", []),
    ],
)
def test_the_ranks_offer_what_the_whole_program_does(old, new, expected):
    assert codes(alike(2, lambda rank: right(rank).replace(old, new)), MEANING) == expected


def test_without_a_meaning_an_output_with_no_shard_is_its_ranks_own():
    assert codes(alike(2, lambda rank: f"input x : f32[{rank + 1}]; output x")) == []
