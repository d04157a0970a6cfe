"""Reading files with clear errors, and writing them all or not at all."""

from __future__ import annotations

import errno
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TypeVar

from ircli.support.decoding import decode, strip_paste_marks
from ircli.support.errors import InputError, Location
from ircli.support.limits import MAX_FILE_BYTES
from ircli.support.staging import Access, Staging, Turn
from ircli.support.units import format_bytes

PathLike = TypeVar("PathLike", bound=str | Path)
Content = str | bytes | Callable[[], str]  # a function is called when its file's turn comes

STANDARD_STREAM = "-"
_GZIP_MAGIC = b"\x1f\x8b"
_DESCRIPTOR = r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+"
_STANDARD_OUTPUT = (STANDARD_STREAM, "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_STAGING: ContextVar[Staging | None] = ContextVar("staging", default=None)


def display_name(path: str | Path) -> str:
    """How messages and source locations name a path."""
    return "<stdin>" if str(path) == STANDARD_STREAM else str(path)


@contextmanager
def os_errors(action: str, path: str | Path) -> Iterator[None]:
    """Turns a failure of the operating system into an error that names the file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause, hint = (error.strerror or str(error)).lower(), None
        if isinstance(error, IsADirectoryError):
            cause, hint = "it is a folder", "name a file"
        elif error.errno == errno.EBADF:
            cause = f"it is not open to {action}"
        elif isinstance(error, FileNotFoundError) and action == "read":
            cause, hint = "there is no such file", _suggest_file(Path(path))
        place = "<stdout>" if action == "write" and str(path) == STANDARD_STREAM else display_name(path)
        raise InputError(f"cannot {action} this: {cause}", Location(place), hint) from None


def _suggest_file(path: Path) -> str:
    from difflib import get_close_matches

    with suppress(OSError):
        for name in get_close_matches(path.name, os.listdir(path.parent), n=1):
            return f"did you mean {path.parent / name}?"
    return "check the path"


def read_bytes(path: str | Path) -> bytes:
    """The content of a file, or of standard input for `-`. Gzip is undone."""
    file = display_name(path)
    with os_errors("read", path):
        if str(path) == STANDARD_STREAM:
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError("nothing is piped into standard input", hint="name a file, or pipe a program in")
            data = _read_within_limit(sys.stdin.buffer, file)
        else:
            with open(path, "rb") as stream:
                _require_size(os.fstat(stream.fileno()).st_size, file)
                data = _read_within_limit(stream, file)
    if not data.startswith(_GZIP_MAGIC):
        return data
    import gzip
    import zlib

    try:
        return _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), file)
    except (OSError, EOFError, zlib.error) as error:
        hint = "copy or compress the file again"
        raise InputError(f"the gzip data is damaged: {error}", Location(file), hint) from None


def _read_within_limit(stream: IO[bytes] | io.BufferedIOBase, file: str) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(1 << 20):
        _require_size(content.tell() + len(chunk), file)
        content.write(chunk)
    return content.getvalue()


def _require_size(size: int, file: str) -> None:
    if size > MAX_FILE_BYTES:
        hint = "check that this is the right file; weights belong in --inputs, or in a .pt2 file that is not compressed"
        raise InputError(f"this holds more than the limit of {format_bytes(MAX_FILE_BYTES)}", Location(file), hint)


def read_text(path: str | Path) -> str:
    """The text of a plan or another small file that people write."""
    return strip_paste_marks(decode(read_bytes(path), display_name(path)))


@contextmanager
def write_together(*, apart: bool = False) -> Iterator[Staging]:
    """All files that are written inside take their places at the end, or none does if an exception ends it.

    One that stands inside another joins it, unless it is `apart`.
    """
    if not apart and (outer := _STAGING.get()) is not None:
        yield outer
        return
    token = _STAGING.set(staging := Staging())
    try:
        yield staging
        try:
            if staging:
                staging.commit()
        except OSError as error:
            with os_errors("write", error.filename):
                raise
    finally:
        _STAGING.reset(token)
        staging.close()


def write_files(
    files: Mapping[PathLike, Content], durable: bool = False, *, turn: Turn = Turn.NEXT, access: Access | None = None
) -> None:
    """Writes every file, or leaves all as they were. Inside `write_together`, they show at its end.

    Missing folders are made, and a name that ends in `.gz` is compressed. `-`, devices and pipes are written at once.
    With `durable`, the content is on the disk before the name is. `access` is for the files that replace none.
    """
    with write_together() as staging:
        streams = []
        for path, content in files.items():
            with os_errors("write", path):
                if is_stream(path):
                    streams.append(path)
                    continue
                if (target := real_path(path)) in staging.written:
                    raise InputError("two outputs have this one name", Location(str(path)), "give each its own")
                if target in staging.read:
                    raise overwrites_input(path)
                staging.put(target, _encode(path, content), durable, turn, access)
        for path in streams:
            with os_errors("write", path):
                _write_stream(path, _encode(path, files[path]))


def overwrites_input(path: str | Path, loss: str = "") -> InputError:
    message = f"this is an input of the command, and would be overwritten{loss}"
    return InputError(message, Location(str(path)), "write to another name")


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _encode(path: str | Path, content: Content) -> bytes:
    content = content() if callable(content) else content
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if not str(path).lower().endswith(".gz"):
        return data
    import gzip

    return gzip.compress(data, compresslevel=6, mtime=0)


def is_stream(path: str | Path) -> bool:
    if str(path) == STANDARD_STREAM or re.fullmatch(_DESCRIPTOR, os.path.abspath(path)):
        return True
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    if stat.S_ISDIR(mode):
        raise IsADirectoryError
    return not stat.S_ISREG(mode)


def is_standard_output(path: str | Path | None) -> bool:
    return str(path) in _STANDARD_OUTPUT


def _write_stream(path: str | Path, data: bytes) -> None:
    sys.stdout.flush()
    if is_standard_output(path):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        with open(path, "ab") as stream:  # appending keeps what a redirected descriptor already holds
            stream.write(data)
