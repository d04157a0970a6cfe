"""The backend: its device, and how its ranks find each other, with or without torchrun."""

from __future__ import annotations

import os
import sys
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ircli.runtime.arrays import Array
from ircli.runtime.backends import Backend, Job
from ircli.runtime.torch_backend import tensors
from ircli.runtime.torch_backend.groups import needs_gloo
from ircli.runtime.torch_backend.loopback import run_forked
from ircli.runtime.torch_backend.progress import Progress
from ircli.runtime.torch_backend.rank import Rank
from ircli.support.errors import CheckFailed, InputError, IrcliError

_LAUNCHER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SLACK = 30  # seconds by which torch's own timeouts follow ours, which can name the op


class Torch(Backend):
    name = "torch"
    simulated = False

    def __init__(self) -> None:
        self.device = torch.device("cuda" if torch.cuda.device_count() else "cpu")  # counting does not start CUDA

    def upload(self, array: Array) -> Tensor:
        return tensors.from_array(array, self.device)

    def download(self, tensor: Tensor) -> Array:
        return tensors.to_array(tensor)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensors.cast(tensor, dtype).to(self.device)

    def run_ranks(self, job: Job) -> list[list[Array]] | None:
        world, progress = len(job.programs), Progress(job.programs)
        if all(name in os.environ for name in _LAUNCHER):
            return self._join_launched(job, progress)
        gpus = 0 if torch.cuda.is_initialized() else torch.cuda.device_count()  # CUDA does not survive a fork

        def work(rank: int, rendezvous: Path) -> list[Array]:
            torch.set_num_threads(1)  # nor does a pool of threads
            store = dist.FileStore(str(rendezvous), world)
            return self._run(job, progress, rank if gpus >= world else None, store=store, rank=rank, world_size=world)

        return run_forked(work, world, progress, job.timeout)

    def _run(self, job: Job, progress: Progress, gpu: int | None, **rendezvous: Any) -> list[Array]:
        """The ranks meet over gloo. They go on with NCCL if each has a `gpu` to itself, and no op needs gloo."""
        timeout = timedelta(seconds=job.timeout + _SLACK)
        dist.init_process_group("gloo", timeout=timeout, **rendezvous)
        library = choose_library(None if needs_gloo(job.programs) else gpu)
        self.device = torch.device("cuda", gpu) if library == "nccl" else torch.device("cpu")
        if library == "nccl":
            torch.cuda.set_device(self.device)
        yielded = Rank(job, self, library, self.device, timeout).run(partial(progress.reach, dist.get_rank()))
        progress.finish(dist.get_rank())
        return yielded

    def _join_launched(self, job: Job, progress: Progress) -> list[list[Array]] | None:
        """Runs the one rank that a launcher gave this process. Rank 0 collects what all yield."""
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if world != len(job.programs):
            hint = "make --nnodes times --nproc-per-node the number of ranks"
            raise InputError(f"{world} processes were launched for {len(job.programs)} rank programs", hint=hint)
        watchdog = threading.Timer(job.timeout, _give_up, [progress, rank, job.timeout])
        watchdog.daemon = True
        watchdog.start()
        try:
            yielded = self._run(job, progress, find_launched_gpu(rank))
            gathered: list[Any] | None = None if rank else [None] * world
            dist.gather_object(yielded, gathered)
            dist.barrier()
            dist.destroy_process_group()
            return gathered
        except IrcliError:
            raise
        except Exception as error:
            raise progress.describe_death(rank, f"{type(error).__name__}: {error}") from None
        finally:
            watchdog.cancel()


def find_launched_gpu(rank: int) -> int | None:
    """A launcher shows a process all of its node's GPUs, or only some, such as the one that is its own."""
    count = torch.cuda.device_count()
    return int(os.environ.get("LOCAL_RANK", rank)) % count if count else None


def choose_library(gpu: int | None) -> str:
    """The same on all ranks. A GPU's number is only its process's name for it, so they compare identities."""
    own = None if gpu is None or not dist.is_nccl_available() else str(torch.cuda.get_device_properties(gpu).uuid)
    identities: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(identities, own)
    return "nccl" if None not in identities and len(set(identities)) == len(identities) else "gloo"


def _give_up(progress: Progress, rank: int, timeout: float) -> None:
    """The rank may be deep inside the library, where no exception reaches it."""
    print(f"error: {progress.describe_timeout([rank], timeout)}", file=sys.stderr, flush=True)
    os._exit(CheckFailed.exit_code)
