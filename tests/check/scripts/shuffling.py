"""A shuffling sampler over two epochs of numpy's data, with an evaluation after each."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = [(x, np.sin(x[:2])) for x in np.random.default_rng(0).normal(size=(16, 5)).astype("float32")]
sampler = DistributedSampler(rows, shuffle=True, seed=3)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 2)))
optimizer = torch.optim.RMSprop(model.parameters())
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(rows, 8 // world, sampler=sampler):
        F.smooth_l1_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        with torch.no_grad():
            print(model.module(torch.ones(1, 5)))
