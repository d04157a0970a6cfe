"""Watches a command: a progress bar on a terminal once the work takes a while, and the table of `--timings`."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE = 0.7  # seconds before a bar shows
_REDRAW = 0.1


class _Activity:
    def __init__(self, name: str, steps: int | None) -> None:
        self.name, self.steps, self.done = name, steps, 0


class Stopwatch:
    """Time goes to the innermost activity. The bar goes whenever none is open, so other output never meets it."""

    def __init__(self) -> None:
        self.shows_bar = False
        self.seconds: dict[str, float] = {}
        self._open: list[_Activity] = []
        self._start = self._mark = self._drawn = perf_counter()
        self._bar: Progress | None = None

    def _charge(self) -> None:
        name, now = self._open[-1].name if self._open else "other", perf_counter()
        self.seconds[name] = self.seconds.get(name, 0) + now - self._mark
        self._mark = now

    def enter(self, name: str, steps: int | None) -> None:
        self._charge()
        self._open.append(_Activity(name, steps))
        self._draw()

    def advance(self) -> None:
        if counted := self._find_counted():
            counted.done += 1
        if perf_counter() - self._drawn > _REDRAW:
            self._draw()

    def leave(self) -> None:
        self._charge()
        self._open.pop()
        if self._bar and not self._open:
            self._bar.stop()
            self._bar = None

    def _find_counted(self) -> _Activity | None:
        return next((each for each in reversed(self._open) if each.steps), None)

    def _draw(self) -> None:
        self._drawn = perf_counter()
        if not self.shows_bar or not self._open or self._drawn - self._start < PATIENCE:
            return
        counted = self._find_counted() or self._open[-1]
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(counted.name, total=counted.steps)
            self._bar.start()
        (task,) = self._bar.tasks
        task.description, task.total, task.completed = counted.name, counted.steps, counted.done

    def print_timings(self) -> None:
        self._charge()
        rows = {**self.seconds, "total, after start-up": self._mark - self._start}
        width = max(map(len, rows))
        click.echo("\n".join(f"{name:{width}}  {seconds:7.3f} s" for name, seconds in rows.items()), err=True)
