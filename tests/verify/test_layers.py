"""What is worked out for one layer is looked up for the others, and must never hide a slip in one of them."""

from functools import cache

import pytest
from helpers import SAMPLES
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ircli
from ircli.ir import Literal, lookup, signatures

CHECKS = ["structure", "comm", "proof"]


class Forgetful(dict):
    """Gives every op a signature of its own."""

    def setdefault(self, key, default):
        return default


@cache
def written():
    whole = ircli.load(
        SAMPLES / "llama.yaml", dims={"layers": 4}, mesh={"pp": 1, "dp": 1}, settings=["train.micro_batches=1"]
    )
    (first,) = ircli.partition(whole, distinct=True)
    return ircli.write(whole), ircli.write(first)


def wrong_operand(op, ops, layer):
    """The layer reads the weight of the one before."""
    if op.kind.name == "linear":
        name = op.operands[1].name.replace(f"layers.{layer}.", f"layers.{layer - 1}.")
        weight = next(value for other in ops for value in other.operands if value.name == name)
        return op.replace(operands=[op.operands[0], weight])


def wrong_attribute(op, *_):
    return op.kind.name == "attention" and op.replace(attrs=op.attrs | {"causal": False})


def wrong_constant(op, *_):
    if op.kind.name == "rms_norm":
        return op.replace(attrs=op.attrs | {"eps": 1e-3})
    return op.kind.name == "silu" and op.replace(kind=lookup("multiply"), operands=[op.operands[0], Literal(0.5)])


def missing_all_reduce(op, *_):
    return op.kind.name == "all_reduce" and op.replace(kind=lookup("identity"), attrs={})


def verdict_on(slip, layer, choice):
    whole, first = map(ircli.parse, written())
    own = (op for op in first.ops if f"layers.{layer}." in f"{op.origin.module}." and op.origin.phase == "forward")
    changes = [(op, new) for op in own if (new := slip(op, first.ops, layer))]
    old, new = changes[choice % len(changes)]
    damaged = first.replace(ops=tuple(new if op is old else op for op in first.ops))
    return ircli.verify_ranks([ircli.parse(ircli.write(damaged))], whole, checks=CHECKS)


def test_without_a_slip_the_step_is_proved():
    whole, first = map(ircli.parse, written())
    assert ircli.verify_ranks([first], whole, checks=CHECKS).checks["proof"] == "passed"


@pytest.mark.parametrize("slip", [wrong_operand, wrong_attribute, wrong_constant, missing_all_reduce])
@settings(max_examples=2, phases=[Phase.generate])
@given(layer=st.integers(1, 2), choice=st.integers(0, 6))
def test_a_slip_in_a_middle_layer_is_found_with_and_without_reuse(slip, layer, choice):
    verdict = verdict_on(slip, layer, choice)
    assert not verdict.ok
    assert f"layers.{layer}." in str(verdict.findings[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(signatures, "_SIGNATURES", Forgetful())
        assert verdict_on(slip, layer, choice).to_json() == verdict.to_json()
