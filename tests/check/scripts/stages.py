"""PyTorch's pipelining, with stages that number their layers from 0, and layers that all start alike."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
layer = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.Tanh())
model = nn.Sequential(*[copy.deepcopy(layer) for _ in range(4 // world)])
schedule = Schedule1F1B(PipelineStage(model, rank, world, torch.device("cpu")), 2, F.mse_loss, scale_grads=True)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in torch.randn(2, 2, 4, 6):
    schedule.step(*[x] * (rank == 0), target=y if rank == world - 1 else None)
    optimizer.step()
    optimizer.zero_grad()
