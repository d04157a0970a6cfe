"""The partition report for scripts, complete. `docs/reports.md` describes the keys."""

from __future__ import annotations

import json
from typing import Any

from ircli.cost.memory_roles import by_role
from ircli.cost.traffic import Collective, loop_note
from ircli.formats.native.text import Printer
from ircli.ir import Op, Shard
from ircli.report.partition.pass_changes import Change, format_item
from ircli.report.partition.summary import ClassSummary, Member, PartitionSummary, Resized
from ircli.report.stages import StageSummary
from ircli.support.errors import Location

Document = dict[str, Any]


def render(report: PartitionSummary) -> str:
    document = {
        "program": report.source.name,
        "world": report.source.world,
        "mesh": report.source.mesh.sizes,
        "stages": list(map(_stage, report.pipeline_stages)),
        **_figures(report),
        "passes": list(map(_change, report.changes())),
        "classes": [_class(report, alike) for alike in report.classes],
    }
    return json.dumps(document, indent=2) + "\n"


def _stage(stage: StageSummary) -> Document:
    ranks = sorted(stage.mesh.ranks)
    return {"place": stage.place, "ranks": ranks, "modules": stage.modules, "param_bytes": stage.param_bytes}


def _figures(report: PartitionSummary) -> Document:
    """Under the keys of `ircli report --json`."""
    cost = report.cost
    step = cost and cost.step
    warnings = cost.warnings if cost else []
    return {
        "recv_bytes": cost and cost.recv_bytes,
        "by_axes": [{"axes": row.axes, "recv_bytes": row.nbytes} for row in report.by_axes],
        "matmul_flops": cost and cost.matmul_flops,
        "peak_memory_bytes": cost and cost.peak_memory_bytes,
        "memory": cost and cost.memory,
        "cluster": cost and cost.cluster.name,
        "step_time_s": step and step.step_time,
        "mfu": step and step.mfu,
        "bubble": cost and step and cost.bubble,
        "warnings": [lint._asdict() | {"location": _location(lint.location)} for lint in warnings],
        "notes": cost.notes if cost else report.notes,
    }


def _class(report: PartitionSummary, alike: ClassSummary) -> Document:
    printer = Printer(report.last_shared)
    kept, pruned = report.kept_and_pruned(alike)
    cost = report.cost and report.cost.costs[alike.first]
    return {
        "ranks": [member.rank for member in alike.members],
        "stands_for": alike.ranks,
        "local": alike.is_local,
        "recv_bytes": alike.traffic.recv_bytes if alike.is_local else None,
        "matmul_flops": cost and cost.figures.matmul_flops,
        "peak_memory_bytes": cost and cost.memory.peak,
        "memory": cost and by_role(cost.memory.split),
        "collectives": list(map(_collective, alike.traffic.collectives)),
        "notes": list(map(loop_note, alike.traffic.unknown_loops)),
        "shapes": list(map(_shape, alike.ports() + alike.values(report.last_shared))),
        "kept": [_op(report, printer, op) for op in kept],
        "pruned": [_op(report, printer, op) for op in pruned],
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


def _op(report: PartitionSummary, printer: Printer, op: Op) -> Document:
    results = [value.name for value in op.results]
    return {
        "kind": op.kind.name,
        "results": results,
        "text": printer.line(op),
        "location": _location(op.origin.location if report.locations else None),
    }


def _shape(value: Resized) -> Document:
    return {"role": value.role, "name": value.name, "global": repr(value.global_type), "local": repr(value.local_type)}


def _member(member: Member) -> Document:
    return {"rank": member.rank, "partners": member.partners, "pieces": list(map(_shard, filter(None, member.shards)))}


def _shard(shard: Shard) -> Document:
    elements = {"elements": shard.elements._asdict()} if shard.elements else {}
    return {"box": shard.box, "pending": [term._asdict() for term in shard.pending], **elements}


def _location(location: Location | None) -> str | None:
    return str(location) if location else None
