"""A verdict for the terminal."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ircli.support.text import escape_for_log
from ircli.verify.verdict import Verdict

if TYPE_CHECKING:
    from rich.text import Text

_SHOWN = 4  # findings of one code: a single fault can spoil every output
_COLOURS = {"passed": "green", "failed": "bold red", "undecided": "yellow", "skipped": "dim"}


def render_verdict(verdict: Verdict) -> Text:
    """Something for a rich console to print. Names in it are plain text, never markup or terminal codes."""
    from rich.text import Text

    text = Text()

    def line(content: str, style: str = "") -> None:
        text.append(escape_for_log(content) + "\n", style)

    for name, (status, findings, notes, *_) in verdict.outcomes.items():
        text.append(f"{name:<10} ").append(status, _COLOURS[status])
        line(f": {notes[0]}" if status == "skipped" and notes else "", "dim")
        counts: Counter[str] = Counter()
        for finding in findings:
            counts[finding.code] += 1
            if counts[finding.code] <= _SHOWN:
                line("  " + str(finding).replace("\n", "\n  "))
        for code in (code for code in counts if counts[code] > _SHOWN):
            line(f"  and more of [{code}], which --json lists", "dim")
        for note in notes[status == "skipped" :]:
            line(f"  note: {note}", "dim")
    if verdict.blame:
        line(verdict.blame, "bold")
    doubtful = verdict.exit_code or "undecided" in verdict.checks.values()
    return text.append(verdict.conclusion, "bold red" if verdict.exit_code == 1 else "yellow" if doubtful else "bold")
