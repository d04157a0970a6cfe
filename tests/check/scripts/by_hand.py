"""No module and no optimizer: bare tensors, and SGD by hand."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
weight, bias = torch.randn(5, 3, requires_grad=True), torch.zeros(3, requires_grad=True)
for batch in torch.randn(2, 8, 5):
    x = batch.chunk(world)[rank]
    (x @ weight + bias).tanh().square().mean().backward()
    with torch.no_grad():
        for p in (weight, bias):
            dist.all_reduce(p.grad)
            p -= 0.1 / world * p.grad
            p.grad = None
