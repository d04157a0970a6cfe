"""What ircli computes from a dump is what Paddle computed. `record.py` writes the expected values."""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest

import ircli
from ircli.formats import ReadOptions, paddle
from ircli.formats.paddle.params import read_params
from ircli.ir import check_program
from ircli.ir.rewriting.rewriter import remove_dead_ops

FIXTURES = Path(__file__).parent / "fixtures"
CASES = json.loads(lzma.decompress((FIXTURES / "cases.json.xz").read_bytes()))
BETA_CASES = json.loads(lzma.decompress((FIXTURES / "beta_cases.json.xz").read_bytes()))
CASES |= {f"beta_{name}": case for name, case in BETA_CASES.items()}
DISTRIBUTED = sorted((FIXTURES / "distributed").iterdir())


def arrays(stored):
    return {name: np.array(numbers, dtype).reshape(shape) for name, (dtype, shape, numbers) in stored.items()}


def assert_agrees(got, expected):
    assert expected
    for name, value in expected.items():
        assert (got[name].shape, got[name].dtype) == (value.shape, value.dtype), name
        np.testing.assert_allclose(got[name], value, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("name", "form"), [(n, form) for n in CASES for form in ("printed", "json") if CASES[n][form]])
def test_values_and_gradients(name, form):
    inputs = arrays(CASES[name]["inputs"])
    shapes = {name: tensor.shape for name, tensor in inputs.items()}
    program = paddle.read(CASES[name][form], name, ReadOptions(fallback_shapes=shapes))
    check_program(program)
    assert len(list(remove_dead_ops(program).walk())) == len(list(program.walk()))
    read = {entry.name: inputs[entry.name] for entry in program.inputs}
    assert_agrees(ircli.run(program, read), arrays(CASES[name]["expected"]))


@pytest.mark.parametrize("folder", DISTRIBUTED, ids=lambda folder: folder.name)
def test_distributed_training_steps(folder):
    program = ircli.load(folder / "program.pir.gz")
    inputs, expected = (dict(np.load(folder / name)) for name in ("inputs.npz", "expected.npz"))
    assert_agrees(ircli.run(program, inputs), expected)
    assert_agrees(ircli.run(ircli.partition(program), inputs), expected)


def test_an_export_runs_on_its_saved_parameters():
    folder = FIXTURES / "export"
    program = ircli.load(folder / "model.json", shapes={"x": (2, 1, 4, 4)})
    inputs = {**read_params(folder / "model.pdiparams"), **np.load(folder / "inputs.npz")}
    assert_agrees(ircli.run(program, inputs), dict(np.load(folder / "expected.npz")))


def test_gradients_recompute_no_matrix_product():
    program = ircli.load(FIXTURES / "distributed" / "llama_parallel_xent_tp2" / "program.pir.gz")
    phases = [op.origin.phase for op in program.ops if op.kind.flop_rule]
    assert phases.count("backward") == 2 * phases.count("forward") > 0
