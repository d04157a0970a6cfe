"""Hand-written rank programs, which name no shards, against the whole program's layouts."""

import pytest
from helpers import program

import ircli

WHOLE = """
    input x : f32[5@dp, 4]
    param w : f32[4, 3] whole
    y = matmul(x, w)
    total = sum(y) : f32[] partial(dp=sum)
    output {output}
"""


def ranks(body_of, world=2):
    return [ircli.parse(f"ircli 1\nprogram p rank({r}) world({world}) {{\n{body_of(r)}\n}}\n") for r in range(world)]


def local(tail, rows=(3, 2)):
    head = "input x : f32[{}, 4]\nparam w : f32[4, 3]\ny = matmul(x, w)\n"
    return ranks(lambda rank: head.format(rows[rank]) + tail)


def codes(whole, programs):
    verdict = ircli.verify_ranks(programs, program(whole, "dp=2"), checks=["numeric"])
    assert verdict.ok == (not verdict.findings)
    return {finding.code for finding in verdict.findings}


TERM = "total = sum(y)\noutput total"
REDUCED = "term = sum(y)\ntotal = all_reduce(term, group=[0, 1])\noutput total"


@pytest.mark.parametrize(
    ("output", "tail", "expected"),
    [
        ("y : f32[5@dp, 3]", "output y", set()),
        ("y", "output y", set()),
        ("y : f32[5, 3] whole", "output y", {"output-type"}),
        ("total : f32[] partial(dp=sum)", TERM, set()),
        ("total : f32[] partial(dp=sum)", REDUCED, {"wrong-value"}),
        ("total", REDUCED, set()),
        ("total", TERM, {"replicas-differ"}),  # an open output is never left pending
    ],
)
def test_outputs_take_the_layout_that_the_whole_program_wants(output, tail, expected):
    assert codes(WHOLE.format(output=output), local(tail)) == expected


def test_an_input_of_another_size_is_no_shard():
    assert "input-type" in codes(WHOLE.format(output="total"), local(REDUCED, rows=(2, 3)))


def test_a_pending_input_is_dealt_out_as_terms():
    whole = "input x : f32[4] partial(dp=sum)\ny = abs(x)\noutput y"
    assert not codes(whole, ranks(lambda r: "input x : f32[4]\ns = all_reduce(x, group=[0, 1])\ny = abs(s)\noutput y"))
    assert codes(whole, ranks(lambda r: "input x : f32[4]\ny = abs(x)\noutput y")) == {"replicas-differ"}


@pytest.mark.parametrize("write", ["update m = new", "written = assign_out_(new, m)"])
def test_an_update_replaces_the_shard_that_the_rank_holds(write):
    whole = "input g : f32[4] whole\nparam m : f32[4@dp]\nnew = add(m, g)\nupdate m = new"
    body = (
        "input g : f32[4]\nparam m : f32[2]\npart = slice(g, axis=0, start={}, stop={})\nnew = add(m, part)\n" + write
    )
    assert not codes(whole, ranks(lambda rank: body.format(2 * rank, 2 * rank + 2)))
    assert codes(whole, ranks(lambda rank: body.format(0, 2))) == {"wrong-value"}
