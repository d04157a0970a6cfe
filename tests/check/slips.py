"""For each script in `scripts/`, a slip: the text, what replaces it, and how the finding begins or what it says."""

SLIPS = {
    "autocast": ("loss.backward()", "(loss / world).backward()", "exactly 2 times too small"),
    "scaler": ("dist.all_reduce(p.grad, dist.ReduceOp.AVG)", "dist.all_reduce(p.grad.clone())", "never reduced"),
    "dropout": ('reduction="mean"', 'reduction="sum"', "exactly 2 times too small"),
    "tensor_parallel_dropout": ("torch.manual_seed(1)", "torch.manual_seed(rank)", "with different random numbers"),
    "fixed_batch": ("model(x)", "model.module(x)", "never reduced"),
    "shuffling": ("seed=3", "seed=3 + rank", "[wrong-rows]"),
    "frozen": ("head = nn.SyncBatchNorm.convert_sync_batchnorm(head)", "", "use SyncBatchNorm"),
    "checkpointing": ("torch.manual_seed(0)", "model.set_gradient_divide_factor(1.0)", "exactly 2 times too large"),
    "schedule": ("    schedule.step()", "    for _ in range(world): schedule.step()", "the optimizer's lr is"),
    "own_shards": ("dist.all_reduce(y.detach())", "dist.barrier()", "[replicas-differ]"),
    "own_data": ("loss.backward()", "(loss * world).backward()", "exactly 2 times too large"),
    "by_hand": ("0.1 / world", "0.1", "exactly 2 times too large"),
    "stages": ("scale_grads=True", "scale_grads=rank == 0", "exactly 2 times too large"),
    "fused": ("view(2, world, -1)[:, rank]", "view(world, -1)[rank]", "[wrong-value]"),
}
