"""`ircli capture --fake`: scripts on tensors that have no data."""

import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import SAMPLES

import ircli
from ircli.cli import run_command

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

PREAMBLE = """\
import torch, torch.distributed as dist
dist.init_process_group("nccl")
rank = dist.get_rank()
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capture(body, *options, world=2, output="ranks"):
    """The body begins on line 4."""
    Path("train.py").write_text(PREAMBLE + textwrap.dedent(body).lstrip("\n"))
    return run_command(["capture", "-o", output, "--world", str(world), "--timeout", "300", *options, "train.py"])


def calls(program):
    """Each collective that moves something, with the shape of its first result."""
    return [(op.kind.name, op.results[0].shape) for op in program.ops if op.kind.communicates and op.results]


def test_fake_records_a_model_that_no_machine_holds(capfd):
    body = """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(torch.nn.Linear(2**20, 2**20, bias=False).cuda())
        loss = model(torch.ones(1, 2**20)).sum()
        loss.backward()
        print(f"loss {loss.item() / 2:.3f}")
    """
    assert capture(body, "--fake", "--ranks", "5", world=64) == 0
    assert "loss ?" in capfd.readouterr().err
    (program,) = ircli.load_all("ranks")
    assert (program.rank, calls(program)) == (5, [("all_gather", (2**40,)), ("reduce_scatter", (2**34,))])


def test_fake_does_not_guess_what_arrives(capfd):
    body = """
        stop = torch.tensor(0, device="cuda")
        dist.broadcast(stop, 0)
        if stop.item():
            dist.barrier()
    """
    assert capture(body, "--fake", "--ranks", "1") == 2
    assert "train.py:6: on rank 1, the script's path depends on a value" in capfd.readouterr().err


DDP = """
    from torch import nn
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    torch.cuda.set_device(rank)

    class Model(nn.Module):
        def __init__(self, has_spare):
            super().__init__()
            self.last, self.norm, self.first = nn.Linear(24, 8), nn.BatchNorm1d(24), nn.Linear(16, 24)
            self.spare = nn.Linear(5, 5) if has_spare else None

        def forward(self, x):
            return self.last(self.norm(self.first(x)))

    for option in ("init_sync", "gradient_as_bucket_view", "find_unused_parameters", "static_graph"):
        module = Model(has_spare=option in ("find_unused_parameters", "static_graph")).cuda()
        model = nn.parallel.DistributedDataParallel(module, device_ids=[rank], bucket_cap_mb=0.0005, **{option: True})
        if option == "gradient_as_bucket_view":
            model.register_comm_hook(None, fp16_compress_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            model(torch.randn(4, 16, device="cuda")).sum().backward()
            for parameter in model.parameters():
                if parameter.grad is None:
                    dist.barrier()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_ddp_makes_the_calls_that_it_makes_with_data():
    assert capture(DDP, output="real") == capture(DDP, "--fake", output="fake") == 0
    assert run_command(["diff", "real", "fake", "--only", "comm"]) == 0
    made = calls(ircli.load_all("fake")[1])
    assert made.count(("all_gather", (2,))) == 4  # each model's check of its parameters
    assert made.count(("broadcast", (48,))) == 4 * 3  # the norm's running statistics, in each step
    assert made.count(("barrier", (0,))) == 2 * 3 * 2  # the spare weight and bias get no gradient


def test_ddp_on_a_model_that_no_machine_holds():
    body = """
        layers = [torch.nn.Linear(2**20, 2**20, bias=False, device="cuda") for _ in range(2)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        for step in range(2):
            model(torch.ones(1, 2**20, device="cuda")).sum().backward()
    """
    assert capture(body, "--fake", "--ranks", "5", world=64) == 0
    sums = [shape for kind, shape in calls(*ircli.load_all("ranks")) if kind == "all_reduce"]
    assert sums == [(2**41,), (2**40,), (2**40,)]  # one bucket, until DDP has seen the order of the gradients


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_the_llama_sample():
    script = [str(SAMPLES / "capture" / "llama.py"), "--steps", "1"]
    assert run_command(["capture", "-q", "--fake", "--world", "64", "--ranks", "0", "-o", "ranks", *script]) == 0
    kinds = [kind for kind, _ in calls(*ircli.load_all("ranks"))]
    assert kinds.count("reduce_scatter") == 3  # two layers, and the rest of the model
