"""Markdown in which users' text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ircli.support.text import escape_controls

# GitHub makes mentions, references, emoji and links of these, and no backslash stops it.
_AUTOLINKED = re.compile(r"@\w|#\d|GH-\d|:[\w+-]+:|://|www\.", re.IGNORECASE).search


def code(value: object) -> str:
    """A code span that nothing inside it can end."""
    text = escape_controls(str(value or ""))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return text and f"{fence}{padding}{text}{padding}{fence}"


def prose(text: str) -> str:
    """Plain words, in which names may stand between backticks."""
    parts = re.split(r"(`[^`]+`)(?!`)", escape_controls(text))
    if any(map(_AUTOLINKED, parts[::2])):
        return code(text)
    return "".join(part if i % 2 else re.sub(r"[\\`*_\[\]<>&~$]", r"\\\g<0>", part) for i, part in enumerate(parts))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], alignment: str = "") -> str:
    """The cells are Markdown already. `alignment` has a `<` or a `>` per column, and is `<` where it ends."""
    rule = ["---:" if side == ">" else "---" for side in alignment.ljust(len(header))]
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)
