"""What each trainer can run, and a plan in its own settings. docs/search.md has their versions."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from ircli.support.errors import InputError, suggest

if TYPE_CHECKING:
    from ircli.ir.plan import Plan
    from ircli.search.choices import Choice
    from ircli.search.model import ShortModel


class Job(NamedTuple):
    """A choice for a model. `plan` has the keys that are not searched."""

    choice: Choice
    model: ShortModel
    plan: Plan

    @property
    def replicas(self) -> int:
        """The ranks that have other rows of the batch."""
        return self.choice.dp * self.choice.ep

    @property
    def micro_batch(self) -> int:
        return self.model.rows // (self.replicas * self.choice.micro_batches)

    @property
    def is_even(self) -> bool:
        """Trainers take equal micro-batches and equal numbers of heads, and know no modules to recompute by name."""
        rows = self.micro_batch * self.replicas * self.choice.micro_batches
        return rows == self.model.rows and self.model.heads % self.choice.tp == 0 and self.choice.recompute != "given"

    @property
    def shares_weights(self) -> bool:
        return self.replicas * self.choice.cp > 1

    @property
    def is_one_stack(self) -> bool:
        """Whether the model is an embedding, layers and a head, as a trainer's pipeline needs."""
        return [is_layer for is_layer, _ in groupby(unit.is_layer for unit in self.model.units)] == [False, True, False]

    def list_chunks(self) -> list[range]:
        """The layers of each chunk, of a model that is one stack."""
        layers = self.model.layers
        return [
            range(max(start - 1, 0), min(stop - 1, layers))
            for start, stop in pairwise((0, *self.choice.starts, layers + 2))
        ]


class Settings(NamedTuple):
    """`notes` say what the settings cannot."""

    text: str
    notes: Sequence[str] = ()


class Trainer(NamedTuple):
    name: str
    limits: str
    can_run: Callable[[Job], bool]
    write: Callable[[Job], Settings]


def _join_flags(flags: dict[str, Any]) -> str:
    """True stands for a flag alone, and a list for several words. None and False leave it out."""
    given = ((flag, value) for flag, value in flags.items() if value is not None and value is not False)
    words = ([flag, *([] if value is True else value if isinstance(value, list) else [value])] for flag, value in given)
    return " ".join(shlex.join(map(str, each)) for each in words)


def _can_run_torchtitan(job: Job) -> bool:
    """FSDP gathers and reduces for every micro-batch. Under a pipeline it does both once, as ZeRO 1 does."""
    choice = job.choice
    if choice.pp > 1:
        is_tied = any(entry.aliases for entry in job.model.program.inputs)
        is_looped = choice.chunks > 1 or choice.schedule in ("1f1b", "gpipe")
        if is_tied or not (is_looped and job.is_one_stack) or choice.micro_batches < choice.pp:
            return False
        stages = [1]
    else:
        stages = [3] if choice.micro_batches > 1 else [2, 3] if choice.cp * choice.ep > 1 else [0, 2, 3]
    is_sharded = not job.shares_weights or (choice.zero in stages and choice.overlap)
    return job.is_even and is_sharded and (choice.ep == 1 or choice.tp == 1) and _balances_context(job)


def _balances_context(job: Job) -> bool:
    """Each rank takes a part from either end of a sequence."""
    return job.choice.cp == 1 or job.model.tokens % (2 * job.choice.cp) == 0


def _write_torchtitan(job: Job) -> Settings:
    choice, train = job.choice, job.plan.train
    parallelism: dict[str, Any] = {
        "data_parallel_replicate_degree": 1 if choice.zero else job.replicas,
        "data_parallel_shard_degree": job.replicas if choice.zero else 1,
        "fsdp_reshard_after_forward": "always" if choice.zero == 3 else "never",
        "tensor_parallel_degree": choice.tp,
        "enable_sequence_parallel" if choice.sequence else "no_enable_sequence_parallel": choice.tp > 1,
        "context_parallel_degree": choice.cp,
        "expert_parallel_degree": choice.ep,
        "pipeline_parallel_degree": choice.pp,
    }
    if choice.pp > 1:
        names = [[f"layers.{layer}" for layer in layers] for layers in job.list_chunks()]
        names[0].insert(0, "tok_embeddings")
        names[-1] += ["norm", "lm_head"]
        schedules = {"gpipe": "GPipe", "zero-bubble": "InterleavedZeroBubble"}
        schedule = schedules.get(choice.schedule, "Interleaved1F1B" if choice.chunks > 1 else "1F1B")
        parallelism |= {"pipeline_parallel_schedule": schedule, "pipeline_parallel_microbatch_size": job.micro_batch}
        parallelism["module_fqns_per_model_part"] = [",".join(chunk) for chunk in names]
    training = {
        "global_batch_size": job.model.rows,
        "local_batch_size": job.micro_batch * (choice.micro_batches if choice.pp > 1 else 1),
        "seq_len": job.model.tokens,
        "mixed_precision_param": "bfloat16" if train.precision in ("bf16", "f16") else "float32",
        "max_norm": train.clip_norm,
        "disable_cuda_graphs": choice.pp * choice.ep > 1,
    }
    flags = {f"--parallelism.{name}": value for name, value in parallelism.items()}
    flags |= {f"--training.{name}": value for name, value in training.items()}
    notes = ["torchtitan has no f16, so these settings ask for bf16."] * (train.precision == "f16")
    return Settings(f"{_join_flags(flags)} activation-checkpoint:{choice.recompute}", notes)


def _can_run_megatron(job: Job) -> bool:
    """ZeRO 2 and 3 are its own FSDP, which always overlaps."""
    choice = job.choice
    if choice.pp > 1 and not (job.is_one_stack and choice.schedule in ("1f1b", "interleaved") and choice.zero < 2):
        return False
    routes = job.model.experts == 1 or choice.tp == 1 or choice.sequence
    return job.is_even and routes and (choice.zero < 2 or choice.overlap) and _balances_context(job)


def _write_megatron(job: Job) -> Settings:
    choice, train = job.choice, job.plan.train
    stages = [f"t*{len(layers)}" if layers else "" for layers in job.list_chunks()]
    flags = {
        "tensor-model-parallel-size": choice.tp,
        "sequence-parallel": choice.sequence,
        "context-parallel-size": choice.cp,
        "expert-model-parallel-size": choice.ep if job.model.experts > 1 else None,
        "pipeline-model-parallel-size": choice.pp,
        "pipeline-model-parallel-layout": f"E{'|'.join(stages)}L" if choice.pp > 1 else None,
        "micro-batch-size": job.micro_batch,
        "global-batch-size": job.model.rows,
        "seq-length": job.model.tokens,
        "use-distributed-optimizer": choice.zero > 0,
        "use-megatron-fsdp": choice.zero > 1,
        "data-parallel-sharding-strategy": {2: "optim_grads", 3: "optim_grads_params"}.get(choice.zero),
        "ckpt-format": "fsdp_dtensor" if choice.zero > 1 else None,
        "overlap-grad-reduce": choice.overlap,
        "overlap-param-gather": choice.overlap and choice.zero > 0,
        "bf16": train.precision == "bf16",
        "fp16": train.precision == "f16",
        "clip-grad": train.clip_norm or 0.0,
    }
    activation = "moe_act" if job.model.experts > 1 else None
    recomputing: dict[str, dict[str, Any]] = {
        "selective": {"granularity": "selective", "modules": [*filter(None, ["layernorm", activation])]},
        "full": {"granularity": "full", "method": "uniform", "num-layers": 1},
    }
    flags |= {f"recompute-{name}": value for name, value in recomputing.get(choice.recompute, {}).items()}
    is_short = choice.recompute == "selective" and not activation
    notes = ["Megatron cannot recompute a dense MLP's activation alone, so it keeps more than this plan."] * is_short
    return Settings(_join_flags({f"--{name}": value for name, value in flags.items()}), notes)


def _is_plain_module(job: Job) -> bool:
    """What a model of transformers does as it is: no pipeline, no sharded tokens, and whole layers recomputed."""
    choice = job.choice
    return job.is_even and choice.pp * choice.cp == 1 and not choice.sequence and choice.recompute != "selective"


def _can_run_deepspeed(job: Job) -> bool:
    choice = job.choice
    overlaps = choice.zero > 0 or not choice.overlap
    return _is_plain_module(job) and overlaps and (choice.ep == 1 or (choice.tp == 1 and choice.zero < 3))


def _write_deepspeed(job: Job) -> Settings:
    choice, train = job.choice, job.plan.train
    config: dict[str, Any] = {
        "train_batch_size": job.model.rows,
        "train_micro_batch_size_per_gpu": job.micro_batch,
        "gradient_accumulation_steps": choice.micro_batches,
        "gradient_clipping": train.clip_norm or 0.0,
        "zero_optimization": {"stage": choice.zero, "overlap_comm": choice.overlap},
    }
    if half := {"bf16": "bf16", "f16": "fp16"}.get(train.precision or ""):
        config[half] = {"enabled": True}
    if choice.tp > 1:
        config["tensor_parallel"] = {"autotp_size": choice.tp}
    if choice.ep > 1:
        config["expert_parallel"] = {"enabled": True, "autoep_size": choice.ep}
    notes = ["The plan recomputes each layer: call the model's gradient_checkpointing_enable()."]
    return Settings(json.dumps(config, indent=2), notes * (choice.recompute == "full"))


def _can_run_transformers(job: Job) -> bool:
    """FSDP as in its `DistributedConfig`, or else the Trainer's own DDP."""
    choice = job.choice
    is_replicated = choice.zero == 0 and choice.tp * choice.ep == 1
    is_sharded = not job.shares_weights or ((choice.zero == 3 or is_replicated) and choice.overlap)
    return _is_plain_module(job) and is_sharded and (choice.ep == 1 or choice.tp == 1)


def _write_transformers(job: Job) -> Settings:
    choice, train = job.choice, job.plan.train
    distributed: dict[str, Any] = {"tp_size": choice.tp, "fsdp_size": job.replicas if choice.zero else 1}
    distributed |= {"ep_size": choice.ep} if choice.ep > 1 else {}
    distributed |= {"fsdp_mixed_precision": True} if choice.zero and train.precision == "bf16" else {}
    training: dict[str, Any] = {
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": choice.micro_batches,
        "gradient_checkpointing": choice.recompute == "full",
        "max_grad_norm": train.clip_norm or 0.0,
    }
    training |= {half: True for half in [{"bf16": "bf16", "f16": "fp16"}.get(train.precision or "")] if half}
    if choice.zero and choice.micro_batches > 1:  # or else whole gradients are kept until the last micro-batch
        training["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    calls = {"DistributedConfig": distributed} if choice.zero or choice.tp > 1 else {}
    calls["TrainingArguments"] = training
    lines = (
        f"{name}({', '.join(f'{key}={value!r}' for key, value in given.items())})" for name, given in calls.items()
    )
    return Settings("\n".join(lines))


_PLAIN = "has no pipeline, no context or sequence parallelism, and no selective recomputation"
TRAINERS = {
    trainer.name: trainer
    for trainer in (
        Trainer("torchtitan", "torchtitan has no ZeRO 3 under a pipeline", _can_run_torchtitan, _write_torchtitan),
        Trainer("megatron", "Megatron has no ZeRO 2 or 3 under a pipeline", _can_run_megatron, _write_megatron),
        Trainer("deepspeed", f"DeepSpeed's configuration {_PLAIN}", _can_run_deepspeed, _write_deepspeed),
        Trainer("transformers", f"transformers' Trainer {_PLAIN}", _can_run_transformers, _write_transformers),
    )
}


def find_trainer(name: str) -> Trainer:
    if name not in TRAINERS:
        raise InputError(f"unknown trainer {name!r}", hint=suggest(name, TRAINERS))
    return TRAINERS[name]
