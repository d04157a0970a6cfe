"""The online softmax. Right rank programs are proved and agree in simulation; slipped ones are never proved."""

import re

import pytest
from helpers import program

import ircli
from ircli.verify import verify

BLOCK = 2  # positions of a rank


def ranks_of(bodies):
    size = len(bodies)
    head = f"world({size}) {{\ngroup all = {list(range(size))}"
    return [ircli.parse(f"program p rank({i}) {head}\n{body}\n}}\n", f"rank{i}.ir") for i, body in enumerate(bodies)]


def lines(text):
    return text.replace("; ", "\n")


def edit(text, change):
    changed = re.sub(*change, text) if change else text
    assert not change or changed != text
    return changed


def assert_proved(whole, ranks):
    checks = ircli.verify_ranks(ranks, whole).checks
    assert (checks["proof"], checks["numeric"]) == ("passed", "passed")


def assert_unproved(whole, ranks):
    checks = ircli.verify_ranks(ranks, whole, checks=["structure", "proof"]).checks
    assert checks["structure"] == "passed" and checks["proof"] in ("undecided", "failed")


def sharded_softmax(body, size=2, whole="y = softmax(x, axis=1)"):
    """Each rank has four columns."""
    shards = [f"piece[0:4 of 4, {4 * i}:{4 * i + 4} of {4 * size}]" for i in range(size)]
    bodies = [lines(f"input x : f32[4, 4] {shard}; {body}; output y {shard}") for shard in shards]
    return program(lines(f"input x : f32[4, {4 * size}]; {whole}; output y")), ranks_of(bodies)


SHIFT = "l = max(x, axis=1, keepdims=true); d = subtract(x, l); e = exp(d); s = sum(e, axis=1, keepdims=true); "
MERGE = (
    "m = all_reduce(l, group=all, reduce=max); q = subtract(l, m); c = exp(q); s2 = multiply(s, c); "
    "t = all_reduce(s2, group=all); "
)
ONLINE = SHIFT + MERGE + "e2 = multiply(e, c); y = divide(e2, t)"
FLAT = (
    "l = max(x, axis=1); l1 = reshape(l, shape=[4, 1]); d = subtract(x, l1); e = exp(d); s = sum(e, axis=1); "
    + MERGE
    + "w = divide(c, t); w1 = reshape(w, shape=[4, 1]); y = multiply(w1, e)"
)
SOFTMAXES = {
    "rescaled first": ONLINE,
    "divided first": SHIFT + MERGE + "p = divide(e, t); y = multiply(c, p)",
    "by a reciprocal": SHIFT + MERGE + "r = divide(1.0, t); w = multiply(r, c); y = multiply(e, w)",
    "a softmax of each block": SHIFT + MERGE + "p = softmax(x, axis=1); w = divide(s2, t); y = multiply(p, w)",
    "no kept dimensions": FLAT,
}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("form", SOFTMAXES)
def test_a_softmax_over_ranks_is_proved(form, size):
    assert_proved(*sharded_softmax(SOFTMAXES[form], size))


def test_the_whole_softmax_may_be_written_out():
    assert_proved(*sharded_softmax(ONLINE, whole=SHIFT + "y = divide(e, s)"))


def test_a_log_softmax_is_proved():
    body = SHIFT + MERGE + "z = subtract(x, m); g = log(t); y = subtract(z, g)"
    assert_proved(*sharded_softmax(body, whole="y = log_softmax(x, axis=1)"))


@pytest.mark.parametrize(("change", "is_right"), [(None, True), (("all_reduce.s2", "all_reduce(s"), False)])
def test_a_class_of_ranks_is_followed_as_one(change, is_right):
    whole, ranks = sharded_softmax(edit(ONLINE, change), 8)
    assert (verify(whole, ranks, ["proof"], by_class=True).checks["proof"] == "passed") == is_right


SLIPS = {
    "sums not rescaled": (ONLINE, ("all_reduce.s2", "all_reduce(s")),
    "numerators not rescaled": (ONLINE, ("divide.e2", "divide(e")),
    "rescaled twice": (ONLINE, ("y = divide.e2", "e3 = multiply(e2, c); y = divide(e3")),
    "the wrong sign": (ONLINE, ("subtract.l, m", "subtract(m, l")),
    "a minimum": (ONLINE, ("reduce=max", "reduce=min")),
    "an average of the sums": (ONLINE, ("s2, group=all", "s2, group=all, reduce=avg")),
    "the own sum": (ONLINE, ("e2, t", "e2, s2")),
    "no exponential": (ONLINE, ("exp.q", "identity(q")),
    "a scaled exponent": (ONLINE, ("c = exp.q", "q2 = multiply(q, 2.0); c = exp(q2")),
    "the factors of other rows": (FLAT, (r"w, shape=\[4, 1", "w, shape=[1, 4")),
    "the maxima of other rows": (FLAT, (r"l, shape=\[4, 1", "l, shape=[1, 4")),
    "a sum down the columns": (FLAT, ("sum.e, axis=1", "sum(e, axis=0")),
    "a factor rounded": (ONLINE, ("c = exp.q.", "f = exp(q); h = cast(f, dtype=bf16); c = cast(h, dtype=f32)")),
    # These are right over the reals, but not in floats.
    "a shift that is no maximum": (ONLINE, ("max.x,", "sum(x,")),
    "a factor divided out": (ONLINE, ("y = divide.e2", "f = multiply(e2, c); g = divide(f, c); y = divide(g")),
    "a total that may be 0": (ONLINE, ("y = divide.e2", "f = divide(e2, s2); g = multiply(f, s2); y = divide(g")),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_a_softmax_is_not_proved(slip):
    assert_unproved(*sharded_softmax(edit(*SLIPS[slip])))


@pytest.mark.parametrize(("fill", "is_safe"), [("-1e9", True), ("-inf", False), ("-3.4e38", False)])
def test_a_block_that_a_mask_may_fill_with_infinities_is_not_proved(fill, is_safe):
    mask = f"keep = greater(x, 0.0); u = where(keep, x, {fill}); "
    case = sharded_softmax(mask + ONLINE.replace("(x,", "(u,"), whole=mask + "y = softmax(u, axis=1)")
    (assert_proved if is_safe else assert_unproved)(*case)


@pytest.mark.parametrize("body", [SHIFT + "t = all_reduce(s, group=all); y = divide(e, t)", "y = softmax(x, axis=1)"])
def test_a_maximum_that_is_never_reduced_is_named(body):
    whole, ranks = sharded_softmax(body)
    (finding,) = verify(whole, ranks, ["proof"]).findings
    assert (finding.code, finding.ranks) == ("pending-reduction", (0, 1))
    assert "partial max over all" in finding.message and "an all-reduce is missing" in finding.hint


def attention(size, body, shares_queries=False):
    """Keys and values are sharded by position, and so are the queries unless the ranks share them."""
    length = BLOCK * size

    def of(rank):
        shard = f"piece[0:2 of 2, {BLOCK * rank}:{BLOCK * (rank + 1)} of {length}, 0:4 of 4]"
        own = f"f32[2, {BLOCK}, 4] {shard}"
        queries, place = (f"f32[2, {length}, 4]", "") if shares_queries else (own, shard)
        return lines(f"input q : {queries}; input k : {own}; input v : {own}; {body(rank)}; output y {place}")

    inputs = "".join(f"input {name} : f32[2, {length}, 4]; " for name in "qkv")
    return program(lines(inputs + "y = attention(q, k, v); output y")), ranks_of(list(map(of, range(size))))


SCORES = 'u# = einsum(q, k#, equation="hqd,hkd->hqk"); s# = multiply(u#, 0.5); b# = max(s#, axis=2, keepdims=true); '
TERMS = "z# = subtract(s#, m#); e# = exp(z#); t# = sum(e#, axis=2, keepdims=true); p# = matmul(e#, v#); "
RUNNING = (
    "m# = maximum(m@, b#); d# = subtract(m@, m#); c# = exp(d#); " + TERMS + "f# = multiply(l@, c#); l# = add(f#, t#); "
)
STEPS = {
    "divided last": RUNNING + "a# = multiply(c#, o@); o# = add(a#, p#); ",
    "divided in each step": RUNNING + "a# = multiply(f#, o@); n# = add(a#, p#); o# = divide(n#, l#); ",
}


def ring_attention(size, form="divided last", change=None):
    def body(rank):
        box = f"box: [[0, 2], [0, {BLOCK}], [0, 4]]"
        peers = f"sends=[{{peer: {(rank + 1) % size}, {box}}}], recvs=[{{peer: {(rank - 1) % size}, {box}}}]"
        text = (
            f"m0 = full(shape=[2, {BLOCK}, 1], value=-inf); l0 = full(shape=[2, {BLOCK}, 1], value=0.0); "
            f"o0 = full(shape=[2, {BLOCK}, 4], value=0.0); k1 = identity(k); v1 = identity(v); "
        )
        for turn in range(1, size + 1):
            passing = "".join(f"{x}# = exchange({x}@, {peers}) : f32[2, {BLOCK}, 4]; " for x in "kv" if turn > 1)
            text += (passing + SCORES + STEPS[form]).replace("#", str(turn)).replace("@", str(turn - 1))
        last = f"y = divide(o{size}, l{size})" if form == "divided last" else f"y = identity(o{size})"
        return edit(text + last, change)

    return attention(size, body)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("form", STEPS)
def test_ring_attention_with_a_running_maximum_is_proved(form, size):
    assert_proved(*ring_attention(size, form))


RING_SLIPS = {
    "outputs not rescaled": ("add.a2", "add(o1"),
    "totals not rescaled": ("add.f3", "add(l2"),
    "an old factor": ("multiply.c3", "multiply(c2"),
    "the values of another block": ("e2, v2", "e2, v1"),
    "a block twice": ("q, k3(.*)e3, v3", r"q, k2\1e3, v2"),
    "a block left out": ("divide.o3, l3", "divide(o2, l2"),
    "an old total": ("o3, l3", "o3, l2"),
    "no division": ("divide.o3, l3", "identity(o3"),
    "a maximum that starts at inf": ("value=-inf", "value=inf"),
    # These are right over the reals, but exp may overflow.
    "the first block's maximum throughout": (r"maximum.(m[12]), b.", r"identity(\1"),
    "each block's own maximum": (r"maximum.m., (b.)", r"identity(\1"),
}


@pytest.mark.parametrize("slip", RING_SLIPS)
def test_a_slip_in_ring_attention_is_not_proved(slip):
    assert_unproved(*ring_attention(3, change=RING_SLIPS[slip]))


SPLIT_KEYS = (
    (SCORES + "m = identity(b); " + TERMS).replace("#", "")
    + "g = all_reduce(m, group=all, reduce=max); d = subtract(m, g); c = exp(d); f = multiply(t, c); "
    "a = multiply(p, c); l = all_reduce(f, group=all); o = all_reduce(a, group=all); y = divide(o, l)"
)


def test_outputs_may_be_reduced_before_they_are_divided():
    assert_proved(*attention(3, lambda rank: SPLIT_KEYS, shares_queries=True))


@pytest.mark.parametrize("change", [("all_reduce.a,", "all_reduce(p,"), ("divide.o", "divide(a")])
def test_a_slip_in_reduced_outputs_is_not_proved(change):
    assert_unproved(*attention(3, lambda rank: edit(SPLIT_KEYS, change), shares_queries=True))
