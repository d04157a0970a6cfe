"""Finds a program that was printed into a log, among other lines and perhaps behind a prefix on each of its own.

Nothing between a program's first and last line is ever dropped: a foreign line there is left for the parser to refuse.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ircli.support.errors import InputError, Location


class _Printed(NamedTuple):
    """Patterns for the lines of one form."""

    first: str
    second: str
    statement: str  # what no log says right after a program
    beside: str | None = None  # lines of the program that stand before and after its braces
    joins: bool = False  # whether several programs are one stream


_PADDLE_OP = r'\([%\w, ]*\) = "\w+\.'
_OWN_STATEMENT = r"(?:dim|mesh|group|plan|stands_for|input|param|output|update) |(?:.+ = )?\w+\(.*\)"
_FORMS = (
    _Printed(r"\{$", _PADDLE_OP, _PADDLE_OP),
    _Printed(
        r'(?:\bmodule (?:@|attributes\b|(?=\{))|"builtin\.module"\().*\{$',
        r'"?\b(?:func\.func|sdy\.mesh)\b',
        r'"?(?:func\.func|return)\b|%',
        beside=r"#\w+ = .*|\bat #loc\d+$",
    ),
    _Printed(r"\bircli \d+(?: +#.*)?$", r"\bprogram .*\{$", _OWN_STATEMENT, joins=True),
)
_Found = dict[int, str]  # a program's own text, by the index of its line


def extract_from_log(text: str, file: str) -> str:
    """`text` with all but its program blanked, so that lines keep their numbers. Text that holds none is left."""
    forms = [form for form in _FORMS if re.search(form.second, text, re.MULTILINE)]
    lines = [line.rstrip() for line in re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text).split("\n")] if forms else []
    found = [(form, program) for form in forms for program in _find_programs(lines, form)]
    if not found:
        return text
    if not all(form.joins for form, _ in found):
        found = [_choose_program(found, file)]
    kept = {index: line for _, program in found for index, line in program.items()}
    return "\n".join(kept.get(index, "") for index in range(max(kept) + 1)) + "\n"


def _choose_program(found: Sequence[tuple[_Printed, _Found]], file: str) -> tuple[_Printed, _Found]:
    """Every rank of a job may have printed the same program."""
    different = {tuple(map(str.strip, program.values())): min(program) + 1 for _, program in reversed(found)}
    if len(different) > 1:
        starts = sorted(different.values())
        listed = ", ".join(map(str, starts[:8])) + (", ..." if len(starts) > 8 else "")
        message = f"this log holds {len(starts)} different programs, which start on lines {listed}"
        raise InputError(message, Location(file, starts[1]), "cut out the one that you mean")
    return found[0]


def _find_programs(lines: Sequence[str], form: _Printed) -> Iterator[_Found]:
    filled = [index for index, line in enumerate(lines) if line]
    opens, end = re.compile(form.first).search, -1
    for start, following in pairwise(filled):
        first = start > end and opens(lines[start])
        second = first and re.search(form.second, lines[following])
        if first and second and not re.match(r"\s*(?:#(?!\d)|//)", lines[following]):  # a comment is no log
            prefix = _compile_prefix(lines[following][: second.start()])
            depth = 1 if first[0].endswith("{") else 0
            program = {start: first[0], **_read_body(lines, start, depth, prefix, form)}
            end = max(program)
            before = _read_beside(lines, range(start - 1, -1, -1), form)
            yield before | program | _read_beside(lines, range(end + 1, len(lines)), form)


def _compile_prefix(lead: str) -> re.Pattern[str]:
    """What stands before every line, given what stands before one. Times and counters in it change."""
    parts = re.findall(r"\d+|\S", lead)
    return re.compile("".join(r"\s*+" + (r"\d++" if part.isdigit() else re.escape(part)) for part in parts))


def _read_body(lines: Sequence[str], start: int, depth: int, prefix: re.Pattern[str], form: _Printed) -> _Found:
    """The lines after `start` up to the closing brace. If the program seems to go on after it, all of them."""

    def strip_prefix(index: int) -> str:
        lead = prefix.match(lines[index])
        return lines[index][lead.end() if lead else 0 :].lstrip()

    found: _Found = {}
    for index in range(start + 1, len(lines)):
        if not (line := strip_prefix(index)):
            continue
        if found and depth <= 0 and not re.match(rf"\}}|{form.statement}", line):
            break
        found[index] = line
        if line.endswith("{"):
            depth += 1
        if line.startswith("}"):
            depth -= 1
    return found


def _read_beside(lines: Sequence[str], outwards: range, form: _Printed) -> _Found:
    found: _Found = {}
    for index in outwards:
        if not form.beside or not (own := re.search(form.beside, lines[index])):
            break
        found[index] = own[0]
    return found
