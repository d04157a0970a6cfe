"""Modules, size expressions, nested calls and hand-written functions, held against numpy and against flat programs."""

from pathlib import Path

import numpy as np
import pytest
from helpers import checked_ranks, program

import ircli

YAML = """\
dims: {batch: 4, hidden: 6, wide: 2 * hidden, layers: 3}
mesh: {dp: 2, tp: 2}
inputs:
  x: {shape: [batch, hidden], shard: [dp, null]}
  bias: {shape: [hidden]}
modules:
  mlp:
    in: [x]
    params:
      up: {shape: [hidden, wide], shard: [null, tp]}
      down: {shape: [(wide + hidden) * 2 / 3, hidden], shard: [tp, null]}
    ops:
      - y = matmul(tanh(matmul(x, up)), down)
    yield: [y]
  layer:
    in: [x, bias]
    ops:
      - {out: m, use: mlp, in: [x]}
      - y = add(add(x, bias), multiply(m, full(shape=[], value=index + 1)))
    yield: [y]
ops:
  - {out: h, use: layer, as: layers, in: [x, bias], repeat: layers}
outputs: [h]
"""
TEXT = """\
program main mesh(dp=2, tp=2) {
  dim batch = 4
  dim hidden = 6
  dim wide = 2*hidden
  dim layers = 3
  input x : f32[batch@dp, hidden]
  input bias : f32[hidden]
  module mlp(x) {
    param up : f32[hidden, wide@tp]
    param down : f32[(wide+hidden)*2/3@tp, hidden]
    y = matmul(tanh(matmul(x, up)), down)
    yield y
  }
  module layer(x, bias) {
    m = use mlp(x)
    y = add(add(x, bias), multiply(m, full(shape=[], value=index +1)))
    yield y
  }
  h = use layer(x, bias) as layers repeat layers
  output h
}
"""


def save(text, name="prog.yaml"):
    Path(name).write_text(text)
    return name


def shapes(cli, *arguments):
    return {entry["name"]: entry["shape"] for entry in cli("inspect", *arguments, "--json").json["params"]}


@pytest.mark.parametrize("text", [YAML, TEXT], ids=["yaml", "text"])
@pytest.mark.parametrize("layers", [0, 1, 3])
def test_a_repeat_chains_instances_with_parameters_of_their_own(cli, text, layers):
    rng = np.random.default_rng(0)
    given = {"x": (4, 6), "bias": (6,)}
    for index in range(layers):
        given |= {f"layers.{index}.mlp.up": (6, 12), f"layers.{index}.mlp.down": (12, 6)}
    tensors = {name: rng.normal(size=shape).astype("f4") for name, shape in given.items()}
    np.savez("in.npz", **tensors)
    h = tensors["x"]
    for index in range(layers):
        up, down = (tensors[f"layers.{index}.mlp.{name}"] for name in ("up", "down"))
        h = h + tensors["bias"] + np.tanh(h @ up) @ down * (index + 1)
    assert cli("run", save(text), "--dim", f"layers={layers}", "--inputs", "in.npz", "-o", "out.npz").code == 0
    np.testing.assert_allclose(np.load("out.npz")["h"], h, rtol=1e-4, atol=1e-4)
    assert cli("verify", "prog.yaml", "--dim", f"layers={layers}", "--json").json["checks"]["proof"] == "passed"


def test_ops_have_the_instance_as_their_module_and_the_modules_line():
    ops = [op for op in ircli.parse(YAML).ops if op.kind.name == "tanh"]
    assert [(op.origin.module, op.location.line) for op in ops] == [(f"layers.{i}.mlp", 13) for i in range(3)]


@pytest.mark.parametrize("flat", ["flat.ir", "flat.yaml"])
def test_a_converted_program_keeps_its_expressions_but_not_its_depth(cli, flat):
    assert cli("opt", save(YAML), "-o", flat).code == 0
    assert cli("diff", "prog.yaml", flat).code == 0
    assert shapes(cli, flat, "--dim", "hidden=3") == shapes(cli, "prog.yaml", "--dim", "hidden=3")
    assert shapes(cli, flat, "--dim", "hidden=3")["layers.2.mlp.down"] == [6, 3]
    assert "--dim layers: the program has no such named size" in cli("opt", flat, "--dim", "layers=2").err


def test_sizes_come_from_the_flag_then_the_plan_then_the_program(cli):
    plan = save("dims: {layers: 1, hidden: 3 * batch}\n", "plan.yaml")
    assert shapes(cli, save(YAML), "--plan", plan) == {"layers.0.mlp.up": [12, 24], "layers.0.mlp.down": [24, 12]}
    assert shapes(cli, "prog.yaml", "--plan", plan, "--set", "dims.batch=1")["layers.0.mlp.up"] == [3, 6]
    assert shapes(cli, "prog.yaml", "--plan", plan, "--dim", "hidden=9")["layers.0.mlp.up"] == [9, 18]
    refused = cli("opt", "prog.yaml", "--plan", save("dims:\n  hiden: 3\n", "plan.yaml"))
    assert (refused.code, "plan.yaml:2: dims.hiden" in refused.err, "'hidden'" in refused.err) == (2, True, True)


def test_index_counts_the_nearest_repeat():
    whole = program(
        """input x : f32[]
        module step(x) {
          y = add(multiply(x, 10), full(shape=[], value=index + 1))
          yield y
        }
        module row(x) {
          y = use step(x) repeat index + 1
          yield y
        }
        y = use row(x) repeat 3
        output y"""
    )
    assert ircli.run(whole, {"x": np.float32(0)})["y"] == 112123


def test_the_index_may_place_a_layer():
    whole = program(
        """input x : f32[4, 4] at(pp=0)
        module layer(x) {
          param w : f32[4, 4] at(pp=index)
          y = matmul(x, w) : at(pp=index)
          yield y
        }
        y = use layer(x) repeat 2
        output y""",
        "pp=2",
    )
    held = [[entry.name for entry in rank.inputs if entry.param] for rank in checked_ranks(whole)]
    assert held == [["layer.0.w"], ["layer.1.w"]]


def test_a_use_may_stand_in_a_loop_and_yield_several_results():
    whole = program(
        """input x : f32[]
        module double(v) {
          twice = add(v, v)
          again = less(twice, 100.0)
          yield again, twice
        }
        y = while(true, x) body(v) {
          go, next = use double(v)
          yield go, next
        }
        output y"""
    )
    assert ircli.run(whole, {"x": np.float32(3)})["y"] == 192


def test_a_result_is_named_by_its_use_though_a_branch_has_the_same_name():
    whole = program(
        """plan train = {loss: loss, optimizer: {kind: sgd, lr: 1.0}}
        module head() {
          param w : f32[2]
          y = if(true) then {
            y = sum(square(w))
            yield y
          } else {
            y = sum(w)
            yield y
          }
          yield y
        }
        loss = use head()"""
    )
    assert ircli.run(whole, {"head.w": np.float32([1, 3])})["head.w"].tolist() == [-1, -3]


def test_each_instance_writes_its_own_cache():
    whole = program(
        """input x : f32[2@dp, 1]
        module layer(x) {
          param cache : f32[2@dp, 3] init(0) stop_gradient
          assign_out_(update_slice(cache, x, axis=1, start=index), cache)
          y = add(x, sum(cache, axis=1, keepdims=true))
          yield y
        }
        y = use layer(x) repeat 2
        output y""",
        "dp=2",
    )
    found = ircli.run(checked_ranks(whole), {"x": np.float32([[1], [5]])})
    assert found["layer.0.cache"].tolist() == [[1, 0, 0], [5, 0, 0]]
    assert found["layer.1.cache"].tolist() == [[0, 2, 0], [0, 10, 0]]


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [(YAML, "    yield: [y]", "    updates: {up: y}\n    yield: [y]"), (TEXT, "yield y", "update up = y\nyield y")],
    ids=["yaml", "text"],
)
def test_an_update_in_a_module_is_told_how_to_write(cli, text, old, new):
    refused = cli("opt", save(text.replace(old, new, 1)))
    assert refused.code == 2 and "assign_out_(" in refused.err


def test_a_size_may_stand_in_an_attribute_that_cannot_keep_its_name(cli, write):
    body = "dim theta = 5\ndim n = 2\ninput x : f32[2, 4]\ny = sum(rotary(x, base=theta * 100), axis=n - 3)\noutput y"
    assert cli("opt", write("p.ir", body), "--dim", "theta=7", "-o", "flat.ir").code == 0
    flat = Path("flat.ir").read_text()
    assert "base=700.0" in flat and "axis=[1]" in flat
    assert cli("opt", "flat.ir", "--dim", "theta=9").code == 2


def test_a_group_may_have_the_name_of_a_size():
    text = "program p rank(0) world(2) {\ngroup index = [0, 1]\nbarrier(group=index)\n}"
    assert ircli.parse(text).ops[0].attrs["group"] == (0, 1)


def test_a_size_with_any_name_is_still_one_name():
    whole = ircli.parse(
        "dims: {seq-len: 3, in: 2, index: 5}\ninputs: {x: {shape: [seq-len, in * index]}}\noutputs: [x]"
    )
    assert ircli.parse(ircli.write(whole)).inputs[0].value.shape == (3, 10)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("matmul(x, up)", "matmul(up, up)", "prog.yaml:13: in layers.0.mlp: matmul(f32[6, 12], f32[6, 12])"),
        ("tanh(matmul(x, up))", "add(bias, up)", "prog.yaml:13: in layers.0.mlp: 'bias' is not defined"),
        ("shape: [hidden, wide]", "shape: [hidden, wide + index]", "prog.yaml:13: in layers.1.mlp: matmul"),
        ("shape: [hidden, wide]", "shape: [hidden, wide / (1 - index)]", "10: in layers.1.mlp: the division 12 / 0"),
        ("shape: [hidden, wide]", "shape: [hidden, -1]", "10: in layers.0.mlp: a module's parameter cannot have a dyn"),
        ("wide: 2 * hidden", "wide: hidden / 4", "prog.yaml:1: the division 6 / 4 in 'hidden / 4' is not exact"),
        ("wide: 2 * hidden", "wide: 2 * wide", "prog.yaml:1: the size wide is defined by itself"),
        ("wide: 2 * hidden", "wide: 2 - hidden", "prog.yaml:1: the size '2 - hidden' is -4"),
        ("wide: 2 * hidden", "wide: 2 ** hidden", "prog.yaml:1: '2 ** hidden' is no size"),
        ("wide: 2 * hidden", "wide: 2 * hiden", "did you mean 'hidden'"),
        ("shape: [hidden]", "shape: [index]", "only inside a `repeat`"),
        ("use: mlp", "use: layer, as: a, in: [x, x]}\n      - {use: mlp", "18: the module layer uses itself"),
        ("y = matmul(tanh", "z = use layer(x, x)\n      - y = matmul(tanh", "uses itself: "),
        ("use: mlp", "use: mpl", "prog.yaml:18: unknown module 'mpl'"),
        ("use: mlp", "op: mlp", "mlp is a module, and no op"),
        ("mlp, in: [x]", "mlp, in: [x, x]", "prog.yaml:18: mlp takes 1 operand, not 2"),
        ("out: m,", "out: [m, n],", "prog.yaml:18: mlp yields 1 result, not 2"),
        ("mlp, in: [x]}", "mlp, in: [x]}\n      - {use: mlp, in: [x]}", "19: in layers.0: two instances are named"),
        ("mlp, in: [x]}", "mlp, in: [x], at: {dp: 0}}", "prog.yaml:18: a `use` has no `at`"),
        ("  bias: {", "  layers.1.mlp.up: f32[]\n  bias: {", "in layers.1.mlp: two inputs are named 'layers.1.mlp.up'"),
        ("yield: [y]\n  layer", "yield: [z]\n  layer", "prog.yaml:14: in layers.0.mlp: 'z' is not defined"),
        ("tanh(matmul(x, up))", "split(x, sections=2, axis=0)", "split has 2 results here, so it cannot be nested"),
        ("layers: 3", "layers: 1000000", "prog.yaml:22: with its modules expanded, this program is beyond the limit"),
        ("layers: 3", "layers: 9000000000000000000", "beyond the limit of 5000000 ops"),
    ],
)
def test_a_fault_is_refused_at_its_line_and_instance(cli, old, new, told):
    assert old in YAML
    refused = cli("opt", save(YAML.replace(old, new, 1)))
    assert refused.code == 2
    assert told in refused.err


@pytest.mark.parametrize("repeat", ["", " repeat index + 1"])
def test_modules_that_double_are_refused_without_expanding_them(cli, write, repeat):
    modules = [f"module m0(x) {{\nyield x\n}}\nmodule m1(x) {{\ny = use m0(x){repeat}\nyield y\n}}"]
    modules += [f"module m{i + 1}(x) {{\na = use m{i}(x) as a\nb = use m{i}(a)\nyield b\n}}" for i in range(1, 36)]
    file = write("p.ir", "\n".join(["input x : f32[]", *modules, "y = use m36(x) repeat 1", "output y"]))
    assert "beyond the limit of 5000000 ops" in cli("opt", file).err


def test_deep_modules_and_calls_are_refused(cli, write):
    modules = [f"module m{i}(x) {{\ny = use m{i + 1}(x)\nyield y\n}}" for i in range(2000)]
    file = write("p.ir", "\n".join(["input x : f32[]", *modules, "module m2000(x) {\nyield x\n}", "output x"]))
    assert "nested more than 40 deep" in cli("opt", file).err
    file = write("p.ir", f"input x : f32[]\ny = {'exp(' * 2000}x{')' * 2000}\noutput y")
    assert "nested more than 40 deep" in cli("opt", file).err


def test_an_error_in_a_pass_names_the_instance(cli):
    text = YAML.replace("tanh(matmul(x, up))", "lost_gradient(matmul(x, up), cause=test)").replace(
        "outputs: [h]", "  - loss = sum(h)\noutputs: [loss]\ntrain: {loss: loss}"
    )
    assert "prog.yaml:13: in layers.2.mlp: " in cli("partition", save(text), "--rank", "0").err


FUNCTIONS = """
input x : f32[4@dp, 6]
param a : f32[6, 6@tp]
param b : f32[6@tp, 6]
function(name=project) body(v : f32[4, 6], w : f32[6, 6]) {
  y = tanh(matmul(v, w)) | in proj
  yield y
}
function(name=both) body(v : f32[4, 6]) {
  first = call(v, a, function=project) | in up
  second = call(first, b, function=project) | in down
  yield second
}
function(name=total) body(v : f32[4, 6]) {
  s = sum(v)
  yield s
}
h = call(x, function=both) : f32[4, 6] whole | in mlp
loss = call(h, function=total)
output h
"""


def test_functions_that_are_written_by_hand_are_partitioned(cli, write):
    rng = np.random.default_rng(0)
    x, a, b = (rng.normal(size=(rows, 6)).astype("f4") for rows in (4, 6, 6))
    np.savez("in.npz", x=x, a=a, b=b)
    file = write("p.ir", FUNCTIONS, "mesh(dp=2, tp=2)")
    assert cli("partition", file, "--all-ranks", "-o", "ranks").code == 0
    assert cli("run", "ranks", "--inputs", "in.npz", "-o", "out.npz").code == 0
    np.testing.assert_allclose(np.load("out.npz")["h"], np.tanh(np.tanh(x @ a) @ b), atol=1e-5)
    assert "output h piece[0:4 of 4, 0:6 of 6]" in Path("ranks/rank3.ir").read_text()
    step = ("--set", "train.loss=loss", "--set", "train.recompute=[mlp.up.proj]")
    assert cli("verify", file, *step, "--json").json["checks"]["proof"] == "passed"


def test_a_function_may_yield_a_number_and_lay_out_its_arguments(cli, write):
    body = """input x : f32[4@dp, 4]
    function(name=f) body(v : f32[4, 4@tp]) {
      y = exp(v)
      yield y, 2.0
    }
    h, two = call(x, function=f)
    output h, two"""
    assert cli("opt", write("p.ir", body, "mesh(dp=2, tp=2)"), "-o", "p.yaml").code == 0
    assert cli("verify", "p.yaml", "--json").json["checks"]["proof"] == "passed"
    assert "output h piece[0:4 of 4, 2:4 of 4]" in cli("partition", "p.yaml", "--rank", 1).out
    assert ircli.run(ircli.load("p.yaml"), {"x": np.zeros((4, 4), "f4")})["two"] == 2


def test_each_call_and_each_instance_draws_its_own_mask():
    whole = program(
        """input x : f32[64]
        function(name=drop) body(v : f32[64]) {
          y = dropout(v, rate=0.5)
          yield y
        }
        module drop(v) {
          y = dropout(v, rate=0.5)
          yield y
        }
        a = call(x, function=drop)
        b = call(x, function=drop)
        c = use drop(x) as c
        d = use drop(x) as d
        output a, b, c, d"""
    )
    assert len({mask.tobytes() for mask in ircli.run(whole, {"x": np.ones(64, "f4")}).values()}) == 4
