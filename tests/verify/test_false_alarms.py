"""The proof says `failed` only with inputs that bear it out or, where nothing can run, only when it is sure."""

import numpy as np
import pytest
from spelling import alike, ranks, span, whole

import ircli

SMALL, HUGE = 4, 2**40
ALL = "group=[0, 1]"
BRANCH = "s = sum(x); c = less(k, -1e30); y = if(c) then {; yield s; } else {; yield k; }"


def verdict(size, meaning, local, dtype="f32", **options):
    def body(rank):
        return f"input k : f32[]; input x : {dtype}[{size}] piece[{span(rank, size)}]; {local}; output y"

    program = whole(f"input k : f32[]; input x : {dtype}[{2 * size}]; {meaning}; output y")
    return ircli.verify_ranks(alike(2, body), program, **options)


RIGHT = {
    "a floor": (
        "m = max(x); y = maximum(m, 0.1)",
        f"m = max(x); l = maximum(m, 0.1); y = all_reduce(l, {ALL}, reduce=max)",
    ),
    "a flag": ("m = max(x); y = greater(m, k)", f"m = max(x); l = greater(m, k); y = all_reduce(l, {ALL}, reduce=max)"),
    "a cast": ("s = sum(x); y = cast(s, dtype=bf16)", f"s = sum(x); l = cast(s, dtype=bf16); y = all_reduce(l, {ALL})"),
    "an exponential": ("s = sum(x); y = exp(s)", f"s = sum(x); l = exp(s); y = all_reduce(l, {ALL}, reduce=prod)"),
    "a rounded scale": (
        "s = sum(x); y = divide(s, 3.0)",
        f"s = sum(x); t = all_reduce(s, {ALL}); y = multiply(t, 0.33333334)",
    ),
}


@pytest.mark.parametrize("kind", RIGHT)
@pytest.mark.parametrize("size", [SMALL, HUGE])
def test_right_ranks_are_never_wrong(kind, size):
    is_undecided = size == HUGE and kind in ("an exponential", "a rounded scale")
    assert verdict(size, *RIGHT[kind]).exit_code == (3 if is_undecided else 0)


def test_a_fault_in_a_branch_is_not_sure():
    assert verdict(HUGE, BRANCH, BRANCH).exit_code == 3


@pytest.mark.parametrize("size", [SMALL, HUGE])
@pytest.mark.parametrize("checks", [None, ["proof"]])
@pytest.mark.parametrize(
    "local", ["s = sum(x); y = tanh(s)", f"s = sum(x); t = all_reduce(s, {ALL}); u = tanh(t); y = add(u, u)"]
)
def test_a_plain_fault_fails_at_any_size(size, checks, local):
    found = verdict(size, "s = sum(x); y = tanh(s)", local, checks=checks)
    assert (found.checks["proof"], found.witness is not None) == ("failed", size == SMALL)


def test_a_fault_that_changes_nothing_is_not_wrong():
    zero = "d = subtract(x, x); s = sum(d); y = add(s, k)"
    assert verdict(SMALL, zero.replace("add(s, k)", "cos(s)"), zero.replace("add(s, k)", "cos(s)")).exit_code == 0


def test_a_bounded_search_never_fails():
    meaning = "d = concat(x, x); s = sum(d); y = tanh(s)"
    assert verdict(HUGE, meaning, "s = sum(x); y = tanh(s)").checks["proof"] == "undecided"


@pytest.mark.parametrize("element", ["f32[0]", "f32[4]"])
def test_a_rank_that_stops_is_not_proved(element):
    right = "input x : f32[4]; y = exp(x); output y"
    found = ircli.verify_ranks(
        ranks(f"s = stack_new() : stack<{element}>; r, t = stack_pop(s); " + right), whole(right)
    )
    assert (found.checks["proof"], found.checks["numeric"]) == ("undecided", "failed")


def test_a_look_up_of_empty_rows_may_still_stop():
    right = "input t : f32[4, 0]; input ids : i64[2]; y = add(ids, 1); output y"
    found = ircli.verify_ranks(ranks(right + "; e = embedding(t, ids)"), whole(right))
    assert (found.checks["proof"], found.checks["numeric"]) == ("undecided", "failed")


def test_an_asynchronous_receive_in_a_branch():
    branch = "input a : f32[4]; input c : bool[]; y = if(c) then {; %s; yield s; } else {; yield a; }; output y"
    received = "s = recv(peer=0, use_calc_stream=false) : f32[4]; wait(s)"
    programs = ranks(branch % "s = sin(a); send(s, peer=1)", branch % received)
    assert ircli.verify_ranks(programs, whole(branch % "s = sin(a)")).checks["proof"] == "passed"


def test_the_witness_is_saved_and_shows_the_fault(tmp_path):
    from ircli.cli import run_command

    (tmp_path / "p.ir").write_text(ircli.write(whole("input x : f32[4]; y = minimum(x, 70.0); output y")))
    (tmp_path / "r.ir").write_text(ircli.write(ranks("input x : f32[4]; y = identity(x); output y")[0]))
    program, wrong, witness = (str(tmp_path / name) for name in ("p.ir", "r.ir", "w.npz"))
    assert run_command(["verify", program, "--witness", witness]) == 0 and not (tmp_path / "w.npz").exists()
    assert run_command(["verify", wrong, "--witness", witness]) == 2
    assert run_command(["verify", program, wrong, "--witness", witness]) == 1
    assert np.load(witness)["x"].max() > 70
