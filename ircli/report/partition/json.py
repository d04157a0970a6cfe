"""The partition report for scripts, complete. `docs/reports.md` describes the keys."""

from __future__ import annotations

import json
from typing import Any

from ircli.cost.traffic import Collective, is_local, loop_note
from ircli.formats.native.text import Printer
from ircli.ir import Op, Shard
from ircli.report.partition.pass_changes import Change, format_item
from ircli.report.partition.summary import ClassSummary, Member, PartitionSummary, Resized
from ircli.support.errors import Location

Document = dict[str, Any]


def render(report: PartitionSummary) -> str:
    document = {
        "program": report.source.name,
        "world": report.source.world,
        "mesh": report.source.mesh.sizes,
        "passes": list(map(_change, report.changes())),
        "classes": [_class(report, alike) for alike in report.classes],
    }
    return json.dumps(document, indent=2) + "\n"


def _class(report: PartitionSummary, alike: ClassSummary) -> Document:
    printer, local = Printer(report.last_shared), is_local(alike.program)
    kept, pruned = alike.kept_and_pruned(report.last_shared)
    return {
        "ranks": alike.ranks,
        "local": local,
        "recv_bytes": alike.traffic.recv_bytes if local else None,
        "collectives": list(map(_collective, alike.traffic.collectives)),
        "notes": list(map(loop_note, alike.traffic.unknown_loops)),
        "shapes": list(map(_shape, alike.ports() + alike.values(report.last_shared))),
        "kept": [_op(printer, op) for op in kept],
        "pruned": [_op(printer, op) for op in pruned],
        "passes": list(map(_change, report.changes(alike))),
        "members": list(map(_member, alike.members)),
    }


def _change(change: Change) -> Document:
    before, after = Printer(change.before), Printer(change.after)
    return {
        "name": change.name,
        "added": [format_item(after, item) for item in change.added],
        "removed": [format_item(before, item) for item in change.removed],
        "changed": [
            {"before": format_item(before, was), "after": format_item(after, now)} for was, now in change.changed
        ],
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
    return {"role": value.role, "name": value.name, "global": repr(value.global_type), "local": repr(value.local_type)}


def _member(member: Member) -> Document:
    return {"rank": member.rank, "partners": member.partners, "pieces": list(map(_shard, filter(None, member.shards)))}


def _shard(shard: Shard) -> Document:
    return {"box": shard.box, "pending": [term._asdict() for term in shard.pending]}


def _location(location: Location | None) -> str | None:
    return str(location) if location else None
