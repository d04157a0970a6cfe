import random
import subprocess
import sys

import numpy as np
import pytest
from spelling import alike, ranks, span, whole

import ircli
from ircli.runtime import simulate
from ircli.support.errors import CheckFailed
from ircli.verify import verify

HEAD = "input x : f32[4] piece[0:4 of 4]; input wide : f32[6]; input n : i32[4]; "  # the next line is line 5
PAIR = "group=[0, 1]"


def outcome(programs, meaning=None):
    verdict = verify(meaning, programs, ["comm"])
    return verdict.checks["comm"], [finding.code for finding in verdict.findings]


@pytest.mark.parametrize(
    ("first", "second", "code"),
    [
        (f"y = all_reduce(x, {PAIR})", f"y = all_gather(x, {PAIR})", "kind-mismatch"),
        (f"y = all_reduce(x, {PAIR})", f"y = all_reduce(wide, {PAIR})", "size-mismatch"),
        (f"y = all_reduce(x, {PAIR})", f"y = all_reduce(n, {PAIR})", "dtype-mismatch"),
        (f"y = all_reduce(x, {PAIR})", f"y, z = all_reduce(x, x, {PAIR})", "size-mismatch"),
        (f"y = all_reduce(x, {PAIR})", f"y = all_reduce(x, {PAIR}, reduce=max)", "reduction-mismatch"),
        (f"y = all_gather(x, {PAIR})", "y = all_gather(x, group=[1, 0])", "group-order"),
        (f"y = all_gather(x, {PAIR}, sizes=[4, 6])", f"y = all_gather(x, {PAIR}, sizes=[6, 4])", "size-mismatch"),
        (f"y = reduce_scatter(x, {PAIR})", f"y = reduce_scatter(x, {PAIR}, sizes=[1, 3])", "size-mismatch"),
        (f"barrier({PAIR})", f"y = barrier(n, {PAIR})", "size-mismatch"),
        (f"barrier({PAIR})", "", "missing-participant"),
        (f"barrier({PAIR}, comm=1)", f"barrier({PAIR}, comm=2)", "deadlock"),
        ("send(x, peer=1)", "", "unmatched-transfer"),
        ("send(x, peer=1)", "y = recv(peer=0) : f32[2, 2]", "size-mismatch"),
        ("send(x, peer=1)", "y = recv(peer=0) : f16[4]", "dtype-mismatch"),
        ("send(x, peer=1); y = recv(peer=1) : f32[4]", "send(x, peer=0); y = recv(peer=0) : f32[4]", "deadlock"),
        ("y = recv(peer=1) : f32[4]; send(x, peer=1)", "y = recv(peer=0) : f32[4]; send(x, peer=0)", "deadlock"),
    ],
)
def test_faults_are_named_and_placed(first, second, code):
    verdict = verify(None, ranks(HEAD + first, HEAD + second))
    (finding,) = verdict.findings
    assert (verdict.checks["comm"], verdict.exit_code) == ("failed", 1)
    assert (finding.code, finding.ranks, str(finding.location)) == (code, (0, 1), "rank0.ir:5")


def test_a_differing_axis():
    programs = alike(2, lambda rank: f"input x : f32[2, 2]; y = all_gather(x, {PAIR}, axis={rank})")
    assert outcome(programs) == ("failed", ["attribute-mismatch"])


def test_a_send_to_oneself_hangs():
    assert outcome(ranks(HEAD + "send(x, peer=0); y = recv(peer=0) : f32[4]")) == ("failed", ["deadlock"])


def test_equal_sizes_may_be_written_or_not():
    programs = ranks(HEAD + f"y = all_gather(x, {PAIR})", HEAD + f"y = all_gather(x, {PAIR}, sizes=[4, 4])")
    assert outcome(programs) == ("passed", [])


def test_a_cycle_across_groups_is_shown_without_its_bystanders():
    programs = ranks(
        "barrier(group=[0, 1])",
        "barrier(group=[1, 2]); barrier(group=[1, 3]); barrier(group=[0, 1])",
        "barrier(group=[2, 3]); barrier(group=[1, 2])",
        "barrier(group=[1, 3]); barrier(group=[2, 3])",
    )
    (finding,) = verify(None, programs).findings
    assert finding.message.splitlines() == [
        "ranks wait in a cycle:",
        "  rank 1 waits in barrier over [1, 2] (rank1.ir:2) for rank 2",
        "  rank 2 waits in barrier over [2, 3] (rank2.ir:2) for rank 3",
        "  rank 3 waits in barrier over [1, 3] (rank3.ir:2) for rank 1",
    ]


def hangs(scripts):
    """An independent model: tries every pair of neighbours, and every group, until none can move."""
    scripts = [list(script) for script in scripts]
    while any(scripts):
        heads = [script[0] if script else None for script in scripts]
        movable = [
            arg if kind == "barrier" else (rank, arg)
            for rank, (kind, arg) in ((rank, head) for rank, head in enumerate(heads) if head)
            if (kind == "barrier" and all(heads[member] == (kind, arg) for member in arg))
            or (kind == "send" and heads[arg] == ("recv", rank))
        ]
        if not movable:
            return True
        for rank in movable[-1]:
            del scripts[rank][0]
    return False


def test_random_schedules_agree_with_an_independent_model_and_the_simulator():
    rng, seen = random.Random(0), []
    spelled = {"barrier": "barrier(group={})", "send": "send(x, peer={})", "recv": "r{1} = recv(peer={0}) : f32[4]"}
    for _ in range(150):
        scripts = [[] for _ in range(4)]
        for _ in range(6):
            members = sorted(rng.sample(range(4), rng.randint(2, 3)))
            sender, receiver = rng.sample(members, 2)
            transfer = {sender: ("send", receiver), receiver: ("recv", sender)}
            for rank, step in rng.choice([transfer, dict.fromkeys(members, ("barrier", members))]).items():
                scripts[rank].append(step)
        rng.shuffle(rng.choice(scripts))
        lines = ([spelled[kind].format(arg, at) for at, (kind, arg) in enumerate(script)] for script in scripts)
        programs = ranks(*(";".join(["input x : f32[4]", *body]) for body in lines))
        seen.append(hangs(scripts))
        assert outcome(programs)[0] == ("failed" if seen[-1] else "passed")
        if seen[-1]:
            with pytest.raises(CheckFailed):
                simulate(programs, {"x": np.ones(4)})
        else:
            simulate(programs, {"x": np.ones(4)})
    assert 30 < sum(seen) < 120


def branch(then, otherwise="", condition="c"):
    return f"if({condition}) then {{; {then}; }} else {{; {otherwise}; }}"


def own(rank):
    """x is the same everywhere, and `part` is the rank's own."""
    return f"input x : f32[] piece[]; input p : f32[1] piece[{span(rank, 1, 4)}]; part = sum(p); "


BARRIER = f"barrier({PAIR})"
MAY_DIFFER = ("undecided", ["condition-may-differ"])


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("s = exp(x)", "s = exp(x)", True),
        ("s = exp(x)", "s = sin(x)", False),
        ("s = add(x, 1)", "s = add(x, 2)", False),
        ("s = exp(part)", "s = exp(part)", False),
        (f"s = all_reduce(part, {PAIR})",) * 2 + (True,),
        (f"g = all_gather(p, {PAIR}); s = max(g)",) * 2 + (True,),
        (f"g = all_gather(p, {PAIR}); r = reduce_scatter(g, {PAIR}); s = max(r)",) * 2 + (False,),
        ("s = exp(part); send(s, peer=1)", "s = recv(peer=0) : f32[]", True),
        ("s = exp(part); send(part, peer=1)", "s = recv(peer=0) : f32[]", False),
        ("s = exp(part); send(s, peer=1)", "s = exchange(recvs=[[0, []]]) : f32[]", True),
        ("s = exp(x); w = assign_out_(part, s)", "s = exp(x)", False),
        (
            "input t : f32[] piece[] term(sum, 0 of 2); s = exp(t)",
            "input t : f32[] piece[] term(sum, 1 of 2); s = exp(t)",
            False,
        ),
    ],
)
def test_a_condition_must_be_known_to_be_the_same(first, second, same):
    bodies = (f"{own(rank)}{made}; c = greater(s, 0); {branch(BARRIER)}" for rank, made in enumerate((first, second)))
    assert outcome(ranks(*bodies)) == (("passed", []) if same else MAY_DIFFER)


def test_only_a_whole_program_vouches_for_an_input_without_a_shard():
    programs = alike(2, lambda rank: f"input c : bool[]; {branch(BARRIER)}")
    assert outcome(programs) == MAY_DIFFER
    assert outcome(programs, whole("input c : bool[]")) == ("passed", [])


def test_stages_get_the_condition_by_message_and_bystanders_lack_the_op():
    def first_stage(rank):
        return (
            f"{own(rank)}s = all_reduce(part, {PAIR}); c = greater(s, 0); send(c, peer={rank + 2});"
            f"{branch(f'send(x, peer={rank + 2})', BARRIER)}; barrier(group=[0, 1, 2, 3, 4])"
        )

    def second_stage(rank):
        inside = f"r = recv(peer={rank - 2}) : f32[]; barrier(group=[2, 3])"
        return f"c = recv(peer={rank - 2}) : bool[]; {branch(inside)}; barrier(group=[0, 1, 2, 3, 4])"

    programs = ranks(*map(first_stage, (0, 1)), *map(second_stage, (2, 3)), "barrier(group=[0, 1, 2, 3, 4])")
    assert outcome(programs) == ("passed", [])


def test_groups_that_never_meet_may_differ_in_their_conditions():
    def body(rank):
        group = f"group=[{rank // 2 * 2}, {rank // 2 * 2 + 1}]"
        return f"{own(rank)}s = all_reduce(part, {group}); c = greater(s, 0); {branch(f'barrier({group})')}"

    assert outcome(alike(4, body)) == ("passed", [])


def test_a_rank_is_not_drawn_into_its_partners_earlier_region():
    head = "input c : bool[] piece[]; "
    early, late = branch("barrier(group=[1, 2])"), branch(BARRIER)
    assert outcome(ranks(head + late, f"{head}{early}; {late}", head + early)) == ("passed", [])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (branch(BARRIER), branch("", BARRIER), ("failed", ["missing-participant"])),
        (branch(BARRIER), branch(""), ("failed", ["missing-participant"])),
        (branch("send(c, peer=1)"), branch("send(c, peer=0)"), ("failed", ["deadlock"])),
        (branch(branch(BARRIER)), branch(branch(f"{BARRIER}; {BARRIER}")), ("failed", ["missing-participant"])),
        (branch(BARRIER, BARRIER), BARRIER, ("undecided", ["regions-differ"])),
        (branch(BARRIER), "d = logical_not(c); " + branch("", BARRIER, "d"), MAY_DIFFER),
    ],
)
def test_regions_must_match(first, second, expected):
    assert outcome(ranks(*(f"input c : bool[] piece[]; {body}" for body in (first, second)))) == expected


def loop(rank, step, inside=BARRIER, start="x"):
    """`a` decides when the loop ends; `b` starts the same everywhere, and `mine` does not."""
    return f"""{own(rank)}go = less({start}, 9)
        last, other, kept = while(go, {start}, x, part) body(a, b, mine) {{
          {inside}; {step}; more = add(mine, 1); again = less(a2, 9)
          yield again, a2, b2, more
        }}"""


LOOP_STEPS = [
    ("a2 = add(a, b); b2 = exp(b)", True),
    ("a2 = add(a, 1); b2 = add(b, mine)", True),
    ("a2 = add(a, mine); b2 = exp(b)", False),
    ("a2 = add(a, b); b2 = add(b, mine)", False),  # equal for two iterations, and then no longer
]


@pytest.mark.parametrize(("step", "same"), [*LOOP_STEPS, (f"a2 = add(a, b); b2 = all_reduce(mine, {PAIR})", True)])
def test_a_loop_must_end_together(step, same):
    assert outcome(alike(2, lambda rank: loop(rank, step))) == (("passed", []) if same else MAY_DIFFER)


def test_a_loop_must_start_together():
    assert outcome(alike(2, lambda rank: loop(rank, LOOP_STEPS[0][0], start="part"))) == MAY_DIFFER


@pytest.mark.parametrize(("step", "same"), LOOP_STEPS)
def test_results_of_loops_that_ranks_run_alone(step, same):
    programs = alike(2, lambda rank: f"{loop(rank, step, inside='')}; c = less(last, 20); {branch(BARRIER)}")
    assert outcome(programs) == (("passed", []) if same else MAY_DIFFER)


LATER = f"{PAIR}, use_calc_stream=false"
GATHER = f"s = all_gather(x, {LATER})"
WRITE = "w = assign_out_(e, x)"


@pytest.mark.parametrize(
    ("body", "line"),
    [
        (f"{GATHER}; {WRITE}; wait(s)", 5),
        (f"{GATHER}; {WRITE}", 5),
        (f"{GATHER}; wait(s); {WRITE}", None),
        (f"s = all_gather(x, {PAIR}); {WRITE}", None),
        (f"s = all_gather(e, {LATER}); {WRITE}; wait(s)", None),
        (f"v = assign_out_(e, x); s = all_gather(v, {LATER}); {WRITE}; wait(s)", 6),
        (f"s = all_reduce(x, {LATER}); w = assign_out_(s, x); wait(s)", None),
        (f"{GATHER}; t = all_reduce(e, {LATER}); w = assign_out_(t, x); wait()", 6),
        (f"{GATHER}; t = all_reduce(e, {LATER}, comm=1); w = assign_out_(t, x); wait()", 6),
        (f"t = sum(x); c = less(t, 0); {GATHER}; if(c) then {{; {WRITE}; }} else {{; }}", 8),
    ],
)
def test_an_operand_is_not_overwritten_before_the_wait(body, line):
    programs = alike(2, lambda rank: f"input x : f32[4] piece[0:4 of 4]; e = exp(x); {body}")
    found = [(finding.code, str(finding.location)) for finding in ircli.verify_ranks(programs).findings]
    assert found == [("write-before-wait", f"rank{rank}.ir:{line}") for rank in (0, 1) if line]
    if line:
        with pytest.raises(CheckFailed, match="x is overwritten while all_gather"):
            ircli.run(programs, {}, seed=0)


def test_the_check_does_not_import_numpy():
    script = """
import sys
from ircli.formats import parse_program
from ircli.verify import verify
program = parse_program("program p rank(0) world(1) {\\n barrier(group=[0])\\n}")
assert verify(None, [program]).checks["comm"] == "passed"
assert not {"numpy", "rich"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
