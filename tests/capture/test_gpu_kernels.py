"""Kernels that only a GPU has, CUDA graphs, and the libraries that are refused."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import ircli
from ircli.support.errors import InputError

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

SCRIPTS = Path(__file__).parent / "scripts"
KERNELS = SCRIPTS / "gpu_kernels.py"
CHECKS = re.findall(r"^def check_(\w+)", KERNELS.read_text(), re.MULTILINE)
CHECKS = [name for name in CHECKS if "deepspeed" not in name or find_spec("deepspeed")]


def capture(script, folder, *arguments):
    """The ranks' programs, and what each has written."""
    captured = ircli.capture_script(script, [str(folder), *arguments], world=2, timeout=300)
    assert not captured.stuck
    captured.save(folder / "ranks")
    return ircli.load_all(folder / "ranks"), [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return capture(KERNELS, tmp_path_factory.mktemp("kernels"), *CHECKS)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return capture(SCRIPTS / "gpu_graphs.py", tmp_path_factory.mktemp("graphs"))


@pytest.mark.parametrize("check", CHECKS)
def test_a_stand_in_agrees_with_plain_operators(kernels, check):
    for failures in kernels[1]:
        assert failures[check] is None, failures[check]


def test_the_operators_in_a_reference_form_are_recorded(kernels):
    targets = {op.attrs["target"] for op in kernels[0][0].ops if op.kind.name == "opaque"}
    assert "torch_attn::_varlen_attn" in targets  # it reads the sequences' bounds
    assert not [name for name in targets if re.search("aten::batch_norm_|efficient|cudnn|flex_att|checks::", name)]


def test_replays_give_the_losses_of_eager_steps(graphs):
    for fsdp, fsdp_graphed, ddp, ddp_graphed in graphs[1]:
        assert len(set(fsdp)) == 4
        assert (fsdp_graphed, ddp_graphed) == (fsdp, ddp)


def test_replays_record_the_calls_of_eager_steps(graphs):
    """Of each eight steps, the last two are replays. The fourth and eighth also hold the next model's set-up."""
    for program in graphs[0]:
        steps = {}
        for op in program.ops:
            if op.kind.communicates or op.kind.name in ("matmul", "wait"):
                where = op.origin.location.line, op.origin.module, op.origin.phase
                steps.setdefault(op.origin.step, []).append((op.kind.name, [x.type for x in op.operands], where))
        assert max(steps) == 16
        assert {"all_gather", "reduce_scatter", "exchange", "wait"} <= {name for name, _, _ in steps[7]}
        assert steps[3] == steps[7]
        assert steps[11] == steps[15] == steps[16]


TRITON = """\
import torch, triton
@triton.jit
def add_kernel(x): ...
try:
    torch.library.wrap_triton(add_kernel)[(1,)](torch.ones(1, device="cuda"))
except BaseException:
    pass
"""
EXTENSION = """\
from torch.utils.cpp_extension import load
fused = load("fused", ["fused.cpp", "fused.cu"])
fused.forward()
"""


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        (TRITON, 5, "the Triton kernel __main__.add_kernel runs only on a GPU"),
        (EXTENSION, 3, "forward of the CUDA extension fused runs only on a GPU"),
        ("import torch\nimport transformer_engine.pytorch", 2, "hides Transformer Engine.*--transformer-impl local"),
    ],
    ids=["triton", "extension", "hidden"],
)
def test_gpu_code_is_refused_by_name(tmp_path, source, line, words):
    script = tmp_path / "train.py"
    script.write_text(source)
    with pytest.raises(InputError) as refusal:
        ircli.capture_script(script, world=1)
    assert refusal.value.location.line == line
    assert re.search(words, f"{refusal.value.message} {refusal.value.hint}")
