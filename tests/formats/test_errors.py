import random
import re
from pathlib import Path

import pytest

import ircli
from ircli.formats import parse_program, write
from ircli.ir import IllFormed, check_program
from ircli.support.errors import IllFormedRank, InputError

HERE = Path(__file__).parent


def text(*lines):
    """A program whose third line is the first of `lines`."""
    return "\n".join(["program p mesh(dp=2) {", "input x : f32[4, 2]", *lines, "}"])


def yaml_(*ops):
    """A program whose fourth line is the first of `ops`."""
    return "\n- ".join(["mesh: {dp: 2}\ninputs: {x: {shape: [4, 2]}}\nops:", *ops])


def rank(op):
    return f"rank: 0\nworld: 2\ngroups: {{tp: [0, 1]}}\ninputs: {{x: {{shape: [4]}}}}\nops: [{op}]"


UNREADABLE = [
    ("", 0, "the input is empty"),
    ("just words", 1, "not a program in any form"),
    ("mesh: {dp: 2}", 1, "give it with --plan"),
    ("ircli: 2\nnovelty: 1", 1, "newer than this ircli"),
    ("ircli 2\nprogram p novelty {", 1, "newer than this ircli"),
    ("input x : f32[4]", 1, "expected `program`"),
    ("program p {\n input x : f32[4]", 1, "never closed"),
    ("name: p\nopps: []", 2, "unknown key 'opps'.*did you mean 'ops'"),
    ("inputs:\n  x:\n    shape: [4]\n    shrad: [dp]", 4, "did you mean 'shard'"),
    ("inputs:\n  x: {dtype: f32}", 2, "needs the key 'shape'"),
    ("inputs:\n  x: {shape: [-1, 2]}", 2, "--shape x=8,2"),
    ("inputs:\n  x: {shape: [2.5]}", 2, "a size must be"),
    ("params:\n  x: {shape: [], stop_gradient: maybe}", 2, "true or false, not 'maybe'"),
    ("inputs:\n  1: {shape: []}", 2, "put it in quotes"),
    ("rank: 2\nworld: 2\nops: []", 1, "outside a world of 2"),
    ("rank: 0\nops: []", 1, "needs the key 'world'"),
    ("ops: [y = add(x, x)]", 1, "needs quotes"),
    ("ops: []\ntrain: {shedule: gpipe}", 2, "did you mean 'schedule'"),
    (yaml_("{out: y, op: sum, in: [x], axis: 0}"), 4, "unknown key 'axis'.*under `attrs`"),
    (yaml_("{out: y, in: [x]}"), 4, "needs the key 'op'"),
    (yaml_("{out: y, op: exp, in: [x], shard: dp}"), 4, "one entry per dimension"),
    (yaml_("y = exp(x)", "output y"), 5, "must be one op"),
    (text("y = exp(x"), 3, "expected `,` or `\\)`"),
    (text(f"y = arange(size=2, offset={2**63})"), 3, "signed, and have 64 bits"),
    (text("y = x + 1"), 3, "expected `\\(`"),
    (text("y = sum(x, [0])"), 3, "attributes have names"),
    (text("y = sum(x, axis=0, axis=1)"), 3, "'axis' is given twice"),
    (text("y = exp(x) : f32"), 3, "expected a type"),
    (text("y = einsum(x, equation='ij')"), 3, "double quotes"),
    (text("y = exp(x) | phase sideways"), 3, "unknown phase"),
    (text("y = add(x, " + "9" * 5000 + ")"), 3, "too large"),
    (text("y = sum(x, axis=" + "[" * 5000 + ")"), 3, "nested more than"),
    (text(*["if(true) then {"] * 5000), 43, "nested more than"),
    (text("y = reshape(x, shape=(2, 4))"), 3, "a list stands in square brackets"),
    (text("ouput x"), 3, "did you mean 'output'"),
    (text("inf = exp(x)"), 3, "double quotes"),
    (text("if(true) then {", "output x"), 4, "close the region of line 3"),
    (text("if(true) then {", "yield", "y = exp(x)", "}"), 4, "must be the last line"),
]
ILL_FORMED = [
    (text("y = matmull(x, x)"), 3, "unknown op 'matmull'.*did you mean 'matmul'"),
    (text(f"output x piece[0:4 of {2**62}, 0:2 of 2]"), 3, "beyond the limit"),
    (text("y = call(x)"), 3, "^p:3: call"),
    (text("y = matmul(x)"), 3, "takes 2 operands, not 1"),
    (text("y = sum(x, axes=0)"), 3, "did you mean 'axis'"),
    (text("y = sum(x, keepdims=true)", "z = sum(x, keepdims=1)"), 4, "true or false"),
    (text("y = exp(x) : f32[4, 3]"), 3, r"yields f32\[4, 2\], but is declared to yield f32\[4, 3\]"),
    (text("y = exp(x) : f16[4, 2]"), 3, "declared to yield f16"),
    (text("y = exp(x) : f32[4@tp, 2]"), 3, "unknown mesh axis 'tp'"),
    (text("y = exp(x) : f32[4, 2] on(m)"), 3, "unknown mesh 'm'"),
    (text("y = exp(x) needs(open, open)"), 3, "reads 1 tensors, but needs 2"),
    (text("y = combine(x, x) : [dp, -]"), 3, "vec<.*cannot take the one layout"),
    (text("y, z = exp(x)"), 3, "has 1 result here, not 2"),
    (text("y = exp(z)", "z = exp(x)"), 3, "'z' is not defined.*defined later"),
    (text("x = exp(x)"), 3, "defined twice.*line 2"),
    (text("if(true) then {", "x = exp(x)", "}"), 4, "defined twice"),
    (text("if(true) then {", "t = exp(x)", "}", "output t"), 6, "inside a region"),
    (text("if(true) then {", "yield z", "}"), 4, "'z' is not defined"),
    (text("if(true) than {", "}"), 3, "did you mean 'then'"),
    (text("output x : f32[4]"), 3, r"is a f32\[4, 2\], but is declared as a f32\[4\]"),
    (text("output x", "output x | from old.ir:9"), 4, "two outputs"),
    (text("output x piece[0:4 of 4, 0:2 of 2] term(summ, 0 of 2)"), 3, "unknown reduction 'summ'"),
    (text("y = exp(x)", "update x", "update x = y"), 5, "'x' is updated twice"),
    (text("param w : f32[4, 2] aliases(v)", "update w", "update v = x"), 5, "'v' is updated twice"),
    (text("param n : i32[] init(0.5)"), 3, "cannot start as 0.5"),
    (text("param a : f32[] init(1)", "param b : f32[] name(a) init(2)"), 4, "one tensor, but start as 1 and 2"),
    (text("update w = x"), 3, "no input of that name"),
    (text("y = exp(z) | from old.ir:9"), 3, "not defined"),
    (text("dim batch = 2", "input y : f32[bach]"), 4, "did you mean 'batch'"),
    (yaml_("{out: y, op: add, in: [x, inf]}"), 4, r"writes these numbers \.inf"),
    (yaml_("{out: y, op: exp, in: [x], dtype: f33}"), 4, "unknown dtype"),
    (yaml_("{out: y, op: all_reduce, in: [x], attrs: {group: [0, 1]}}"), 4, "belongs in a rank program"),
]
ILL_FORMED_RANKS = [
    (rank("{out: y, op: all_reduce, in: [x], attrs: {group: pt}}"), 5, "unknown group 'pt'"),
    (rank("{out: y, op: recv, attrs: {peer: 1}}"), 5, "shape and dtype written out"),
    (rank("{out: y, op: send, in: [x], attrs: {peer: 1}}"), 5, "has 0 results here, not 1"),
]


KINDS = {InputError: UNREADABLE, IllFormed: ILL_FORMED, IllFormedRank: ILL_FORMED_RANKS}


@pytest.mark.parametrize(
    ("source", "line", "message", "kind"),
    [pytest.param(*case, kind, id=case[2]) for kind, cases in KINDS.items() for case in cases],
)
def test_an_error_names_its_line_and_cause(source, line, message, kind):
    with pytest.raises(InputError) as caught:
        parse_program(source, "p")
    assert re.search(message, str(caught.value), re.DOTALL), caught.value
    assert (type(caught.value), caught.value.location[:2]) == (kind, ("p", line))


TOKEN = re.compile(r'[\w.]+|"[^"]*"|\s+|.')
ODD = ["null", "true", "[]", "{}", "[[]]", "[null]", "{a: 1}", "-1", "0", "1.5", "99", '""', "\n", "?", "*", "\\", "\0"]


def damaged(source, rng):
    tokens = TOKEN.findall(source)
    words = [token for token in tokens if token[0].isalnum()]
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(tokens))
        others = words + ODD * 20 if tokens[at][0].isalnum() else tokens
        tokens[at : at + rng.choice([0, 1, 1, 1, 3])] = rng.choices(others, k=rng.choice([0, 1, 1, 1]))
    return "".join(tokens)


@pytest.mark.parametrize("file", ["whole.ir", "rank.ir"])
@pytest.mark.parametrize("form", ["text", "yaml"])
def test_a_damaged_program_is_refused_with_a_location_or_is_well_formed(file, form):
    source, rng = write(ircli.load(HERE / file), form, origins=file == "whole.ir"), random.Random(0)
    refused = 0
    for _ in range(200):
        try:
            check_program(parse_program(damaged(source, rng), "p"))
        except InputError as error:
            assert error.location.file == "p"
            refused += 1
    assert 0 < refused < 200
