"""What `ircli check` says, keeps and refuses. The scripts update by hand, which spares the compiler's import."""

from pathlib import Path

import numpy as np
import pytest
from checking import check, needs_torch

from ircli.cli import run_command

pytestmark = needs_torch

SCRIPT = """\
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
size = int(sys.argv[1]) if sys.argv[1:] else 8 // world
for batch in torch.randn(2, 8, 3):
    x = batch[rank * size : (rank + 1) * size]
    model(x).square().mean().backward()
    with torch.no_grad():
        for p in model.parameters():
            dist.all_reduce(p.grad)
            p -= p.grad / world
            p.grad = None
"""
FLAT_SHARDS = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3))
flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
torch.nn.utils.vector_to_parameters(flat, model.parameters())
shard = flat.chunk(world)[rank].clone().requires_grad_()
optimizer = torch.optim.SGD([shard], lr=0.5, momentum=0.9)
for batch in torch.randn(2, 8, 3):
    x = batch[rank::world]
    (model(x) - x).square().mean().backward()
    shard.grad = torch.empty_like(shard)
    dist.reduce_scatter_single(shard.grad, torch.cat([p.grad.flatten() for p in model.parameters()]) / world)
    optimizer.step()
    model.zero_grad()
    dist.all_gather_single(flat, shard.detach())
torch.save({name: p.detach().clone() for name, p in model.named_parameters()}, f"trained{world}.pt")
"""
# Each parameter is a padded shard that starts constant, and the norm's first gradients are zero.
GATHERED = """\
import torch, torch.distributed as dist, torch.nn.functional as F
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
class Gather(torch.autograd.Function):
    def forward(ctx, shard):
        dist.all_gather_single(whole := shard.new_empty(len(shard) * world), shard)
        return whole
    def backward(ctx, gradient):
        dist.reduce_scatter_single(shard := gradient.new_empty(len(gradient) // world), gradient)
        return shard / world
starts = {"scale": torch.ones(5), "shift": torch.zeros(5), "head": torch.zeros(5)}
shards = torch.nn.ParameterDict({k: F.pad(v, (0, -5 % world)).chunk(world)[rank].clone() for k, v in starts.items()})
for batch in torch.randn(3, 8, 6):
    x = batch.chunk(world)[rank]
    scale, shift, head = (Gather.apply(shards[name])[:5] for name in starts)
    F.mse_loss((x[:, :5] * scale + shift) @ head, x[:, 5]).backward()
    for p in shards.values():
        p.data, p.grad = p.data - 0.1 * p.grad, None
"""


def test_the_kept_programs_give_what_the_script_has_trained(capfd):
    import torch

    code, verdict = check(FLAT_SHARDS, capfd, "-o", "kept")
    assert code == 0 and any("flat buffer" in note for note in verdict["notes"])
    for target in ("kept", "kept/program.ir"):
        assert run_command(["run", target, "--inputs", "kept/inputs.npz", "-o", "out.npz"]) == 0
        for name, trained in torch.load("trained2.pt").items():
            np.testing.assert_allclose(np.load("out.npz")[f"step2.{name}"], trained.numpy(), atol=1e-5)
    assert run_command(["report", "kept"]) == run_command(["diff", "kept", "kept"]) == 0
    assert run_command(["verify", "kept/program.ir", "kept"]) == 0


def test_weights_that_are_not_gathered_are_stale_in_the_second_step(capfd):
    code, verdict = check(FLAT_SHARDS.replace("single(flat,", "single(flat.clone() if rank else flat,"), capfd)
    (finding,) = verdict["findings"]
    assert (code, finding["step"], finding["ranks"], finding["location"]) == (1, 2, [1], "train.py:17")
    assert "stale" in finding["message"]


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("dist.all_reduce(flat)", 1),
        ("dist.all_reduce(flat); flat /= world", 0),
        ("if rank == 0: flat.mul_(0.5)", 0),
    ],
)
def test_what_is_done_to_the_weights_after_the_last_step_counts(ending, code, capfd):
    found, verdict = check(f"{FLAT_SHARDS}{ending}\n", capfd)
    assert found == code
    for finding in verdict["findings"]:
        assert "as the script leaves it, is exactly 2 times too large" in finding["message"]
        assert finding["location"] == "train.py:19"


def test_a_batch_that_grows_is_undecided_until_one_rank_is_given_all_of_it(capfd):
    code, verdict = check(SCRIPT, capfd, "--junit", "out.xml", arguments=["4"])
    assert code == 3 and '--reference "--batch-size 8"' in verdict["findings"][0]["hint"]
    assert 'classname="ircli.check.train.py 4 world=2"' in Path("out.xml").read_text()
    assert check(SCRIPT, capfd, "--reference", "8", arguments=["4"])[0] == 0


def test_overlapping_rows_are_named_with_their_line(capfd):
    code, verdict = check(SCRIPT.replace("rank * size : (rank + 1) * size", "rank : rank + size"), capfd)
    (finding,) = verdict["findings"]
    assert (code, finding["code"], finding["location"]) == (1, "wrong-rows", "train.py:8")
    assert "they miss 3 of the 8" in finding["message"]


def test_ranks_that_all_take_every_row_fail(capfd):
    code, verdict = check(SCRIPT.replace("batch[rank * size : (rank + 1) * size]", "batch"), capfd)
    assert code == 1 and "all ranks take the same 8 rows" in verdict["findings"][0]["message"]


def test_shards_that_start_constant_are_placed_by_later_steps(capfd):
    code, verdict = check(GATHERED, capfd)
    assert code == 0 and any("3 steps" in note for note in verdict["notes"])


def test_a_slip_is_found_though_it_leaves_the_places_of_constants_a_guess(capfd):
    code, verdict = check(GATHERED.replace("shard / world", "shard"), capfd)
    (finding,) = verdict["findings"]
    assert (code, finding["step"], finding["tensor"]) == (1, 1, "head")


def test_ranks_whose_loss_is_nan_fail(capfd):
    code, verdict = check(SCRIPT.replace(".mean()", ".mean().mul(x.new_ones(()) * (1 - rank) / (1 - rank))"), capfd)
    assert code == 1 and "is NaN or infinite on ranks 0-1" in verdict["findings"][0]["message"]


def test_replicas_that_start_apart_and_change_alike_fail(capfd):
    code, verdict = check(SCRIPT.replace("manual_seed(0)", "manual_seed(rank)"), capfd)
    assert (code, verdict["findings"][0]["code"], verdict["findings"][0]["tensor"]) == (1, "replicas-differ", "weight")


def test_a_hang_is_found(capfd):
    code, verdict = check(SCRIPT + "if rank: dist.barrier()\n", capfd)
    assert (code, verdict["checks"]["comm"], verdict["findings"][0]["location"]) == (1, "failed", "train.py:15")


def test_a_script_that_does_not_train_has_not_passed(capfd):
    code, verdict = check(SCRIPT.partition("for batch")[0] + "dist.barrier()", capfd)
    assert code == 3 and "no training step" in verdict["findings"][0]["message"]


def test_a_script_that_needs_several_ranks_is_undecided(capfd):
    code, verdict = check(SCRIPT.replace("torch.manual", "assert world == 2; torch.manual"), capfd)
    assert (code, verdict["checks"]["comm"], verdict["findings"][0]["location"]) == (3, "passed", "train.py:4")


def test_a_large_model_is_refused_before_it_is_initialised(capfd):
    code, message = check(SCRIPT.replace("Linear(3, 2)", "Linear(2**20, 2**20, device='meta')"), capfd)
    assert code == 2 and "train.py:5" in message and "shrink" in message
