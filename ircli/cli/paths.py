"""The types of the arguments that name files. They complete in a shell, and keep outputs from replacing inputs."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ircli.formats.rank_folders import RANK_FILE, RANK_PROGRAM_FILE, require_unedited
from ircli.support.errors import InputError, Location
from ircli.support.files import STANDARD_STREAM, overwrites_input

_READ_BESIDE = re.compile(r"groups\.json|checkpoint\.json|rank\d+_\w+\.safetensors").fullmatch


class _NotedPath(click.Path):
    """Checks nothing, since whoever opens the file says what is wrong with it."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value:
            self.fail("the path is empty", param, ctx)
        if ctx:
            ctx.meta.setdefault(self._role, []).append(value)
        return value


INPUT, OUTPUT = _NotedPath("inputs"), _NotedPath("outputs")
FOLDER = click.Path(file_okay=False)


def spare_inputs(also_written: Iterable[str] = (), successor: str | None = None, *, programs: bool = False) -> None:
    """Refuses a command whose outputs are among its inputs, are one file, or are edited rank programs.

    `successor` may replace an input. A command that writes `programs` looks for edits as it writes them.
    """
    noted = click.get_current_context().meta
    outputs = [path for path in noted.get("outputs", ()) if path != STANDARD_STREAM and not path.startswith("/dev/")]
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise InputError("two outputs have this one name", Location(outputs[-1]), "give each its own")
    inputs = {_identify_file(path) for given in noted.get("inputs", ()) for path in _list_files(given)} - {None}
    for path in (*outputs, *also_written):
        if path != successor and _identify_file(path) in inputs:
            raise overwrites_input(path)
        if not programs and RANK_PROGRAM_FILE.fullmatch(os.path.basename(path)):
            require_unedited(Path(path))


def is_same_file(first: str, second: str) -> bool:
    return _identify_file(first) is not None and _identify_file(first) == _identify_file(second)


def _list_files(path: str) -> Iterator[str | int]:
    yield 0 if path == STANDARD_STREAM else path
    with suppress(OSError):
        names = os.listdir(path)
        yield from (os.path.join(path, name) for name in names if RANK_FILE.fullmatch(name) or _READ_BESIDE(name))


def _identify_file(path: str | int) -> tuple[int, int] | None:
    """What a regular file has in common with all links to it."""
    with suppress(OSError):
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode):
            return found.st_dev, found.st_ino
    return None
