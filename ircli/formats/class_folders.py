"""Reads a folder with a file for every rank as classes of ranks, and parses few of the files.

The first rank of a class and the next along each axis give its shifts. Any other member's file is then known to hold
that member if it has the very bytes that ircli would write for it. One that does not is parsed, and compared.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path

from ircli.formats import member_writers
from ircli.formats.detect import list_rank_files, read_rank
from ircli.formats.options import NO_OPTIONS
from ircli.formats.rank_folders import guard_reading
from ircli.ir import Program
from ircli.ir.rank_classes import (
    SMALL_WORLD,
    RanksDiffer,
    class_member,
    coordinates,
    first_ranks,
    guess_axes,
    make_class,
    rank_at,
    shifts_between,
)
from ircli.support.errors import IllFormed
from ircli.support.files import read_bytes


def read_classes(folder: Path) -> list[Program] | None:
    """None unless the files are a large world in the text form, whose ranks all fall into classes."""
    with guard_reading(folder):
        files = list_rank_files(folder)
        if len(files) <= SMALL_WORLD or any(path.suffix != ".ir" or rank >= len(files) for rank, path in files.items()):
            return None
        return _Folder(files).read()


class _Folder:
    def __init__(self, files: dict[int, Path]) -> None:
        self.files = files
        self.parse = cache(lambda rank: read_rank(files[rank], rank, NO_OPTIONS))

    def read(self) -> list[Program] | None:
        axes = guess_axes(self.parse(0)) if self.parse(0).world == len(self.files) else []
        while axes:
            firsts = first_ranks(len(self.files), axes)
            try:
                classes = [make_class(rank, axes, self.parse) for rank in firsts]
            except RanksDiffer as error:
                axes.remove(error.axis)
                continue
            is_one_rank_each = not any(self.parse(rank).stands_for for rank in firsts)
            return classes if is_one_rank_each and all(map(self.holds_members, classes)) else None
        return None

    def holds_members(self, first: Program) -> bool:
        writers = member_writers(first, "text")
        try:
            for steps in coordinates(first.stands_for):
                rank = rank_at(first, steps)
                if read_bytes(self.files[rank]) != writers[rank]().encode(errors="backslashreplace"):
                    found, member = self.parse(rank), class_member(first, steps)
                    if found.stands_for or found.world != member.world or shifts_between(member, found):
                        return False
        except (RanksDiffer, IllFormed):
            return False
        return True
