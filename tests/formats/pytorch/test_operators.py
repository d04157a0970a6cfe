"""Every lowering gives PyTorch's values and gradients. The stored answers come from `make_fixtures.py`."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from formats.pytorch.cases import CASES

import ircli
from ircli.formats.pytorch.aten import Unsupported, find
from ircli.formats.tensors import load_tensors
from ircli.ir import check_program

FIXTURES = Path(__file__).with_name("fixtures")
pytestmark = pytest.mark.filterwarnings("ignore")


def mismatches(family, path, answers):
    program = ircli.load(path)
    check_program(program)
    gradients = any(key.endswith(".grad") for key in answers)
    program = ircli.optimize(program, ["backward:loss=out0"] if gradients else [])
    results = ircli.run(program, load_tensors([path]))
    types = {output.name: output.value.dtype for output in program.outputs}
    wrong = []
    for key, expected in answers.items():
        case, name = key.split(":")
        source = CASES[family][int(case)]
        got = np.asarray(results.get(name, np.zeros_like(expected)), float)
        coarse = types.get(name) in ("f16", "bf16") or (
            name.endswith(".grad") and ("half" in source or "bfloat16" in source)
        )
        tolerance = 2e-2 if coarse else 2e-5
        if got.shape != expected.shape or not np.allclose(got, expected, tolerance, tolerance, equal_nan=True):
            wrong.append(f"{name} of `{source}` is\n{got}\nand not\n{expected}")
    return "\n\n".join(wrong)


@pytest.mark.parametrize("family", CASES)
def test_stored_export(family):
    answers = np.load(FIXTURES / f"{family}.npz")
    assert {int(key.split(":")[0]) for key in answers} == set(range(len(CASES[family]))), "write the fixtures again"
    wrong = mismatches(family, FIXTURES / f"{family}.pt2", answers)
    assert not wrong, wrong


@pytest.mark.parametrize("family", CASES)
def test_decomposed_export(family, tmp_path):
    pytest.importorskip("torch")
    from formats.pytorch.make_fixtures import family_fixture

    data, answers = family_fixture(family, decomposed=True)
    (tmp_path / "model.pt2").write_bytes(data)
    wrong = mismatches(family, tmp_path / "model.pt2", answers)
    assert not wrong, wrong


def test_defaults_are_those_of_the_schemas():
    """An export leaves defaults out, so a wrong one would go unnoticed."""
    torch = pytest.importorskip("torch")
    wrong, compared = [], 0
    for schema in torch._C._jit_get_all_schemas():
        try:
            rule, _ = find(f"{schema.name}.{schema.overload_name}")
            rule.bind({argument.name: None for argument in schema.arguments})
        except Unsupported:
            continue
        for argument in schema.arguments:
            if argument.has_default_value() and argument.name in rule.parameters and argument.name != "dtype":
                ours, theirs = rule.parameters[argument.name].default, argument.default_value
                theirs = 0 if theirs == "valid" else theirs
                compared += 1
                if ours is inspect.Parameter.empty or set(np.ravel(ours)) - {None} != set(np.ravel(theirs)) - {None}:
                    wrong.append((str(schema), argument.name, ours))
    assert compared > 300
    assert not wrong


@pytest.mark.parametrize(
    "write",
    [
        "cache.index_copy_(2, position, k)",
        "cache[:, :, position] = k",
        "cache[:, :, 5:6] = k",
        "cache.index_copy_(2, torch.arange(3, 5), k.expand(2, 2, 2, 4))",
    ],
)
def test_a_decode_step_writes_its_cache_without_a_copy(write, tmp_path):
    torch = pytest.importorskip("torch")

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.randn(2, 2, 256, 4))
            self.key = torch.nn.Linear(4, 4)

        def forward(self, x, position):
            exec(write, {"torch": torch, "cache": self.cache, "position": position, "k": self.key(x).detach()})
            return tuple(self.cache.sum(2).topk(2))

    torch.manual_seed(0)
    step, x, position = Step(), torch.randn(2, 2, 1, 4), torch.tensor([7])
    torch.export.save(torch.export.export(step, (x, position)), path := tmp_path / "step.pt2")
    program = ircli.load(path)
    assert {"linear", "update_slice", "top_k"} <= {op.kind.name for op in program.ops}
    assert ircli.report_cost(program).to_json()["peak_memory_bytes"] < 1.1 * step.cache.nbytes
    got = ircli.run(program, {**ircli.load_tensors(path), "x": x.numpy(), "position": position.numpy()})
    for name, expected in zip(("out0", "out1", "cache"), (*step(x, position), step.cache)):
        np.testing.assert_allclose(got[name], expected, atol=1e-4, err_msg=name)
