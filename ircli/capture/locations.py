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
_FRAMES = 6
_FORWARDING = ("wrapper", "wrapped", "wrapped_fn", "inner", "decorate_context", "_fn", "__call__", "apply", "<lambda>")
_PLUMBING = (
    *("torch/distributed/distributed_c10d", "torch/distributed/c10d_logger", "torch/nn/modules/module.py"),
    *(
        "torch/autograd/",
        "torch/_tensor.py",
        "torch/_ops.py",
        "torch/_compile.py",
        "torch/overrides.py",
        "torch/utils/_",
    ),
)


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


def list_user_lines() -> tuple[Location, ...]:
    """Innermost first."""
    lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in callers() if is_users(frame.f_code.co_filename))
    return _locate(tuple(lines))


@cache
def _locate(lines: tuple[tuple[str, int], ...]) -> tuple[Location, ...]:
    return tuple(Location(file.removeprefix(_START), line) for file, line in lines)


def list_library_frames() -> list[str]:
    """The libraries' functions from the user's line to the call, outermost first, but for mere wrappers."""
    frames = []
    for frame in callers():
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if is_users(file):
            break
        if (path := _name_in_library(file)) and name not in _FORWARDING:
            frames.append(f"{name} ({path}:{frame.f_lineno})")
    frames = list(dict.fromkeys(reversed(frames)))
    return frames if len(frames) <= _FRAMES else [*frames[:2], "...", *frames[2 - _FRAMES :]]


@cache
def _name_in_library(file: str) -> str | None:
    _, found, path = file.rpartition("-packages" + os.sep)
    return path if found and not is_ours(file) and not path.startswith(_PLUMBING) else None


def find_variable(value: object) -> str | None:
    """The name under which the user's code holds a value. The outermost one says most."""
    frames = [frame for frame in callers() if is_users(frame.f_code.co_filename)]
    return next((name for frame in frames[::-1] for name, held in frame.f_locals.items() if held is value), None)
