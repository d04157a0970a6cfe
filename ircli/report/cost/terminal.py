"""The text that `ircli report` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from ircli.cost.step_time import ASSUMPTIONS, Estimate
from ircli.report.collective_table import sort_by_bytes
from ircli.report.cost.bars import KINDS, Bar, bar_rows, describe_busiest, describe_error
from ircli.report.cost.summary import CostSummary
from ircli.report.layout_text import describe_mesh
from ircli.report.terminal import Page
from ircli.support.text import format_count, format_ranks
from ircli.support.units import format_bytes, format_flops, format_seconds

_COLUMNS = 72
_MOST_ROWS = 16


def render_cost(report: CostSummary) -> Text:
    page, source = Page(), report.source
    page.heading(f"{source.name}: {format_count(source.world, 'rank')}{describe_mesh(source.mesh)}")
    received, flops = format_bytes(report.recv_bytes), format_flops(report.matmul_flops)
    page.line(f"  In one run a rank receives at most {received}, and does at most {flops} of matrix products.")
    split = ", ".join(f"{role} {format_bytes(nbytes)}" for role, nbytes in report.memory.items() if nbytes)
    page.line(f"  It holds at most {format_bytes(report.peak_memory_bytes)}{split and ': '}{split}.")
    if report.bubble:
        page.line(f"  The pipeline's bubble is {report.bubble:.1%} of the step.")
    for note in report.notes:
        page.line(f"  Note: {note}.", "yellow")
    if report.estimate and report.estimate.step_time:
        _write_estimate(page, report, report.estimate)
    page.heading("Per rank")
    cells = [
        [format_ranks(ranks), format_bytes(got), format_flops(work), format_bytes(held)]
        for (got, work, held), ranks in report.alike.items()
    ]
    page.table(["ranks", "receives", "matrix products", "peak memory"], "<>>>", cells)
    if report.rows:
        page.heading("Per mesh axis, at most per rank")
        cells = [["*".join(axes) or "(unnamed)", format_bytes(nbytes)] for axes, nbytes in report.by_axes.items()]
        page.table(["axes", "receives"], "<>", cells)
        page.heading("Collectives, at most per rank")
        page.collectives(sort_by_bytes(report.rows))
    return page.text()


def _write_estimate(page: Page, report: CostSummary, estimate: Estimate) -> None:
    step, tokens = format_seconds(estimate.step_time), report.tokens_per_second
    rate = f", {tokens:,.0f} tokens per second" if tokens else ""
    page.heading(f"Estimated on {report.cluster.name}: {step} per step, {estimate.mfu:.1%} MFU{rate}")
    rows = bar_rows(report)
    cells = [[format_ranks(row.ranks, 2), _draw_bars(row.bars, estimate.step_time)] for row in rows]
    shown = "".join(drawn for _, drawn in cells[:_MOST_ROWS]).lower()
    legend = [f"{letter} {kind.replace('_', ' ')}" for kind, letter in KINDS.items() if letter.lower() in shown]
    key = ", ".join([*legend, ". waiting"])
    if any((bar.micro_batch or 0) % 2 for row in rows for bar in row.bars):
        key += "; odd micro-batches in lower case"
    page.table(["ranks", key], "<<", cells, _MOST_ROWS)
    page.line(f"  {describe_busiest(estimate)}")
    page.line(f"  {describe_error(report.cluster)}")
    page.line("  The estimate assumes that", "dim")
    for assumption in ASSUMPTIONS:
        page.line(f"    {assumption}", "dim")


def _draw_bars(bars: Sequence[Bar], length: float) -> str:
    """Each column shows what fills most of it. Odd micro-batches are in lower case, to tell them apart."""
    filled = [defaultdict(float, {".": 1.0}) for _ in range(_COLUMNS)]
    for bar in bars:
        letter = KINDS[bar.kind].lower() if (bar.micro_batch or 0) % 2 else KINDS[bar.kind]
        start, end = (time / length * _COLUMNS for time in (bar.start, bar.end))
        for column in range(int(start), min(int(end) + 1, _COLUMNS)):
            covered = min(end, column + 1) - max(start, column)
            filled[column][letter] += covered
            filled[column]["."] -= covered
    return "".join(max(column, key=column.__getitem__) for column in filled)
