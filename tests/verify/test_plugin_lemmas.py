"""A plug-in's lemma proves what it says, once it has agreed with the kernels."""

import re

import pytest
from helpers import SAMPLES, program

import ircli
from ircli.ir import REGISTRY, OpDef
from ircli.ops.elementwise import abs_, exp, relu, sqrt
from ircli.support.plugin_faults import PluginFault
from ircli.verify import add_lemma
from ircli.verify.proof.lemmas import LEMMAS, lemmas_for
from ircli.verify.proof.lemmas.identities import IDENTITIES

DOUBLED = "d = multiply(x, 2.0); y = exp(d)"


@pytest.fixture(autouse=True)
def own_table():
    count = len(LEMMAS)
    yield
    del LEMMAS[count:], IDENTITIES[:]
    lemmas_for.cache_clear()
    REGISTRY.pop("mine", None)


def prove(whole, own, size=4):
    def rank(number):
        piece = f"piece[{number * size}:{(number + 1) * size} of {2 * size}]"
        body = f"input x : f32[{size}] {piece}; input w : f32[{size}] {piece}; {own}; output y {piece}"
        return ircli.parse(f"program p rank({number}) world(2) {{\n{body}\n}}\n".replace(";", "\n"))

    whole = program(f"input x : f32[{2 * size}]; input w : f32[{2 * size}]; {whole}; output y".replace(";", "\n"))
    verdict = ircli.verify_ranks([rank(0), rank(1)], whole, checks=["proof"])
    return verdict.checks["proof"], *(finding.code for finding in verdict.findings if "rule" in finding.code)


@pytest.mark.parametrize("size", [4, 1 << 30])
def test_the_manuals_lemma_proves_its_left_side_and_nothing_like_it(size):
    own = "a = exp(x); b = exp(x); y = multiply(a, b)"
    assert prove(DOUBLED, own, size) != ("passed",)
    exec(re.search(r"(?s)## A lemma.*?```python\n(.*?)```", (SAMPLES.parent / "docs/extending.md").read_text())[1], {})
    assert prove(DOUBLED, own, size) == ("passed",)
    for slip in (("b = exp(x)", "b = exp(w)"), ("b = exp", "b = sin"), ("multiply", "add")):
        assert prove(DOUBLED, own.replace(*slip), size) == ("undecided",)


def test_a_composite_may_end_the_left_side_and_numbers_must_agree():
    add_lemma("half", lambda x: relu(x * 2.0), lambda x: x + abs_(x))
    whole = "a = abs(x); y = add(x, a)"
    assert prove(whole, "d = multiply(2.0, x); y = relu(d)") == ("passed",)
    assert prove(whole, "d = multiply(3.0, x); y = relu(d)") == ("undecided",)


@pytest.mark.parametrize(
    ("left", "own"),
    [
        (lambda x: exp(x) + exp(x), "a = exp(x); y = add(a, a)"),
        (lambda x: exp(sqrt(x) * sqrt(x) * 2.0), "r = sqrt(x); s = multiply(r, r); d = multiply(s, 2.0); y = exp(d)"),
    ],
)
def test_a_wrong_lemma_fails(left, own):
    add_lemma("wrong", left, lambda x: exp(x * 2.0))
    assert prove(DOUBLED, own) == ("failed", "wrong-rule")


def test_a_lemma_without_a_kernel_is_untested():
    mine = OpDef("mine", "x", "")
    mine.types(lambda x: x)
    add_lemma("fused", lambda x: mine(x), lambda x: exp(x * 2.0))
    assert prove(DOUBLED, "y = mine(x)") == ("undecided", "untested-rule")


def test_lemmas_that_undo_each_other_end():
    add_lemma("swap", lambda x, y: x * y, lambda x, y: y * x)
    assert prove(DOUBLED, "y = multiply(x, w)") == ("undecided",)


@pytest.mark.parametrize(
    ("left", "right"), [(lambda x: x, lambda x: x), (lambda x, y: -x, lambda x, y: y), (lambda x: -x, lambda x: x > 0)]
)
def test_sides_that_make_no_lemma_are_refused(left, right):
    with pytest.raises(PluginFault, match="of the lemma 'odd' must"):
        add_lemma("odd", left, right)
