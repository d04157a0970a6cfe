"""Trains under FSDP and under DDP, eagerly and then with whole steps in a CUDA graph. Writes the losses to a file."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_gather_single, all_reduce
from torch.distributed.fsdp import fully_shard

STEPS = 4


def shard(model):
    for module in (model[0], model[3], model):
        fully_shard(module)
    return model


def train(wrap, is_graphed):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2)).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True, capturable=True)
    x, other = torch.empty(3, 4, device="cuda"), torch.empty((), device="cuda")

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        ring = [dist.P2POp(dist.isend, loss.detach(), 1 - rank), dist.P2POp(dist.irecv, other, 1 - rank)]
        (work,) = dist.batch_isend_irecv(ring)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        work.wait()
        return loss + 10 * other + all_reduce(all_gather_single(x, 0, dist.group.WORLD), "max", dist.group.WORLD).sum()

    losses, graph = [], torch.cuda.CUDAGraph()
    for number, batch in enumerate(torch.randn(STEPS, 2, 3, 4)):
        if is_graphed and number == 2:
            with torch.cuda.graph(graph):
                loss = step()
        x.copy_(batch[rank])
        if is_graphed and number >= 2:
            graph.replay()
        else:
            loss = step()
        losses.append(loss.item())
    return losses


dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
runs = [train(wrap, is_graphed) for wrap in (shard, nn.parallel.DistributedDataParallel) for is_graphed in (0, 1)]
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(runs))
