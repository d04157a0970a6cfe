"""`ircli capture` on scripts that hang, fail or have no data."""

import json
import os
import textwrap
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import SAMPLES

import ircli
from ircli.cli import run_command

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
needs_paddle = pytest.mark.skipif(not getattr(find_spec("paddle"), "origin", None), reason="needs Paddle")

PREAMBLE = """\
import torch, torch.distributed as dist
dist.init_process_group("nccl")
rank, x = dist.get_rank(), torch.ones(2, 3, device="cuda")
"""
ON_GLOO = PREAMBLE.replace("nccl", "gloo").replace(', device="cuda"', "")
SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capture(body, *options, preamble=PREAMBLE):
    """The body begins on line 4."""
    Path("train.py").write_text(preamble + textwrap.dedent(body).lstrip("\n"))
    usual = [word for pair in (("--world", "2"), ("--timeout", "100")) if pair[0] not in options for word in pair]
    return run_command(["capture", "-o", "ranks", *usual, *options, "train.py"])


def finding(capfd, *arguments):
    capfd.readouterr()
    assert run_command(["verify", *arguments, "--json"]) == 1
    return json.loads(capfd.readouterr().out)["findings"][-1]


@needs_torch
def test_ranks_that_enter_different_collectives(capfd):
    script = str(SAMPLES / "capture" / "train.py")
    assert run_command(["capture", "--world", "2", "-o", "ranks", script, "--samples", "3"]) == 1
    found = finding(capfd, "ranks")
    assert found["code"] == "kind-mismatch"
    assert "train.py:19" in found["message"] and "train.py:22" in found["message"]


@needs_torch
def test_ranks_that_wait_for_each_other(capfd):
    body = """
        groups = [dist.new_group(backend="gloo"), dist.new_group(backend="gloo")]
        try:
            dist.all_reduce(x, group=groups[rank])
        except BaseException:
            pass
        dist.all_reduce(x, group=groups[1 - rank])
    """
    assert capture(body) == 1
    assert "rank 1 waits in all_reduce over [0, 1] (train.py:6)" in capfd.readouterr().err
    assert finding(capfd, "ranks")["code"] == "deadlock"


@needs_torch
def test_a_hang_that_buffering_hides(capfd):
    assert capture("dist.send(x, 1 - rank)\ndist.recv(x, 1 - rank)") == 1
    assert "[deadlock]" in capfd.readouterr().err
    found = finding(capfd, "ranks")
    assert found["code"] == "deadlock" and "train.py:4" in found["message"]


@needs_torch
def test_a_read_before_the_wait(capfd):
    body = """
        work = dist.all_reduce(x[0], async_op=True)
        fine = x[1] * 2, x.t(), torch.zeros_like(x), torch.nn.Parameter(x).data
        early = x.sum()
        work.wait()
    """
    assert capture(body) == 1
    found = finding(capfd, "ranks")
    assert found["code"] == "read-before-wait"
    assert found["location"] == "train.py:6"


@needs_torch
@pytest.mark.parametrize(
    "call",
    [
        "dist.isend(x[0], 0) if rank else dist.irecv(x[0].clone(), 1)",
        "dist.all_gather_into_tensor(x.new_ones(6), x[0], async_op=True)",
    ],
)
def test_a_write_before_the_wait(capfd, call):
    body = f"""
        work = {call}
        x[1].zero_()
        x.zero_()
        work.wait()
        x.zero_()
    """
    assert capture(body) == 1
    found = finding(capfd, "ranks")
    assert found["code"] == "write-before-wait"
    assert found["location"] == "train.py:6"


@needs_torch
def test_a_script_that_raises_writes_nothing(capfd):
    assert capture("def step():\n    1 / (rank - 1)\nstep()\ndist.barrier()") == 2
    error = capfd.readouterr().err
    assert "train.py:5: rank 1 raised" in error and "line 6, in <module>" in error and "ZeroDivisionError" in error
    assert "runpy" not in error and not Path("ranks").exists()


@needs_torch
def test_a_script_has_a_gpu(capfd):
    assert run_command(["capture", "--world", "2", "-o", "ranks", str(SCRIPTS / "gpu.py")]) == 0, capfd.readouterr().err
    assert "all_to_all" in [op.kind.name for op in ircli.load("ranks/rank0.ir").ops]  # on the CPU, DTensor gathers


@needs_torch
def test_gloos_handles_and_buffers(capfd):
    body = """
        work = dist.isend(x, 1) if rank == 0 else dist.irecv(torch.zeros(9), 0)
        work.wait()
        work.wait()
        for step in range(3):
            dist.all_reduce(torch.ones(4, 4)[:, :2])
        works = [dist.all_reduce(x, async_op=True), dist.all_gather([x, x + 1], x + 2, async_op=True)]
        while not all([work.is_completed() for work in works]):
            pass
        dist.reduce(y := torch.ones(1), 0)
        assert y.item() != 1
        dist.isend(y, 1) if rank == 0 else dist.recv(y, 0)
    """
    assert capture(body, preamble=ON_GLOO) == 1
    capfd.readouterr()
    run_command(["verify", "ranks", "--json"])
    found = {each["location"]: each["hint"][:7] for each in json.loads(capfd.readouterr().out)["findings"]}
    assert found == {
        "train.py:6": "rule G3",
        "train.py:8": "rule G6",
        "train.py:9": "rule B1",
        "train.py:14": "rule G4",
    }


@needs_torch
def test_a_finding_is_told_in_the_scripts_terms(capfd):
    body = """
        from torch.distributed.fsdp import fully_shard
        mesh = dist.device_mesh.init_device_mesh("cuda", (2, 1), mesh_dim_names=("dp", "tp"))
        model = torch.nn.ModuleDict({"layers": torch.nn.Sequential(*[torch.nn.Linear(3, 3) for _ in range(2)])})
        model.forward = lambda x: model.layers(x)
        for layer in model.layers:
            fully_shard(layer, mesh=mesh["dp"])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            loss = model(x).sum()
            if step + rank < 3:
                loss.backward()
            optimizer.step()
    """
    assert capture(body) == 1
    found = finding(capfd, "ranks")
    assert found["location"] == "train.py:14"
    assert "in the backward phase of step 3, in layers.1, on the group dp, through " in found["message"]
    assert "(torch/distributed/fsdp/" in found["message"] and "site-packages" not in Path("ranks/rank0.ir").read_text()


@needs_torch
def test_steps_cut_all_stages_at_one_place(capfd):
    body = """
        layer = torch.nn.Linear(3, 3).cuda()
        optimizers = [torch.optim.SGD([each], lr=0.1) for each in layer.parameters()]
        while True:
            if rank:
                dist.recv(x, 0)
            y = layer(x)
            if not rank:
                dist.send(y.detach(), 1)
            y.sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            dist.all_reduce(y.detach())
    """
    assert capture(body, "--steps", "2") == 0
    talk = [(op.kind.name, op.origin.step) for op in ircli.load("ranks/rank0.ir").ops if op.kind.communicates]
    assert [each for each in talk if each[0] != "connect"] == [
        ("send", 1),
        ("all_reduce", 1),
        ("send", 2),
        ("all_reduce", 2),
    ]


@needs_torch
@pytest.mark.parametrize(
    ("group", "ranks", "code", "told"),
    [("side", (0, 1), 0, "passed"), ("side", (0,), 1, "[missing-participant]"), ("None", (0, 1), 1, "rule B2")],
)
def test_threads(capfd, group, ranks, code, told):
    body = f"""
        import concurrent.futures, time
        side = dist.new_group()
        dist.barrier()
        if rank in {ranks}:
            saving = concurrent.futures.ThreadPoolExecutor().submit(dist.all_reduce, x + 1, group={group})
        time.sleep(0.3)
        dist.broadcast(x, 0)
        if rank in {ranks}:
            saving.result()
    """
    assert capture(body, preamble=ON_GLOO) == code
    assert told in capfd.readouterr().err


WORKERS = """
    import os, socket, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
    sys.addaudithook(lambda event, _: event in ("socket.bind", "socket.connect") and os._exit(9))

    def work(rank, results):
        store = dist.TCPStore("localhost", 29511, 2, rank == 0)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        dist.all_reduce(x := torch.tensor(rank + 1))
        results.put(x.item() // (rank - %d))
        dist.destroy_process_group()

    if __name__ == "__main__":
        print("the launcher runs")
        results = mp.get_context("spawn").Queue()
        mp.spawn(work, (results,), nprocs=2)
        workers = [mp.Process(target=work, args=(rank, results)) for rank in (1, 0)]
        [each.start() for each in workers], [each.join() for each in workers]
        print("results", sorted(results.get() for _ in range(4)))
"""


@needs_torch
def test_a_script_that_starts_its_own_workers(capfd):
    assert capture(WORKERS % -1, preamble="") == 0
    told = capfd.readouterr().err
    assert told.count("the launcher runs") == 1 and "results [1, 1, 3, 3]" in told
    assert [op.kind.name for op in ircli.load("ranks/rank1.ir").ops if op.kind.communicates] == [
        "connect",
        "all_reduce",
    ] * 2


@needs_torch
def test_a_worker_that_raises_is_shown_once(capfd):
    assert capture(WORKERS % 1, preamble="") == 2
    told = capfd.readouterr().err
    assert "train.py:8: rank 1 raised" in told and told.count("ZeroDivisionError") == 1


@needs_torch
def test_a_module_whose_ranks_train_alone_has_not_passed(capfd):
    Path("alone.py").write_text(PREAMBLE + "import sys\nassert sys.argv[1:] == ['--steps', '9']")
    assert run_command(["capture", "--world", "2", "-o", "ranks", "-m", "alone", "--steps", "9"]) == 3
    assert "no rank communicates" in capfd.readouterr().err


@needs_torch
def test_no_process_is_left_behind():
    body = """
        import subprocess
        with open(f"pid{rank}", "w") as file:
            file.write(str(subprocess.Popen(["sleep", "100"]).pid))
        dist.barrier()
        __import__("os").abort() if rank else dist.barrier()
    """
    assert capture(body) == 2
    pids = [int(Path(f"pid{rank}").read_text()) for rank in range(2)]
    for _ in range(100):
        if not any(map(is_alive, pids)):
            break
        time.sleep(0.05)
    assert not any(map(is_alive, pids))


def is_alive(pid):
    try:
        os.kill(pid, 0)
        return not Path("/proc").exists() or Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@needs_torch
def test_the_timeout_bounds_the_run(capfd):
    assert capture("while True: pass", "--timeout", "0.5") == 1
    assert "has not ended after 0.5 s" in capfd.readouterr().err and not Path("ranks").exists()


@needs_paddle
@pytest.mark.parametrize(("batch", "code"), [("8", 0), ("7", 1)])
def test_paddle_takes_a_mean_of_uneven_means(batch, code):
    script = str(SAMPLES / "capture" / "paddle_mean.py")
    assert run_command(["capture", "-q", "--world", "2", "-o", "ranks", script, batch]) == 0
    assert run_command(["verify", "ranks/program.pir", "ranks"]) == code


@needs_paddle
def test_paddle_jobs_are_refused_by_name(capfd):
    text = (SAMPLES / "capture" / "paddle_mean.py").read_text()
    strategy = 'strategy=dist.Strategy({"pipeline": {"enable": True}}), input_spec='
    Path("train.py").write_text(text.replace("input_spec=", strategy))
    assert run_command(["capture", "-q", "--world", "2", "-o", "ranks", "train.py", "8"]) == 2
    assert "`strategy.pipeline` splits" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--world", "0"], "a world has 1 to"),
        (["--ranks", "0"], "add --fake"),
        (["--fake", "--ranks", "2"], "some of 0 to 1"),
        (["--ranks", "a"], "list ranks and ranges"),
        (["--framework", "pytorch"], "did you mean 'torch'"),
    ],
)
def test_bad_usage(capfd, options, message):
    assert capture("", *options) == 2
    assert message in capfd.readouterr().err
