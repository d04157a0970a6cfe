"""Tensor parallelism over a fused gate and up projection, whose shards take rows of both halves. All is in bf16."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
mine = torch.arange(16).view(2, world, -1)[:, rank].flatten()
model = nn.Sequential(nn.Linear(6, 16 // world), nn.GLU(), nn.Linear(8 // world, 6, bias=False))
torch.manual_seed(1)
with torch.no_grad():
    model[0].weight.copy_(torch.randn(16, 6)[mine])
    model[0].bias.zero_()
    model[2].weight.copy_(torch.randn(6, 8).chunk(world, 1)[rank])
optimizer = torch.optim.Adam(model.bfloat16().parameters(), lr=1e-2)
for x in torch.randn(2, 5, 6).bfloat16():
    y = model(x)
    dist.all_reduce(y.detach())
    F.mse_loss(y, x).backward()
    optimizer.step()
    optimizer.zero_grad()
