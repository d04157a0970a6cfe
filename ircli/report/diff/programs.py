"""How two programs, or two sets of rank programs, differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ircli.ir import Program
from ircli.report.alignment import Hunk, hunks, unified
from ircli.report.diff.canonical import comparable_lines
from ircli.support.errors import InputError, Location
from ircli.support.text import escape_controls, escape_for_log, name_ranks

Programs = Program | Sequence[Program]


class Section(NamedTuple):
    """What differs on `ranks`, shown for the first of them. For whole programs there are no ranks."""

    ranks: list[int]
    hunks: list[Hunk]


class Difference(NamedTuple):
    sections: list[Section]

    @property
    def equal(self) -> bool:
        return not self.sections

    def to_text(self, old_name: str = "old", new_name: str = "new") -> str:
        """In the style of a unified diff; empty if the two are equal."""
        lines = []
        for ranks, found in self.sections:
            which = f" ({name_ranks(ranks, most=None)})" if ranks else ""
            lines += unified(old_name + which, new_name + which, found)
        return "".join(f"{escape_for_log(escape_controls(line))}\n" for line in lines)

    def to_json(self) -> dict[str, Any]:
        differences = [
            {"ranks": ranks, "hunks": [{"heading": hunk.heading, "lines": hunk.lines} for hunk in found]}
            for ranks, found in self.sections
        ]
        return {"equal": self.equal, "differences": differences}


def diff_programs(old: Programs, new: Programs) -> Difference:
    """Compares all but source locations, reasons, and the names of intermediate values, groups and the program."""
    sections = []
    for ranks, before, after in pair_programs(old, new):
        found = hunks(*comparable_lines(before, after)) if before and after else [on_one_side(ranks[0], bool(before))]
        if found:
            sections.append(Section(ranks, found))
    return Difference(sections)


def on_one_side(rank: int, is_old: bool) -> Hunk:
    return Hunk("only on one side", [f"{'-' if is_old else '+'}the program of rank {rank}"])


def pair_programs(old: Programs, new: Programs) -> Iterator[tuple[list[int], Program | None, Program | None]]:
    """Two single programs are compared whatever they are; otherwise each rank meets its like."""
    sides = [[side] if isinstance(side, Program) else side for side in (old, new)]
    if len(sides[0]) == len(sides[1]) == 1:
        (before,), (after,) = sides
        yield [after.rank] if after.rank is not None and before.rank == after.rank else [], before, after
        return
    olds, news = map(_by_rank, sides)
    for rank in sorted(olds.keys() | news.keys()):
        yield [rank], olds.get(rank), news.get(rank)


def _by_rank(programs: Iterable[Program]) -> dict[int, Program]:
    found: dict[int, Program] = {}
    for program in programs:
        if program.rank is None:
            hint = "give two programs, or two folders of rank programs; `--only comm` takes one of each"
            raise InputError("a whole program cannot be compared with several", Location(program.source), hint)
        if found.setdefault(program.rank, program) is not program:
            hint = "give each rank once"
            raise InputError(f"there are two programs of rank {program.rank}", Location(program.source), hint)
    return found
