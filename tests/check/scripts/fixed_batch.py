"""Each rank has a batch of 4, so that the global one grows with the world. The script starts its own workers."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(rank, world):
    dist.init_process_group("gloo", rank=rank, world_size=world)
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(16, 5), torch.randint(3, (16,)))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3)))
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in DataLoader(rows, 4, sampler=DistributedSampler(rows)):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (torch.cuda.device_count(),), torch.cuda.device_count())
