"""A verdict on one screen: as Markdown for a pull request, and as the text that `report --baseline` prints."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from ircli.report import markdown
from ircli.report.baseline.comparison import Change, Comparison
from ircli.report.baseline.reading import FIGURES, SavedStage
from ircli.report.collective_table import Row, sort_by_bytes
from ircli.report.cost.figures import TITLES, format_amount, format_growth
from ircli.report.cost.verdict import CostVerdict
from ircli.report.layout_text import describe_mesh
from ircli.report.terminal import Page
from ircli.support.text import escape_controls, format_count, format_ranks, shorten
from ircli.support.units import format_bytes

MOST_BYTES = 7900  # of the Markdown
_MOST_ROWS = 8
_ROW_HEADER = ("module", "phase", "line", "reason")
_LONGEST_NAME, _LONGEST_WORDS = 80, 240


class _Section(NamedTuple):
    """Lines, and then a table. A cell beyond the `alignment` is a reason, which a terminal shows below its row."""

    title: str
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    alignment: str = ""
    rows: Sequence[Sequence[str]] = ()
    left_out: int = 0


def render_markdown(verdict: CostVerdict) -> str:
    """Each name is of bounded length, so with few enough rows any verdict fits."""
    for most in range(_MOST_ROWS, -1, -1):
        blocks = []
        for index, section in enumerate(_Comment(verdict, most, as_markdown=True).sections()):
            blocks += [
                f"{'####' if index else '###'} {section.title}",
                "\n".join(f"- {line}" for line in section.lines),
            ]
            if section.rows:
                blocks.append(markdown.table(section.header, section.rows, section.alignment))
            if section.left_out:
                blocks.append(f"... and {section.left_out:,} more, which `--json` lists.")
        text = "\n\n".join(filter(None, blocks)) + "\n"
        if len(text.encode()) <= MOST_BYTES:
            break
    return text


def render_text(verdict: CostVerdict) -> Text:
    page = Page()
    for section in _Comment(verdict, _MOST_ROWS, as_markdown=False).sections():
        page.heading(section.title)
        for line in section.lines:
            page.line(f"  {line}")
        if section.rows:
            page.table(section.header[: len(section.alignment)], section.alignment, section.rows)
        if section.left_out:
            page.line(f"  ... and {section.left_out:,} more, which --json lists", "dim")
    return page.text()


class _Comment:
    """No section has more than `most` rows. All text from a program or a baseline passes `name` or `words`."""

    def __init__(self, verdict: CostVerdict, most: int, as_markdown: bool) -> None:
        self.verdict, self.most, self.as_markdown = verdict, most, as_markdown

    def name(self, text: str | None) -> str:
        short = shorten(escape_controls(text or ""), _LONGEST_NAME)
        return markdown.code(short) if self.as_markdown else short

    def words(self, text: str) -> str:
        short = shorten(escape_controls(text), _LONGEST_WORDS)
        return markdown.prose(short) if self.as_markdown else short

    def sections(self) -> Iterator[_Section]:
        """On a terminal, the checks and the warnings go to standard error instead."""
        comparison = self.verdict.comparison
        yield self._head()
        if comparison:
            sections = [self._causes, self._changed_figures, self._changed_stages, self._changed_collectives]
            body = [section(comparison) for section in sections]
        else:
            body = [self._figures(), self._stages(), self._collectives()]
        body += [self._warnings(), self._notes()] if self.as_markdown else [self._notes()]
        yield from (section for section in body if section.lines or section.rows or section.left_out)

    def _list(self, title: str, lines: Sequence[str]) -> _Section:
        return _Section(title, lines[: self.most], left_out=len(lines[self.most :]))

    def _table(self, title: str, header: Sequence[str], alignment: str, rows: Sequence[Sequence[str]]) -> _Section:
        return _Section(title, (), header, alignment, rows[: self.most], len(rows[self.most :]))

    def _head(self) -> _Section:
        verdict, comparison = self.verdict, self.verdict.comparison
        title = f"Cost of {self.name(verdict.report.source.name)}"
        title += f" against {self.name(comparison.old.file)}" if comparison else ""
        title += f": {verdict.status}" if verdict.checks else ""
        if not self.as_markdown:
            return _Section(title)
        shown = [*verdict.budgets, *(check for check in verdict.increases if check.status != "passed")]
        shown.sort(key=lambda check: ("failed", "undecided", "passed").index(check.status))
        lines = [f"**{check.status.capitalize()}:** {self.words(check.summary)}" for check in shown]
        if verdict.fatal:
            lines.insert(0, f"**Failed:** {format_count(len(verdict.fatal), 'fatal warning')}")
        return self._list(title, lines)

    def _causes(self, comparison: Comparison) -> _Section:
        lines = [
            f"{self.name(what)}: {self.name(old) or 'none'} -> {self.name(new) or 'none'}"
            for what, old, new in comparison.causes
        ]
        if not lines and comparison.old.configuration and comparison.new.configuration:
            changed = comparison.collectives or any(change.difference for change in comparison.figures)
            same = "the mesh, sizes, plan, inputs and numbers of ops are the same"
            cause = "The operands, attributes or order of ops" if changed else "Nothing that changes the cost"
            lines = [f"{cause}: {same}."]
        return self._list("What was changed", lines)

    def _figures_title(self) -> str:
        source, cluster = self.verdict.report.source, self.verdict.report.cluster
        world = self.words(format_count(source.world, "rank") + describe_mesh(source.mesh))
        return f"At most per rank: {world}, cluster {self.name(cluster.name)}"

    def _label(self, figure: str, part: str | None) -> str:
        if part is None:
            return f"**{TITLES[figure]}**" if self.as_markdown else TITLES[figure]
        indent = "&emsp;" if self.as_markdown else "  "
        if figure == "recv_bytes":
            return f"{indent}along {self.name(part) or 'no named axis'}"
        return indent + self.words("MFU" if part == "mfu" else part)

    def _busiest(self, figure: str, part: str | None) -> str:
        """The ranks that reach the figure. If they are others now, then so are those whose parts are compared."""
        comparison = self.verdict.comparison
        sides = [comparison.old, comparison.new] if comparison else [self.verdict.present]
        ranks = [format_ranks(side.busiest.get(figure, ()), 1) for side in sides if part is None]
        return " -> ".join(dict.fromkeys(filter(None, ranks)))

    def _figures(self) -> _Section:
        present, rows, left_out = self.verdict.present, [], 0
        for figure in FIGURES:
            parts = sorted(present.parts.get(figure, {}).items(), key=lambda part: -part[1])
            parts = [(part, amount) for part, amount in parts if amount]
            for part, amount in [(None, present.figures[figure]), *parts[: self.most]]:
                rows.append(
                    [self._label(figure, part), format_amount(figure, amount, part), self._busiest(figure, part)]
                )
            left_out += len(parts[self.most :])
        return _Section(self._figures_title(), (), ["figure", "amount", "on ranks"], "<><", rows, left_out)

    def _changed_figures(self, comparison: Comparison) -> _Section:
        rows, left_out = list[list[str]](), 0
        for change in comparison.figures:
            parts = [part for part in comparison.parts_of(change.figure) if _is_notable(part, change)]
            rows += map(self._change_cells, [change, *parts[: self.most]])
            left_out += len(parts[self.most :])
        header = ["figure", "baseline", "now", "change", "", "on ranks"]
        return _Section(self._figures_title(), (), header, "<>>>><", rows, left_out)

    def _change_cells(self, change: Change) -> list[str]:
        figure, part, old, new = change
        difference = growth = ""
        if change.difference:
            difference = ("-" if change.difference < 0 else "+") + format_amount(figure, abs(change.difference), part)
            growth = format_growth(change.growth)
            if figure == "step_time_s" and part:  # a percentage already
                difference, growth = difference.replace("%", " points"), ""
        elif old is not None and new is not None:
            difference = "none"
        amounts = [format_amount(figure, amount, part) for amount in (old, new)]
        return [self._label(figure, part), *amounts, difference, growth, self._busiest(figure, part)]

    def _modules(self, stage: SavedStage | None) -> str:
        return self.name(", ".join(stage.modules)) if stage else "none"

    def _stages(self) -> _Section:
        stages = self.verdict.present.stages or {}
        rows = [
            [self.name(place), self._modules(each), format_bytes(each.param_bytes)] for place, each in stages.items()
        ]
        return self._table("Stages", ["stage", "modules", "parameters"], "<<>", rows)

    def _changed_stages(self, comparison: Comparison) -> _Section:
        if comparison.old.stages is None:
            return self._stages()
        if not comparison.stages:
            starts = [stage.first for stage in comparison.old.stages.values()][1:]
            return self._list("Stages", [f"Cut as before, at {self.name(', '.join(starts))}."] if starts else [])
        rows = []
        for place, *sides in comparison.stages:
            held = " -> ".join(dict.fromkeys(format_bytes(side.param_bytes if side else 0) for side in sides))
            rows.append([self.name(place), *map(self._modules, sides), held])
        return self._table("Stages", ["stage", "baseline", "now", "parameters"], "<<<>", rows)

    def _row_cells(self, row: Row) -> list[str]:
        return [self.name(row.module), self.words(row.phase), self.name(row.line), self.words(row.reason)]

    def _collectives(self) -> _Section:
        rows = [
            [self.name(row.label), f"{row.calls:,}", format_bytes(row.nbytes), *self._row_cells(row)]
            for row in sort_by_bytes(self.verdict.present.collectives or ())
        ]
        return self._table("Collectives", ["op", "times", "receives", *_ROW_HEADER], "<>><<<", rows)

    def _changed_collectives(self, comparison: Comparison) -> _Section:
        if not comparison.collectives and comparison.old.collectives and comparison.named_alike:
            return self._list("Collectives", ["None came, went or changed."])
        rows = []
        for change in comparison.collectives:
            row, growth = change.row, change.growth
            times = " -> ".join(dict.fromkeys(f"{calls:,}" for calls in (change.old_calls, row.calls)))
            received = ("-" if growth < 0 else "+") + format_bytes(abs(growth)) if growth else "0 B"
            rows.append([change.verb, self.name(row.label), times, received, *self._row_cells(row)])
        return self._table("Collectives", ["", "op", "times", "change", *_ROW_HEADER], "<<>><<<", rows)

    def _warnings(self) -> _Section:
        """Fatal ones first. One that the baseline has too is no news."""
        verdict = self.verdict
        known = verdict.comparison.old.warnings if verdict.comparison else ()
        others = [each for each in verdict.warnings if each not in verdict.fatal]
        lines = []
        for each in [*verdict.fatal, *(each for each in others if (each.code, each.module) not in known)]:
            where = f" at {self.name(str(each.location))}" if each.location else ""
            lines.append(
                f"{'**Fatal:** ' * (each in verdict.fatal)}{self.name(each.code)}{where}: {self.words(each.message)}"
            )
        return self._list("Warnings", lines)

    def _notes(self) -> _Section:
        comparison, notes = self.verdict.comparison, self.verdict.present.notes
        if comparison:
            known = set(map(_without_numbers, comparison.old.notes))
            notes = [*comparison.notes, *(note for note in notes if _without_numbers(note) not in known)]
        return self._list("Notes", [f"{self.words(note[:1].upper() + note[1:])}." for note in notes])


def _is_notable(part: Change, whole: Change) -> bool:
    """Whether the change of a part shows in its own digits, or explains that of its figure."""
    if part.figure == "step_time_s":
        return abs(part.difference) >= 0.001
    return abs(part.growth) >= 0.001 or abs(part.difference) >= 0.01 * abs(whole.difference) > 0


def _without_numbers(note: str) -> str:
    return re.sub(r"[0-9][0-9,]*", "", note)
