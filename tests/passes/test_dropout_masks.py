"""Each dropout of a whole program draws its own mask, in each iteration and each step, through all the passes."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import checked_ranks, program

import ircli

ONES = "input x : f32[8@dp, 16] init(1.0)\n"


def loop(result, start, work, trips=3):
    """`work` makes `next_<result>` of `v_<result>`."""
    r = result
    return (
        f"i_{r} = full(shape=[], value=0, dtype=i64)\ngo_{r} = less(i_{r}, {trips})\n"
        f"n_{r}, {r} = while(go_{r}, i_{r}, {start}) body(j_{r}, v_{r}) {{\n{work}\nk_{r} = add(j_{r}, 1)\n"
        f"again_{r} = less(k_{r}, {trips})\nyield again_{r}, k_{r}, next_{r}\n}}\n"
    )


def record(r, operands="x"):
    """Shifts the mask in as the lowest bit of a number."""
    return (
        f"d_{r} = dropout({operands})\nbit_{r} = multiply(d_{r}, 0.5)\n"
        f"up_{r} = multiply(v_{r}, 2.0)\nnext_{r} = add(up_{r}, bit_{r})"
    )


def masks(y, count):
    return [((y.astype(int) >> bit) & 1).tobytes() for bit in range(count)]


def assert_proved(whole):
    checked_ranks(whole)
    assert ircli.verify_program(whole).checks == dict.fromkeys(("structure", "comm", "proof", "numeric"), "passed")
    for form in ("text", "yaml"):
        for passes in ([], ["meaning"], ["cse"]):
            made = ircli.optimize(whole, passes)
            again = ircli.parse(ircli.write(made, form))
            assert ircli.diff(made, again).equal
    assert ircli.diff(ircli.partition(whole), ircli.partition(ircli.parse(ircli.write(whole)))).equal


def test_seedless_dropouts_differ_from_each_other_and_from_named_ones():
    ops = "a = dropout(x)\nb = dropout(x)\nc = dropout(x, seed=0)\nd = dropout(x, seed=2)\ne = dropout(x, seed=0)\n"
    whole = program(ONES + ops + "output a, b, c, d, e", "dp=2")
    for each in (whole, ircli.optimize(whole, ["cse"]), ircli.parse(ircli.write(whole)), ircli.partition(whole)):
        out = {name: y.tobytes() for name, y in ircli.run(each, {}).items()}
        assert len({out[name] for name in "abcd"}) == 4 and out["c"] == out["e"]
    assert_proved(whole)


def test_seedless_dropouts_on_one_line_differ():
    ops = "[{out: a, op: dropout, in: [x]}, {out: b, op: dropout, in: [x]}]"
    out = ircli.run(ircli.parse(f"inputs: {{x: {{shape: [64], init: 1.0}}}}\nops: {ops}\noutputs: [a, b]"), {})
    assert (out["a"] != out["b"]).any()


@pytest.mark.parametrize("operands", ["x", "x, seed=3", "x, t", "x, 5", "x, j_z", "x, j_y"])
def test_each_iteration_of_nested_loops_draws_a_new_mask(operands):
    inner = loop("z", "v_y", record("z", operands)) + "next_y = identity(z)"
    start = "input t : i64[] init(4)\nzero = multiply(x, 0.0)\n"
    whole = program(ONES + start + loop("y", "zero", inner) + "output y", "dp=2")
    assert len(set(masks(ircli.run(whole, {})["y"], 9))) == 9
    assert_proved(whole)


def test_a_branch_in_a_loop_and_a_seed_that_two_dropouts_share():
    then = record("y", "x, seed=1").replace("next_y", "r")
    work = f"next_y = if(go_y) then {{\n{then}\nyield r\n}} else {{\nyield v_y\n}}"
    ops = "zero = multiply(x, 0.0)\n" + loop("y", "zero", work) + loop("z", "zero", record("z", "x, seed=1"))
    out = ircli.run(program(ONES + ops + "output y, z", "dp=2"), {})
    assert len(set(masks(out["y"], 3))) == 3 and (out["y"] == out["z"]).all()


def test_a_step_of_the_programs_own_is_kept():
    whole = program(ONES + loop("y", "x", record("y", "x, j_y")) + "output y", "dp=2")
    assert "iteration" not in ircli.write(whole)


def step(train="", mesh="dp=2"):
    inner = loop("z", "v_y", "m = multiply(v_z, w)\nd = dropout(m, rate=0.25)\nnext_z = add(d, v_z)", trips=2)
    ops = "h = multiply(x, w) | in first\ne = dropout(h) | in first\nt = tanh(e) | in first\n"
    ops += loop("y", "t", inner + "next_y = tanh(z)", trips=2)
    tail = f"loss = sum(y)\noutput loss\nplan train = {{loss: loss{train}}}"
    return program(ONES.replace("f32", "f64") + "param w : f64[16] init(0.3)\n" + ops + tail, mesh)


@pytest.mark.parametrize("train", ["", ", recompute: [first]"])
def test_the_backward_pass_has_the_forward_masks(train):
    whole, w = step(train), np.linspace(0.1, 0.5, 16)
    direction = np.random.default_rng(0).standard_normal(16)
    up, down = (ircli.run(whole, {"w": w + by * direction})["loss"] for by in (1e-6, -1e-6))
    for each in (whole, ircli.partition(whole)):
        assert ircli.run(each, {"w": w})["w.grad"] @ direction == pytest.approx((up - down) / 2e-6, rel=1e-6)
    assert_proved(whole)


def test_each_step_of_the_optimizer_draws_new_masks_in_a_loop():
    ops = "param w : f32[] init(0.0)\nzero = multiply(x, w)\n" + loop("y", "zero", record("y"))
    train = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 0}}"
    kept = "param kept : f32[8, 16] stop_gradient init(0.0)\n"
    whole = program(ONES + kept + ops + f"loss = sum(y)\nupdate kept = y\noutput loss\n{train}", "dp=2")
    steps = [ircli.run(whole, {"optimizer.step": np.int64(taken)})["kept"] for taken in range(3)]
    assert len({mask for y in steps for mask in masks(y, 3)}) == 9
    assert_proved(whole)
    assert_proved(step(", optimizer: {kind: adam}, zero: {stage: 1, axis: dp}"))


def test_micro_batches_and_stages():
    ops = "param w : f32[16, 16] at(pp=0)\nparam v : f32[16, 4] at(pp=1)\n" + loop("y", "x", record("y"))
    ops += loop("z", "w", "next_z = dropout(v_z, rate=0.1)") + "s = add(x, y)\n"
    ops += "h = matmul(s, z)\na = dropout(h)\nb = dropout(a)\no = matmul(b, v)\nloss = sum(o)\noutput loss\n"
    assert_proved(
        program(ONES + ops + "plan train = {loss: loss, optimizer: {kind: sgd}, micro_batches: 2}", "pp=2, dp=2")
    )
    staged = step(", optimizer: {kind: sgd}}\nplan stages = {axis: pp", "pp=2, dp=2")
    assert_proved(staged)


@pytest.mark.parametrize("seed", ["fix_seed:false,seed:0", "fix_seed:true,seed:9"])
def test_a_paddle_loop(seed):
    x, number, flag = "tensor<64xf32>", "tensor<1xf32>", "tensor<1xb>"

    def full(result, value):
        return f'(%{result}) = "pd_op.full" () {{dtype:float32,shape:[1],value:{value}}} : () -> {number}'

    attrs = f'{seed},is_test:false,mode:"upscale_in_train"'
    lines = [
        f'(%0) = "pd_op.data" () {{name:"x"}} : () -> {x}',
        *(full(*each) for each in ((1, 0), (2, 3), (3, 1), (4, 0.5))),
        f'(%5) = "pd_op.less_than" (%1, %2) {{}} : () -> {flag}',
        '(%6, %7) = "pd_op.while" (cond=%5, inputs=%1, %0) {',
        "^%arg_0 {}, %arg_1 {}",
        f'(%8, %9) = "pd_op.dropout" (%0, <<NULL VALUE>>, %4) {{{attrs}}} : () -> {x}, tensor<64xu8>',
        f'(%10) = "pd_op.multiply" (%8, %4) {{}} : () -> {x}',
        f'(%11) = "pd_op.add" (%arg_1, %arg_1) {{}} : () -> {x}',
        f'(%12) = "pd_op.add" (%11, %10) {{}} : () -> {x}',
        f'(%13) = "pd_op.add" (%arg_0, %3) {{}} : () -> {number}',
        f'(%14) = "pd_op.less_than" (%13, %2) {{}} : () -> {flag}',
        '() = "cf.yield" (%14, %13, %12) {} : () -> ',
        "}",
        '() = "builtin.shadow_output" (%7) {output_name:"y"} : () -> ',
    ]
    whole = ircli.parse("\n".join(["{", *lines, "}"]))
    assert len(set(masks(ircli.run(whole, {"x": np.ones(64, "f4")})["y"], 3))) == 3
    assert_proved(whole)


def test_a_pytorch_loop(tmp_path):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def forward(self, x):
            def body(i, v):
                return i + 1, 2 * v + torch.nn.functional.dropout(x, 0.5) / 2

            return torch.while_loop(lambda i, v: i < 3, body, (torch.tensor(0), x * 0))[1]

    torch.export.save(torch.export.export(Model(), (torch.ones(64),)), tmp_path / "m.pt2")
    whole = ircli.load(tmp_path / "m.pt2", mesh={"dp": 2}, settings=["shard.x=[dp]"])
    tensors = {**ircli.load_tensors(tmp_path / "m.pt2"), "x": np.ones(64, "f4")}
    assert len(set(masks(ircli.run(whole, tensors)["out0"], 3))) == 3
    assert ircli.verify_program(whole).checks["proof"] == "passed"


def test_dropouts_inside_a_plugins_op(tmp_path):
    plugin = """from ircli.ir import OpDef, lookup
OpDef("noisy", "x", "Twice a dropout.").decomposition(lambda x: lookup("dropout")(x) * 2.0)"""
    (tmp_path / "mine.py").write_text(plugin)
    (tmp_path / "p.ir").write_text(f"program p mesh(dp=2) {{\n{ONES}a = noisy(x)\nb = noisy(x)\noutput a, b\n}}")
    for command in (["verify"], ["run", "-o", "out.npz"]):
        subprocess.run([sys.executable, "-m", "ircli", *command, "p.ir", "--load", "mine.py"], cwd=tmp_path, check=True)
    with np.load(tmp_path / "out.npz") as out:
        assert set(np.unique(out["a"])) == {0, 4} and (out["a"] != out["b"]).any()


RANDOM_OP = """
from ircli.ir import OpDef
from ircli.ir.attrs import COUNT
from ircli.ir.factors import Factors, every_dim

noise = OpDef("noise", "x, step?", "x with noise.", {"seed": COUNT(0)}, is_random=True)
noise.types(lambda x, *step, seed: x)
noise.factors(lambda y, x, *step, seed: Factors([every_dim(x.ndim), *([] for _ in step)], [every_dim(x.ndim)]))
noise.gradient(lambda g, y, x, *step, seed: [g, *(None for _ in step)])
"""
NOISY = """program p {
  plan train = {loss: loss, optimizer: {kind: sgd}}
  input x : f32[4, 3]
  param w : f32[3]
  h = matmul(x, w)
  y = noise(h)
  loss = sum(y)
  output loss
}"""


def test_a_plugins_random_op_gets_the_step_and_is_not_repeated_in_micro_batches(tmp_path):
    (tmp_path / "mine.py").write_text(RANDOM_OP)
    (tmp_path / "p.ir").write_text(NOISY)
    command = [sys.executable, "-m", "ircli", "partition", "p.ir", "--load", "mine.py", "--rank", "0"]
    stepped = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "y = noise(h, optimizer.step" in stepped.stdout
    split = subprocess.run([*command, "--set", "train.micro_batches=2"], cwd=tmp_path, capture_output=True, text=True)
    assert split.returncode == 2 and "p.ir:6: micro-batches cannot pass through the random op noise" in split.stderr
