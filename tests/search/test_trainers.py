"""The settings of `ircli plan --for`, as each trainer's own parser reads them."""

import json
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ENVIRONMENT, SAMPLES

MODEL = [SAMPLES / "llama.yaml", "--dim", "batch=16,length=16"]
MEGATRON = os.environ.get("IRCLI_TEST_MEGATRON")  # an interpreter that has megatron.training, which needs Python 3.12


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


def settings_for(run, trainer, mesh, *keys, model=MODEL):
    """The text, and the plan that it stands for."""
    devices = 1
    for axis in mesh.split(","):
        devices *= int(axis.partition("=")[2])
    fixed = [word for key in keys for word in ("--set", key)]
    found = run("plan", *model, "--devices", devices, "--mesh", mesh, *fixed, "--for", trainer, "--json").json
    return found["settings"]["text"], found["plans"][0]["plan"], devices


def ask(code, *arguments, world=1, python=sys.executable):
    """What the code prints last. Trainers patch torch and read the environment, so they get a process."""
    environment = ENVIRONMENT | {"WORLD_SIZE": str(world), "RANK": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    done = subprocess.run([python, "-c", code, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


TORCHTITAN = """
import dataclasses, json, sys
from torchtitan.config import ConfigManager
found = []
for line in sys.argv[1:]:
    config = ConfigManager().parse_args(["--module", "llama3", "--config", "llama3_debugmodel", *json.loads(line)])
    found.append(dataclasses.asdict(config.parallelism) | dataclasses.asdict(config.training))
    found[-1]["recompute"] = type(config.activation_checkpoint).__qualname__
open("read.json", "w").write(json.dumps(found))
"""


@needs("torchtitan")
def test_torchtitan(run):
    fixed = [
        ("pp=2,dp=2,tp=2", "stages.chunks=2", "parallel.sequence=false", "train.recompute=[full]"),
        ("pp=1,dp=2,cp=2,tp=2", "parallel.sequence=true", "train.zero.stage=3", "train.recompute=[]"),
    ]
    texts, plans, _ = zip(*(settings_for(run, "torchtitan", *each, "train.precision=bf16") for each in fixed))
    Path("read.py").write_text(TORCHTITAN)  # torchtitan imports what only a GPU has, for which a capture stands in
    run("capture", "--world", 1, "-o", "ranks", "read.py", *(json.dumps(shlex.split(text)) for text in texts))
    piped, sharded = json.loads(Path("read.json").read_text())
    degrees = [f"{kind}_degree" for kind in ("pipeline_parallel", "data_parallel_shard", "context_parallel")]
    assert [piped[name] for name in degrees] == [2, 2, 1] and [sharded[name] for name in degrees] == [1, 2, 2]
    assert not piped["enable_sequence_parallel"] and sharded["enable_sequence_parallel"]
    assert "Full" in piped["recompute"] and sharded["recompute"] == "NoneType"
    modules = piped["module_fqns_per_model_part"]
    names = ["tok_embeddings", *(f"layers.{n}" for n in range(4)), "norm", "lm_head"]
    assert len(modules) == 4 and [name for chunk in modules for name in chunk] == names
    rows = piped["pipeline_parallel_microbatch_size"] * plans[0]["train"]["micro_batches"]
    assert piped["local_batch_size"] == rows == 8
    assert (sharded["fsdp_reshard_after_forward"], sharded["mixed_precision_param"]) == ("always", "bfloat16")


@needs("torchtitan")
@pytest.mark.parametrize(
    "fixed", [("dp=2,tp=1", "train.zero.stage=3"), ("dp=2,tp=2", "parallel.sequence=true")], ids=["fsdp", "tp"]
)
def test_torchtitan_computes_the_step_and_moves_the_bytes_of_the_plan(run, fixed):
    """The sizes are those of its debug Llama. With fewer tokens, ircli would move those in place of gradients."""
    sizes = "vocab=2048,hidden=256,ffn=768,heads=16,kv_heads=16,layers=2,length=256,batch=4"
    model = [SAMPLES / "llama.yaml", "--dim", sizes]
    text, plan, world = settings_for(run, "torchtitan", *fixed, model=model)
    script = [Path(__file__).with_name("titan.py"), *shlex.split(text)]
    alone = "--training.global_batch_size 4 --training.local_batch_size 4 --training.seq_len 256"
    run("check", "--world", world, "--reference", alone, *script)
    run("capture", "--world", world, "-o", "ranks", *script)
    Path("plan.yaml").write_text(json.dumps(plan))
    captured, planned = (
        run("report", *each, "--json").json["recv_bytes"] for each in (["ranks"], [model[0], "--plan", "plan.yaml"])
    )
    assert captured == pytest.approx(planned, rel=0.25)


MEGATRON_PARSER = """
import json, sys, torch
from megatron.training import arguments
arguments.get_device_arch_version = lambda: 9  # it asks the GPU
sizes = "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 16"
sys.argv += sizes.split() + ["--tokenizer-type", "NullTokenizer", "--vocab-size", "64", "--transformer-impl", "local"]
print(json.dumps(vars(arguments.validate_args(arguments.parse_args())), default=str))
"""


@pytest.mark.skipif(not MEGATRON, reason="set IRCLI_TEST_MEGATRON")
@pytest.mark.parametrize(
    "fixed", [("pp=2,dp=2,tp=2", "stages.chunks=2", "train.recompute=[full]"), ("dp=4,pp=1,tp=1", "train.zero.stage=1")]
)
def test_megatron(run, fixed):
    text, plan, world = settings_for(run, "megatron", *fixed, "train.precision=bf16")
    read = ask(MEGATRON_PARSER, *shlex.split(text), world=world, python=MEGATRON)
    mesh, train = plan["mesh"], plan["train"]
    sizes = [read[f"{kind}_parallel_size"] for kind in ("pipeline_model", "data", "tensor_model")]
    assert sizes == [mesh["pp"], mesh["dp"], mesh["tp"]] and read["bf16"]
    assert (read["virtual_pipeline_model_parallel_size"] or 1) == plan["stages"]["chunks"]
    assert read["micro_batch_size"] * mesh["dp"] * train["micro_batches"] == read["global_batch_size"] == 16
    assert read["use_distributed_optimizer"] == (train["zero"]["stage"] > 0)
    assert [*filter(None, [read["recompute_granularity"]])] == train["recompute"]


DEEPSPEED = """
import json, sys
from deepspeed.runtime.config import DeepSpeedConfig
import deepspeed.comm
deepspeed.comm.get_rank, deepspeed.comm.get_world_size = lambda: 0, lambda: 2  # the ranks that share the batch
read = DeepSpeedConfig(json.loads(sys.argv[1]))
rows = read.train_micro_batch_size_per_gpu * read.gradient_accumulation_steps * read.world_size
tp = read.tensor_parallel_config.autotp_size
print(json.dumps([rows, read.zero_optimization_stage, read.bfloat16_config.enabled, tp]))
"""


@needs("deepspeed")
def test_deepspeed(run):
    text, *_ = settings_for(run, "deepspeed", "dp=2,tp=2", "train.zero.stage=2", "train.precision=bf16")
    assert ask(DEEPSPEED, text) == [16, 2, True, 2]


TRANSFORMERS = """
import json, sys
from transformers import TrainingArguments
from transformers.distributed import DistributedConfig
mesh, training = map(eval, sys.argv[1].splitlines())
rows = training.per_device_train_batch_size * training.gradient_accumulation_steps * mesh.fsdp_size
print(json.dumps([rows, mesh.tp_size, training.gradient_checkpointing, training.gradient_accumulation_steps]))
"""


@needs("accelerate")
def test_transformers(run):
    text, *_ = settings_for(run, "transformers", "dp=2,tp=2", "train.recompute=[full]", "train.micro_batches=2")
    assert ask(TRANSFORMERS, text, world=1) == [16, 2, True, 2]
