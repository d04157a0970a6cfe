"""The report as one page that needs nothing else. Its size follows the classes of ranks, not their number."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from ircli.cost.step_time import ASSUMPTIONS, Estimate
from ircli.formats.native.text import Printer
from ircli.ir import Program
from ircli.report.collective_table import Row, sort_by_bytes
from ircli.report.cost.bars import KINDS, BarRow, bar_rows, describe_busiest, describe_error
from ircli.report.cost.budgets import tensor_cells
from ircli.report.cost.html import charts
from ircli.report.cost.html.markup import Content, left_out, table, tag, verbatim
from ircli.report.cost.html.mesh import traffic_table
from ircli.report.cost.summary import CostSummary, RankCost
from ircli.report.layout_text import describe_mesh
from ircli.support.text import format_count, name_ranks
from ircli.support.units import format_bytes, format_flops, format_seconds

_MOST_CLASSES = 32
_MOST_LINES = 1500
_MOST_TENSORS = 6
_NOTHING_FROM_OUTSIDE = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def render(report: CostSummary) -> str:
    script = verbatim("script", _asset("page.js"))
    return write_page(f"{report.source.name}: ircli report", *_sections(report), script)


def write_page(title: str, *body: Element) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("meta", http_equiv="Content-Security-Policy", content=_NOTHING_FROM_OUTSIDE),
        tag("title", title),
        verbatim("style", _asset("page.css")),
    )
    page = tag("html", head, tag("body", *body), lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _sections(report: CostSummary) -> Iterator[Element]:
    yield _header(report)
    rows = bar_rows(report)
    shown = rows[:_MOST_CLASSES]
    classes = [(row.ranks, row.cost) for row in shown] or [([report.fullest.program.rank or 0], report.fullest)]
    picker = _Picker(classes)
    if report.estimate and report.estimate.step_time:
        yield _schedule(report.estimate, shown, len(rows))
        yield _memory(report, report.estimate, shown, picker)
    if len(report.source.mesh.ranks) > 1 or report.by_axes:
        yield _section("mesh", "Mesh", traffic_table(report))
    if report.rows:
        yield _collectives(report)
    yield _programs(report, [cost for _, cost in classes], picker)


def _section(name: str, heading: str, *content: Element, beside: Sequence[Element] = ()) -> Element:
    return tag("section", tag("div", tag("h2", heading), *beside, class_="heading"), *content, id=name)


class _Picker:
    """Chooses the class of ranks that the page shows; at first the one that holds most. See page.js."""

    def __init__(self, classes: Sequence[tuple[list[int], RankCost]]) -> None:
        self.labels = [name_ranks(ranks, 3) for ranks, _ in classes]
        self.chosen = max(range(len(classes)), key=lambda index: classes[index][1].memory.peak)

    def menu(self) -> Element:
        options = [tag("option", label, value=index) for index, label in enumerate(self.labels)]
        options[self.chosen].set("selected", "")
        return tag("select", *options, aria_label="Ranks to show", autocomplete="off")

    def panel(self, index: int, *content: Element) -> Element:
        return tag("div", *content, data_panel=index, **({} if index == self.chosen else {"hidden": ""}))


def _header(report: CostSummary) -> Element:
    source, estimate, on = report.source, report.estimate, f"{report.cluster.name} estimate"
    figures = [
        (estimate and format_seconds(estimate.step_time), f"step, {on}"),
        (estimate and f"{estimate.mfu:.1%}", f"MFU, {on}"),
        (report.tokens_per_second and f"{report.tokens_per_second:,.0f}", f"tokens per second, {on}"),
        (report.bubble is not None and f"{report.bubble:.1%}", "pipeline bubble"),
        (format_bytes(report.peak_memory_bytes), "peak memory of a rank"),
        (format_bytes(report.recv_bytes), "received by a rank"),
        (format_flops(report.matmul_flops), "matrix products of a rank"),
    ]
    tiles = [tag("div", tag("strong", figure), meaning) for figure, meaning in figures if figure]
    remarks = [describe_error(report.cluster), *(f"Note: {note}." for note in report.notes)]
    for lint in report.warnings:
        remarks.append(f"Warning in {lint.module}: {lint.message}." if lint.module else f"Warning: {lint.message}.")
    return tag(
        "header",
        tag("h1", source.name, tag("span", f"{format_count(source.world, 'rank')}{describe_mesh(source.mesh)}")),
        tag("div", *tiles, class_="tiles"),
        *(tag("p", remark, class_="remark") for remark in remarks),
    )


def _schedule(estimate: Estimate, rows: Sequence[BarRow], count: int) -> Element:
    kinds = {bar.kind for row in rows for bar in row.bars}
    words = f"{describe_busiest(estimate)} The estimate assumes that {'; '.join(ASSUMPTIONS)}."
    return _section(
        "schedule",
        "Schedule",
        charts.schedule(rows, estimate.step_time),
        *left_out(count - len(rows), "more classes of ranks"),
        tag("p", words, class_="aside"),
        beside=[charts.legend(kind for kind in KINDS if kind in kinds)],
    )


def _memory(report: CostSummary, estimate: Estimate, rows: Sequence[BarRow], picker: _Picker) -> Element:
    header = ["at the peak", "tensors", "such as", "role", "module", "line"]
    panels = [
        picker.panel(
            index,
            charts.memory(row, estimate.step_time, report.peak_memory_bytes),
            table(header, "><<<<<", tensor_cells(row.cost.memory.list_tensors()), _MOST_TENSORS),
        )
        for index, row in enumerate(rows)
    ]
    return _section("memory", "Memory", *panels, beside=[picker.menu(), charts.legend(list(report.memory))])


def _collectives(report: CostSummary) -> Element:
    cells: list[list[Content]] = [
        [row.label, f"{row.calls:,}", format_bytes(row.nbytes), row.phase, _cause(row)]
        for row in sort_by_bytes(report.rows)
    ]
    header = ["op", "times", "receives", "phase", "where and why"]
    return _section("collectives", "Collectives, at most per rank", table(header, "<>><<", cells))


def _cause(row: Row) -> Element:
    return tag("div", row.module, tag("span", row.line), tag("p", row.reason), class_="cause")


def _programs(report: CostSummary, costs: Sequence[RankCost], picker: _Picker) -> Element:
    whole = [tag("div", *_listing("The whole program", report.source))] if report.origins else []
    ranks = [picker.panel(i, *_listing(f"Rank {cost.program.rank}", cost.program)) for i, cost in enumerate(costs)]
    return _section("programs", "Programs", tag("div", *whole, *ranks, class_="side-by-side"), beside=[picker.menu()])


def _listing(title: str, program: Program) -> list[Element]:
    lines = Printer(program).text().splitlines()
    text = verbatim("pre", "\n".join(_shorten_line(line) for line in lines[:_MOST_LINES]))
    return [tag("h3", title), text, *left_out(len(lines) - _MOST_LINES, "more lines")]


def _shorten_line(line: str, most: int = 300) -> str:
    return line if len(line) <= most else f"{line[:most]} ..."
