"""The partition report for people to read. Long listings are truncated; the other forms are complete."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ircli.cost.traffic import Collective, is_local, loop_note
from ircli.formats.native.text import Printer
from ircli.ir import Op
from ircli.report.layout_text import describe_mesh, describe_shard
from ircli.report.markdown import code, prose, table
from ircli.report.partition.pass_changes import Change, format_item
from ircli.report.partition.summary import FIGURES, ClassSummary, PartitionSummary, Resized
from ircli.support.text import escape_controls, format_count, format_ranks, name_ranks

T = TypeVar("T")
_MOST_ROWS = 40
_MOST_CLASSES = 16


def render(report: PartitionSummary) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: PartitionSummary) -> Iterator[str]:
    source, classes = report.source, report.classes
    splits = [alike.kept_and_pruned(report.last_shared) for alike in classes]
    yield f"# Partition of {code(source.name)}"
    world = format_count(source.world, "rank") + prose(describe_mesh(source.mesh))
    yield f"{world}. Ranks in one row differ only in position."
    rows = [[format_ranks(alike.ranks), *alike.figures(*split)] for alike, split in zip(classes, splits)]
    yield from _table(["ranks", *FIGURES], rows, list)
    yield "## Passes for all ranks"
    yield from _passes(report.changes(), "###")
    for alike, (kept, pruned) in zip(classes[:_MOST_CLASSES], splits):
        yield f"## {name_ranks(alike.ranks).capitalize()}"
        yield from _rank(report, alike, kept, pruned)
    yield from _left_out(len(classes) - _MOST_CLASSES, "more classes of ranks")


def _rank(report: PartitionSummary, alike: ClassSummary, kept: Sequence[Op], pruned: Sequence[Op]) -> Iterator[str]:
    printer = Printer(report.last_shared)

    def op_cells(op: Op) -> list[str]:
        return [code(printer.line(op)), code(op.origin.location)]

    yield f"Shown for rank {alike.ranks[0]}{prose(describe_mesh(report.source.mesh, alike.ranks[0]))}."
    if is_local(alike.program):
        yield "### Communication"
        header = ["op", "tensor", "axes", "ranks", "times", "bytes received", "reason", "line"]
        yield from _table(header, alike.traffic.collectives, _collective_cells)
        yield from (prose(f"Note: {loop_note(loop)}.") for loop in alike.traffic.unknown_loops)
        yield "### Shapes"
        yield from _table(["", "name", "global", "local", "shard"], alike.ports(), _shape_cells)
        if values := alike.values(report.last_shared):
            yield from _table(["value", "global", "local"], values, lambda value: _shape_cells(value)[1:4])
    else:
        yield "The passes stopped short of a rank program: shapes are global, and no bytes are counted."
    yield "### Ops kept"
    yield from _table(["op", "line"], kept, op_cells)
    yield "### Ops pruned"
    yield from _table(["op", "line"], pruned, op_cells)
    yield "### Passes"
    yield from _passes(report.changes(alike), "####")


def _collective_cells(entry: Collective) -> list[str]:
    origin, figures = entry.op.origin, (f"{entry.times:,}", f"{round(entry.received):,}")
    what = entry.op.kind.name, entry.tensors, "*".join(entry.axes)
    return [*map(code, what), format_ranks(entry.ranks), *figures, prose(origin.reason), code(origin.location)]


def _shape_cells(value: Resized) -> list[str]:
    return [value.role, *map(code, (value.name, value.global_type, value.local_type, describe_shard(value.shard)))]


def _passes(changes: Sequence[Change], level: str) -> Iterator[str]:
    rows = [[code(c.name), *(f"{len(listed):,}" for listed in (c.added, c.removed, c.changed))] for c in changes]
    yield from _table(["pass", "added", "removed", "changed"], rows, list)
    for change in changes:
        before, after = Printer(change.before), Printer(change.after)
        lines = [f"+ {format_item(after, item)}" for item in change.added[:_MOST_ROWS]]
        lines += [f"- {format_item(before, item)}" for item in change.removed[:_MOST_ROWS]]
        for was, now in change.changed[: _MOST_ROWS // 2]:
            lines += [f"- {format_item(before, was)}", f"+ {format_item(after, now)}"]
        if lines:
            yield f"{level} {code(change.name)}"
            yield "\n".join(["```diff", *map(escape_controls, lines), "```"])  # no line starts with a backtick
            total = len(change.added) + len(change.removed) + 2 * len(change.changed)
            yield from _left_out(total - len(lines), "more lines")


def _table(header: Sequence[str], entries: Sequence[T], cells: Callable[[T], Sequence[str]]) -> Iterator[str]:
    yield table(header, map(cells, entries[:_MOST_ROWS])) if entries else "None."
    yield from _left_out(len(entries) - _MOST_ROWS, "more rows")


def _left_out(count: int, what: str) -> Iterator[str]:
    if count > 0:
        yield f"... and {count:,} {what}. `--report FILE.json` lists them all."
