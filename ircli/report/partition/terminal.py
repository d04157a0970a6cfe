"""The few lines that `ircli partition` shows on the terminal."""

from __future__ import annotations

from rich.text import Text

from ircli.cost.traffic import is_local
from ircli.report.collective_table import group_rows, max_over_ranks, sort_by_bytes
from ircli.report.layout_text import describe_mesh, describe_shard
from ircli.report.partition.summary import FIGURES, ClassSummary, PartitionSummary
from ircli.report.terminal import Page
from ircli.support.text import format_count, format_ranks
from ircli.support.units import format_bytes

_MOST = 6


def render_partition(report: PartitionSummary) -> Text:
    page, classes, source = Page(), report.classes, report.source
    ranks = [rank for alike in classes for rank in alike.ranks]
    if len(ranks) == 1:
        page.heading(f"{source.name}: rank {ranks[0]} of {source.world}{describe_mesh(source.mesh, ranks[0])}")
        _write_one_rank(page, report, classes[0])
    else:
        page.heading(f"{source.name}: {format_count(len(ranks), 'rank')}{describe_mesh(source.mesh)}")
        cells = [[format_ranks(c.ranks, 4), *c.figures(*c.kept_and_pruned(report.last_shared))] for c in classes]
        page.table(["ranks", *FIGURES], "<>>>>", cells, 2 * _MOST)
    if not is_local(classes[0].program):
        page.line("  The passes stopped short of a rank program: shapes are global, and no bytes are counted.")
    elif rows := sort_by_bytes(
        max_over_ranks(row for alike in classes for row in group_rows(alike.traffic.collectives))
    ):
        page.heading("Communication" if len(ranks) == 1 else "Communication, at most per rank")
        page.collectives(rows, _MOST)
    return page.text()


def _write_one_rank(page: Page, report: PartitionSummary, alike: ClassSummary) -> None:
    kept, pruned = alike.kept_and_pruned(report.last_shared)
    text = f"  Keeps {len(kept):,} of {format_count(len(kept) + len(pruned), 'op')}"
    if pruned:
        elsewhere = sum(op.mesh is not None and alike.ranks[0] not in op.mesh for op in pruned)
        causes = {"on other ranks": elsewhere, "not needed": len(pruned) - elsewhere}
        text += f" (pruned: {', '.join(f'{count:,} {cause}' for cause, count in causes.items() if count)})"
    if alike.traffic.collectives:
        counted = format_count(len(alike.traffic.collectives), "communication op")
        text += f", and receives {format_bytes(alike.traffic.recv_bytes)} in {counted}"
    page.line(f"{text}.")
    if ports := alike.ports():
        page.heading("Shapes")
        cells = [
            [f"{role} {name}", repr(global_type), repr(local_type), describe_shard(shard)]
            for role, name, global_type, local_type, shard in ports
        ]
        page.table(["tensor", "global", "local", "shard"], "<<<<", cells, _MOST)
