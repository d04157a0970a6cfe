"""Faults that seeded inputs miss are found, with inputs that show them. Their harmless twins pass."""

import numpy as np
import pytest
from spelling import alike, whole

import ircli

pytestmark = pytest.mark.filterwarnings("error")

ALL = "group=[0, 1]"
X, PART = "input x : f32[8]; ", "input x : f32[4] piece[{own}]; "
ROWS = "; output y piece[{own}]"
TABLE = "param t : f32[1000, 2]; input ids : i64[4]; y = embedding(t, ids); output y"
SHARD = "param t : f32[500, 2] piece[{lo}:{hi} of 1000, 0:2 of 2]; input ids : i64[4]; "
MASKED = (
    SHARD + "a = %s; b = %s; out = logical_or(a, b); local = subtract(ids, {lo}); safe = where(out, 0, local); "
    "e = embedding(t, safe); c = reshape(out, shape=[4, 1]); z = where(c, 0.0, e); "
    f"y = all_reduce(z, {ALL}); output y"
)
SKIP = "param w : f32[8]; input g : f32[8]; %s; bad = max(b); s = subtract(w, g); y = where(bad, w, s); update w = y"
LOCAL_SKIP = (
    "param w : f32[4] piece[{own}]; input g : f32[4] piece[{own}]; %s; l = max(b); bad = %s; "
    "s = subtract(w, g); y = where(bad, w, s); update w = y piece[{own}]"
)
ANY = f"all_reduce(l, {ALL}, reduce=max)"
LARGE, NOT_A_NUMBER = "a = abs(g); b = greater(a, 1e6)", "b = not_equal(g, g)"
NESTED = (
    "input x : f32[4]; input z : f32[4]; s = sum(x); t = sum(z); a = greater(s, 100.0); b = less(t, -100.0); "
    "y = if(a) then {; u = if(b) then {; v = add(x, %s); yield v; } else {; yield z; }; yield u; } else {; yield x; }; "
    "output y"
)
BOTH = (
    "input x : f32[4]; input z : f32[4]; a = greater(x, 100.0); b = less(z, -100.0); c = logical_and(a, b); "
    "v = add(%s); y = where(c, v, x); output y"
)
WINDOW = X + "s = sum(x); a = greater(s, 900.0); b = less(s, 901.0); c = logical_and(%s); y = where(c, %s, s); output y"
LATE = (
    "input n : i64[]; input x : f32[2]; z = full(shape=[], value=0, dtype=i64); go = less(z, n); "
    "m, y = while(go, z, x) body(i, a) {; c = greater(i, 50); b = if(c) then {; v = add(%s); yield v; } "
    "else {; yield a; }; j = add(i, 1); more = less(j, n); yield more, j, b; }; output y"
)
SUM = f"s = sum(x); %s; t = all_reduce(h, {ALL}); y = cast(t, dtype=%s); output y"
MEAN = "input x : f32[8]; input n : i64[8]; k = greater(n, 0); c = sum(k); s = sum(x); d = maximum(c, 1); "
SOFTMAX = "input x : f32[8]; i = arange(size=8); k = less(i, 4); s = where(k, x, -inf); y = softmax(s); output y"
ONLINE = (
    "input x : f32[8]; a = slice(x, start=0, stop=4); b0 = slice(x, start=4, stop=8); i = arange(size=4); "
    "k = less(i, %d); b = where(k, b0, -1e9); ma = max(a); mb = max(b); m0 = maximum(ma, -1e30); m = maximum(m0, mb); "
    "s = concat(a, b); d = subtract(s, m); e = exp(d); l = sum(e); y = divide(e, l); output y"
)
WEIGHTED = (
    PART + "input k : bool[4] piece[{own}]; z = where(k, x, 0.0); s = sum(z); n = sum(k); %s; m = divide(s, d); "
    f"w = multiply(m, n); t, c = all_reduce(w, n, {ALL}); y = divide(t, c); output y"
)
GUARDED = (
    X + "m = max(x); d = subtract(x, m); e = exp(d); l = sum(e); c = less_equal(l, %s); s = where(c, 1.0, l); "
    "y = divide(e, s); output y"
)


def braces(text):
    return text.replace("{", "{{").replace("}", "}}")


# The whole program; ranks that are right; and ranks that are wrong.
KINDS = {
    "a clamp that one rank leaves out": (
        X + "y = minimum(x, 50.0); output y",
        PART + "y = minimum(50.0, x)" + ROWS,
        PART + "y = minimum(x, {50_or_inf})" + ROWS,
    ),
    "a clamp deep inside": (
        X + "e = exp(x); s = multiply(e, 1e-3); y = minimum(s, 1e4); output y",
        PART + "e = exp(x); s = multiply(1e-3, e); y = minimum(1e4, s)" + ROWS,
        PART + "e = exp(x); s = multiply(1e-3, e); y = minimum(s, 2e4)" + ROWS,
    ),
    "a floor under a norm": (
        X + "q = square(x); s = sum(q); n = sqrt(s); d = maximum(n, 1e-12); y = divide(x, d); output y",
        PART + f"q = multiply(x, x); p = sum(q); s = all_reduce(p, {ALL}); n = sqrt(s); d = maximum(n, 1e-12); "
        "y = divide(x, d)" + ROWS,
        PART + f"q = square(x); p = sum(q); s = all_reduce(p, {ALL}); n = sqrt(s); y = divide(x, n)" + ROWS,
    ),
    "a guard against no labels": (
        MEAN + "y = divide(s, d); output y",
        MEAN + "r = divide(1.0, d); y = multiply(s, r); output y",
        MEAN + "y = divide(s, c); output y",
    ),
    "a threshold that is nearly the same": (
        X + "c = greater(x, 0.5); y = where(c, x, 0.0); output y",
        PART + "c = less_equal(x, 0.5); y = where(c, 0.0, x)" + ROWS,
        PART + "c = greater(x, 0.501); y = where(c, x, 0.0)" + ROWS,
    ),
    "a comparison that is not strict": (
        X + "c = greater(x, 3.0); y = where(c, x, 0.0); output y",
        PART + "c = less(3.0, x); y = where(c, x, 0.0)" + ROWS,
        PART + "c = greater_equal(x, 3.0); y = where(c, x, 0.0)" + ROWS,
    ),
    "a window": (WINDOW % ("a, b", 1.0), WINDOW % ("b, a", 1.0), WINDOW % ("a, b", 2.0)),
    "two rare conditions": (BOTH % "x, z", BOTH % "z, x", BOTH % "x, x"),
    "a branch in a branch": (NESTED % "z", braces(NESTED.replace("x, %s", "z, x")), braces(NESTED % "x")),
    "a late iteration": (LATE % "a, x", braces(LATE % "x, a"), braces(LATE % "a, a")),
    "one integer": (
        "input n : i64[4]; m = multiply(n, 3); c = equal(m, 2331); y = where(c, 0, n); output y",
        "input n : i64[4]; c = equal(n, 777); y = where(c, 0, n); output y",
        "input n : i64[4]; y = identity(n); output y",
    ),
    "the sign of a number": (
        "input r : f32[]; " + X + "a = abs(r); y = multiply(x, a); output y",
        "input r : f32[]; " + PART + "a = abs(r); y = multiply(a, x)" + ROWS,
        "input r : f32[]; " + PART + "y = multiply(x, r)" + ROWS,
    ),
    "a remainder": (
        "input n : i64[4]; y = remainder(n, 5000); output y",
        "input n : i64[4]; q = floor_divide(n, 5000); m = multiply(q, 5000); y = subtract(n, m); output y",
        "input n : i64[4]; y = abs(n); output y",
    ),
    "an overflow flag of one rank": (
        SKIP % LARGE,
        LOCAL_SKIP % ("a = abs(g); b = less(1e6, a)", ANY),
        LOCAL_SKIP % (LARGE, "identity(l)"),
    ),
    "the flag of rank 0 for all": (
        SKIP % LARGE,
        LOCAL_SKIP.replace("bad = ", "")
        % (LARGE, f"i = cast(l, dtype=i32); n = all_reduce(i, {ALL}); bad = greater(n, 0)"),
        LOCAL_SKIP % (LARGE, f"broadcast(l, {ALL}, root=0)"),
    ),
    "a NaN on one rank": (
        SKIP % NOT_A_NUMBER,
        LOCAL_SKIP % ("e = equal(g, g); b = logical_not(e)", ANY),
        LOCAL_SKIP % (NOT_A_NUMBER, "identity(l)"),
    ),
    "a maximum of one shard": (
        X + "z = add(x, 0.0); y = max(z); output y",
        PART + f"n = negative(x); l = min(n); m = all_reduce(l, {ALL}, reduce=min); y = negative(m); output y",
        PART + f"l = max(x); y = broadcast(l, {ALL}, root=0); output y",
    ),
    "the last row of a shard": (
        TABLE,
        MASKED % ("less(ids, {lo})", "greater_equal(ids, {hi})"),
        MASKED % ("less(ids, {lo})", "greater_equal(ids, {last})"),
    ),
    "a row past a shard": (
        TABLE,
        SHARD + f"n = cast(ids, dtype=i32); z = embedding(t, n, offset={{lo}}); y = all_reduce(z, {ALL}); output y",
        MASKED % ("less(ids, {lo})", "greater(ids, {hi})"),
    ),
    "indices in a byte": (
        TABLE.replace("1000", "260"),
        "param t : f32[260, 2]; input ids : i64[4]; n = cast(ids, dtype=i16); y = embedding(t, n); output y",
        "param t : f32[260, 2]; input ids : i64[4]; n = cast(ids, dtype=u8); y = embedding(t, n); output y",
    ),
    "a count in a narrower integer": (
        "input x : i64[8]; y = sum(x); output y",
        "input x : i64[4] piece[{own}]; " + SUM % ("h = add(0, s)", "i64"),
        "input x : i64[4] piece[{own}]; " + SUM % ("h = cast(s, dtype=i32)", "i64"),
    ),
    "a sum of bytes": (
        "input x : u8[8]; w = cast(x, dtype=i32); y = sum(w); output y",
        "input b : u8[4] name(x) piece[{own}]; x = cast(b, dtype=i16); " + SUM % ("h = identity(s)", "i32"),
        "input x : u8[4] piece[{own}]; " + SUM % ("h = cast(s, dtype=i32)", "i32"),
    ),
    "a sum that travels as a half": (
        X + "y = sum(x); output y",
        PART + SUM % ("h = cast(s, dtype=bf16)", "f32"),
        PART + SUM % ("h = cast(s, dtype=f16)", "f32"),
    ),
    "a sum that is kept in a half": (
        "input x : f16[8]; w = cast(x, dtype=f32); y = sum(w); output y",
        "input b : f16[4] name(x) piece[{own}]; x = cast(b, dtype=f64); " + SUM % ("h = identity(s)", "f32"),
        "input x : f16[4] piece[{own}]; " + SUM % ("h = cast(s, dtype=f32)", "f32"),
    ),
    "a constant that a half rounds": (
        X + "y = divide(x, 257.0); output y",
        PART + "n = full(shape=[], value=257.0, dtype=f16); y = divide(x, n)" + ROWS,
        PART + "n = full(shape=[], value=257.0, dtype=bf16); y = divide(x, n)" + ROWS,
    ),
    "a constant that is cast": (
        X + "a = abs(x); d = add(a, 1e-8); y = divide(x, d); output y",
        PART + "e = full(shape=[], value=1e-8, dtype=f64); h = cast(e, dtype=f32); a = abs(x); d = add(h, a); "
        "y = divide(x, d)" + ROWS,
        PART + "e = full(shape=[], value=1e-8); h = cast(e, dtype=f16); a = abs(x); d = add(a, h); "
        "y = divide(x, d)" + ROWS,
    ),
    "a constant that overflows": (
        X + "y = multiply(x, 65536.0); output y",
        PART + "n = full(shape=[], value=256.0, dtype=bf16); m = multiply(n, 256.0); y = multiply(x, m)" + ROWS,
        PART + "n = full(shape=[], value=256.0, dtype=f16); m = multiply(n, 256.0); y = multiply(x, m)" + ROWS,
    ),
    "a number beyond f32": (
        X + "y = exp(x); output y",
        PART + "a = multiply(x, 1e-20); b = multiply(a, 1e20); y = exp(b)" + ROWS,
        PART + "a = multiply(x, 1e-50); b = divide(a, 1e-50); y = exp(b)" + ROWS,
    ),
    "positions in a half": (
        "input x : f32[300]; i = arange(size=300, dtype=f32); y = multiply(x, i); output y",
        "input x : f32[300]; i = arange(size=300, dtype=f16); y = multiply(x, i); output y",
        "input x : f32[300]; i = arange(size=300, dtype=bf16); y = multiply(x, i); output y",
    ),
    "a reciprocal to the digits of an f32": (
        X + "d = divide(x, 3.0); y = exp(d); output y",
        PART + "d = multiply(x, 0.33333334); y = exp(d)" + ROWS,
        PART + "d = multiply(x, 0.33); y = exp(d)" + ROWS,
    ),
    "an eps that is left out": (
        X + "q = square(x); d = add(q, 1e-20); r = rsqrt(d); y = multiply(x, r); output y",
        PART + "q = square(x); d = add(1e-20, q); r = sqrt(d); y = divide(x, r)" + ROWS,
        PART + "q = square(x); r = rsqrt(q); y = multiply(x, r)" + ROWS,
    ),
    "what follows a clamp": (
        X + "d = subtract(x, 20.0); y = relu(d); output y",
        PART + "d = add(-20.0, x); y = relu(d)" + ROWS,
        PART + "d = add(-20.0, x); r = relu(d); y = multiply(r, 2.0)" + ROWS,
    ),
    "padding in a maximum": (
        X + "y = max(x); output y",
        PART + f"p = pad(x, widths=[[0, 1]], value=-inf); l = max(p); y = all_reduce(l, {ALL}, reduce=max); output y",
        PART + f"p = pad(x, widths=[[0, 1]]); l = max(p); y = all_reduce(l, {ALL}, reduce=max); output y",
    ),
    "a shard in which nothing counts": (
        X + "input k : bool[8]; z = where(k, x, 0.0); s = sum(z); n = sum(k); y = divide(s, n); output y",
        WEIGHTED % "d = maximum(n, 1)",
        WEIGHTED % "d = identity(n)",
    ),
    "a loss scale in f16": (
        "input x : f16[8]; y = sum(x); output y",
        "input x : f16[4] piece[{own}]; " + SUM % ("w = cast(s, dtype=f32); h = add(0.0, w)", "f16"),
        "input b : f16[4] name(x) piece[{own}]; a = multiply(b, 65536.0); x = divide(a, 65536.0); "
        + SUM % ("h = identity(s)", "f16"),
    ),
    "a count in a half": (
        "input k : bool[600]; y = sum(k); output y",
        "input k : bool[600]; s = sum(k); h = cast(s, dtype=f16); y = cast(h, dtype=i64); output y",
        "input k : bool[600]; s = sum(k); h = cast(s, dtype=bf16); y = cast(h, dtype=i64); output y",
    ),
    "a tie": (
        "input x : f32[32, 4]; y = argmax(x, axis=1); output y",
        "input x : f32[32, 4]; n = negative(x); y = argmin(n, axis=1); output y",
        "input x : f32[32, 4]; f = flip(x, axis=1); i = argmax(f, axis=1); y = subtract(3, i); output y",
    ),
    "a guard on a denominator": (X + "y = softmax(x); output y", GUARDED % 0.0, GUARDED % 2.0),
    "a softmax without its shift": (
        X + "y = softmax(x); output y",
        GUARDED % 0.0,
        X + "e = exp(x); l = sum(e); y = divide(e, l); output y",
    ),
    "a mask that is finite": (SOFTMAX, ONLINE % 0, ONLINE % 1),
    "a formula that cancels": (
        X + "a = abs(x); s = add(a, 1e-9); y = log1p(s); output y",
        PART + "a = abs(x); s = add(a, 1.000000001); y = log(s)" + ROWS,
        PART + "a = abs(x); s = add(a, 1.1); y = log(s)" + ROWS,
    ),
}  # fmt: skip


def programs(body):
    def spell(rank):
        bounds = {
            "lo": 500 * rank,
            "hi": 500 * rank + 500,
            "last": 500 * rank + 499,
            "50_or_inf": ["50.0", "inf"][rank],
        }
        return body.format(own=f"{4 * rank}:{4 * rank + 4} of 8", **bounds)

    return alike(2, spell)


@pytest.mark.parametrize("kind", KINDS)
def test_right_ranks_pass(kind):
    meaning, right, _ = KINDS[kind]
    verdict = ircli.verify_ranks(programs(right), whole(meaning))
    assert verdict.exit_code == 0 and verdict.witness is None, verdict.findings


@pytest.mark.parametrize("kind", KINDS)
def test_wrong_ranks_are_refuted_by_inputs_that_show_it_in_their_own_dtypes(kind):
    meaning, _, wrong = KINDS[kind]
    verdict = ircli.verify_ranks(programs(wrong), whole(meaning))
    assert (verdict.exit_code, verdict.checks["numeric"]) == (1, "failed") and verdict.checks["proof"] != "passed"
    (expected,) = ircli.run(whole(meaning), verdict.witness).values()
    try:
        (got,) = ircli.run(programs(wrong), verdict.witness).values()
    except ircli.IrcliError:
        return
    assert not np.allclose(got, expected, rtol=1e-4, atol=1e-6, equal_nan=True)


UNREACHED = "input x : f32[4]; s = sin(x); c = greater(s, %s); v = add(%s); y = where(c, v, x); output y"
BEYOND = "input x : f32[4]; p = softmax(x); s = sum(p); c = greater(s, %s); v = add(%s); y = where(c, v, x); output y"


@pytest.mark.parametrize(
    ("meaning", "other", "code"),
    [
        (UNREACHED % (2.0, "x, s"), UNREACHED % (3.0, "s, s"), 0),
        (BEYOND % (2.0, "x, p"), BEYOND % (2.0, "p, x"), 0),
        (BEYOND % (2.0, "x, p"), BEYOND % (2.0, "p, p"), 3),
        (BEYOND % (2.0, "x, p"), BEYOND % (3.0, "x, p"), 3),
    ],
    ids=["out of range", "alike on both sides", "a difference behind it", "another threshold"],
)
def test_what_no_input_reaches(meaning, other, code):
    verdict = ircli.verify_ranks(programs(other), whole(meaning))
    assert (verdict.exit_code, verdict.witness) == (code, None)
    assert code == 0 or verdict.outcomes["numeric"].findings[0].code == "hidden-difference"


@pytest.mark.parametrize(
    ("dtype", "x", "code"), [("f64", 1.001, 0), ("bf16", 1.001, 1), ("bf16", 1.5, 0), ("f32", 3e38, 0)]
)
def test_given_inputs_also_run_in_the_declared_dtypes(dtype, x, code):
    ranks = programs(PART + f"h = cast(x, dtype={dtype}); y = cast(h, dtype=f32)" + ROWS)
    verdict = ircli.verify_ranks(ranks, whole(X + "y = identity(x); output y"), inputs={"x": np.full(8, x, "f4")})
    assert verdict.exit_code == code


def test_an_overflow_in_proved_ranks_shows_on_given_inputs():
    meaning = whole("input x : f16[8]; y = sum(x); output y")
    ranks = programs(f"input x : f16[4] piece[{{own}}]; s = sum(x); y = all_reduce(s, {ALL}); output y")
    verdict = ircli.verify_ranks(ranks, meaning, inputs={"x": np.repeat(np.float16([3e4, -3e4]), 4)})
    assert (verdict.checks["proof"], verdict.checks["numeric"]) == ("passed", "failed")
