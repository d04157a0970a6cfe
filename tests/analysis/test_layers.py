"""Repeated layers are found from the graph, with or without module paths."""

import pytest
from helpers import SAMPLES, program

import ircli
from ircli.analysis.layers import find_layers


def block(i, x, width=16, name="h"):
    return f"""param {name}n{i} : f32[8]
        param {name}q{i} : f32[8, {width}]
        param {name}k{i} : f32[8, {width}]
        param {name}o{i} : f32[{width}, 8]
        {name}first{i} = rms_norm({x}, {name}n{i})
        {name}in{i} = multiply(matmul({name}first{i}, {name}q{i}), matmul({name}first{i}, {name}k{i}))
        {name}{i} = add({x}, matmul({name}in{i}, {name}o{i}))
    """


def chain(count, x="e", **options):
    name = options.get("name", "h")
    return "".join(block(i, f"{name}{i - 1}" if i else x, **options) for i in range(count))


def ends(body):
    whole = program("input ids : i64[4]\nparam t : f32[9, 8]\ne = embedding(t, ids)\n" + body)
    names = [op.results[0].name for op in whole.ops]
    return [(layer.stack, names[layer.ops[0]], names[layer.ops[-1]]) for layer in find_layers(whole)]


@pytest.mark.parametrize("count", [2, 3, 7])
def test_a_last_norm_does_not_shift_the_layers(count):
    body = chain(count) + f"param n : f32[8]\ny = rms_norm(h{count - 1}, n)\noutput y"
    assert ends(body) == [(0, f"hfirst{i}", f"h{i}") for i in range(count)]


def test_projections_of_one_shape_are_no_layers():
    assert ends(chain(1) + "output h0") == []


def test_stacks_of_two_kinds():
    body = chain(2) + chain(3, "h1", width=24, name="g") + "output g2"
    assert [(stack, last) for stack, _, last in ends(body)] == [(0, "h0"), (0, "h1"), (1, "g0"), (1, "g1"), (1, "g2")]


def test_the_layers_of_the_llama_sample_are_its_modules():
    whole = ircli.load(SAMPLES / "llama.yaml")
    modules = [{".".join(whole.ops[i].origin.module.split(".")[:3]) for i in layer.ops} for layer in find_layers(whole)]
    assert modules == [{f"model.layers.{i}"} for i in range(4)]
