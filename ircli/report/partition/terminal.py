"""The screen that `ircli partition` shows on the terminal: stages, communication, memory and time, and then passes."""

from __future__ import annotations

from itertools import pairwise
from textwrap import wrap

from ircli.ir.graph import count_ops
from ircli.report.partition.summary import PartitionSummary
from ircli.report.partition.tables import BETWEEN_MESHES, describe_kept, describe_ranks, describe_step, fold_shapes
from ircli.report.terminal import Page
from ircli.support.text import format_count, format_ranks
from ircli.support.units import format_bytes

_MOST = 5
_MOST_STAGES = 8
_WIDTH = 110


def render_partition(report: PartitionSummary) -> Page:
    page = Page()
    page.heading(f"{report.source.name}: {describe_ranks(report)}")
    if len(report.classes) == 1:
        _write_headline(page, report)
    for note in report.notes[:_MOST]:
        page.line(f"  Note: {note}.", "yellow")
    _write_stages(page, report)
    if report.is_local:
        _write_communication(page, report)
        _write_memory(page, report)
    if len(report.classes) > 1:
        _write_classes(page, report)
    if len(report.ranks) == 1:
        _write_shapes(page, report)
    _write_passes(page, report)
    return page


def _write_headline(page: Page, report: PartitionSummary) -> None:
    (alike,) = report.classes
    text = "Keeps" if len(report.ranks) == 1 else "Each keeps"
    text += f" {describe_kept(alike, *report.kept_and_pruned(alike))}"
    if alike.traffic.collectives:
        counted = format_count(len(alike.traffic.collectives), "communication op")
        text += f", and receives {format_bytes(alike.traffic.recv_bytes)} in {counted}"
    page.line(f"  {text}.")


def _write_stages(page: Page, report: PartitionSummary) -> None:
    if stages := report.pipeline_stages:
        page.heading("Stages")
        cells = [
            [stage.place, format_ranks(stage.mesh.ranks, 2), format_bytes(stage.param_bytes), _list_few(stage.modules)]
            for stage in stages
        ]
        page.table(["stage", "ranks", "parameters", "modules"], "<<><", cells, _MOST_STAGES)


def _list_few(names: tuple[str, ...]) -> str:
    return ", ".join(names[:_MOST]) + (f" and {len(names) - _MOST:,} more" if len(names) > _MOST else "")


def _write_communication(page: Page, report: PartitionSummary) -> None:
    if report.rows:
        page.heading("Communication" if len(report.ranks) == 1 else "Communication, at most per rank")
        parts = tuple(
            f"{format_bytes(nbytes)} {'over ' + '*'.join(axes) if axes else BETWEEN_MESHES}"
            for axes, _, nbytes in report.by_axes
            if nbytes
        )
        if len(parts) > 1:
            page.line(f"  Receives {_list_few(parts)}.")
        page.collectives(report.rows, _MOST)


def _write_memory(page: Page, report: PartitionSummary) -> None:
    if cost := report.quick_cost:
        page.heading("Memory and time" if describe_step(report, cost) else "Memory")
        where = f" on rank {cost.fullest.program.rank}" if len(report.classes) > 1 else ""
        split = ", ".join(f"{role} {format_bytes(nbytes)}" for role, nbytes in cost.memory.items() if nbytes)
        page.line(f"  The peak is {format_bytes(cost.peak_memory_bytes)}{where}{split and ': '}{split}.")
        if step := describe_step(report, cost):
            page.line(f"  An estimated {step}.")


def _write_classes(page: Page, report: PartitionSummary) -> None:
    page.heading("Per rank")
    cost, cells = report.quick_cost, []
    for alike in report.classes[:_MOST_STAGES]:
        counts = (f"{len(ops):,}" for ops in report.kept_and_pruned(alike))
        received = format_bytes(alike.traffic.recv_bytes) if report.is_local else ""
        peak = format_bytes(cost.costs[alike.first].memory.peak) if cost else ""
        cells.append([format_ranks(alike.ranks, 2), *counts, received, peak])
    header = ["ranks", "ops kept", "pruned", "receives" if report.is_local else "", "peak memory" if cost else ""]
    page.table(header, "<>>>>", cells)
    page.left_out(len(report.classes) - len(cells))


def _write_shapes(page: Page, report: PartitionSummary) -> None:
    if rows := fold_shapes(report, report.classes[0].ports())[0]:
        page.heading("Shapes")
        cells = [[f"{role} {name}", *others] for role, name, *others in rows]
        page.table(["tensor", "global", "local", "shard"], "<<<<", cells, _MOST)


def _write_passes(page: Page, report: PartitionSummary) -> None:
    """Only how the number of ops grows and shrinks, which costs nothing to find."""
    alike = report.classes[0]
    counts = [(name, count_ops(program.ops)) for name, program in alike.stages]
    steps = [f"{name}\0{after - before:+,}" for (_, before), (name, after) in pairwise(counts) if after != before]
    page.heading("Passes")
    text = f"{format_count(counts[0][1], 'op')} as read, {counts[-1][1]:,} on rank {alike.first}"
    for line in wrap(f"{text}{': ' if steps else ''}{', '.join(steps)}.", _WIDTH, break_on_hyphens=False):
        page.line("  " + line.replace("\0", " "))  # so that no line ends between a pass and its figure
