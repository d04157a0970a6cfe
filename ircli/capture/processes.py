"""Runs a process per rank, serves them until each has sent its final message, and ends them all whatever happens.

Each is a fresh interpreter, as under a launcher, and leads a process group that also holds whatever it starts.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any

from ircli.capture.link import Address, Ask, Failure, Job, Post, Recording
from ircli.support.errors import CheckFailed, InputError, Location

_PATIENCE = 1.0  # seconds between looks at the processes: what a dead rank started may keep its connection open
_SHOWN = 8


def run_ranks(job: Job, ranks: Sequence[int], at_once: int, timeout: float, quiet: bool) -> dict[int, Recording]:
    """The recording of each rank. Ranks that exchange data must all run `at_once`."""
    with TemporaryDirectory(prefix="ircli_") as folder, ExitStack() as cleanup:
        return _Server(job._replace(folder=folder), quiet, cleanup).serve(deque(ranks), at_once, timeout)


class _Process:
    def __init__(self, job: Job, rank: int, quiet: bool) -> None:
        self.connection, theirs = Pipe()
        # Real ranks hash strings differently, and so may walk a set in different orders.
        environment = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": str(rank + 1), **os.environ}
        watched, self._lifeline = os.pipe()
        with theirs, open(watched):
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "ircli.capture.rank", str(theirs.fileno()), str(watched)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if quiet else 2,
                stderr=subprocess.DEVNULL if quiet else 2,
                env=environment,
                pass_fds=(theirs.fileno(), watched),
                start_new_session=True,
            )
        self.tell((job, rank))

    def tell(self, message: object) -> None:
        with suppress(OSError):  # its death is noticed where it is next listened to
            self.connection.send(message)

    def listen(self) -> Post | Ask | Recording | Failure | None:
        """Its next message, if there is one. Raises EOFError if it has died."""
        alive = self._child.poll() is None
        if alive and not self.connection.poll():
            return None
        with suppress(OSError):
            if self.connection.poll():
                message: Post | Ask | Recording | Failure = self.connection.recv()
                return message
        raise EOFError

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_PATIENCE)
        code = self._child.returncode or 0
        return f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exit code {code}"

    def end(self) -> None:
        if not self.connection.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self.connection.close()
            os.close(self._lifeline)


class _Server:
    """Keeps the ranks' messages until they are asked for. All data passes here, so a deadlock is seen, not timed."""

    def __init__(self, job: Job, quiet: bool, cleanup: ExitStack) -> None:
        self._job, self._quiet, self._cleanup = job, quiet, cleanup
        self._messages: dict[Address, Any] = {}
        self._waiting: dict[int, Ask] = {}
        self._running: dict[int, _Process] = {}
        self._recordings: dict[int, Recording] = {}

    def serve(self, ranks: deque[int], at_once: int, timeout: float) -> dict[int, Recording]:
        deadline = time.monotonic() + timeout
        while ranks or self._running:
            while ranks and len(self._running) < at_once:
                rank = ranks.popleft()
                self._running[rank] = _Process(self._job, rank, self._quiet)
                self._cleanup.callback(self._running[rank].end)
            if (left := deadline - time.monotonic()) <= 0:
                raise self._describe_timeout(timeout)
            connections: list[Connection] = [process.connection for process in self._running.values()]
            wait(connections, min(left, _PATIENCE))
            for rank in list(self._running):
                self._hear(rank)
            self._answer()
        return dict(sorted(self._recordings.items()))

    def _hear(self, rank: int) -> None:
        process = self._running[rank]
        try:
            message = process.listen()
        except EOFError:
            raise InputError(f"rank {rank} died: {process.cause_of_death()}", Location(self._job.script)) from None
        if isinstance(message, Post):
            self._messages.update(message.messages)
        elif isinstance(message, Ask):
            self._waiting[rank] = message
        elif isinstance(message, Failure):
            raise InputError(*message)
        elif isinstance(message, Recording):
            self._recordings[rank] = message
            self._running.pop(rank).end()

    def _answer(self) -> None:
        """Only a rank that waits is ever written to, so neither side can block the other."""
        for rank, ask in list(self._waiting.items()):
            if all(address in self._messages for address in ask.addresses):
                del self._waiting[rank]
                self._running[rank].tell([self._messages.pop(address) for address in ask.addresses])
        if self._waiting.keys() == self._running.keys():
            for process in self._running.values():
                process.tell(None)
            self._waiting.clear()

    def _describe_timeout(self, seconds: float) -> CheckFailed:
        """Ranks that still compute are named first, since the others may only be waiting for them."""
        states = [f"rank {rank} is still at work" for rank in self._running if rank not in self._waiting]
        states += [f"rank {rank} waits in {ask.where}" for rank, ask in sorted(self._waiting.items())]
        lines = "".join(f"\n  {state}" for state in states[:_SHOWN])
        message = f"the script has not ended after {seconds:g} s, and nothing was written:{lines}"
        return CheckFailed(message, Location(self._job.script), "give it fewer steps, or raise --timeout")
