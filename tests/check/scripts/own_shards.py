"""Tensor parallelism in which each rank draws its own shards."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data, norm = torch.randn(2, 6, 8), nn.LayerNorm(8)
torch.manual_seed(10 + rank)
model = nn.Sequential(nn.Linear(8, 12 // world), nn.GELU(), nn.Linear(12 // world, 8, bias=False))
optimizer = torch.optim.SGD([*model.parameters(), *norm.parameters()], lr=0.1)
for x in data:
    y = model(x)
    dist.all_reduce(y.detach())
    F.mse_loss(norm(y), x).backward()
    optimizer.step()
    optimizer.zero_grad()
