"""A frozen backbone, and a head with SyncBatchNorm under a sharded optimizer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
backbone = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Flatten()).cuda().eval().requires_grad_(False)
head = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)).cuda()
head = nn.SyncBatchNorm.convert_sync_batchnorm(head)
head = nn.parallel.DistributedDataParallel(head)
optimizer = ZeroRedundancyOptimizer(head.parameters(), torch.optim.Adam, lr=1e-2)
for images, labels in zip(torch.randn(2, 8, 1, 4, 4).cuda(), torch.randint(4, (2, 8)).cuda()):
    features = backbone(images.chunk(world)[rank])
    F.cross_entropy(head(features), labels.chunk(world)[rank]).backward()
    optimizer.step()
    optimizer.zero_grad()
