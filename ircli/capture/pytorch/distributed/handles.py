"""The work handles that a script gets. No answer of theirs depends on timing."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

_WORKS: list[Work] = []  # C++ holds a work without its Python half, and would then wait for ever
_POLLS, _SECONDS = 10, 5.0  # after so many polls, for so long, a script is taken to poll for ever


class Work(dist.Work):  # type: ignore[misc]
    """`count_calls` tells how many calls the rank has made, by which a loop that only polls is known."""

    def __init__(
        self, finish: Callable[[], None], tensors: Sequence[torch.Tensor], count_calls: Callable[[], int]
    ) -> None:
        super().__init__()
        self._finish: Callable[[], None] | None = finish
        self._tensors = list(map(weakref.ref, tensors))  # until the wait, `finish` holds them
        self._count_calls = count_calls
        self._polled_at: int | None = None
        _WORKS.append(self)

    def wait(self, timeout: Any = None) -> bool:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return True

    synchronize = block_current_stream = wait

    def is_success(self) -> bool:
        return True

    def polls_again(self) -> bool:
        """Whether the script has asked before, and made no call since."""
        before, self._polled_at = self._polled_at, self._count_calls()
        return before == self._polled_at

    def is_completed(self) -> bool:
        """A script must be right if the answer is no. Only one that keeps asking gets a yes."""
        return self._finish is None or (self.polls_again() and self.wait())

    def result(self) -> list[torch.Tensor]:
        tensors = [reference() for reference in self._tensors]
        self.wait()
        return [tensor for tensor in tensors if tensor is not None]

    def get_future(self) -> torch.futures.Future:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future


class GlooTransfer(dist.Work):  # type: ignore[misc]
    """`dropped` is called when the script lets go of this. `misused` is told what hangs, and whether to stop."""

    def __init__(self, work: Work, misused: Callable[[str, bool], None], dropped: Callable[[], None]) -> None:
        super().__init__()
        self._work, self._misused = work, misused
        self._is_awaited = False
        self._polls, self._first_poll = 0, 0.0
        weakref.finalize(self, dropped).atexit = False

    def wait(self, timeout: Any = None) -> bool:
        if self._is_awaited:
            self._misused("a transfer is waited for a second time", False)
        self._is_awaited = True
        return self._work.wait()

    def is_completed(self) -> bool:
        if not self._work.polls_again():
            self._polls, self._first_poll = 0, time.monotonic()
        self._polls += 1
        if not self._is_awaited and self._polls > _POLLS and time.monotonic() - self._first_poll > _SECONDS:
            self._misused("a transfer is polled for ever", True)
        return self._is_awaited

    def get_future(self) -> torch.futures.Future:
        raise RuntimeError("Work::getFuture not implemented.")
