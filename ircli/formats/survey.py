"""Reading a program in order to show it, whatever is wrong with its ops, its sizes or its plan."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ircli.formats.options import ReadOptions
from ircli.formats.plan.apply import Plan, apply_plan, merged_keys, read_for
from ircli.formats.unsupported import Omissions
from ircli.ir import Program
from ircli.support.errors import InputError, Location, suggest
from ircli.support.files import display_name


class LenientRead(NamedTuple):
    """`keys` is the plan as it is written. If it does not fit, `error` says why, and `program` is without it.

    `ranks` are those whose programs are at the path, and `unplanned` is the program as it was read.
    """

    program: Program
    gaps: Omissions
    keys: Mapping[str, Any]
    error: InputError | None
    ranks: list[int]
    unplanned: Program


def read_leniently(path: str | Path, plan: Plan, options: ReadOptions, rank: int | None = None) -> LenientRead:
    """Of several rank programs, that of `rank` or else the first."""
    gaps = Omissions()
    try:
        programs = read_for(plan, path, options._replace(gaps=gaps))
    except InputError as error:
        if gaps.dynamic and error.hint is None:
            error.hint = f"the dynamic sizes of {', '.join(gaps.dynamic)} were guessed; give them with --shape"
        raise
    ranks = [program.rank for program in programs if program.rank is not None]
    if rank is not None and rank not in ranks:
        hint = suggest(rank, map(str, ranks)) if ranks else "this is a whole program: partition it first"
        raise InputError(f"there is no program of rank {rank} here", Location(display_name(path)), hint)
    program = programs[0 if rank is None else ranks.index(rank)]
    keys = merged_keys(program, plan) if program.rank is None else {}
    try:
        return LenientRead(apply_plan(program, plan), gaps, keys, None, ranks, program)
    except InputError as error:
        return LenientRead(program, gaps, keys, error, ranks, program)
