"""DDP with dropout, also in attention, and a seed for each rank."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
data = torch.randn(2, 4, 5, 8, generator=torch.Generator().manual_seed(1)).cuda()
torch.manual_seed(rank)
model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True), nn.Dropout1d(0.3), nn.Linear(8, 8))
model = nn.parallel.DistributedDataParallel(model.cuda())
optimizer = torch.optim.Adam(model.parameters())
for batch in data:
    x = batch.chunk(world)[rank]
    F.mse_loss(model(x), x, reduction="mean").backward()
    optimizer.step()
    optimizer.zero_grad()
