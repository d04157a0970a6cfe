"""Each rank draws its own batch and noise, and the step is a closure."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 4)))
optimizer = torch.optim.Adam(model.parameters())


def closure():
    optimizer.zero_grad()
    x = torch.rand(8 // world, 4)
    noise = torch.randn_like(x)
    loss = F.mse_loss(model(x + noise), noise)
    loss.backward()
    return loss


for _ in range(2):
    optimizer.step(closure)
