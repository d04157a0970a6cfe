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


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capture(body, *options):
    """The body begins on line 4."""
    Path("train.py").write_text(PREAMBLE + textwrap.dedent(body).lstrip("\n"))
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
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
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
    file, line = found["location"].split(":")
    assert Path(file).read_text().splitlines()[int(line) - 1].endswith("train.py:6")


@needs_torch
@pytest.mark.parametrize(
    "call",
    [
        "dist.isend(x[0], 0) if rank else dist.irecv(torch.ones(3), 1)",
        "dist.all_gather_into_tensor(torch.ones(6), x[0], async_op=True)",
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
    file, line = found["location"].split(":")
    text = Path(file).read_text()
    assert text.splitlines()[int(line) - 1].endswith("train.py:6") and text.count("assign_out_") == 1


@needs_torch
def test_a_script_that_raises_writes_nothing(capfd):
    assert capture("def step():\n    1 / (rank - 1)\nstep()\ndist.barrier()") == 2
    error = capfd.readouterr().err
    assert "train.py:5: rank 1 raised" in error and "line 6, in <module>" in error and "ZeroDivisionError" in error
    assert "runpy" not in error and not Path("ranks").exists()


@needs_torch
def test_a_collective_from_another_thread_is_refused(capfd):
    assert capture("import threading\nthreading.Thread(target=lambda: dist.all_reduce(x)).start()") == 2
    assert "outside the script's main thread" in capfd.readouterr().err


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


@needs_torch
def test_fake_records_a_model_that_no_machine_holds(capfd):
    body = """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(torch.nn.Linear(2**20, 2**20, bias=False).cuda())
        loss = model(torch.ones(1, 2**20)).sum()
        loss.backward()
        print(f"loss {loss.item() / 2:.3f}")
    """
    assert capture(body, "--fake", "--world", "64", "--ranks", "5") == 0
    assert "loss ?" in capfd.readouterr().err
    (program,) = ircli.load_all("ranks")
    talk = [(op.kind.name, op.results[0].shape) for op in program.ops if op.kind.communicates]
    assert (program.rank, talk) == (5, [("all_gather", (2**40,)), ("reduce_scatter", (2**34,))])


@needs_torch
def test_fake_does_not_guess_what_arrives(capfd):
    body = """
        stop = torch.tensor(0)
        dist.broadcast(stop, 0)
        if stop.item():
            dist.barrier()
    """
    assert capture(body, "--fake", "--ranks", "1") == 2
    assert "train.py:6: on rank 1, the script's path depends on a value" in capfd.readouterr().err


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
