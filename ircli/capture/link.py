"""What passes between a rank's process and the process that started it, and the rank's end of that."""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from ircli.support.errors import InputError, Location


class Job(NamedTuple):
    """What every rank is to run. `folder` is scratch space that all share."""

    script: str
    arguments: tuple[str, ...]
    framework: str
    world: int
    fake: bool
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
    """The rank stands still until it is given these messages, or None to make it stop. `where` says in what."""

    addresses: Sequence[Address]
    where: str


class Recording(NamedTuple):
    """A rank's final message: its files by name, and why it could not reach the end of the script, if it could not."""

    files: Mapping[str, str]
    stuck: str | None = None


class Failure(NamedTuple):
    """A rank's final message, when it has nothing to show."""

    message: str
    location: Location | None = None
    hint: str | None = None


class Link:
    """A rank's connection. Its final message ends the process without unwinding, so no script can catch that."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank = rank
        self._connection = connection
        self._process = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a process that the script forked, such as a data loader's."""
        return os.getpid() != self._process

    def post(self, messages: Mapping[Address, Any]) -> None:
        if messages:
            self._connection.send(Post(messages))

    def receive(self, addresses: Sequence[Address], where: str) -> list[Any] | None:
        """The messages, or None if they can never all come."""
        self._connection.send(Ask(addresses, where))
        messages: list[Any] | None = self._connection.recv()
        return messages

    def end(self, message: Recording | Failure) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            if not stream.closed:
                stream.flush()
        self._connection.send(message)
        os._exit(0)

    def refuse(self, message: str, location: Location | None, hint: str | None = None) -> NoReturn:
        if self.inherited:
            raise InputError(message, location, hint)
        self.end(Failure(f"on rank {self.rank}, {message}", location, hint))
