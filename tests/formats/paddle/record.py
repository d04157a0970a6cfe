"""Records what Paddle makes of `paddle_cases.py`: each program, printed and as JSON, with its inputs and results.

python tests/formats/paddle/record.py                    rewrites fixtures/; needs Paddle, but not ircli
python tests/formats/paddle/record.py --vision FOLDER    exports some of paddle.vision's models, too large to keep

Under a 3.0 beta, with FLAGS_enable_pir_api=1, it records a few of the cases in a file of their own.
"""

import json
import lzma
import re
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import paddle
from paddle.autograd.ir_backward import grad
from paddle_cases import CASES, Spec

FIXTURES = Path(__file__).parent / "fixtures"
BATCH = 2
IS_BETA = "b" in paddle.__version__
BETA_CASES = ("instance_norm", "lstm", "conv2d", "branch", "loop_with_vectors", "step_adamw", "loss_scaling_overflow")


def draw(rng, spec):
    shape = [BATCH if size < 0 else size for size in spec.shape]
    return np.asarray(rng.integers(spec.low, spec.high, shape) * spec.unit).astype(spec.dtype)


def flatten(tree):
    return [leaf for branch in tree for leaf in flatten(branch)] if isinstance(tree, list | tuple) else [tree]


def is_float(value):
    return value.dtype in (paddle.float32, paddle.float64)


def weighted_sum(values):
    """A scalar in which every element of the values has a weight of its own."""
    terms = []
    for value in filter(is_float, values):
        weights = paddle.ones_like(value).flatten().cumsum().sin().detach()
        terms.append((value.flatten() * weights).sum().astype("float32"))
    return sum(terms[1:], terms[0])


def kept_values(program):
    """The parameters and the optimizer's state, by name."""
    ops = program.global_block().ops
    inputs = (op.result(0) for op in ops if op.name() in ("builtin.parameter", "pd_op.data"))
    return {value.name: value for value in inputs if value.persistable}


def build(case):
    xs = [paddle.static.data(f"x{index}", spec.shape, spec.dtype) for index, spec in enumerate(case.inputs)]
    for x in xs:
        x.stop_gradient = not is_float(x)
    outputs = flatten(case.build(*xs))
    if case.mode == "grad":
        leaves = [x for x in (*xs, *kept_values(paddle.static.default_main_program()).values()) if not x.stop_gradient]
        outputs += [g for g in grad(weighted_sum(outputs), leaves, allow_unused=True) if g is not None]
    elif case.mode != "forward":
        case.mode().minimize(weighted_sum(outputs))
    return outputs


def as_json(program):
    if "cf.stack_create" in str(program):  # Paddle cannot save these
        return None
    with tempfile.TemporaryDirectory() as folder:
        version = [1, True, False, True] if IS_BETA else []
        paddle.base.core.serialize_pir_program(program, f"{folder}/model.json", *version)
        return Path(folder, "model.json").read_text()


def plain(arrays):
    def numbers(array):
        return [float(f"{x:.6g}") for x in array.flat] if array.dtype.kind == "f" else array.ravel().tolist()

    return {name: [str(array.dtype), array.shape, numbers(array)] for name, array in arrays.items()}


def built(case):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.utils.unique_name.guard(), paddle.static.program_guard(main, startup):
        return main, startup, build(case)


def mended(text):
    """In a loop within a loop, Paddle 3.3.1 passes on zeros where the gradient of the carried value belongs."""
    between = r'(?:\n.*"(?:cf.has_elements|pd_op.full|pd_op.full_like|builtin.combine|pd_op.add_n)".*){5}'
    return re.sub(rf'(\((%\d+), %\d+\) = "pd_op.matmul_grad".*{between}\n.*"cf.yield" \(%\d+, )%\d+', r"\1\2", text)


def dumped(case):
    main, _, outputs = built(case)
    with paddle.static.program_guard(main):
        for index, value in enumerate(outputs):
            paddle._pir_ops.set_persistable_value(value, f"out{index}")
    return {"printed": mended(str(main)) if case.twin else str(main), "json": as_json(main)}


def executed(case, rng):
    main, startup, outputs = built(case)
    executor, scope = paddle.static.Executor(), paddle.static.Scope()
    with paddle.static.scope_guard(scope):
        executor.run(startup)
        kept = {name: scope.find_var(name).get_tensor() for name in kept_values(main)}
        for tensor in kept.values():
            tensor.set(draw(rng, Spec(tensor.shape(), 1, 8, 0.125)), paddle.CPUPlace())
        feed = {f"x{index}": draw(rng, spec) for index, spec in enumerate(case.inputs)}
        inputs = feed | {name: np.array(tensor) for name, tensor in kept.items()}
        results = executor.run(main, feed=feed, fetch_list=outputs)
    expected = {f"out{index}": result for index, result in enumerate(results)}
    expected |= {name: np.array(t) for name, t in kept.items() if not np.array_equal(np.array(t), inputs[name])}
    return {"inputs": plain(inputs), "expected": plain(expected)}


def record(name, case):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return dumped(case) | executed(case._replace(build=case.twin or case.build), rng)


def export(model, shape, folder):
    """What `jit.save` writes for a model with a dynamic batch, beside an input and the model's own output."""
    model.eval()
    x = np.random.default_rng(0).normal(size=(BATCH, *shape)).astype("float32")
    y = model(paddle.to_tensor(x)).numpy()
    paddle.jit.save(model, str(folder / "model"), [paddle.static.InputSpec([None, *shape], "float32", "x")])
    (folder / "model.pdiparams.info").unlink(missing_ok=True)
    np.savez(folder / "inputs.npz", x=x)
    np.savez(folder / "expected.npz", fetch_name_0=y)


def save(recorded, stem):
    (FIXTURES / f"{stem}.json.xz").write_bytes(lzma.compress(json.dumps(recorded).encode(), preset=9))


def main():
    paddle.seed(0)
    if sys.argv[1:2] == ["--vision"]:
        for name in ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x0_25", "squeezenet1_1"):
            export(getattr(paddle.vision.models, name)(), (3, 64, 64), Path(sys.argv[2], name))
        return
    if IS_BETA:
        paddle.enable_static()
        save({name: record(name, CASES[name]) for name in BETA_CASES}, "beta_cases")
        return
    nn = paddle.nn
    small = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    export(small, (1, 4, 4), FIXTURES / "export")
    paddle.enable_static()
    save({name: record(name, case) for name, case in CASES.items()}, "cases")


if __name__ == "__main__":
    main()
