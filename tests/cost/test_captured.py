"""`report` on captured scripts. The figures are worked out by hand."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

import ircli

SCRIPT = """\
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
dist.init_process_group("nccl")

class Layer(nn.Linear):
    def forward(self, x):
        q = super().forward(x).view(2, 16, 8, 128).transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True, dropout_p=0.1)
        return y.transpose(1, 2).reshape(2, 16, 1024)

on_host = torch.zeros(2**30)
layers = [nn.Embedding(1024, 1024), *(Layer(1024, 1024, bias=False) for _ in range(7))]
model = fully_shard(nn.Sequential(*(fully_shard(layer.bfloat16()) for layer in layers)))
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
model.buffers = []  # as Megatron's DDP has
for step in range(4):
    model(torch.zeros(2, 16, dtype=torch.long, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.all_reduce(torch.ones(1024, device="cuda"))
"""
WEIGHT = 1024 * 1024 * 2  # the bytes of each of the eight
SHARD = WEIGHT // 4


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    if not find_spec("torch"):
        pytest.skip("needs torch")
    folder = tmp_path_factory.mktemp("trainer")
    (folder / "train.py").write_text(SCRIPT)
    options = ["-q", "--fake", "--world", "4", "--ranks", "0", "-o", folder / "ranks", folder / "train.py"]
    subprocess.run([sys.executable, "-m", "ircli", "capture", *options], check=True)
    return ircli.report_cost(ircli.load_all(folder / "ranks"))


def test_traffic_and_flops_are_of_the_recording_and_the_time_of_one_step(trainer):
    report = trainer.to_json()
    assert report["step"] == 3
    each_step = 8 * 3 * 3 * SHARD  # two gathers and a reduce-scatter, from three ranks
    assert report["recv_bytes"] == 4 * each_step + 2 * 3 * 4096 // 4
    products, scores = 2 * 32 * 1024 * 1024, 2 * 32 * 1024 * 16
    assert report["matmul_flops"] == 4 * 7 * (3 * products + (2 + 5) * scores)
    assert report["tokens_per_s"] * report["step_time_s"] == pytest.approx(4 * 32)
    assert report["lower_bounds"]["step_time_s"] == ["the figures cover 1 of 4 ranks, without ranks 1-3"]


def test_attention_is_causal(trainer):
    found = [(op.kind.name, op.attrs["causal"]) for op in trainer.fullest.step.ops if "attention" in op.kind.name]
    assert found == [("attention", True)] * 7 + [("attention_grad", True)] * 7


def test_memory_has_roles_and_fsdp_frees_what_it_gathers(trainer):
    memory = trainer.memory
    assert memory["optimizer"] == 8 * 2 * SHARD
    assert 8 * SHARD + WEIGHT <= memory["params"] <= 8 * SHARD + 3 * WEIGHT  # a layer, its buffer, and the next one
    assert 5 * SHARD + WEIGHT <= memory["gradients"] <= 8 * SHARD + 3 * WEIGHT
    assert 0 < memory["activations"] < WEIGHT / 2
    assert "optimizer" in trainer.to_html()


def test_fsdp_communicates_beside_the_rank(trainer):
    assert trainer.estimate.spending.collectives == 0


def report_on(tmp_path, *lines):
    ops = "".join(f"  {line}\n" for line in lines)
    (tmp_path / "rank0.ir").write_text(f"ircli 1\nprogram p rank(0) world(2) {{\n{ops}}}\n")
    (cluster := tmp_path / "cluster.yaml").write_text("base: h100\ndevice: {launch: 0}")
    return ircli.report_cost(ircli.load_all(tmp_path / "rank0.ir"), cluster=cluster)


def test_a_side_stream_overlaps_what_it_has_not_waited_for(tmp_path):
    def estimate(*mark):
        start = ["x = opaque(target=data) : bf16[8192, 8192]", "y = matmul(x, x)", "z = matmul(y, y)"]
        return report_on(tmp_path, *start, *mark, "w = all_gather(x, group=[0, 1], axis=0)", "v = exp(w)").estimate

    serial = estimate("on_stream(ops=1, ahead=0)")
    assert serial.step_time == pytest.approx(estimate().step_time, rel=0.03)
    hidden = serial.step_time - estimate("on_stream(ops=1, ahead=2)").step_time
    assert hidden == pytest.approx(estimate().spending.collectives, rel=0.2)


def test_the_peak_may_be_in_the_set_up(tmp_path):
    report = report_on(
        tmp_path,
        "allocate(storage=0, shape=[100], dtype=f32, role=params)",
        "free(storages=[0])",
        "allocate(storage=1, shape=[10], dtype=f32, role=activations)  | from t.py:1 step 1",
        "x = arange(size=10, dtype=f32)  | from t.py:1 step 1",
    )
    assert (report.peak_memory_bytes, report.memory["params"]) == (400, 400)


@pytest.mark.parametrize(
    ("target", "hides"),
    [("aten::normal_", False), ("aten::cummax", False), ("aten::_scaled_mm", True), ("mine::kernel", True)],
)
def test_only_a_possible_product_makes_flops_a_lower_bound(tmp_path, target, hides):
    report = report_on(tmp_path, f'x = opaque(target="{target}") : f32[4]')
    assert any(target in doubt for doubt in report.doubts_about("matmul_flops")) == hides
    assert any("no allocations" in doubt for doubt in report.doubts_about("peak_memory_bytes"))
