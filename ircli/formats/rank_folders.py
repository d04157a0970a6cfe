"""Writes rank programs, to a folder or to one file. Only what ircli wrote, and nobody has edited, is ever replaced."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ircli.formats.signature import DERIVED, SIGNATURE, digest, is_unedited, strip_digests
from ircli.support.decoding import decode_loosely
from ircli.support.errors import InputError, Location
from ircli.support.files import Content, is_stream, os_errors, read_bytes, real_path, write_files, write_together
from ircli.support.staging import Access, Turn
from ircli.support.warning_policy import warn

RANK_FILE = re.compile(r"rank([0-9]+)\..*[^~]")
RANK_PROGRAM_FILE = re.compile(r"rank([0-9]+)\.(?:ir|ya?ml|pir)(?:\.gz)?")
REPORT_FILE = "report.md"
_UNFINISHED = ".ircli-unfinished"  # stands in a folder while its ranks are exchanged
_STATES = r"""(?m)^[ \t]*program\b.*\b%(key)s\s*\(\s*\d|(?:^|[{,]) *["']?%(key)s["']?\s*:\s*["']?\d"""
_MOVE_IT = "remove it or move it away, or write to another place"

FirstStale = Callable[[Mapping[Path, int]], Path | None]  # of some files and their ranks, one of another partition


def write_ranks(folder: str | Path, files: Mapping[str, Content]) -> None:
    """Makes `files` the folder's only ranks.

    The old ones go before the first new one comes, so that not even a kill leaves some of each.
    """
    files = dict(files)
    report = files.pop(REPORT_FILE, None)
    with write_together() as staging, os_errors("write", folder):
        staging.lock(real_path(folder))
        present = sorted(Path(folder).iterdir())
        marker = real_path(folder) / _UNFINISHED
        access = Access.of([marker, *(path for path in present if RANK_FILE.fullmatch(path.name))])
        staging.put(marker, b"", False, Turn.FIRST, access)
        write_files({os.path.join(folder, name): text for name, text in files.items()}, access=access)
        old = [path for path in present if path.name in files or RANK_FILE.fullmatch(path.name)]
        for path in old:  # looked at last, since writing may take long enough for an edit
            if path.name not in files and not RANK_PROGRAM_FILE.fullmatch(path.name):
                raise InputError("this file would be read as one of the ranks", Location(str(path)), _MOVE_IT)
            if not (path.suffix == ".json" and _is_vouched_for(path, old)):
                require_unedited(path, files.get(path.name))
            # A link is written through, but what a stale one points at stays.
            staging.remove(real_path(path) if path.name in files else marker.with_name(path.name), Turn.FIRST)
        if report:
            write_report(folder, report)
        staging.remove(marker, Turn.LAST)


def write_report(folder: str | Path, report: Content) -> None:
    """Another's file of that name stays. So does an edited report, which must not pass for that of the new ranks."""
    path = Path(folder, REPORT_FILE)
    if (old := _read_text(path)) and SIGNATURE not in old:
        warn(
            "foreign-report",
            "ircli did not write this file, so it stays; get the report with --report FILE",
            Location(str(path)),
        )
    else:
        require_unedited(path, report)
        write_files({path: report})


def write_programs(path: str | Path, text: str, first_stale: FirstStale | None = None) -> None:
    """Writes one file of programs, but not over edited rank programs.

    With `first_stale` they are a partition's, and a `rank<N>` file does not join ranks of another partition.
    """
    with write_together() as staging, os_errors("write", path):
        if not is_stream(path):
            file = Path(path)
            if named := RANK_PROGRAM_FILE.fullmatch(file.name):
                staging.lock(real_path(file.parent))
            if named or _holds_ranks(file):
                require_unedited(file, text, (SIGNATURE,) if first_stale else (SIGNATURE, DERIVED))
            if named and first_stale:
                _require_current(file.parent, int(named[1]), first_stale)
        write_files({path: text})


def require_unedited(path: Path, new: Content | None = None, signatures: tuple[str, ...] = (SIGNATURE,)) -> None:
    """Raises InputError if replacing the file by `new`, or removing it, could lose someone's work."""
    old = _read_text(path)
    if is_unedited(old, signatures):
        return
    text = new() if callable(new) else new
    if isinstance(text, str) and old in (text, strip_digests(text)):
        return
    if f"{SIGNATURE}, digest" in old:
        cause = "this file was edited since ircli wrote it"
    elif SIGNATURE in old or DERIVED in old:
        cause = "ircli cannot tell whether this file holds someone's edits"
    else:
        cause = "ircli did not write this file"
    raise InputError(f"{cause}, so it is neither replaced nor removed", Location(str(path)), _MOVE_IT)


def is_as_written(path: str | Path) -> bool:
    """Whether a file, or every rank's file in a folder, is known to be as ircli wrote it."""
    if Path(path).is_dir():
        return all(is_as_written(each) for each in Path(path).iterdir() if RANK_FILE.fullmatch(each.name))
    return not is_stream(path) and is_unedited(_read_text(Path(path)))


@contextmanager
def guard_reading(path: Path) -> Iterator[None]:
    """Around the reading of a folder: refuses one that a writer has left half done, or changes meanwhile."""
    before = _list_inodes(path)
    try:
        yield
    finally:
        if _list_inodes(path) != before:
            raise InputError("this folder was written while it was read", Location(str(path)), "try again")


def _list_inodes(path: Path) -> dict[str, int]:
    with os_errors("read", path), os.scandir(path) as entries:
        files = {entry.name: entry.inode() for entry in entries}
    if _UNFINISHED in files:
        message = "the command that writes this folder was killed, or is still at work"
        raise InputError(message, Location(os.path.join(path, _UNFINISHED)), "write all ranks again")
    return {name: inode for name, inode in files.items() if RANK_FILE.fullmatch(name)}


def _read_text(path: Path) -> str:
    """A file's text, whatever line ends and encoding a checkout or a shell gave it. A binary file is no error."""
    if not path.exists():
        return ""
    if not path.is_file():
        raise InputError("this is no plain file", Location(str(path)), _MOVE_IT)
    return decode_loosely(read_bytes(path), str(path), errors="replace")


def _holds_ranks(path: Path) -> bool:
    text = _read_text(path)
    return SIGNATURE in text or all(re.search(_STATES % {"key": key}, text) for key in ("rank", "world"))


def _is_vouched_for(table: Path, beside: list[Path]) -> bool:
    """JSON has no comments, so the programs beside it hold its digest."""
    wanted = digest(_read_text(table))
    return any(wanted in _read_text(path) for path in beside)


def _require_current(folder: Path, rank: int, first_stale: FirstStale) -> None:
    """Ranks that someone wrote or edited are theirs to answer for."""
    others = {}
    for path in sorted(folder.iterdir()):
        if (named := RANK_PROGRAM_FILE.fullmatch(path.name)) and int(named[1]) != rank:
            text = _read_text(path)
            if SIGNATURE in text and (text == strip_digests(text) or is_unedited(text)):
                others[path] = int(named[1])
    if others and (stale := first_stale(others)):
        message = f"this is a rank of another partition, and would be read along with the new rank {rank}"
        raise InputError(message, Location(str(stale)), "remove the old ranks first, or use --all-ranks")
