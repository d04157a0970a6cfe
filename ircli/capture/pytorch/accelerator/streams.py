"""Streams and events. All work is done when it is issued, so they order nothing.

For the estimate of a step's time, each keeps how many of the main thread's ops it has waited for.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ircli.capture.pytorch.accelerator.placement import process


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()
        self.reached = 0

    def record(self, stream: Stream | None = None) -> None:
        self._time, self.reached = time.perf_counter(), (stream or streams.current).reached

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | None = None) -> None:
        (stream or streams.current).wait_event(self)

    def synchronize(self) -> None:
        streams.synchronize(self.reached)


class Stream:
    stream_id = cuda_stream = priority = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._reached = 0

    @property
    def device(self) -> torch.device:
        return process.current

    @property
    def device_index(self) -> int:
        return int(self.device.index)

    @property
    def reached(self) -> int:
        return streams.count_ops() if self is streams.default else max(self._reached, streams.synchronized)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, other: Event | Stream) -> None:
        self._reached = max(self._reached, other.reached)
        streams.note_switch()

    wait_stream = wait_event

    def synchronize(self) -> None:
        streams.synchronize(self.reached)

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def __enter__(self) -> Stream:
        streams.outer.append(streams.current)
        streams.switch(self)
        return self

    def __exit__(self, *details: Any) -> None:
        streams.switch(streams.outer.pop())

    priority_range = staticmethod(lambda: (0, -3))


class _Streams(threading.local):
    default = Stream()

    def __init__(self) -> None:
        self.current = self.default
        self.outer: list[Stream] = []
        self.follow(lambda: 0, None)

    def follow(self, count_ops: Callable[[], int], switches: list[tuple[int, int | None]] | None) -> None:
        """`switches` gets, from each op on, what the side stream in use has reached, or None on the default one."""
        self.count_ops, self._switches, self.synchronized = count_ops, switches, 0

    def switch(self, stream: Stream | None) -> None:
        self.current = stream or self.current
        self.note_switch()

    def synchronize(self, reached: int) -> None:
        """What the host issues after it has waited starts no earlier, on any stream."""
        self.synchronized = max(self.synchronized, reached)
        self.note_switch()

    def note_switch(self) -> None:
        if self._switches is not None:
            self._switches.append((self.count_ops(), None if self.current is self.default else self.current.reached))


streams = _Streams()


def use_stream(stream: Stream | None) -> AbstractContextManager[Any]:
    return stream or nullcontext()
