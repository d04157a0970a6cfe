"""A plug-in's rules are held against its kernel: wrong ones fail, right ones pass, and none passes untested."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import SAMPLES, program

import ircli
from ircli.ir import REGISTRY, Factors, IllFormed, OpDef, Seam, Strip, TensorType, lookup
from ircli.ir.attrs import INT
from ircli.runtime import kernel, kernels
from ircli.verify.rules import check_plugin_rules

SMALL, HUGE = "4, 6", "1048576, 50257"
EACH = Factors(["ij"], ["ij"])
ROWS = Factors([["i", None]], [["i", None]])


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    kernels.find_kernel(lookup("add"), "f32")
    monkeypatch.setattr(kernels, "_KERNELS", {key: dict(each) for key, each in kernels._KERNELS.items()})
    yield
    REGISTRY.pop("mine", None)


def declare(compute=None, factors=None, gradient=None, types=lambda x, *_, **attrs: x, operands="x", **more):
    dtypes = more.pop("dtypes", ["f32", "f64"])
    op = OpDef("mine", operands, "", **more)
    op.types(types)
    if factors:
        op.factors(lambda *types, **attrs: factors)
    if gradient:
        op.gradient(gradient)
    if compute:
        kernel(op, dtypes=dtypes)(compute)
    return op


def check(shape=SMALL, call="mine(w)", more="", train=True):
    body = f"param w : f32[{shape}]\n{more}\ny = {call}\nloss = sum(y)\noutput loss"
    whole = program(body + "\nplan train = {loss: loss}" * train)
    return check_plugin_rules([whole, ircli.meaning(whole)])


def assert_finds(outcome, code, says):
    assert outcome.status == {"wrong-rule": "failed", "untested-rule": "undecided"}[code]
    (finding,) = outcome.findings
    assert finding.code == code and says in finding.message and finding.location.file == __file__


def per_row(x, **attrs):
    return TensorType(x.shape[:1], x.dtype)


@pytest.mark.parametrize("shape", [SMALL, HUGE])
@pytest.mark.parametrize(
    ("compute", "right", "wrong"),
    [
        (lambda x: (x * x).sum(1), "sum", "max"),
        (lambda x: x.max(1), "max", "min"),
        (lambda x: x.prod(1), "prod", "sum"),
        (lambda x: x.mean(1), None, "sum"),
        (lambda x: x.mean(1), None, "avg"),  # wrong only for uneven shards
        (lambda x: np.abs(x.sum(1)), None, "sum"),  # only with both signs
        (lambda x: np.minimum(x.sum(1), 100), None, "sum"),  # only on large inputs
        (lambda x: (x * x).sum(1) + 1e-7, None, "sum"),  # only on small ones
    ],
)
def test_the_kind_of_a_reduction(shape, compute, right, wrong):
    declare(compute, Factors(["ik"], ["i"], reduction=wrong), types=per_row)
    assert_finds(check(shape, train=False), "wrong-rule", f"the {wrong} over the shards")
    del REGISTRY["mine"]
    declare(compute, Factors(["ik"], ["i"], reduction=right) if right else Factors([["i", None]], ["i"]), types=per_row)
    assert check(shape, train=False).status == "passed"


@pytest.mark.parametrize("shape", [SMALL, HUGE])
@pytest.mark.parametrize(
    ("compute", "factors", "says"),
    [
        (lambda x: x.cumsum(1), EACH, "the shard"),
        (lambda x: x.cumsum(1), ROWS, None),
        (lambda x: np.where(np.arange(x.shape[1]) % 3, -1e9, x.cumsum(0)), ROWS, "the shard"),
        (lambda x: x + 1, EACH._replace(linear=[[0]]), "not linear"),
        (lambda x: np.maximum(x, 0), EACH._replace(linear=[[0]]), "not linear"),
        (lambda x: x * 3, EACH._replace(linear=[[0]]), None),
        (lambda x: np.log(x), EACH, None),
        (lambda x: np.arccosh(x), EACH, None),
        (lambda x: x.astype("f4").cumsum(1), ROWS._replace(linear=[[0]]), None),
        (lambda x: x[:, 1:], ROWS, "is declared to yield"),
    ],
)
def test_labels_and_linearity(shape, compute, factors, says):
    declare(compute, factors)
    outcome = check(shape, train=False)
    if says:
        assert_finds(outcome, "wrong-rule", says)
    else:
        assert outcome.status == "passed"


@pytest.mark.parametrize(("start", "status"), [(1, "passed"), (0, "failed")])
def test_a_seam(start, status):
    seam = Seam(1, ((Strip(0, start, start + 5),),))
    declare(lambda x: x[:, 1:], ROWS._replace(seam=seam), types=lambda x: x.reshaped((x.shape[0], 5)))
    assert check(train=False).status == status


@pytest.mark.parametrize(("dim", "status"), [(1, "passed"), (0, "failed")])
def test_a_local_rule_is_applied_to_the_whole_op_only(dim, status):
    op = declare(lambda x, offset: x + offset + np.arange(x.shape[1]), EACH, attrs={"offset": INT(0)})
    op.local(lambda site, offset: {"offset": site.operands[0][dim][0]})
    whole = program("input x : f32[4, 6@dp]\ny = mine(x)\noutput y", "dp=2")
    assert check_plugin_rules([whole, *ircli.partition(whole)]).status == status


@pytest.mark.parametrize(
    ("compute", "attrs"),
    [
        (lambda x, n: np.sort(x.reshape(len(x), n, -1)).reshape(x.shape), 32),
        (lambda x, n: x * np.arange(n), 4096),
        (lambda x, n: x * np.arange(4096), 0),
    ],
)
def test_shrinking_keeps_the_sizes_that_a_kernel_relies_on(compute, attrs):
    declare(compute, ROWS, attrs={"n": INT})
    assert check("1048576, 4096", f"mine(w, n={attrs})", train=False).status == "passed"


def test_shrinking_keeps_sizes_related_and_follows_them_into_attributes():
    def types(x, gain, n):
        if x.shape[1] != 2 * n or gain.shape != (n,):
            raise IllFormed("needs two halves")
        return x.reshaped((x.shape[0], n))

    factors = Factors([["i", None], [None]], [["i", None]])
    declare(lambda x, gain, n: x[:, :n] * x[:, n:] * gain, factors, types=types, operands="x, gain", attrs={"n": INT})
    assert check("4096, 2097152", "mine(w, v, n=1048576)", "input v : f32[1048576]", train=False).status == "passed"


def test_integers_may_be_indices():
    factors = Factors([[None, "j"], "i"], ["ij"], linear=[[0]])
    declare(lambda x, ids: x[ids], factors, types=lambda x, ids: x.reshaped(ids.shape + x.shape[1:]), operands="x, ids")
    assert check(HUGE, "mine(w, ids)", "input ids : i64[512]", train=False).status == "passed"


def sign(x):
    return lookup("sign")(x)


@pytest.mark.parametrize("shape", ["", SMALL, HUGE])
@pytest.mark.parametrize("dtypes", [["f32"], ["f32", "f64"]])
@pytest.mark.parametrize(
    ("compute", "right", "wrong"),
    [
        (lambda x: x * x, lambda g, y, x: 2.0 * x * g, lambda g, y, x: 2.1 * x * g),
        (lambda x: x * x, lambda g, y, x: 2.0 * x * g, lambda g, y, x: 2.0 * x),
        (lambda x: x * x, lambda g, y, x: 2.0 * x * g, lambda g, y, x: None),
        (lambda x: np.abs(x), lambda g, y, x: g * sign(x), lambda g, y, x: g),
        (lambda x: np.maximum(x, 0), lambda g, y, x: g * (x > 0), lambda g, y, x: g),
        (lambda x: np.clip(x, -6, 6), lambda g, y, x: g * (x * x < 36), lambda g, y, x: g),
        (lambda x: x - np.floor(x), lambda g, y, x: g, lambda g, y, x: -g),
        (lambda x: np.sqrt(x), lambda g, y, x: g / (2.0 * y), lambda g, y, x: g / y),
        (lambda x: np.tanh(x.astype("f4")), lambda g, y, x: g * (1.0 - y * y), lambda g, y, x: g * (1.0 - y)),
    ],
)
def test_gradients(shape, dtypes, compute, right, wrong):
    op = declare(compute, gradient=right, dtypes=dtypes)
    assert check(shape).status == "passed"
    op.gradient(wrong)
    assert_finds(check(shape, "add(w, z)", "z = mine(w)"), "wrong-rule", "finite differences give")


def test_a_gradient_is_tested_only_where_it_is_used():
    declare(lambda x, mask: x * mask, gradient=lambda g, y, x, mask: (g * mask, None), operands="x, mask")
    more = f"input m : f32[{SMALL}]"
    assert check(call="mine(w, m)", more=more).status == "passed"
    assert check(call="mine(w, w)", train=False).status == "passed"
    assert check(call="add(w, s)", more="z = mine(w, w)\ns = stop_gradient(z)").status == "passed"
    assert_finds(check(call="mine(w, w)"), "wrong-rule", "`mask`")


def test_a_gradient_is_followed_into_loops_and_decompositions():
    op = declare(lambda x: x * x, gradient=lambda g, y, x: g)
    outer = OpDef("outer", "x", "")
    outer.decomposition(lambda x: op(x) + 1.0)
    loop = (
        "i = full(shape=[], value=0)\ngo = less(i, 2)\nn, z = while(go, i, w) body(j, v) {\n"
        "u = outer(v)\nk = add(j, 1)\nagain = less(k, 2)\nyield again, k, u\n}"
    )
    try:
        assert_finds(check(call="identity(z)", more=loop), "wrong-rule", "gradient rule of mine (used at p.ir")
    finally:
        del REGISTRY["outer"]


def test_a_straight_through_gradient_has_to_be_declared():
    op = declare(lambda x: np.round(x), EACH, lambda g, y, x: g)
    assert_finds(check(), "untested-rule", "does not change with small changes")
    op.surrogate = True
    assert check().status == "passed" and "surrogate" in check().notes[0]


@pytest.mark.parametrize(("eps", "status"), [(1e-5, "passed"), (1e-6, "failed")])
def test_a_decomposition_against_the_kernel(eps, status):
    declare(lambda x: x / np.sqrt(x * x + 1e-5)).decomposition(lambda x: x * lookup("rsqrt")(x * x + eps))
    assert check().status == status


def test_a_decomposition_stands_in_for_the_kernel():
    declare(factors=EACH).decomposition(lambda x: lookup("softmax")(x))
    assert_finds(check(), "wrong-rule", "factor rule")


@pytest.mark.parametrize(
    ("compute", "says"),
    [
        (None, "no numpy kernel"),
        (lambda x: x * np.nan, "finite"),
        (lambda x: x.missing, "AttributeError"),
        (lambda x: x + np.random.default_rng().random(), "different results"),
    ],
)
def test_what_cannot_be_tested_does_not_pass(compute, says):
    declare(compute, EACH)
    assert_finds(check(train=False), "untested-rule", says)


def test_a_replaced_kernel_or_rule_of_a_built_in_op(monkeypatch):
    kernel("relu", dtypes=["f32"])(lambda x: x * (x > 0))
    assert check(call="relu(w)").status == "passed"
    monkeypatch.setattr(lookup("relu"), "gradient_rule", lambda g, y, x: g)
    assert_finds(check(call="relu(w)"), "wrong-rule", "gradient rule of relu")
    kernel("exp")(lambda x: np.exp(x - x.max(initial=0)))
    assert_finds(check(call="softmax(w)", train=False), "wrong-rule", "factor rule of exp")


def test_the_samples_pass_and_other_programs_need_no_numpy():
    script = """
import sys, ircli
from ircli.verify.rules import check_plugin_rules
def status(whole):
    return check_plugin_rules([whole, ircli.meaning(whole), *ircli.partition(whole)]).status
whole = ircli.load("prog.yaml", plan="train.yaml")
assert status(whole) == "passed" and "numpy" not in sys.modules
for name in ("custom_op.py", "reducing_op.py", "aten_plugin.py", "tile_device/tile_device.py"):
    ircli.load_plugin(name)
assert status(ircli.optimize(whole, ["use-softsign"])) == "passed"
assert status(ircli.load("reducing_op.ir", settings=["train.loss=loss"])) == "passed"
assert "ircli.verify.rules.examining" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=SAMPLES, check=True)
