"""FSDP1 with a learning rate that warms up from zero and then decays."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 2)).cuda()
model = FullyShardedDataParallel(model, use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 2 / (step + 1)))
for batch in torch.randn(4, 8, 5).cuda():
    x = batch.chunk(world)[rank]
    F.l1_loss(model(x), x[:, :2]).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
