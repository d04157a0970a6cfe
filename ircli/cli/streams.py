"""The standard streams of the process, whether they are open, closed or broken.

What cannot be written to standard output is a failure. What cannot be told on standard error changes no exit code.
"""

from __future__ import annotations

import io
import os
import sys
from typing import Any


class _Messages(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def prepare_streams() -> None:
    # A closed descriptor is filled, or the next file that is opened would become the stream. Output to it still fails.
    for number, flags in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(number)
        except OSError:
            os.dup2(os.open(os.devnull, flags), number)
            os.set_inheritable(number, True)
    if sys.stdout is sys.__stdout__:
        sys.stdout = _wrap_as_text(io.FileIO(1, "w", closefd=False), sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _wrap_as_text(_Messages(2, "w", closefd=False), sys.stderr)


def _wrap_as_text(raw: io.FileIO, old: Any) -> io.TextIOWrapper:
    """Buffered even under `python -u`, since only a buffer goes on after a write that was cut short."""
    encoding = old.encoding if old else None
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True)


def settle_streams() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # the failure is told already, and Python would tell it again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
