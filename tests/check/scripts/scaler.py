"""f16 with a gradient scaler, and gradients that are averaged by hand and then clipped."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3)).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.amp.GradScaler()
for x, y in zip(torch.randn(2, 8, 6).cuda(), torch.randn(2, 8, 3).cuda()):
    with torch.autocast("cuda"):
        loss = F.mse_loss(model(x[rank::world]), y[rank::world])
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    for p in model.parameters():
        dist.all_reduce(p.grad, dist.ReduceOp.AVG)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
