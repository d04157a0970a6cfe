"""Files that wait beside their targets, and then take their places: all of them, or none.

A writer's temporary files in a folder are `.ircli-<writer>-<n>.tmp`, and it holds a lock on `.ircli-<writer>.tmp`.
The system drops the lock of a killed process, so the next writer can tell its files from those of a live one.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import NamedTuple

ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_TEMPORARY = r"(\.ircli-(?:[0-9a-f]{16}|lock))(?:-\d+)?\.tmp"


class Turn(IntEnum):
    """When a change is made. Those of one turn keep their order."""

    FIRST = 0
    NEXT = 1
    LAST = 2


class Access(NamedTuple):
    """Who may use a file."""

    mode: int
    owner: int
    group: int

    @staticmethod
    def of(paths: Sequence[Path]) -> Access | None:
        """What all of these files allow, as far as they exist."""
        found = [path.stat() for path in paths if path.is_file()]
        mode = 0o7777
        for each in found:
            mode &= stat.S_IMODE(each.st_mode)
        return Access(mode, found[0].st_uid, found[0].st_gid) if found else None


class _Change(NamedTuple):
    turn: Turn
    target: Path
    new: Path | None  # none removes the target
    old: Path  # where the target's content waits until every change is made
    durable: bool = False


class Staging:
    """Changes to files, of which none shows before `commit`. `close` clears up, with or without it."""

    def __init__(self) -> None:
        self.written: set[Path] = set()
        self.read: set[Path] = set()  # inputs that no output may replace
        self._changes: list[_Change] = []
        self._writer, self._numbers = f".ircli-{os.urandom(8).hex()}", count()
        self._entered: set[Path] = set()
        self._locked: set[Path] = set()
        self._cleanup = ExitStack()

    def put(self, target: Path, data: bytes, durable: bool, turn: Turn, access: Access | None) -> None:
        """The file keeps the access of the one that it replaces; `access` is for a new one."""
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError("the file is read-only")
        new = self._name_temporary(target.parent)
        if access := Access.of([target]) or access:
            new.touch(0o600, exist_ok=False)
            mode = _adopt_access(new, access)
            new.chmod(mode | stat.S_IWUSR)
        new.write_bytes(data)
        if access:
            new.chmod(mode)
        if durable:
            _flush(new)
        self.written.add(target)
        self._changes.append(_Change(turn, target, new, self._name_temporary(target.parent), durable))

    def remove(self, target: Path, turn: Turn) -> None:
        self._changes.append(_Change(turn, target, None, self._name_temporary(target.parent)))

    def lock(self, folder: Path) -> None:
        """Waits for any other writer that has locked the folder, and keeps the next one out until `close`."""
        self._enter(folder)
        if folder not in self._locked:
            self._cleanup.enter_context(_hold_lock(folder / ".ircli-lock.tmp", wait=True))
            self._locked.add(folder)

    def commit(self) -> None:
        """If a change fails, the earlier ones are undone, and the error's `filename` is its target."""
        with _defer_signals(), ExitStack() as undo:
            for change in sorted(self._changes, key=lambda change: change.turn):
                try:
                    _make_change(change, undo)
                except OSError as error:
                    error.filename = str(change.target)
                    raise
            undo.pop_all()
            self.close()

    def close(self) -> None:
        self._cleanup.close()

    def __bool__(self) -> bool:
        return bool(self._changes)

    def _name_temporary(self, folder: Path) -> Path:
        self._enter(folder)
        path = folder / f"{self._writer}-{next(self._numbers)}.tmp"
        self._cleanup.callback(_try, os.unlink, path)
        return path

    def _enter(self, folder: Path) -> None:
        if folder in self._entered:
            return
        for missing in [each for each in (*reversed(folder.parents), folder) if not each.exists()]:
            self._cleanup.callback(_try, os.rmdir, missing)  # which leaves one that has come to hold a file
            missing.mkdir(exist_ok=True)
        _clear_leftovers(folder)
        self._cleanup.enter_context(_hold_lock(folder / f"{self._writer}.tmp", wait=True))
        self._entered.add(folder)


def _make_change(change: _Change, undo: ExitStack) -> None:
    _, target, new, old, durable = change
    existed = os.path.lexists(target)
    if new:
        _try(os.link, target, old)  # so that the name never stands empty
        new.replace(target)
    elif existed:
        target.rename(old)
    if existed:
        undo.callback(_try, os.replace, old, target)
    else:
        undo.callback(_try, os.unlink, target)
    if durable:
        _flush(target.parent)


def _try(call: Callable[..., object], *arguments: object) -> None:
    with suppress(OSError):
        call(*arguments)


def _adopt_access(path: Path, access: Access) -> int:
    """Gives the file its owner and group, as far as this user may. Returns the mode that is safe then."""
    mode = access.mode
    if os.name == "posix":
        _try(os.chown, path, -1, access.group)
        _try(os.chown, path, access.owner, -1)
        if path.stat().st_gid != access.group:  # another group gets no more than everyone does
            mode &= ~0o070 | (mode & 0o007) << 3
    return mode


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _hold_lock(path: Path, wait: bool) -> Iterator[bool]:
    """Locks a file that is there only while it is held. False if another holds it, or the system has no locks."""
    if os.name != "posix":
        yield False
        return
    import fcntl

    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                locked = True
            except OSError:
                locked = False
            try:
                if locked and not os.path.samestat(path.stat(), os.fstat(file.fileno())):
                    continue
            except FileNotFoundError:  # its last holder has removed it
                continue
            try:
                yield locked
            finally:
                if locked or wait:
                    _try(os.unlink, path)
            return


def _clear_leftovers(folder: Path) -> None:
    by_writer: dict[str, list[str]] = {}
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(".ircli-") and (found := re.fullmatch(_TEMPORARY, name)):
                by_writer.setdefault(found[1], []).append(name)
    for writer, names in by_writer.items():
        with suppress(OSError), _hold_lock(folder / f"{writer}.tmp", wait=False) as is_dead:
            if is_dead:
                for name in set(names) - {f"{writer}.tmp"}:
                    _try(os.unlink, folder / name)


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Holds Ctrl-C and its like back until the end. A mask would not, since another thread could take the signal."""
    import signal

    held: list[int] = []
    handlers = {}
    with suppress(ValueError):  # only the main thread is ever interrupted
        for number in (each for each in signal.Signals if each.name in ENDING_SIGNALS):
            handlers[number] = signal.signal(number, lambda caught, _: held.append(caught))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for caught in held:
            signal.raise_signal(caught)
