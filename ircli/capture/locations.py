"""Finds the line of the user's own code beneath all the libraries that it called."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

from ircli.support.errors import Location

_OURS = str(Path(__file__).parent.parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_START = os.getcwd() + os.sep


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@cache
def is_users(file: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return file == sys.argv[0] or not (installed or file.startswith(("<", _OURS, _STANDARD)))


def callers() -> Iterator[FrameType]:
    """The frames of this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_user_line() -> Location | None:
    for frame in callers():
        if is_users(file := frame.f_code.co_filename):
            return Location(file.removeprefix(_START), frame.f_lineno)
    return None
