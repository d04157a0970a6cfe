"""ircli's own backward pass through `assign_out_` gives Paddle's eager step, which Paddle's static dumps do not."""

from pathlib import Path

import numpy as np
import pytest

import ircli
from ircli.ir.plan import Plan

FOLDER = Path(__file__).parent / "fixtures" / "forward_parts"


@pytest.mark.parametrize("devices", ["single", "dp2"])
@pytest.mark.parametrize("model", ["if_assign_out", "if_inner_assign_out"])
def test_step(model, devices):
    tensors = dict(np.load(FOLDER / f"{model}_{devices}.npz"))
    after = {name.removeprefix("after "): tensors.pop(name) for name in list(tensors) if name.startswith("after ")}
    forward = ircli.load(FOLDER / f"{model}_{devices}.pir")
    assert {op.origin.phase for op in forward.walk()} == {"forward"} and len(after) == 2
    optimizer = {"kind": "sgd", "lr": float(tensors["learning_rate_0"])}
    step = forward.replace(plan=Plan.of({"train": {"loss": forward.outputs[0].name, "optimizer": optimizer}}))
    for target in (step, ircli.partition(step)):
        results = ircli.run(target, tensors)
        for name, expected in after.items():
            assert not np.allclose(expected, tensors[name], atol=1e-4)
            np.testing.assert_allclose(results[name], expected, atol=1e-6)
