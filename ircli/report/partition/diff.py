"""The partition report as a unified diff of the text form, pass by pass. Comments introduce each class of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ircli.cost.traffic import loop_note
from ircli.formats.native.text import Printer
from ircli.report.alignment import hunks, unified
from ircli.report.partition.pass_changes import Stage
from ircli.report.partition.summary import ClassSummary, PartitionSummary
from ircli.support.text import escape_controls, format_count, name_ranks


def render(report: PartitionSummary) -> str:
    lines = ["# All ranks", *_passes(report, report.shared, "all")]
    for alike in report.classes:
        lines += [f"# {comment}" for comment in _introduction(report, alike)]
        lines += _passes(report, report.own_stages(alike), f"rank{alike.first}")
    return "".join(f"{escape_controls(line)}\n" for line in lines)


def _passes(report: PartitionSummary, stages: Sequence[Stage], folder: str) -> Iterator[str]:
    texts = ((name, Printer(report.show(each), origins=True).text().split("\n")[:-1]) for name, each in stages)
    for (_, before), (name, after) in pairwise(texts):
        changes = unified(f"{folder}/before-{name}", f"{folder}/after-{name}", hunks(before, after))
        yield from changes or [f"# {name} changed nothing"]


def _introduction(report: PartitionSummary, alike: ClassSummary) -> Iterator[str]:
    kept, pruned = report.kept_and_pruned(alike)
    yield f"{name_ranks(alike.ranks, most=None).capitalize()}, shown for rank {alike.first}"
    yield f"keeps {format_count(len(kept), 'op')}, prunes {len(pruned):,}"
    if alike.is_local:
        yield f"receives {alike.traffic.recv_bytes} bytes"
    for entry in alike.traffic.collectives:
        origin, partners = entry.op.origin, f"{'group' if entry.in_group else 'peers'} {list(entry.ranks)}"
        facts = [entry.tensors, partners, f"{round(entry.received)} bytes", origin.location, origin.reason]
        yield f"  {entry.op.kind.name}: {'; '.join(map(str, filter(None, facts)))}"
    yield from map(loop_note, alike.traffic.unknown_loops)
