"""Lets long work say what it is doing, for whoever watches: a progress bar, or `--timings`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Watcher(Protocol):
    def enter(self, name: str, steps: int | None) -> None: ...

    def advance(self) -> None:
        """One of the steps of the innermost activity that has any is done."""

    def leave(self) -> None: ...


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def report_progress(name: str, steps: int | None = None) -> Iterator[None]:
    watcher = WATCHER.get()
    if watcher:
        watcher.enter(name, steps)
    try:
        yield
    finally:
        if watcher:
            watcher.leave()


def advance_progress() -> None:
    if watcher := WATCHER.get():
        watcher.advance()
