"""Zip archives, as `.pt2` and `.npz` files are. A few bytes of one can claim any size, so sizes are checked first."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections import Counter
from pathlib import Path

from ircli.support.errors import InputError, Location
from ircli.support.limits import available_memory
from ircli.support.units import format_bytes

# What zipfile raises on bad bytes.
ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)


def open_archive(source: bytes | Path) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    for name, count in Counter(archive.namelist()).items():
        if count > 1:
            raise zipfile.BadZipFile(f"it holds {name!r} twice")
    for member in archive.infolist():
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without bounds
            raise zipfile.BadZipFile(f"{member.filename!r} is neither stored nor deflated")
    return archive


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Never unpacks more than the member's stated size, which the caller has checked."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size + 1)


def require_memory(size: int, what: str, file: str) -> None:
    if size > (memory := available_memory()):
        taken = format_bytes(size) if size < 1 << 60 else "over 1 EiB"
        message = f"{what} takes {taken}, which is beyond the {format_bytes(memory)} of memory here"
        raise InputError(message, Location(file), "check that this is the right file, or use smaller tensors")
