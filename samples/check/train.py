"""A small language model under DDP, on sequences that are padded to one length. It has a slip."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)

model = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50)).cuda()
model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(2):
    tokens, lengths = torch.randint(50, (8, 12)), torch.randint(2, 12, (8, 1))
    labels = tokens.roll(-1, 1).masked_fill(torch.arange(12) >= lengths, -100)
    tokens, labels = (x.chunk(world)[rank].cuda() for x in (tokens, labels))

    total = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
    count = (labels != -100).sum().float()
    (total / count).backward()
    optimizer.step()
    optimizer.zero_grad()
