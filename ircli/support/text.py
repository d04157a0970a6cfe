"""How every message and report formats counts, ranks, and names from a user's file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

# What a CI runner obeys in a log: `::error` at the start of a line, and `##[error]` or `##vso[task]` anywhere.
_CI_COMMAND = r"(?m)^ *:(?=:)|##(?=\w*\[)"


def format_count(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def format_ranks(ranks: Iterable[int], most: int | None = 6) -> str:
    """`0-3, 8`. Beyond `most` runs of ranks, the rest is only counted."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    return text if most is None or len(runs) <= most else f"{text}, ... ({len(ordered):,} in all)"


def name_ranks(ranks: Sequence[int], most: int | None = 6) -> str:
    """`rank 2`, `ranks 0-3`."""
    return f"rank{'' if len(ranks) == 1 else 's'} {format_ranks(ranks, most)}"


def format_group(members: Sequence[int]) -> str:
    """`[4, 0, 2]`: in their own order, which matters in a group."""
    shown = members if len(members) <= 8 else [*members[:6], "...", members[-1]]
    return f"[{', '.join(map(str, shown))}]"


def shorten(text: str, most: int) -> str:
    """At most `most` characters. The middle goes, since names and paths differ at their ends."""
    kept = (most - 3) // 2
    return text if len(text) <= most else f"{text[:kept]}...{text[-kept:]}"


def escape_controls(text: str) -> str:
    """Text from a user's file, on one line and with nothing that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_for_log(text: str) -> str:
    """Lines for a terminal or a log. No name in them can steer the terminal, or give CI a command."""
    lines = "\n".join(map(escape_controls, text.split("\n")))
    return re.sub(_CI_COMMAND, lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):x}", lines)


def align_columns(rows: Iterable[Sequence[str]], alignment: str) -> list[str]:
    """The rows as aligned lines. `alignment` has a `<` or a `>` per column."""
    cells = [list(map(escape_controls, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths) if width).rstrip()
        for row in cells
    ]


_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def quote_string(text: str) -> str:
    """`text` in double quotes and on one line, with escapes that the text form and YAML read alike."""
    if text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    return f'"{"".join(map(_escape_character, text))}"'


def _escape_character(character: str) -> str:
    if character in _ESCAPES or character.isprintable():
        return _ESCAPES.get(character, character)
    code = ord(character)
    if 0xD800 <= code <= 0xDFFF:  # stands for a byte of a file's name that is not UTF-8
        return "\ufffd"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
