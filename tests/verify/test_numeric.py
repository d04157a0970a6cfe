from functools import partial

import numpy as np
import pytest
from spelling import alike, ranks, span, whole

import ircli.verify
from ircli.support.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")
verify = partial(ircli.verify.verify, checks=["structure", "comm", "numeric"])

STEP = """
    input x : f32[{rows}, 3] {shard}; param w : f32[3]
    y = matmul(x, w); local = matmul(y, x)
    g = {reduce}
    new = sgd(w, g, {lr})
    update w = new
"""


def step(lr=0.1):
    return whole(STEP.format(rows=8, shard="", reduce="identity(local)", lr=lr))


def step_ranks(reduce="all_reduce(local, group=[0, 1])", lr=0.1):
    return alike(2, lambda rank: STEP.format(rows=4, shard=f"piece[{span(rank, 4)}, 0:3 of 3]", reduce=reduce, lr=lr))


def numeric(meaning, programs, **options):
    verdict = verify(meaning, programs, **options)
    return verdict.checks["numeric"], [finding.code for finding in verdict.findings]


def against(right, other, **options):
    return numeric(whole(right), ranks(other), **options)


PASSED, WRONG = ("passed", []), ("failed", ["wrong-value"])


def test_right_rank_programs_are_tested_not_proved():
    verdict = verify(step(), step_ranks())
    assert verdict.checks == {"structure": "passed", "comm": "passed", "proof": "skipped", "numeric": "passed"}
    assert verdict.exit_code == 0 and verdict.conclusion.startswith("Tested, not proved")


def test_a_missing_reduction_leaves_replicas_apart():
    assert numeric(step(), step_ranks("identity(local)")) == ("failed", ["replicas-differ"])


@pytest.mark.parametrize("lr", [0.1, 1e-10])
def test_an_update_is_judged_by_its_change(lr):
    assert numeric(step(lr), step_ranks(lr=lr)) == PASSED
    assert numeric(step(lr), step_ranks("all_reduce(local, group=[0, 1], reduce=avg)", lr)) == WRONG


def test_a_wrong_scale_is_named():
    (finding,) = verify(step(), step_ranks("all_reduce(local, group=[0, 1], reduce=avg)")).findings
    assert (finding.hint, str(finding.location)) == ("all of the change is 0.5 times what it should be", "rank0.ir:8")


def test_a_finding_names_the_rank_whose_shard_is_wrong():
    def body(rank):
        return f"input x : f32[2] piece[{span(rank, 2)}]; y = add(x, {rank}e-7); output y piece[{span(rank, 2)}]"

    meaning = whole("input x : f32[4]; output y = x")
    (finding,) = verify(meaning, alike(2, body)).findings
    assert (finding.ranks, str(finding.location)) == ((1,), "rank1.ir:4")
    assert "differs in 2 of 4 elements" in finding.message


def test_small_tensors_are_judged_by_their_own_scale():
    program = "input x : f32[4]; y = multiply(x, {}); output y"
    assert against(program.format(1e-20), program.format(1.001e-20)) == WRONG


def test_a_masks_fill_does_not_set_the_scale():
    program = "input x : f32[16]; c = less(x, 0); s = multiply(x, {}); y = where(c, -1e30, s); output y"
    assert against(program.format(1), program.format(1.001)) == WRONG
    replicas = ranks(program.format(1), program.format(1.001))
    assert numeric(whole(program.format(1)), replicas) == ("failed", ["replicas-differ"])


def test_state_may_start_infinite():
    program = "param best : f32[2]; input x : f32[2]; new = maximum(best, x); update best = new"
    assert against(program, program, inputs={"best": np.full(2, -np.inf)}) == PASSED


def test_what_is_zero_on_paper_may_be_noise_on_either_side():
    program = "input x : f32[50, 7]; m = mean(x, axis=0); d = subtract(x, m); {}; y = sum(e, axis=0); output y"
    assert against(program.format("e = identity(d)"), program.format("e = flip(d, axis=0)")) == PASSED
    assert against(program.format("e = identity(d)"), program.format("e = add(d, 1e-10)")) == WRONG


def test_a_non_linear_op_on_a_pending_sum():
    def body(rank):
        return f"input x : f32[9] piece[0:9 of 9] term(sum, {rank} of 2); a = abs(x); y = all_reduce(a, group=[0, 1])"

    programs = alike(2, lambda rank: body(rank) + "; output y")
    assert numeric(whole("input x : f32[9]; y = abs(x); output y"), programs) == WRONG


def test_a_mean_of_means_over_ignored_labels():
    def body(rank):
        return f"""
            input x : f32[4, 5] piece[{span(rank, 4)}, 0:5 of 5]; input labels : i64[4] piece[{span(rank, 4)}]
            own = cross_entropy(x, labels); y = all_reduce(own, group=[0, 1], reduce=avg); output y
        """

    meaning = whole("input x : f32[8, 5]; input labels : i64[8]; y = cross_entropy(x, labels); output y")
    assert numeric(meaning, alike(2, body)) == WRONG


def test_an_output_is_not_hidden_by_an_update_of_its_name():
    program = "param w : f32[3]; new = exp(w); output w = {}; update w = new"
    assert against(program.format("w"), program.format("new")) == WRONG


def test_nan_is_no_evidence():
    program = "input x : f32[4]; e = exp(x); n = negative(e); y = sqrt(n); output y, e"
    verdict = verify(whole(program), ranks(program))
    assert (verdict.checks["numeric"], verdict.exit_code) == ("undecided", 3)
    assert [finding.code for finding in verdict.findings] == ["no-evidence"]


@pytest.mark.parametrize(("right", "other"), [("x", "undefined"), ("x", "endless"), ("endless", "x")])
def test_a_number_never_equals_what_is_none(right, other):
    program = "input x : f32[8]; z = multiply(x, 0); undefined = divide(z, 0); endless = divide(x, 0); output y = {}"
    assert against(program.format(right), program.format(other)) == WRONG


BRANCH = """
    input x : f32[16]; m = mean(x); c = greater(m, {limit})
    y = if(c) then {{
      a = add(x, {then}); yield a
    }} else {{
      b = add(x, {otherwise}); yield b
    }}
    output y
"""


@pytest.mark.parametrize("wrong", ["then", "otherwise"])
@pytest.mark.parametrize("given", [{}, {"x": np.zeros(16)}])
def test_both_sides_of_a_branch_are_tried(wrong, given):
    right = {"limit": 2, "then": 1, "otherwise": 2}
    assert against(BRANCH.format(**right), BRANCH.format(**right), inputs=given) == PASSED
    assert against(BRANCH.format(**right), BRANCH.format(**{**right, wrong: 3}), inputs=given) == WRONG


def test_given_inputs_are_used():
    program = """
        input n : i64[]; m = multiply(n, 7919); r = remainder(m, 1000003); h = bitwise_xor(r, n); c = equal(h, {})
        y = where(c, 1, n); output y
    """
    right, other = program.format(123457 * 7919 % 1000003 ^ 123457), program.format(-1)
    assert against(right, other)[0] == "undecided"
    assert against(right, other, inputs={"n": np.array(123457)}) == WRONG


def test_indices_out_of_range_are_blamed_on_whoever_made_them():
    program = "input t : f32[4]; input ids : i64[8]; moved = multiply(ids, {}); y = embedding(t, moved); output y"
    assert against(program.format(1), program.format(9), inputs={"ids": np.ones(8, int)}) == ("failed", ["rank-error"])
    assert against(program.format(9), program.format(9)) == ("undecided", ["cannot-run"])
    with pytest.raises(InputError, match="index 9 is outside"):
        against(program.format(9), program.format(9), inputs={"ids": np.ones(8, int), "t": np.ones(4)})


def test_a_result_that_rounding_decides_is_undecided():
    program = "input x : f32[64]; a = multiply(x, 0.1); b = divide({}); d = subtract(a, b); y = sign(d); output y"
    right, other = program.format("x, 10.0"), program.format("x, 10.000000000000002")
    assert against(right, other) == ("undecided", ["ill-conditioned"])


def test_what_would_not_fit_is_skipped_with_a_reason():
    program = "input x : f32[1000000, 1]; input w : f32[1, 1000000]; h = matmul(x, w); y = sum(h); output y"
    verdict = verify(whole(program), ranks(program))
    assert (verdict.checks["numeric"], verdict.exit_code) == ("skipped", 3)
    assert any(note.startswith("numeric: it would take about 14.6 TiB") for note in verdict.notes)


def test_the_first_value_that_differs_is_named():
    chain = "input x : f32[{}, 3] {}\na = tanh(x)\nb = multiply(a, {})\nc = exp(b)\ns = sum(c)\n"
    meaning = whole(chain.format(8, "", 2.0) + "y = log(s)\noutput y")
    tail = "t = all_reduce(s, group=[0, 1])\ny = {}(t)\noutput y"

    def message(factor, last):
        programs = alike(2, lambda r: chain.format(4, f"piece[{span(r, 4)}, 0:3 of 3]", factor) + tail.format(last))
        return verify(meaning, programs).findings[0].message

    assert "is `b`, of the multiply at" in message(3.0, "log")
    assert "is `y`, of the log at" in message(2.0, "sqrt")


def test_a_given_learning_rate_of_zero_hides_no_gradient():
    meaning, lr = whole("input lr : f32[]" + STEP.format(rows=8, shard="", reduce="identity(local)", lr="lr")), "lr"
    body = "input lr : f32[]" + STEP.replace("{reduce}", "all_reduce(local, group=[0, 1], reduce=avg)")
    programs = alike(2, lambda rank: body.format(rows=4, shard=f"piece[{span(rank, 4)}, 0:3 of 3]", lr=lr))
    assert numeric(meaning, programs, inputs={"lr": np.float32(0)}) == WRONG


@pytest.mark.parametrize("limit", [1e-6, 1e6], ids=["always clipped", "never clipped"])
def test_clipping_hides_no_wrong_norm(limit):
    clipped = """
        input g : f32[8]; param w : f32[8]
        h = multiply(g, {0}); k = multiply(g, {1}); squares = square(k); total = sum(squares); norm = sqrt(total)
        bound = maximum(norm, {2}); direction = divide(h, bound); new = subtract(w, direction)
        update w = new
    """
    right, wrong = clipped.format(1.0, 1.0, limit), clipped.format(2.0 if limit < 1 else 1.0, 2.0, limit)
    assert against(right, right) == PASSED
    assert against(right, wrong) == WRONG


def test_an_einsum_with_a_huge_intermediate_is_not_run():
    inputs = "\n".join(f"input {name} : f32[1000000]" for name in "abc")
    body = f'{inputs}\ny = einsum(a, b, c, a, b, equation="i,j,k,i,j->k")\noutput y'
    verdict = ircli.verify_program(ircli.parse(f"program p mesh(dp=2) {{\n{body}\n}}"))
    assert verdict.checks["numeric"] == "skipped" and "it would take about" in " ".join(verdict.notes)
