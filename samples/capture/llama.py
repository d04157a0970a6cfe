"""A transformers Llama with random weights, trained under FSDP2 and tensor parallel."""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES = {"tiny": (128, 64, 128, 2, 8), "8b": (128256, 4096, 14336, 32, 32)}

parser = argparse.ArgumentParser()
parser.add_argument("--size", choices=SIZES, default="tiny")
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--tokens", type=int, default=16)
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--recompute", action="store_true")
options = parser.parse_args()

dist.init_process_group("nccl")
mesh = init_device_mesh("cuda", (dist.get_world_size() // options.tp, options.tp), mesh_dim_names=("dp", "tp"))
config = LlamaConfig(**dict(zip(KEYS, SIZES[options.size])), num_key_value_heads=8, use_cache=False)
model = LlamaForCausalLM(config)
if options.recompute:
    model.gradient_checkpointing_enable()
precision = MixedPrecisionPolicy(torch.bfloat16 if options.bf16 else None)
by_column = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
plan = dict.fromkeys(by_column, ColwiseParallel())
plan |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
for layer in model.model.layers:
    fully_shard(parallelize_module(layer, mesh["tp"], plan), mesh=mesh["dp"], mp_policy=precision)
fully_shard(model, mesh=mesh["dp"], mp_policy=precision)

optimizer = torch.optim.AdamW(model.parameters())
for step in range(options.steps):
    tokens = torch.arange(options.tokens, device="cuda")[None] % config.vocab_size
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
