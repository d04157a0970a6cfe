"""Operators as PyTorch dispatches them are recorded, run by numpy, and compared with what PyTorch computed."""

from pathlib import Path

import numpy as np
import pytest

import ircli
from ircli.ir import Input, Output, Program, check_program
from ircli.ops.opaque import OPAQUE_OPS

torch = pytest.importorskip("torch")
pytest.importorskip("torch.distributed.fsdp")  # it declares the operators of `torch.ops.fsdp`
pytestmark = pytest.mark.filterwarnings("ignore")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from ircli.capture.pytorch.compute import Compute  # noqa: E402
from ircli.capture.pytorch.tensors import Window, list_tensors, type_of  # noqa: E402
from ircli.formats.pytorch.aten import Translator  # noqa: E402

CASES = Path(__file__).with_name("lowering_cases.txt").read_text().splitlines()[1:]


def to_numpy(tensor):
    return tensor.detach().to(torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype, copy=True).numpy()


def locate(tensor):
    return tensor.untyped_storage().data_ptr(), Window.of(tensor)


class Recording(TorchDispatchMode):
    """Records through `Compute`, and serves as its memory. A window that no operator wrote is an input.

    Every value that is recorded is `expected` to be what PyTorch left in its tensor.
    """

    def __init__(self):
        super().__init__()
        translator = Translator()
        self.compute, self.builder = Compute(translator, self), translator.builder
        self.contents, self.inputs, self.expected, self.alive = {}, {}, [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        operands = list_tensors((args, kwargs))
        self.before, self.made = {id(x): to_numpy(x) for x in operands}, {}
        returned = function(*args, **(kwargs or {}))
        results = list_tensors(returned)
        self.alive += operands + results
        self.compute.record(function, args, kwargs or {}, operands, results)
        if "empty" in function.name():
            self.contents = {place: x for place, x in self.contents.items() if place not in self.made}
        elif torch.Tag.inplace_view not in function.tags:
            changed = [x for x in operands if not np.array_equal(to_numpy(x), self.before[id(x)], equal_nan=True)]
            fresh = [x for x in results if x.numel() and locate(x)[0] not in {locate(y)[0] for y in operands}]
            lost = {locate(x)[0] for x in changed + fresh} - {storage for storage, _ in self.made}
            assert not lost or "output_mask" in str(function._schema), f"a write of {function} is lost"
            self.expected += [(function, x.value, to_numpy(tensor)) for x, tensor in self.made.values()]
        return returned

    def read(self, tensor, type_only=False):
        if locate(tensor) not in self.contents:
            value = self.builder.value(type_of(tensor), "input")
            self.inputs[value] = self.before[id(tensor)]
            self.contents[locate(tensor)] = self.builder.sym(value)
        return self.contents[locate(tensor)]

    def overwrite(self, tensor, contents):
        storage, window = place = locate(tensor)
        self.contents = {k: x for k, x in self.contents.items() if k[0] != storage or not k[1].overlaps(window)}
        self.contents[place], self.made[place] = contents, (contents, tensor)

    def note_view(self, view, base, of):
        contents = of(self.read(base))
        self.contents.setdefault(locate(view), contents)
        self.made[locate(view)] = contents, view

    @property
    def names(self):
        return [op.kind.name for op in self.builder.ops]


def record(source):
    torch.manual_seed(0)
    shapes = {"x": (4, 6), "y": (4, 6), "v": (6,), "image": (2, 4, 6, 6), "kernel": (2, 4, 3, 3)}
    leaves = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}

    def grad(*ys):
        for y in ys:
            torch.autograd.grad(y, list(leaves.values()), y.detach().cos(), allow_unused=True, retain_graph=True)

    def step(optimizer, scale=None, **settings):
        params = [leaves[name].detach().clone().requires_grad_() for name in ("x", "v")]
        optimizer = optimizer(params, **{"lr": 0.1, **settings})
        scaler = torch.amp.GradScaler("cpu", scale or 1.0, growth_interval=2, enabled=bool(scale))
        for _ in range(3):
            scaler.scale((params[0] * params[1]).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    aten, functional = torch.ops.aten, torch.nn.functional
    scope = {
        **leaves,
        **{"torch": torch, "F": functional, "aten": aten, "fsdp": torch.ops.fsdp, "optim": torch.optim},
        **{"grad": grad, "step": step, "new": torch.zeros, "sdpa": functional.scaled_dot_product_attention},
        **{"a": torch.randn(4, 6), "b": torch.randn(4, 6), "mean": torch.randn(6), "var": torch.rand(6) + 0.5},
        **{"t": torch.tensor([5, 2, 0, 2]), "mask": torch.randn(4, 6) > 0, "blind": torch.ones(6, 6).tril(-1) > 0},
        "flash": aten._scaled_dot_product_flash_attention_for_cpu,
        "flash_backward": aten._scaled_dot_product_flash_attention_for_cpu_backward,
    }
    with Recording() as recording:
        eval(source, scope)
    return recording


@pytest.mark.parametrize("source", CASES, ids=[f"line{number}" for number in range(2, len(CASES) + 2)])
def test_recorded_operators_compute_what_pytorch_does(source):
    recording = record(source)
    ops = [op for op in recording.builder.ops if "empty" not in op.attrs.get("target", "")]
    assert not [op.attrs["target"] for op in ops if op.kind in OPAQUE_OPS]
    inputs = tuple(Input(value.name, value) for value in recording.inputs)
    outputs = tuple(Output(f"result{index}", value) for index, (_, value, _) in enumerate(recording.expected))
    program = Program("recorded", inputs=inputs, ops=tuple(ops), outputs=outputs)
    check_program(program)
    results = ircli.run(program, {value.name: array for value, array in recording.inputs.items()})
    assert outputs
    tolerance = 3e-2 if "half" in source or "bfloat16" in source else 1e-4
    for output, (function, _, expected) in zip(outputs, recording.expected):
        got = np.asarray(results[output.name], float)
        np.testing.assert_allclose(got, expected.astype(float), tolerance, tolerance / 5, err_msg=str(function))


@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16"])
def test_attention_and_its_gradient_stay_whole(dtype):
    names = record(f"grad(sdpa(q := image.{dtype}(), q * 2, q + 1, is_causal=True))").names
    assert [name for name in names if "attention" in name] == ["attention", "attention_logsumexp", "attention_grad"]
    assert "einsum" not in names


def test_a_dense_window_is_no_gather():
    assert set(record("a.as_strided((3, 1, 2), (1, 7, 3), 4)").names) == {"slice", "reshape", "transpose"}


@pytest.mark.parametrize(
    "source",
    [
        "torch.randn(3)",
        "a.uniform_()",
        "a.bernoulli_(0.5)",
        "torch.native_dropout(a, 0.5, True)",
        "torch.empty(3)",
        "torch.empty_like(a)",
        "a.new_empty_strided((2,), (1,))",
        "a[1:].as_strided((2,), (1,), 0)",
    ],
)
def test_what_depends_on_more_than_its_operands_is_opaque(source):
    assert record(source).names[-1] == "opaque"


def test_an_unknown_operator_is_told_apart_by_its_arguments():
    calls = "a.cumprod(0), a.cumprod(dim=0), a.cumprod(1), a.clone().cumprod_(0), a.logit(0.1), a.logit(0.2)"
    ops = record(calls).builder.ops
    assert {(op.kind.name, op.operands) for op in ops} == {("opaque_pure", ops[0].operands)}
    assert [[other.attrs for other in ops].index(op.attrs) for op in ops] == [0, 0, 2, 3, 4, 5]
