"""DTensor's tensor parallelism, with dropout of a replicated activation."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Dropout(0.5), nn.Linear(8, 2))
mesh = dist.device_mesh.init_device_mesh("cpu", (world,), mesh_dim_names=("tp",))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
data = torch.randn(2, 6, 8)
torch.manual_seed(1)
for x in data:
    F.mse_loss(model(x), x[:, :2]).backward()
    optimizer.step()
    optimizer.zero_grad()
