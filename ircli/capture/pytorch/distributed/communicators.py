"""Process groups, and the communicators that a backend makes for them."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ircli.support.errors import Location


@dataclass(eq=False)
class Group:
    """Members find each other by `name`. `label` is what the script calls the group, once that is known.

    `backends` goes by device type, and has None for a backend whose rules ircli does not know.
    """

    name: str
    members: tuple[int, ...]
    backends: Mapping[str, str | None]
    is_eager: bool
    made_at: Location | None
    label: str | None = None
    splits: int = 0
    connected: set[Communicator] = field(default_factory=set)
    users: set[threading.Thread] = field(default_factory=set)
    under_way: dict[object, threading.Thread] = field(default_factory=dict)  # its collectives, with their callers


class Communicator(NamedTuple):
    """Each `lane` keeps an order of its own: the messages of one tag on gloo, or those of one pair on NCCL."""

    group: Group
    backend: str | None
    lane: Hashable = None

    @property
    def number(self) -> int | None:
        if not self.lane and self.group.name.isdecimal():
            return int(self.group.name) or None
        return zlib.crc32(f"{self.group.name}/{self.lane or 0}".encode())
