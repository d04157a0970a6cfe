"""The partition report for scripts, complete. `docs/reports.md` describes the keys."""

from __future__ import annotations

import json
from typing import Any

from ircli.cost.traffic import Collective, is_local, loop_note
from ircli.formats.native.text import Printer
from ircli.ir import Op, Shard
from ircli.report.partition.pass_changes import Change, line
from ircli.report.partition.rank_summaries import Member, RankClass, Resized
from ircli.report.partition.report import PartitionReport
from ircli.support.errors import Location

Document = dict[str, Any]


def render(report: PartitionReport) -> str:
    document = {
        "program": report.source.name,
        "world": report.source.world,
        "mesh": report.source.mesh.sizes,
        "passes": list(map(_change, report.changes())),
        "classes": [_class(report, alike) for alike in report.classes],
    }
    return json.dumps(document, indent=2) + "\n"


def _class(report: PartitionReport, alike: RankClass) -> Document:
    printer, local = Printer(report.whole), is_local(alike.program)
    kept, pruned = alike.kept_and_pruned(report.whole)
    return {
        "ranks": alike.ranks,
        "local": local,
        "recv_bytes": alike.traffic.recv_bytes if local else None,
        "collectives": list(map(_collective, alike.traffic.collectives)),
        "notes": list(map(loop_note, alike.traffic.unknown_loops)),
        "shapes": list(map(_shape, alike.ports() + alike.values(report.whole))),
        "kept": [_op(printer, op) for op in kept],
        "pruned": [_op(printer, op) for op in pruned],
        "passes": list(map(_change, report.changes(alike))),
        "members": list(map(_member, alike.members)),
    }


def _change(change: Change) -> Document:
    before, after = Printer(change.before), Printer(change.after)
    return {
        "name": change.name,
        "added": [line(after, item) for item in change.added],
        "removed": [line(before, item) for item in change.removed],
        "changed": [{"before": line(before, was), "after": line(after, now)} for was, now in change.changed],
    }


def _collective(entry: Collective) -> Document:
    origin = entry.op.origin
    return {
        "kind": entry.op.kind.name,
        "axes": entry.axes,
        "group" if entry.in_group else "peers": entry.ranks,
        "module": origin.module,
        "phase": origin.phase,
        "count": entry.times,
        "bytes": round(entry.received),
        "reason": origin.reason,
        "location": _location(origin.location),
    }


def _op(printer: Printer, op: Op) -> Document:
    results = [value.name for value in op.results]
    return {
        "kind": op.kind.name,
        "results": results,
        "text": printer.line(op),
        "location": _location(op.origin.location),
    }


def _shape(value: Resized) -> Document:
    return {"role": value.role, "name": value.name, "global": repr(value.whole), "local": repr(value.local)}


def _member(member: Member) -> Document:
    return {"rank": member.rank, "partners": member.partners, "pieces": list(map(_shard, filter(None, member.shards)))}


def _shard(shard: Shard) -> Document:
    return {"box": shard.box, "pending": [term._asdict() for term in shard.pending]}


def _location(location: Location | None) -> str | None:
    return str(location) if location else None
