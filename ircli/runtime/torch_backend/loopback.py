"""Starts a process per rank on this machine, and ends them all whatever happens.

The processes are forked, so torch is imported once and programs and plug-ins need no pickling. They meet through a
file, and talk over the loopback interface only.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ircli.runtime.arrays import Array
from ircli.runtime.torch_backend.progress import Progress
from ircli.runtime.torch_backend.rank import LostContact
from ircli.support.errors import CheckFailed, InputError, InternalError, IrcliError, Location, RankFault
from ircli.support.limits import require_processes

Work = Callable[[int, Path], list[Array]]  # from a rank and the file where all meet, to what the rank yields

_GRACE = 2.0  # seconds in which the rank that others have lost may still say why


class _Failure(NamedTuple):
    """An error as it crosses from one process to another."""

    kind: type[IrcliError]
    message: str
    location: Location | None
    hint: str | None
    secondary: bool

    @staticmethod
    def of(error: IrcliError) -> _Failure:
        kind = next(base for base in (CheckFailed, InputError, InternalError, IrcliError) if isinstance(error, base))
        return _Failure(kind, error.message, error.location, error.hint, isinstance(error, LostContact))

    def error(self) -> IrcliError:
        return self.kind(self.message, self.location, self.hint)


def run_forked(work: Work, world: int, progress: Progress, timeout: float) -> list[list[Array]]:
    if "fork" not in multiprocessing.get_all_start_methods():
        raise InputError("this system cannot fork a process per rank", hint="start the command with torchrun")
    require_processes(world, "simulate them with --backend numpy, or spread them with torchrun")
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    pipes: dict[Connection, int] = {}
    with TemporaryDirectory(prefix="ircli_") as folder:
        try:
            # Ranks inherit the mask and never see Ctrl-C: it is this process that ends them.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                for rank in range(world):
                    ours, theirs = context.Pipe(duplex=False)
                    pipes[ours] = rank
                    process = context.Process(target=_serve, args=(work, rank, Path(folder), progress, theirs))
                    process.start()
                    processes.append(process)
                    theirs.close()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return _collect(pipes, processes, progress, timeout)
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()
            for pipe in pipes:
                pipe.close()


def _collect(
    pipes: dict[Connection, int], processes: list[BaseProcess], progress: Progress, timeout: float
) -> list[list[Array]]:
    yielded: dict[int, list[Array]] = {}
    silent, deadline = dict(pipes), time.monotonic() + timeout
    lost: _Failure | None = None
    while silent and (ready := wait(list(silent), max(deadline - time.monotonic(), 0))):
        pipe = next(pipe for pipe in silent if pipe in ready)
        rank = silent.pop(pipe)
        try:
            report = pipe.recv()
        except (EOFError, OSError):
            raise _death(rank, processes[rank], progress) from None
        if not isinstance(report, _Failure):
            yielded[rank] = report
        elif not report.secondary:
            raise report.error()
        elif lost is None:
            lost, deadline = report, time.monotonic() + _GRACE
    if lost or silent:
        raise lost.error() if lost else progress.describe_timeout(silent.values(), timeout)
    return [yielded[rank] for rank in sorted(yielded)]


def _death(rank: int, process: BaseProcess, progress: Progress) -> RankFault:
    process.join(_GRACE)
    code = process.exitcode or 0
    return progress.describe_death(
        rank, f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exit code {code}"
    )


def _serve(work: Work, rank: int, folder: Path, progress: Progress, pipe: Connection) -> None:
    """Reports once, and stays: a rank that left would cut off those that still talk to it."""
    orphaned = threading.Thread(target=_end_with_parent, args=[folder], daemon=True)
    orphaned.start()
    interface = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    try:
        pipe.send(work(rank, folder / "rendezvous"))
    except IrcliError as error:
        pipe.send(_Failure.of(error))
    except Exception as error:
        pipe.send(_Failure.of(progress.describe_death(rank, f"{type(error).__name__}: {error}")))
    orphaned.join()


def _end_with_parent(folder: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    shutil.rmtree(folder, ignore_errors=True)  # a parent that was killed has left it
    os._exit(1)
