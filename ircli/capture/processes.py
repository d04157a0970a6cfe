"""The ranks' processes. Each is a fresh interpreter, as under a launcher, and leads a process group of its own."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from ircli.capture.link import Job

PATIENCE = 1.0  # seconds between looks at the processes: what a dead rank started may keep its connection open


class Worker:
    """A rank that the script itself has started. It ends with the process that did."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def tell(self, message: object) -> None:
        with suppress(OSError):  # its death is noticed where it is next listened to
            self.connection.send(message)

    def is_alive(self) -> bool:
        return True

    def listen(self) -> Any:
        """Its next message, or None. Raises EOFError if it has died."""
        alive = self.is_alive()
        if alive and not self.connection.poll():
            return None
        with suppress(OSError):
            if self.connection.poll():
                return self.connection.recv()
        raise EOFError

    def cause_of_death(self) -> str:
        return "its process has ended"

    def end(self) -> None:
        pass


class Process(Worker):
    def __init__(self, job: Job, rank: int, quiet: bool, claims: socket.socket | None) -> None:
        self.connection, theirs = Pipe()
        # Real ranks hash strings differently, and so may walk a set in different orders.
        environment = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": str(rank + 1), **os.environ}
        descriptors = theirs.fileno(), claims.fileno() if claims else 0
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "ircli.capture.rank", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if quiet else 2,
                stderr=subprocess.DEVNULL if quiet else 2,
                env=environment,
                pass_fds=tuple(filter(None, descriptors)),
                start_new_session=True,
            )
        self.tell((job, rank))

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(PATIENCE)
        code = self._child.returncode or 0
        return f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exit code {code}"

    def end(self) -> None:
        """Also ends whatever it has started."""
        if not self.connection.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self.connection.close()
