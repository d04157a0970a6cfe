"""Reading and writing programs. Importing this package registers the ops, and imports neither numpy nor yaml."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import ircli.ops  # noqa: F401
from ircli.formats.detect import parse_all
from ircli.formats.native.text.printer import Printed, Printer
from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.plan.apply import apply_plan
from ircli.ir import Program
from ircli.ir.rank_classes import class_member, coordinates, rank_at
from ircli.support.errors import InputError, Location, suggest
from ircli.support.progress import advance_progress, report_progress

__all__ = ["FORMS", "ReadOptions", "form_of", "member_writers", "parse_program", "write"]

FORMS = ("text", "yaml")


def parse_program(text: str, name: str = "<string>", options: ReadOptions = NO_OPTIONS) -> Program:
    """The one program in a file's content, in any textual form that ircli reads."""
    programs = parse_all(text, name, options)
    if len(programs) > 1:
        message = f"there are {len(programs)} programs here, where one is needed"
        raise InputError(message, Location(name), "name a file that holds one program")
    return apply_plan(programs[0])


@report_progress("write")
def write(program: Program, form: str = "text", *, origins: bool = True) -> str:
    """The program in the form `text` or `yaml`. Rank programs of one form can be joined into a stream.

    Without `origins`, locations, modules, phases and reasons are left out.
    """
    if form_of(None, form) == "text":
        return Printer(program, origins).text()
    from ircli.formats.native.yaml_writer import write_yaml

    return write_yaml(program, origins)


def member_writers(first: Program, form: str, printed: Printed | None = None) -> dict[int, Callable[[], str]]:
    """For each rank that a program stands for, what writes that rank's own. Common lines are made once."""
    shared = {} if printed is None else printed

    @report_progress("write")
    def text(steps: Sequence[int]) -> str:
        program = class_member(first, steps) if steps else first
        advance_progress()
        if form != "text":
            return write(program, form)
        # Members add lines of their own, which nothing would read again.
        return Printer(program, True, dict(shared) if any(steps) else shared).text()

    return {rank_at(first, steps): partial(text, steps) for steps in coordinates(first.stands_for)}


def form_of(path: str | Path | None, format_flag: str | None = None) -> str:
    """The form to write: the one asked for, or else the one that the file's suffix stands for."""
    if format_flag is None:
        return "yaml" if str(path).lower().removesuffix(".gz").endswith((".yaml", ".yml")) else "text"
    if format_flag not in FORMS:
        raise InputError(f"unknown form {format_flag!r}", hint=suggest(format_flag, FORMS))
    return format_flag
