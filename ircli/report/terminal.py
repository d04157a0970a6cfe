"""Text for a terminal: headings and aligned tables. It spares start-up the import of rich."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ircli.report.collective_table import Row
from ircli.support.text import align_columns, escape_controls, escape_for_log
from ircli.support.units import format_bytes

if TYPE_CHECKING:
    from rich.text import Text


class Page:
    """Each of the `lines` has a style: none, bold, dim or a colour."""

    def __init__(self) -> None:
        self.lines: list[tuple[str, str]] = []

    def line(self, text: str, style: str = "") -> None:
        self.lines.append((escape_for_log(escape_controls(text)), style))

    def heading(self, text: str) -> None:
        if self.lines:
            self.line("")
        self.line(text, "bold")

    def table(
        self, header: Sequence[str], alignment: str, rows: Sequence[Sequence[str]], most: int | None = None
    ) -> None:
        """At most `most` rows. A cell beyond the header's goes, unless it is empty, on a line below its row."""
        shown = rows[:most]
        first, *others = align_columns([header, *(row[: len(header)] for row in shown)], alignment)
        self.line(f"  {first}", "dim")
        for text, row in zip(others, shown):
            self.line(f"  {text}")
            for remark in filter(None, row[len(header) :]):
                self.line(f"      {remark}", "cyan")
        self.left_out(len(rows) - len(shown))

    def left_out(self, count: int) -> None:
        if count > 0:
            self.line(f"  ... and {count:,} more", "dim")

    def collectives(self, rows: Sequence[Row], most: int | None = None) -> None:
        """Each with its reason. The columns for modules and phases are left out where they would say nothing."""
        module = "module" if any(row.module for row in rows[:most]) else ""
        phase = "phase" if any(row.phase != "forward" for row in rows[:most]) else ""
        cells = [
            [r.label, f"{r.calls:,}", format_bytes(r.nbytes), r.module, r.phase if phase else "", r.line, r.reason]
            for r in rows
        ]
        self.table(["op", "times", "receives", module, phase, "line"], "<>><<<", cells, most)

    def text(self) -> Text:
        from rich.text import Text

        return Text("\n").join(Text(*line) for line in self.lines)
