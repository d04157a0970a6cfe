"""Reading a program in order to show it, whatever is wrong with its ops, its sizes or its plan."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ircli.formats.options import ReadOptions
from ircli.formats.plan.apply import apply_plan, read_on_mesh
from ircli.formats.plan.overrides import Overrides
from ircli.formats.unsupported import Omissions
from ircli.ir import Program
from ircli.ir.plan import Plan
from ircli.ir.program import NO_PLAN
from ircli.support.errors import InputError, Location, suggest
from ircli.support.files import display_name


class LenientRead(NamedTuple):
    """`plan` has all keys as they are written. If it does not fit, `error` says why, and `program` is without it.

    `ranks` are those whose programs are at the path, and `unplanned` is the program as it was read.
    """

    program: Program
    omissions: Omissions
    plan: Plan
    error: InputError | None
    ranks: list[int]
    unplanned: Program


def read_leniently(
    path: str | Path, overrides: Overrides, options: ReadOptions, rank: int | None = None
) -> LenientRead:
    """Of several rank programs, that of `rank` or else the first."""
    omissions = Omissions()
    try:
        programs = read_on_mesh(path, overrides, options._replace(omissions=omissions))
    except InputError as error:
        if omissions.dynamic and error.hint is None:
            error.hint = f"the dynamic sizes of {', '.join(omissions.dynamic)} were guessed; give them with --shape"
        raise
    ranks = [program.rank for program in programs if program.rank is not None]
    if rank is not None and rank not in ranks:
        hint = suggest(rank, map(str, ranks)) if ranks else "this is a whole program: partition it first"
        raise InputError(f"there is no program of rank {rank} here", Location(display_name(path)), hint)
    program = programs[0 if rank is None else ranks.index(rank)]
    plan = overrides.merge(program.plan) if program.rank is None else NO_PLAN
    try:
        return LenientRead(apply_plan(program, overrides), omissions, plan, None, ranks, program)
    except InputError as error:
        return LenientRead(program, omissions, plan, error, ranks, program)
