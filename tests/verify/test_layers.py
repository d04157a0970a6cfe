"""What is worked out for one layer is looked up for the others, and must never hide a slip in one of them."""

import random
from collections import Counter
from functools import cache
from itertools import islice

import pytest
from generators.damage import agrees, mutants
from helpers import SAMPLES
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ircli
from ircli.ir import Literal, lookup, signatures
from ircli.verify import verify
from ircli.verify.proof import check_proof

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
        patch.setattr(signatures, "_SIGNATURES", Forgetful())  # so each layer is of its own kind too
        assert verdict_on(slip, layer, choice).to_json() == verdict.to_json()


STACK = """
mesh: {pp: 2, dp: 2, tp: 2}
inputs: {x: {shape: [8, 4], shard: [dp, null]}, bias: {shape: [4]}}
modules:
  layer:
    in: [x, bias]
    params: {up: {shape: [4, 4], shard: [null, tp]}, down: {shape: [4, 4], shard: [tp, null]}}
    ops: ["y = add(x, matmul(tanh(matmul(add(x, bias), up)), down))"]
    yield: [y]
ops:
  - {out: h, use: layer, as: layers, in: [x, bias], repeat: 6}
  - loss = mean(square(h))
outputs: [loss]
stages: {axis: pp}
train: {loss: loss, optimizer: {kind: sgd, lr: 0.5}, clip_norm: 0.01, zero: {stage: 1, axis: dp}, micro_batches: 2}
"""


@cache
def stack():
    whole = ircli.parse(STACK)
    return ircli.meaning(whole), ircli.partition(whole)


def is_proved_by_layer(meaning, ranks):
    is_sound = verify(meaning, ranks, ["structure", "comm"], by_class=False).ok
    return is_sound and check_proof(meaning, ranks, by_layer=True).status == "passed"


def read_from_another_layer(program, rng):
    """One operand or output is the like value of another layer, on all ranks: the slip that reuse could hide."""
    ours, theirs = (f"layers.{number}." for number in rng.sample(range(3), 2))
    ops = [op for op in program.walk() if any(ours in value.name for value in op.operands)]
    victim = rng.choice([*ops, *(output for output in program.outputs if ours in output.value.name)])
    name = victim.results[0].name if getattr(victim, "results", None) else getattr(victim, "name", None)

    def damage(rank):
        values = {value.name: value for value in rank.values()}

        def swap(value):
            other = values.get(value.name.replace(ours, theirs), value)
            return other if other.type is value.type else value

        def visit(op):
            op = op.replace(regions=[region._replace(ops=tuple(map(visit, region.ops))) for region in op.regions])
            return op.replace(operands=[*map(swap, op.operands)]) if op.results and op.results[0].name == name else op

        outputs = [each._replace(value=swap(each.value)) if each.name == name else each for each in rank.outputs]
        return rank.replace(ops=tuple(map(visit, rank.ops)), outputs=tuple(outputs))

    return damage


def test_a_step_is_proved_by_layer():
    assert is_proved_by_layer(*stack())


@pytest.mark.parametrize("kind", ["another layer's value", "any damage"])
def test_what_is_proved_by_layer_is_proved_layer_after_layer_and_is_right(kind):
    (meaning, ranks), rng, counts = stack(), random.Random(0), Counter()
    swapped = ([*map(read_from_another_layer(ranks[0], rng), ranks)] for _ in range(40))
    for damaged in islice(mutants(ranks, rng), 25) if kind == "any damage" else swapped:
        counts[proved := is_proved_by_layer(meaning, damaged)] += 1
        if proved:
            assert check_proof(meaning, damaged, by_layer=False).status == "passed"
            assert agrees(meaning, damaged, seed=0, trials=1)
    assert counts[False] > counts[True]


@pytest.mark.parametrize("layer", range(6))
def test_ranks_whose_layers_are_alike_do_not_prove_a_program_with_an_odd_one(layer):
    meaning, ranks = stack()
    odd = next(op for op in meaning.ops if op.kind.name == "tanh" and op.origin.module == f"layers.{layer}")
    ops = tuple(op.replace(kind=lookup("sigmoid")) if op is odd else op for op in meaning.ops)
    assert not is_proved_by_layer(meaning.replace(ops=ops), ranks)


def striped_llama(path):
    """Its tokens are in stripes, and it turns q and k by halves, as transformers does, so its gradient pads."""
    text = (SAMPLES / "llama.yaml").read_text().replace("rotary(q, base=500000), rotary(k, base=500000)", "turned, k")
    half = "slice(q, axis=3, start=4), negative(slice(q, axis=3, stop=4))"
    turned = f"- turned = add(q, concat({half}, axis=3))"
    path.write_text(text.replace("- a = attention", f"{turned}\n      - a = attention"))
    settings = ["parallel.context=cp", "train.micro_batches=1"]
    sizes = {"dims": {"length": 256, "kv_heads": 1, "batch": 2}, "mesh": {"pp": 1, "dp": 2, "tp": 1, "cp": 2}}
    return ircli.load(path, settings=settings, **sizes)


def test_rows_at_strides_are_proved_by_layer_and_by_class(tmp_path):
    whole = striped_llama(tmp_path / "striped.yaml")
    meaning, ranks = ircli.meaning(whole), ircli.partition(whole)
    assert {op.attrs["stripes"] for op in ranks[0].walk() if op.kind.name == "attention"} == {2}
    assert is_proved_by_layer(meaning, ranks)
    assert verify(meaning, ircli.partition(whole, distinct=True), ["proof"], by_class=True).ok
    for damaged in islice(mutants(ranks, random.Random(0)), 8):
        assert not is_proved_by_layer(meaning, damaged) or agrees(meaning, damaged, seed=0, trials=1)
