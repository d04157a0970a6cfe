"""Uses each feature that capture covers, on four ranks, and saves the numbers that come of it: features.py FOLDER"""

import json
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def own(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape) / 8 + RANK


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(own(4, 8) - RANK % 2).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


def plain():
    total, largest, spread, rooted = own(2, 3), own(2).long(), own(3), own(3)
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.broadcast(spread, 2)
    dist.reduce(rooted, 1, dist.ReduceOp.PRODUCT)
    listed, joined, shard, mean = [own(2) for _ in range(4)], own(8, 3), own(2), own(2, 3)
    dist.all_gather(listed, own(2))
    dist.all_gather_single(joined, own(2, 3))
    dist.reduce_scatter(shard, list(own(4, 2)))
    dist.reduce_scatter_single(mean, own(8, 3), dist.ReduceOp.AVG)
    gathered, dealt = [own(2) for _ in range(4 * (RANK == 3))], own(2)
    dist.gather(own(2), gathered or None, 3)
    dist.scatter(dealt, list(own(4, 2)) if RANK == 1 else None, 1)
    even, uneven = own(4, 2), own(4 * RANK, 2)
    dist.all_to_all_single(even, own(4, 2))
    dist.all_to_all_single(uneven, own(6, 2), [RANK] * 4, [0, 1, 2, 3])
    dist.barrier()
    return [total, largest, spread, rooted * (RANK == 1), *listed, joined, shard, mean, *gathered, dealt, even, uneven]


def objects():
    names = [None] * 4
    dist.all_gather_object(names, "x" * RANK)
    return [torch.tensor([len(name) for name in names])]


def subgroups():
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][RANK % 2]
    total, spread, sent = own(3), own(2), own(5)
    dist.all_reduce(total, group=group)
    dist.broadcast(spread, 2 + RANK % 2, group)
    (dist.send if RANK < 2 else dist.recv)(sent, (RANK + 2) % 4, group)
    return [total, spread, sent]


def asynchronous():
    total, arrived = own(3), own(2)
    works = [dist.all_reduce(total, async_op=True), dist.isend(own(2), (RANK + 1) % 4)]
    works.append(dist.irecv(arrived, (RANK - 1) % 4))
    for work in reversed(works):
        work.wait()
    return [total, arrived, functional.all_reduce(own(2), "sum", dist.group.WORLD) + 1]


def batched():
    floats, counts, peer = own(2, 2), own(3).long(), RANK ^ 1
    batch = [dist.P2POp(dist.isend, x.clone(), peer) for x in (floats, counts)]
    batch += [dist.P2POp(dist.irecv, x, peer) for x in (floats, counts)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return [floats, counts]


def autograd():
    class Copied(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            dist.all_reduce(gradient)
            return gradient

    x = own(3).requires_grad_()
    Copied.apply(x).square().sum().backward()
    return [x.grad]


def ddp():
    return trained(torch.nn.parallel.DistributedDataParallel(layers()))


def dtensor():
    mesh = init_device_mesh("cpu", (4,))
    x, w = distribute_tensor(own(8, 8), mesh, [Shard(1)]), distribute_tensor(own(8, 4), mesh, [Shard(0)])
    assert (x @ w).placements == (Partial(),)
    return [(x @ w).redistribute(mesh, [placement]).to_local() + 0 for placement in (Replicate(), Shard(0))]


def fsdp():
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), layers()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return [parameter.to_local() for parameter in trained(fully_shard(model, mesh=mesh["dp"]))]


def pipelining():
    model = layers()
    schedule = Schedule1F1B(PipelineStage(model, RANK, 4, torch.device("cpu")), 4, torch.nn.functional.mse_loss)
    schedule.step(*[own(8, 8)] * (RANK == 0), target=own(8, 8) if RANK == 3 else None)
    return [parameter.grad for parameter in model.parameters()]


RANK, FOLDER = int(os.environ["RANK"]), sys.argv[1]
dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store", rank=RANK, world_size=4)
numbers = {}
for feature in (plain, objects, subgroups, asynchronous, batched, autograd, ddp, dtensor, fsdp, pipelining):
    numbers[feature.__name__] = [number for tensor in feature() for number in tensor.flatten().tolist()]
with open(f"{FOLDER}/numbers{RANK}.json", "w") as file:
    json.dump(numbers, file)
dist.barrier()
dist.destroy_process_group()
