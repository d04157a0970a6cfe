"""`ircli check` passes right scripts of many styles, and finds a slip in each."""

from pathlib import Path

import pytest
from checking import check, needs_torch

SCRIPTS = Path(__file__).parent / "scripts"
# For each script: what its verdict says, a text, the slip that replaces it, and what the finding then says.
STYLES = {
    "autocast": ("asks for 16 bits", "loss.backward()", "(loss / world).backward()", "exactly 2 times too small"),
    "scaler": ("asks for 16 bits", "p.grad, dist.ReduceOp.AVG", "p.grad.clone()", "never reduced"),
    "dropout": ("without dropout", 'reduction="mean"', 'reduction="sum"', "exactly 2 times too small"),
    "tensor_parallel_dropout": ("along dim 1", "manual_seed(1)", "manual_seed(rank)", "different random numbers"),
    "fixed_batch": ("2 times as large", "model(x)", "model.module(x)", "never reduced"),
    "shuffling": ("over 4 steps", "seed=3", "seed=3 + rank", "take overlapping rows"),
    "frozen": ("whole on rank 1", "nn.SyncBatchNorm.convert_sync_batchnorm", "", "use SyncBatchNorm"),
    "checkpointing": ("initial weights", "torch.manual_seed(0)", "model.set_gradient_divide_factor(1.0)", "too large"),
    "schedule": ("over 4 steps", "schedule.step()", "[schedule.step() for _ in range(world)]", "optimizer's lr is"),
    "own_shards": ("initial weights", "dist.all_reduce(y.detach())", "dist.barrier()", "replicas of norm.weight"),
    "own_data": ("random draws", "loss.backward()", "(loss * world).backward()", "exactly 2 times too large"),
    "by_hand": ("gradients were not compared", "0.1 / world", "0.1", "the update of weight is exactly 2 times"),
    "stages": ("2.0.bias and 6 more: whole on rank 1", "scale_grads=True", "scale_grads=rank == 0", "of 2.0.weight"),
    "fused": ("along dim 0", "view(2, world, -1)[:, rank]", "view(world, -1)[rank]", "differs from one rank's"),
}
pytestmark = needs_torch


@pytest.mark.parametrize("style", STYLES)
def test_a_right_script_passes(style, capfd):
    code, verdict = check((SCRIPTS / f"{style}.py").read_text(), capfd)
    assert (code, verdict["checks"]["numeric"], verdict["findings"]) == (0, "passed", [])
    assert STYLES[style][0] in "\n".join(verdict["notes"])


@pytest.mark.parametrize("style", STYLES)
def test_a_slip_is_found(style, capfd):
    script, (_, right, wrong, words) = (SCRIPTS / f"{style}.py").read_text(), STYLES[style]
    assert script.count(right) == 1
    code, verdict = check(script.replace(right, wrong), capfd)
    (finding,) = verdict["findings"]
    assert code == 1 and finding["location"].startswith("train.py:") and finding["step"]
    assert words in f"{finding['message']} {finding['hint']}"
