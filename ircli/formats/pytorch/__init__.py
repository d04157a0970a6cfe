"""Reads the `.pt2` files of `torch.export.save`, without PyTorch and without unpickling anything.

A plug-in teaches the reader another operator with `lowering`.
"""

from __future__ import annotations

from pathlib import Path

from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.pytorch.archive import Archive
from ircli.formats.pytorch.aten import Call, lowering
from ircli.formats.pytorch.exported import convert
from ircli.formats.unsupported import Unsupported
from ircli.ir import Program

__all__ = ["Call", "Unsupported", "lowering", "read"]


def read(source: bytes | Path, file: str, options: ReadOptions = NO_OPTIONS) -> Program:
    """The exported program. Its weights stay in the file. `file` is the name that messages and locations use."""
    return convert(Archive(source, file), options)
