"""FSDP2 in bf16 with activation checkpointing. The model is made on the meta device, and each rank draws its shards."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
data = torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(1)).cuda()
with torch.device("meta"):
    blocks = [checkpoint_wrapper(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.SiLU())) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.Linear(6, 1))
for module in (*blocks, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
torch.manual_seed(0)
model.to_empty(device="cuda").apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for batch in data:
    x = batch.chunk(world)[rank]
    F.mse_loss(model(x).float(), x[:, :1]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 10.0)
    optimizer.step()
    optimizer.zero_grad()
