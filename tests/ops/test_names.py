"""The hint for an unknown op, and plug-ins whose op has the name of a younger built-in one."""

import json
import re
import subprocess
import sys
from importlib.resources import files

import pytest
from helpers import program

import ircli
from ircli.ir import REGISTRY
from ircli.support.errors import InputError

MEANT = {
    **{"mul": "multiply", "sub": "subtract", "div": "divide", "rope": "rotary", "topk": "top_k", "cat": "concat"},
    **{"permute": "transpose", "view": "reshape", "bmm": "matmul", "swish": "silu", "sdpa": "attention"},
    **{"psum": "all_reduce", "allreduce": "all_reduce", "LayerNorm": "layer_norm", "ReduceSum": "sum"},
    **{"torch.add": "add", "aten.mul_.Tensor": "multiply", "jax.lax.rsqrt": "rsqrt", "clamp": "maximum minimum"},
    **{"sofmax": "softmax", "rleu": "relu", "addd": "add", "matmal": "matmul", "concatenat": "concat"},
    **dict.fromkeys(["frobnicate", "tan", "asin", "selu", "log2", "cumprod", "softmin", "log_sigmoid", "stack"], ""),
    **dict.fromkeys(["attention_gard", "AttentionGrad", "mesh.defr", "defer", "opaqe", "x", "_"], ""),
}


@pytest.mark.parametrize("name", MEANT)
def test_an_unknown_op_gets_the_ops_that_it_may_mean_and_no_others(name):
    with pytest.raises(InputError, match="unknown op") as caught:
        program(f"input x : f32[2]\ny = {name}(x)\noutput y")
    assert " ".join(re.findall("'(.*?)'", caught.value.hint)) == MEANT[name]
    assert "ircli list ops" in caught.value.hint


def test_the_table_names_only_ops():
    assert json.loads(files("ircli.specs").joinpath("op_names.json").read_bytes())["also"].keys() <= REGISTRY.keys()


PLUGIN = """
from ircli.ir import OpDef
from ircli.runtime import kernel

linear = OpDef("linear", "x", "Twice x.")
linear.types(lambda x: x)
kernel("linear")(lambda x: 2 * x)
"""
PROGRAM = """ircli 1
program p {
  x = constant(values=[1, 2], shape=[1, 2])
  y = linear(ircli.linear(x, x, sum(x, axis=1)))
  output y
}
"""


@pytest.mark.parametrize("installed", [False, True])
def test_a_plugin_keeps_its_name(tmp_path, installed):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "p.ir").write_text(PROGRAM)
    if installed:
        (metadata := tmp_path / "mine-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[ircli.plugins]\nmine = mine\n")
    command = [sys.executable, "-m", "ircli", "run", "p.ir", "-o", "y.npz", *["--load", "mine.py"] * (not installed)]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert ircli.load_tensors(tmp_path / "y.npz")["y"].tolist() == [[2 * (5 + 3)]]


def test_the_long_name_needs_no_plugin():
    assert program("input x : f32[2, 2]\ny = ircli.linear(x, x)\noutput y").ops[0].kind is REGISTRY["linear"]
