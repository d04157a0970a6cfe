"""Masked look-ups as people write them are proved and agree with the kernels. No slip in one is proved."""

import re

import numpy as np
import pytest
from helpers import program

import ircli
from ircli.runtime import random_inputs, run_program, simulate

ROWS = 12
MASKS = {
    "outside": """a = less(ids, {lo})
        b = greater_equal(ids, {hi})
        out = logical_or(a, b)
        inside = logical_not(out)""",
    "inside": """a = less_equal({lo}, ids)
        b = greater({hi}, ids)
        inside = bitwise_and(a, b)
        out = invert(inside)""",
    "shifted": """a = greater_equal(local, 0)
        b = less(local, {n})
        inside = logical_and(a, b)
        out = logical_xor(a, b)""",
    "clamped": """a = maximum(ids, {lo})
        b = minimum(a, {last})
        inside = equal(b, ids)
        out = not_equal(ids, b)""",
}
SAFE = {
    "where": "safe = where(out, 0, local)",
    "clamp": "c = maximum(local, 0)\nsafe = minimum(c, {top})",
    "product": "safe = multiply(local, inside)",
}
ZERO = {
    "where": "k = reshape(out, shape=[{column}])\nz = where(k, 0.0, e)",
    "where inside": "k = reshape(inside, shape=[{column}])\nz = where(k, e, 0.0)",
    "product": "f = cast(out, dtype=f32)\nh = subtract(1.0, f)\nk = reshape(h, shape=[{column}])\nz = multiply(k, e)",
}


def ranks_of(body, world=3, **fields):
    """Each rank has the rows `lo` to `hi`."""
    n, ranks = ROWS // world, []
    for rank in range(world):
        bounds = {"lo": rank * n, "hi": rank * n + n, "last": rank * n + n - 1, "n": n, "top": n - 1}
        head = f"program p rank({rank}) world({world}) {{\ngroup all = {list(range(world))}\n"
        ranks.append(head + body.format(**bounds, **fields) + "\n}\n")
    return ranks


def indices(mask="outside", safe="where"):
    return f"local = subtract(ids, {{lo}})\n{MASKS[mask]}\n{SAFE[safe]}"


def embedding(mask="outside", safe="where", zero="where", dtype="i64", world=3):
    whole = f"param t : f32[12, 2]\ninput ids : {dtype}[3, 4]\ny = embedding(t, ids)\noutput y"
    body = f"""param t : f32[{{n}}, 2] piece[{{lo}}:{{hi}} of 12, 0:2 of 2]
        input ids : {dtype}[3, 4]
        {indices(mask, safe)}
        e = embedding(t, safe)
        {ZERO[zero]}
        y = all_reduce(z, group=all)
        output y"""
    return whole, ranks_of(body, world, column="3, 4, 1")


def gradient(mask="outside", safe="where", zero="where"):
    inputs = "input e : f32[3, 4, 2]\ninput ids : i64[3, 4]"
    body = f"""{inputs}
        {indices(mask, safe)}
        {ZERO[zero]}
        y = segment_sum(z, safe, size={{n}})
        whole = all_gather(y, group=all, axis=0)
        output whole"""
    return f"{inputs}\nwhole = segment_sum(e, ids, size=12)\noutput whole", ranks_of(body, column="3, 4, 1")


def loss(mask="outside", safe="where", zero="where", hide="kept = where(counts, each, 0.0)", ignored=-100):
    whole = f"""input x : f32[13, 12]
        input ids : i64[13]
        y = cross_entropy(x, ids, ignore_index={ignored})
        output y"""
    body = f"""input x : f32[13, {{n}}] piece[0:13 of 13, {{lo}}:{{hi}} of 12]
        input ids : i64[13]
        m0 = max(x, axis=[1], keepdims=true)
        m = all_reduce(m0, group=all, reduce=max)
        shifted = subtract(x, m)
        {indices(mask, safe)}
        column = reshape(safe, shape=[13, 1])
        picked = take_along_axis(shifted, column, axis=1)
        e = reshape(picked, shape=[13])
        {ZERO[zero]}
        p = all_reduce(z, group=all)
        w = exp(shifted)
        s0 = sum(w, axis=[1])
        s = all_reduce(s0, group=all)
        lg = log(s)
        each = subtract(lg, p)
        counts = not_equal(ids, {ignored})
        {hide}
        total = sum(kept)
        count = sum(counts)
        y = divide(total, count)
        output y"""
    return whole, ranks_of(body, column="13")


def flat_rows():
    """Two ranks share each half of the ids, which they flatten."""
    whole, ranks = "param t : f32[12, 2]\ninput ids : i64[4, 3]\ny = embedding(t, ids)\noutput y", []
    for rank in range(4):
        lo, rows = rank % 2 * 6, f"{rank // 2 * 2}:{rank // 2 * 2 + 2} of 4"
        body = f"""program p rank({rank}) world(4) {{{{
            group pair = [{rank // 2 * 2}, {rank // 2 * 2 + 1}]
            group across = [{rank % 2}, {rank % 2 + 2}]
            param t : f32[6, 2] piece[{lo}:{lo + 6} of 12, 0:2 of 2]
            input ids : i64[2, 3] piece[{rows}, 0:3 of 3]
            {indices()}
            flat = reshape(safe, shape=[6])
            e = embedding(t, flat)
            {ZERO["where"]}
            r = all_reduce(z, group=pair)
            own = reshape(r, shape=[2, 3, 2])
            y = all_gather(own, group=across, axis=0)
            output y
            }}}}"""
        ranks.append(body.format(lo=lo, hi=lo + 6, column="6, 1"))
    return whole, ranks


def edited(case, old, new, only=None):
    whole, ranks = case
    changed = [text.replace(old, new) if only in (None, rank) else text for rank, text in enumerate(ranks)]
    assert changed != ranks
    return whole, changed


def is_proved(whole, ranks):
    verdict = ircli.verify_ranks(list(map(ircli.parse, ranks)), program(whole), checks=["proof"])
    return verdict.checks["proof"] == "passed"


def assert_agree(whole, ranks):
    """The ids name every row. A thirteenth is the label that is ignored."""
    inputs = random_inputs(program(whole))
    ignored = [int(label) for label in re.findall(r"ignore_index=(-?\d+)", whole)]
    ids = np.random.default_rng(0).permutation([*range(ROWS), *ignored])
    inputs["ids"] = ids.astype(inputs["ids"].dtype).reshape(inputs["ids"].shape)
    got = simulate(list(map(ircli.parse, ranks)), inputs, widen=True).outputs
    for name, value in run_program(program(whole), inputs, widen=True).items():
        np.testing.assert_allclose(got[name], value, rtol=1e-8, atol=1e-10)


STYLES = [
    ("outside", "where", "where"),
    ("inside", "product", "product"),
    ("shifted", "clamp", "where inside"),
    ("clamped", "clamp", "product"),
]
RIGHT = {
    **{f"{make.__name__} {style}": make(*style) for make in (embedding, gradient, loss) for style in STYLES},
    "one rank": embedding(world=1),
    "a row each": embedding(world=12),
    "ids that wrap round": embedding("shifted", dtype="u8"),
    "flat and sharded ids": flat_rows(),
    "no bound beyond the table": edited(embedding(), "greater_equal(ids, 12)", "greater_equal(ids, 99)"),
    "a scale before the mask": (
        embedding()[0].replace("y = embedding(t, ids)", "e = embedding(t, ids)\ny = multiply(e, 3.0)"),
        edited(embedding(), "e = embedding(t, safe)", "u = embedding(t, safe)\ne = multiply(u, 3.0)")[1],
    ),
    "the first class is ignored": loss(ignored=0),
    "the loss times its mask": loss(hide="kept = multiply(each, counts)"),
    "the other side of where": loss(hide="skips = equal(ids, -100)\nkept = where(skips, 0.0, each)"),
}
OTHER_IDS = "turned = transpose(out)\nk = reshape(turned, shape"
INFINITE = "low = less(x0, -9.0)\nx = where(low, -inf, x0)\n"
WRONG = {
    "a row is hidden": edited(embedding(), "less(ids", "less_equal(ids"),
    "an index beyond the shard": edited(embedding(), "greater_equal(ids", "greater(ids"),
    "a negative index": edited(embedding(), "where(out, 0,", "where(out, -1,"),
    "a safe index beyond the shard": edited(embedding(), "where(out, 0,", "where(out, 4,"),
    "no safe index": edited(embedding(), "embedding(t, safe)", "embedding(t, local)"),
    "a clamped row is kept": edited(embedding(safe="clamp"), "greater_equal(ids", "greater(ids"),
    "no mask": edited(embedding(), "all_reduce(z", "all_reduce(e"),
    "a mask of ones": edited(embedding(), "where(k, 0.0", "where(k, 1.0"),
    "a mask of other ids": edited(embedding(), "k = reshape(out, shape", OTHER_IDS),
    "a mask that doubles": edited(embedding(zero="product"), "subtract(1.0", "subtract(2.0"),
    "the shift of another rank": edited(embedding(safe="clamp"), "subtract(ids, 8)", "subtract(ids, 4)"),
    "a maximum": edited(embedding(), "group=all", "group=all, reduce=max"),
    "a gradient with no mask": edited(gradient(), "segment_sum(z", "segment_sum(e"),
    "a gradient that lacks a row": edited(gradient(), "less(ids", "less_equal(ids"),
    "a gradient masked by other ids": edited(gradient(), "k = reshape(out, shape", OTHER_IDS),
    "ignored labels count": loss(hide="kept = identity(each)"),
    "another label is ignored": loss(hide="skips = equal(ids, -1)\nkept = where(skips, 0.0, each)"),
    "a class is never picked": edited(loss(), "less(ids", "less_equal(ids", only=2),
    "the picked logit is not reduced": edited(loss(), "subtract(lg, p)", "subtract(lg, z)"),
    "the picked logit counts twice": edited(loss(), "each = subtract(lg, p)", "q = add(p, p)\neach = subtract(lg, q)"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_program_is_proved_and_agrees_with_the_kernels(name):
    assert is_proved(*RIGHT[name])
    assert_agree(*RIGHT[name])


@pytest.mark.parametrize("name", WRONG)
def test_a_slip_is_not_proved(name):
    assert not is_proved(*WRONG[name])
    with pytest.raises((AssertionError, ircli.IrcliError)):
        assert_agree(*WRONG[name])


@pytest.mark.parametrize(("zero", "proved"), [("where", True), ("product", False)])
def test_a_product_does_not_zero_an_infinity(zero, proved):
    whole, ranks = loss(zero=zero)
    whole, *ranks = (re.sub(r"input x (.*\n.*\n)", rf"input x0 \1{INFINITE}", text) for text in (whole, *ranks))
    assert is_proved(whole, ranks) == proved


@pytest.mark.parametrize("make", [embedding, gradient, loss])
def test_a_constant_that_is_one_off_is_proved_only_if_it_does_no_harm(make):
    refused = 0
    for style in STYLES[1:3]:
        whole, ranks = make(*style)
        for found in re.finditer(r"(?:(?<=\()|(?<=, ))\d+(?=\)|, [a-z])", ranks[1]):
            for step in (-1, 1):
                text = f"{ranks[1][: found.start()]}{int(found[0]) + step}{ranks[1][found.end() :]}"
                if is_proved(whole, slipped := [ranks[0], text, ranks[2]]):
                    assert_agree(whole, slipped)
                else:
                    refused += 1
    assert refused
