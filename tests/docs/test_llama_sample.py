"""The Llama sample against Llama 3's published sizes and against transformers, and the workflow that reviews it."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import yaml
from helpers import ENVIRONMENT, SAMPLES

import ircli

LLAMA = SAMPLES / "llama.yaml"


def sizes_of(model):
    listed = re.search(rf"{model}: +--dim (.*)", LLAMA.read_text())[1]
    return {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", listed)}


@pytest.mark.parametrize(("model", "count"), [("8B", 8_030_261_248), ("405B", 405_853_388_800)])
def test_it_has_the_parameters_of_llama_3(model, count):
    assert sum(x.value.type.size for x in ircli.load(LLAMA, dims=sizes_of(model)).inputs if x.param) == count


def test_a_step_of_8b_is_proved():
    program = ircli.load(LLAMA, dims=sizes_of("8B"), mesh={"pp": 2, "dp": 8, "tp": 4})
    assert ircli.verify_program(program, checks=["structure", "comm", "proof"]).checks["proof"] == "passed"


def test_its_loss_and_gradients_are_those_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        initializer_range=0.2,
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(64, (8, 8))
    labels = ids.masked_fill(ids < 8, -100)
    (loss := model(ids, labels=labels).loss).backward()
    inputs = {name: x.numpy() for name, x in {**model.state_dict(), "input_ids": ids, "labels": labels}.items()}
    step = ircli.load(LLAMA, settings=[f"train.{key}=null" for key in ("optimizer", "clip_norm", "zero")])
    for got in (ircli.run(step, inputs), ircli.run(ircli.partition(step), inputs)):
        np.testing.assert_allclose(got["loss"], loss.item(), rtol=1e-5)
        for name, parameter in model.named_parameters():
            np.testing.assert_allclose(got[f"{name}.grad"], parameter.grad, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("old", "code", "summary"),
    [("layers: 4", 0, "passed"), ("layers: 2", 1, "`dims.layers`: `2` -> `4`"), (None, 0, "peak memory")],
)
def test_the_workflow_posts_the_comparison_to_the_summary(tmp_path, old, code, summary):
    workflow = yaml.safe_load((SAMPLES / "github-actions.yml").read_text())
    shutil.copy(LLAMA, tmp_path)
    (tmp_path / ".base").mkdir()
    if old:
        (tmp_path / ".base/llama.yaml").write_text(LLAMA.read_text().replace("layers: 4", old))
    (step,) = [step for step in workflow["jobs"]["review"]["steps"] if step.get("name") == "Compare with the base"]
    environment = ENVIRONMENT | workflow["env"] | {"GITHUB_STEP_SUMMARY": "summary.md", "GITHUB_ACTIONS": "true"}
    done = subprocess.run(["bash", "-e", "-c", step["run"]], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == code, done.stderr
    assert summary in (tmp_path / "summary.md").read_text()
