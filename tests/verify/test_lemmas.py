"""Each lemma proves a right case and refuses a wrong twin. So do the places where one was once applied too boldly."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from damage import agrees
from helpers import program

import ircli
from ircli.runtime import run_program, simulate
from ircli.verify.proof.lemmas import LEMMAS


class Case(NamedTuple):
    """Statements end with `;`. The ranks compute `y` by `right`, and something else once `slip` is made in that.

    A dimension of an input that is written `2+2` is sharded in those sizes.
    """

    inputs: str
    whole: str
    right: str
    slip: tuple[str, str]
    assume: tuple[str, ...] = ()


def declare(inputs, rank=None):
    lines = []
    for name, dtype, dims in re.findall(r"(\w+): (\w+)\[(.*?)\]", inputs):
        shards = [list(map(int, dim.split("+"))) for dim in dims.split(",")]
        spans = [(sum(s[:rank]), s[rank]) if rank is not None and len(s) > 1 else (0, sum(s)) for s in shards]
        piece = ", ".join(f"{start}:{start + size} of {sum(s)}" for (start, size), s in zip(spans, shards))
        lines.append(f"input {name} : {dtype}{[size for _, size in spans]}" + f" piece[{piece}]" * (rank is not None))
    return "\n".join(lines)


def build(inputs, whole, body):
    """In the ranks' `body`, `<a|b>` is a on rank 0 and b on rank 1."""

    def text(statements, rank=None):
        own = re.sub(r"<(.*?)\|(.*?)>", lambda both: both[1 + rank], statements).replace(";", "\n")
        return f"{declare(inputs, rank)}\n{own.replace('ALL', 'group=[0, 1]')}\noutput y"

    ranks = [ircli.parse(f"program p rank({n}) world(2) {{\n{text(body, n)}\n}}\n", f"rank{n}.ir") for n in (0, 1)]
    return program(text(whole)), ranks


def prove(inputs, whole, body, assume=()):
    whole, ranks = build(inputs, whole, body)
    verdict = ircli.verify_ranks(ranks, whole, checks=["proof"], assume=assume)
    assert verdict.checks["proof"] != "skipped", verdict.findings
    return verdict


X, ROWS = "x: f32[4]", "x: f32[2+2, 3]"
LABELS = "x: f32[2+2] m: bool[2+2]"
MEAN = "s = sum(x); n = sum(m); c = cast(n, dtype=f32); y = divide(s, c)"
MEANS = MEAN.replace("y =", "own =") + "; y = all_reduce(own, ALL, reduce=avg)"
GRANTED = ("equal-counts",)

BY_LEMMA = {
    "constant": Case(X, "y = add(x, 2.0)", "c = full(shape=[], value=2.0); y = add(x, c)", ("2.0", "3.0")),
    "scaling": Case(
        ROWS, "s = sum(x); y = divide(s, 4.0)", "h = multiply(x, 0.25); s = sum(h); y = all_reduce(s, ALL)",
        ("0.25", "0.5"),
    ),
    "choice": Case(
        X, "y = exp(x)", "c = full(shape=[], value=true, dtype=bool); w = where(c, x, 0.0); y = exp(w)",
        ("true", "false"),
    ),
    "slice": Case(
        X, "y = sum(x)", "h = slice(x, start=<0|2>, stop=<2|4>); s = sum(h); y = all_reduce(s, ALL)",
        ("2>, stop=<2|4", "1>, stop=<2|3"),
    ),
    "join": Case(
        X, "y = exp(x)", "a, b = split(x, sections=2); c = concat(a, b); y = exp(c)", ("concat(a, b)", "concat(b, a)")
    ),
    "accumulation": Case(
        X, "y = max(x)", "a, b = split(x, sections=2); c = max(a); d = max(b); y = maximum(c, d)",
        ("maximum", "minimum"),
    ),
    "zeros": Case(
        X, "y = sum(x)", "z = full(shape=[3], value=0.0); s = sum(z); t = sum(x); y = add(s, t)", ("0.0", "1.0")
    ),
    "view": Case(
        "x: f32[2, 3]", "y = exp(x)", "t = transpose(x); u = transpose(t); y = exp(u)",
        ("transpose(t)", "reshape(t, shape=[2, 3])"),
    ),
    "windows": Case(
        "x: f32[1, 1, 4+4]",
        "p = pad(x, widths=[[0, 0], [0, 0], [1, 0]]); y = unfold(p, size=3, stride=2)",
        "g = all_gather(x, ALL, axis=2); p = pad(g, widths=[[0, 0], [0, 0], [1, 0]]);"
        "h = slice(p, axis=2, start=<0|4>, stop=<5|9>); w = unfold(h, size=3, stride=2);"
        "y = all_gather(w, ALL, axis=2)",
        ("<0|4>, stop=<5|9>", "<1|4>, stop=<6|9>"),
    ),
    "padding": Case(
        X, "y = exp(x)", "p = pad(x, widths=[[1, 2]]); s = slice(p, start=1, stop=5); y = exp(s)",
        ("[1, 2]", "[2, 1]"),
    ),
    "cast": Case(
        "x: f16[4]", "y = exp(x)", "w = cast(x, dtype=f32); n = cast(w, dtype=f16); y = exp(n)", ("f32", "i32")
    ),
    "other form": Case(
        "a: f32[3, 3] b: f32[3, 3]", "y = matmul(a, b)", 'y = einsum(b, a, equation="jk,ij->ik")', ("jk,", "kj,")
    ),
    "promotion": Case(
        X + " n: i32[4]", "c = cast(n, dtype=f32); y = divide(x, c)", "y = divide(x, n)", ("(x, n)", "(n, x)")
    ),
    "tile by tile": Case(
        X + " w: f32[4]", "a = exp(x); b = exp(w); y = subtract(a, b)",
        "c = concat(x, w); e = exp(c); a, b = split(e, sections=2); y = subtract(a, b)", ("(x, w)", "(w, x)"),
    ),
    "folding": Case(
        X, "y = maximum(x, 0.5)", "c = full(shape=[], value=0.25); r = sqrt(c); y = maximum(x, r)", ("0.25", "0.5")
    ),
    "sum in any order": Case(
        ROWS + " b: f32[3]", "s = sum(x, axis=0); y = add(b, s)",
        "s = sum(x, axis=0); t = <add(s, b)|identity(s)>; y = all_reduce(t, ALL)", ("identity(s)", "add(s, b)"),
    ),
    "term of an addend": Case(
        ROWS + " w: f32[2+2, 3] v: f32[2+2, 3]",
        "a = sum(x, axis=0); b = sum(w, axis=0); c = sum(v, axis=0); s = add(a, b); t = add(s, c); y = cumsum(t)",
        "a = sum(x, axis=0); b = sum(w, axis=0); c = sum(v, axis=0); s = add(a, c); t = add(s, b); u = cumsum(t);"
        "y = all_reduce(u, ALL)", ("(s, b)", "(s, a)"),
    ),
    "scaled divisor": Case(
        X + " w: f32[4]", "y = divide(x, w)", "d = multiply(w, 2.0); q = divide(x, d); y = multiply(q, 2.0)",
        ("(q, 2.0)", "(q, 0.5)"),
    ),
    "rising function": Case(
        ROWS, "m = max(x); y = tanh(m)", "m = max(x); t = tanh(m); y = all_reduce(t, ALL, reduce=max)",
        ("=max", "=min"),
    ),
    "count": Case(
        LABELS, "n = sum(m); y = cast(n, dtype=f32)", "n = sum(m); c = cast(n, dtype=f32); y = all_reduce(c, ALL)",
        ("ALL", "ALL, reduce=avg"),
    ),
    "mean of means": Case(LABELS, MEAN, MEANS, ("avg", "sum"), GRANTED),
}  # fmt: skip


# These need longer programs, in `test_lookup_lemmas.py` and `test_softmax_lemma.py`; merged rows are in
# `tests/ops/test_merged_dims.py`.
LOOKUPS = {"safe look-up", "masked look-up", "masked scatter", "ignored labels", "merged rows"}
SOFTMAXES = {"start of a running value", "online softmax"}


def test_every_lemma_has_a_case():
    assert {each.name for each in LEMMAS} == BY_LEMMA.keys() | LOOKUPS | SOFTMAXES


@pytest.mark.parametrize("name", BY_LEMMA)
def test_the_right_case_is_proved_by_its_lemma(name):
    inputs, whole, right, _, assume = BY_LEMMA[name]
    assert prove(inputs, whole, right, assume).checks["proof"] == "passed"
    assert assume or agrees(*build(inputs, whole, right), seed=0)


@pytest.mark.parametrize("name", BY_LEMMA)
def test_the_wrong_case_is_not_proved(name):
    inputs, whole, right, slip, assume = BY_LEMMA[name]
    assert prove(inputs, whole, right.replace(*slip), assume).checks["proof"] != "passed"
    assert not agrees(*build(inputs, whole, right.replace(*slip)), seed=0)


def test_a_mean_of_means_is_right_if_the_counts_are_equal_and_is_named_otherwise():
    whole, ranks = build(LABELS, MEAN, MEANS)
    for mask, is_right in (([1, 0, 0, 1], True), ([1, 1, 0, 1], False)):
        inputs = {"x": np.array([1, 2, 4, 8], "f4"), "m": np.array(mask, bool)}
        assert np.allclose(simulate(ranks, inputs).outputs["y"], run_program(whole, inputs)["y"]) == is_right
    verdict = prove(LABELS, MEAN, MEANS)
    assert verdict.checks["proof"] != "passed" and "a mean of means" in verdict.findings[0].message


INF = "c = full(shape=[], value=inf); b = broadcast_to(c, shape=[4])"
HUNDRED = "c = full(shape=[], value=100, dtype=i8); b = broadcast_to(c, shape=[4])"
COUNT = "k = cast(m, dtype=i8); n = sum(k); c = cast(n, dtype=f32)"
SWAP = "r = reshape(x, shape=[2, 2]); t = transpose(r); p = reshape(t, shape=[4])"
UNSWAP = "e = reshape(d, shape=[2, 2]); f = transpose(e); y = reshape(f, shape=[4])"
PICK = "i = arange(size=2); j = multiply(i, 2); k = add(j, 0); l = reshape(k, shape=[2])"

# The inputs, the whole program, and ranks that compute something else.
TOO_BOLD = {
    "a rank negates infinity": (X, f"{INF}; y = minimum(x, b)", f"{INF}; n = negative(b); y = minimum(x, n)"),
    "the program negates infinity": (X, f"{INF}; n = negative(b); y = minimum(x, n)", f"{INF}; y = minimum(x, b)"),
    "a sum of constants wraps round": (
        "x: i64[4]", f"{HUNDRED}; y = minimum(x, 200)",
        f"{HUNDRED}; d = add(b, b); t = full(shape=[4], value=0, dtype=i64); s = add(x, t); y = minimum(s, d)",
    ),
    "padding wraps round": (
        "x: i64[2] u: u8[2]", "y = minimum(x, 300)",
        "p = pad(u, widths=[[0, 2]], value=300); c = slice(p, start=2); y = minimum(x, c)",
    ),
    "one pair of widths pads every dimension": (
        "x: f32[2, 2]", "y = identity(x)",
        "p = pad(x, widths=[1, 0]); r = reshape(p, shape=[9]); s = slice(r, start=2, stop=6);"
        "y = reshape(s, shape=[2, 2])",
    ),
    "a count wraps round": ("m: bool[100+100]", f"{COUNT}; y = identity(c)", f"{COUNT}; y = all_reduce(c, ALL)"),
    "a negated count wraps round": (
        LABELS, "k = cast(m, dtype=u8); n = sum(k); o = negative(n); y = cast(o, dtype=f32)",
        "k = cast(m, dtype=u8); n = sum(k); o = negative(n); c = cast(o, dtype=f32); y = all_reduce(c, ALL)",
    ),
    "a divisor wraps round": (
        X + " n: i8[4]", "y = divide(x, n)", "d = add(n, n); q = divide(x, d); y = multiply(q, 2.0)"
    ),
    "dropout depends on the place": (X, "y = dropout(x)", f"{SWAP}; d = dropout(p); {UNSWAP}"),
    "terms of a slice of a broadcast differ from place to place": (
        "x: f32[1]",
        "b = broadcast_to(x, shape=[4]); s = slice(b, step=2); y = identity(x)",
        f"b = broadcast_to(x, shape=[2]); {PICK}; t = take_along_axis(b, l, axis=0, offset=<0|2>);"
        "o = slice(t, start=<0|1>, stop=<1|2>); y = all_reduce(o, ALL)",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TOO_BOLD)
def test_a_lemma_stops_where_it_does_not_hold(name):
    assert prove(*TOO_BOLD[name]).checks["proof"] != "passed"


HALVES = (
    "x0, x1 = split(x, sections=2); m0, m1 = split(m, sections=2);"
    + "".join(f"s{i} = sum(x{i}); n{i} = sum(m{i}); c{i} = cast(n{i}, dtype=f32);" for i in "01")
    + "a = divide(s0, c0); b = divide(s1, c1); t = add(a, b); u = all_reduce(t, ALL); y = divide(u, 4.0)"
)
WEIGHTED = MEAN.replace("y =", "own =") + "; w = multiply(own, <0.75|0.25>); y = all_reduce(w, ALL)"
COLUMNS = (text.replace("sum(x)", "sum(x, axis=0)").replace("sum(m)", "sum(m, axis=0)") for text in (MEAN, MEANS))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((LABELS, MEAN, HALVES), id="micro-batches"),
        pytest.param((LABELS, MEAN, HALVES.replace("s1, c1", "s1, c0")), id="one micro-batch's count"),
        pytest.param(("x: f32[3+1] m: bool[3+1]", MEAN, WEIGHTED), id="uneven shards"),
        pytest.param(("x: f32[2+2, 3] m: bool[2+2, 3]", *COLUMNS), id="columns"),
    ],
)
def test_equal_counts_speaks_only_of_each_ranks_whole_count(case):
    assert prove(*case, GRANTED).checks["proof"] != "passed"


def test_a_long_chain_of_joins_is_not_followed_to_its_end():
    chain = "j0 = exp(x);" + "".join(f"j{i + 1} = concat(j{i}, w);" for i in range(600))
    verdict = prove("x: f32[1] w: f32[1]", chain + "y = sin(j600)", chain + "y = cos(j600)")
    assert verdict.checks["proof"] != "passed"
