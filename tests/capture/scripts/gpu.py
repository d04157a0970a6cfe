"""What a script may ask of its GPU. Each line is what a real one answers."""

import copy
import io
import os
import threading

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

rank = int(os.environ["LOCAL_RANK"])
own = torch.device("cuda", rank)
assert torch.cuda.is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == 2
assert torch.accelerator.current_accelerator().type == "cuda" and torch.device(1) == torch.device("cuda:1")
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=own)
assert torch.accelerator.current_device_index() == rank and torch.cuda.get_device_properties(0).total_memory > 2**30

# Where tensors are.
host = torch.ones(4)
made = [torch.zeros(2, device=rank), torch.tensor([1], device="cuda"), torch.as_tensor([1], device=own), host.cuda()]
made += [host.to(rank), host.to(made[0]), host.type_as(made[0]), host.new_ones(1, device="cuda"), made[0] + host.sum()]
made += [torch.tril_indices(2, 2, device="cuda"), made[0].new_zeros(3)[1:], copy.deepcopy(made[0]), made[0].half()]
made += [torch.cuda.FloatTensor([1]), host.type("torch.cuda.HalfTensor"), torch.nn.Linear(1, 1).to(rank).weight]
made += [torch.nn.Linear(1, 1, device="meta").to_empty(device="cuda").weight, torch.randn_like(host, device="cuda")]
with torch.device("cuda"):
    made += [torch.arange(3), torch.as_tensor([1.0])]
torch.save(host, saved := io.BytesIO())
made.append(torch.load(io.BytesIO(saved.getvalue()), map_location=own))
assert [(x.device, x.is_cuda, x.get_device()) for x in made] == [(own, True, rank)] * len(made)
on_host = [host, host * 2, made[0].cpu(), torch.zeros_like(made[0], device="cpu"), torch.ones(1, pin_memory=True)]
assert all(x.is_cpu and x.device.type == "cpu" for x in on_host)
assert isinstance(made[0], torch.cuda.FloatTensor) and made[0].type() == "torch.cuda.FloatTensor"
assert made[0].cuda() is made[0] and host.cpu() is host and made[3].add_(1).sum() == 8 and host.sum() == 4

# Hooks and threads.
seen = []
weight = torch.ones(2, device="cuda", requires_grad=True)
weight.register_hook(lambda gradient: seen.extend([gradient.device, torch.zeros(1, device=rank).device]))
weight[:1].sum().backward()
thread = threading.Thread(target=lambda: seen.append((torch.ones(1, device=rank) + 1).device))
thread.start()
thread.join()
assert seen == [own] * 3 and weight.grad.is_cuda

# The GPU's random numbers are apart from the CPU's.
torch.manual_seed(3)
state, on_cpu = torch.cuda.get_rng_state(), torch.get_rng_state()
first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
assert len(state) == 16 and torch.equal(on_cpu, torch.get_rng_state()) and not torch.equal(first, second)
torch.cuda.set_rng_state(state)
generator = torch.Generator("cuda").manual_seed(3)
assert torch.equal(first, torch.rand(4, device="cuda"))
assert torch.equal(first, torch.rand(4, device="cuda", generator=generator))
assert isinstance(torch.default_generator, torch.Generator) and generator.device.type == "cuda"

# Autocast, streams, events and statistics.
with torch.autocast("cuda"):
    assert torch.is_autocast_enabled() and (weight[None] @ weight[:, None]).dtype == torch.float16
assert (weight[None] @ weight[:, None]).dtype == torch.float32
side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
with torch.cuda.stream(side), torch.cuda.nvtx.range("side"):
    weight.record_stream(side)
torch.cuda.current_stream().wait_stream(side)
end.record()
torch.cuda.reset_peak_memory_stats()
assert start.elapsed_time(end) >= 0 and torch.cuda.max_memory_allocated() >= 0

# Communication that only NCCL has.
x = torch.full((2,), rank + 1.0, device="cuda")
dist.all_reduce(x, dist._make_nccl_premul_sum(0.5), async_op=True)
torch.cuda.synchronize()
assert x.tolist() == [1.5, 1.5]
transfers = [dist.P2POp(dist.isend, x * rank, 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
(work,) = dist.batch_isend_irecv(transfers)
work.wait()
assert x.tolist() == [1.5 * (1 - rank)] * 2
assert dist.get_process_group_ranks(dist.split_group(split_ranks=[[0], [1]])) == [rank]
mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
rows = distribute_tensor(torch.arange(16.0).view(4, 4), mesh, [Shard(0)])
assert rows.is_cuda and rows.redistribute(placements=[Shard(1)]).to_local()[0].tolist() == [2 * rank, 2 * rank + 1]
dist.destroy_process_group()
