"""What passes between a rank's process and the process that started it, and the rank's end of that."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from ircli.capture.observations import Observation, Watch
from ircli.support.errors import InputError, Location

_BLOCKING_FILES = tuple(os.sep + name for name in ("threading.py", "queue.py", os.path.join("futures", "thread.py")))


class Job(NamedTuple):
    """What every rank is to run: a file, or with `is_module` a module. `folder` is scratch space that all share."""

    script: str
    is_module: bool
    arguments: tuple[str, ...]
    framework: str
    world: int
    fake: bool
    steps: int | None
    watch: Watch | None = None
    folder: str = ""


class Address(NamedTuple):
    """The `number`th message from one rank to another on a channel."""

    sender: int
    receiver: int
    channel: Hashable
    number: int


class Post(NamedTuple):
    """Messages to keep until their receivers ask for them. The sender goes on."""

    messages: Mapping[Address, Any]


class Ask(NamedTuple):
    """A thread stands still until its `ticket` is answered. `where` says in what."""

    ticket: int
    addresses: Sequence[Address]
    where: str


class Answer(NamedTuple):
    """The messages that were asked for, or None if they can never all come."""

    ticket: int
    messages: list[Any] | None


class Probe(NamedTuple):
    """Asks a rank that waits whether all its other threads wait too. It comes back with the answer."""

    is_blocked: bool = False


class Step(NamedTuple):
    """The rank begins this step, or with 0 makes its first process group."""

    number: int


class Recording(NamedTuple):
    """A rank's final message: its files by name, and why it could not reach the end of the script, if it could not.

    `steps` are those that it completed, and `is_cut` says that `--steps` ended it.
    """

    files: Mapping[str, str]
    stuck: str | None = None
    communicates: bool = True
    steps: int = 0
    is_cut: bool = False
    observation: Observation | None = None


class Failure(NamedTuple):
    """A rank's final message, when it has nothing to show."""

    message: str
    location: Location | None = None
    hint: str | None = None


class Link:
    """A rank's connection, for all its threads. Its final message ends the process, so no script can catch that.

    Through `claims`, a process that the script forks can take a rank for itself. `run` counts those that had it before.
    """

    def __init__(self, rank: int, connection: Connection, claims: socket.socket | None, hang_up: Callable[[], None]):
        self.run = 0
        self._claims, self._hang_up = claims, hang_up
        self._attach(rank, connection)

    def _attach(self, rank: int, connection: Connection) -> None:
        self.rank = rank
        self._connection = connection
        self._process = os.getpid()
        self._sending = threading.Lock()
        self._tickets = count()
        self._boxes: dict[int, tuple[threading.Thread, SimpleQueue[list[Any] | None]]] = {}
        self._communicating: set[threading.Thread] = set()
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def inherited(self) -> bool:
        """Whether this is a process that the script forked and that is no rank, such as a data loader's."""
        return os.getpid() != self._process

    def claim(self, rank: int) -> None:
        """Only the workers of the first process become ranks. The others' wait here until they are ended."""
        if self._claims is None:
            threading.Event().wait()
        assert self._claims is not None
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._claims, [pickle.dumps(rank)], [theirs.fileno()])
        self.run = ours.recv()
        self._attach(rank, ours)

    def send(self, message: Post | Ask | Probe | Step | Recording | Failure) -> None:
        with self._sending:
            self._connection.send(message)

    def receive(self, addresses: Sequence[Address], where: str) -> list[Any] | None:
        """The messages, or None if they can never all come."""
        ticket, thread, box = next(self._tickets), threading.current_thread(), SimpleQueue[list[Any] | None]()
        self._boxes[ticket] = thread, box
        self._communicating.add(thread)
        self.send(Ask(ticket, addresses, where))
        return box.get()

    def _listen(self) -> None:
        try:
            while True:
                message = self._connection.recv()
                if isinstance(message, Answer):
                    self._boxes.pop(message.ticket)[1].put(message.messages)
                else:
                    self.send(Probe(self._is_blocked()))
        except (EOFError, OSError):
            self._hang_up()

    def _is_blocked(self) -> bool:
        """Whether no thread can go on by itself. One that has just been woken takes a moment to show it."""
        for pause in (0, 0.2):
            waiting = {thread for thread, _ in list(self._boxes.values())}
            others = [
                t for t in threading.enumerate() if t not in waiting and (not t.daemon or t in self._communicating)
            ]
            time.sleep(pause if others else 0)
            frames = sys._current_frames()
            for frame in (frames.get(thread.ident or 0) for thread in others):
                timeout = frame and frame.f_locals.get("timeout")
                if not frame or not frame.f_code.co_filename.endswith(_BLOCKING_FILES) or timeout not in (None, -1):
                    return False
        return True

    def end(self, message: Recording | Failure) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            if not stream.closed:
                stream.flush()
        self.send(message)
        os._exit(0)

    def refuse(self, message: str, location: Location | None, hint: str | None = None) -> NoReturn:
        if self.inherited:
            raise InputError(message, location, hint)
        self.end(Failure(f"on rank {self.rank}, {message}", location, hint))
