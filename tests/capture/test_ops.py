"""The ops that captured programs need: `opaque`, and an `exchange` of several tensors."""

import numpy as np
import pytest
from helpers import program

import ircli

COIN = 'opaque(target="coin")'


def ranks(body):
    texts = (f"ircli 1\nprogram p rank({rank}) world(2) {{\n{body(rank)}\n}}\n" for rank in range(2))
    return list(map(ircli.parse, texts))


@pytest.mark.parametrize("op", [COIN, 'opaque_pure(target="f", arguments="")'])
def test_opaque_cannot_run(op):
    with pytest.raises(ircli.InputError, match="an opaque op cannot run"):
        ircli.run(program(f"y = {op} : f32[2]\noutput y"), {})


PURE = 'y = opaque_pure(x, target="f", arguments="dim=0") : f32[4]'
HALF = 'opaque_pure(part%d, target="f", arguments="dim=0") : f32[2]'


@pytest.mark.parametrize(
    ("body", "is_proved"),
    [
        (PURE, True),
        (PURE.replace("dim=0", "dim=1"), False),
        (PURE.replace('"f"', '"g"'), False),
        (PURE.replace("(x,", "(exp(x),"), False),
        (PURE.replace("(x,", "(multiply(x, 2.0),"), False),
        ('y = opaque(x, target="f") : f32[4]', False),
        (f"part0, part1 = split(x, sections=2)\nh = {HALF % 0}\nk = {HALF % 1}\ny = concat(h, k)", False),
    ],
)
def test_a_pure_opaque_op_equals_only_itself_on_replicated_operands(body, is_proved):
    text = "input x : f32[4]\n{}\noutput y".format
    outcomes = ircli.verify_ranks(ranks(lambda rank: text(body)), program(text(PURE))).outcomes
    assert (outcomes["proof"].status == "passed") == is_proved
    assert outcomes["numeric"].status != "passed"


def test_a_pure_opaque_op_of_nothing_is_not_zero():
    text = "input x : f32[0]\ny = {} : f32[]\noutput y".format
    whole = program(text('opaque_pure(x, target="f", arguments="")'))
    assert ircli.verify_ranks(ranks(lambda rank: text("sum(x)")), whole).outcomes["proof"].status != "passed"


@pytest.mark.parametrize(("op", "status"), [(COIN, "undecided"), ("arange(size=2, dtype=f32)", "passed")])
def test_opaque_equals_no_other_in_the_proof(op, status):
    body = f"y = {op} : f32[2]\noutput y"
    assert ircli.verify_ranks(ranks(lambda rank: body), program(body)).outcomes["proof"].status == status


@pytest.mark.parametrize(("op", "status"), [(COIN, "undecided"), ("full(shape=[], value=true, dtype=bool)", "passed")])
def test_ranks_may_disagree_on_an_opaque_condition(op, status):
    body = f"c = {op} : bool[]\nif(c) then {{\nbarrier(group=[0, 1])\n}} else {{\n}}"
    assert ircli.verify_ranks(ranks(lambda rank: body)).outcomes["comm"].status == status


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_an_exchange_of_several_tensors(backend):
    pytest.importorskip(backend)

    def body(rank):
        parts = f"[{{peer: {1 - rank}, box: [[0, 2]]}}, {{peer: {1 - rank}, box: [[0, 3]], tensor: 1}}]"
        return f"""
            a = full(shape=[2], value={rank + 0.5}, dtype=f32)
            b = full(shape=[3], value={rank + 7}, dtype=i64)
            c{rank}, d{rank} = exchange(a, b, sends={parts}, recvs={parts}) : f32[2], i64[3]
            output c{rank}
            output d{rank}
        """

    results = ircli.run(ranks(body), {}, backend=backend)
    for name, expected in {"c0": [1.5] * 2, "d0": [8] * 3, "c1": [0.5] * 2, "d1": [7] * 3}.items():
        np.testing.assert_array_equal(results[name], expected)
