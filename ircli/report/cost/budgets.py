"""Budgets for CI. One that is exceeded names the rank, and what that rank spends it on."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from ircli.analysis.aliasing import nbytes
from ircli.comm.received_bytes import is_costed
from ircli.cost.ledger import Tensor
from ircli.cost.op_counts import Tally, total_charge
from ircli.cost.traffic import Collective, meshes_of
from ircli.ir import Op, Program, Value
from ircli.report.collective_table import group_rows, sort_by_bytes
from ircli.report.cost.bars import describe_busiest
from ircli.report.cost.checks import MOST_DETAILS, Check, list_details
from ircli.report.cost.figures import TITLES
from ircli.report.cost.summary import CostSummary, RankCost
from ircli.report.layer_names import group_label
from ircli.support.errors import InputError, Location, suggest
from ircli.support.text import align_columns, escape_controls, name_ranks
from ircli.support.units import format_bytes, format_seconds


def check_recv(report: CostSummary, limit: int, axis: str | None = None) -> Check:
    """A collective over `dp*tp` counts in full for `dp`, and again for `tp`."""
    counted = {
        first: [entry for entry in cost.collectives if axis is None or _runs_along(entry, axis, cost.program, report)]
        for first, cost in report.costs.items()
    }
    firsts = {first: _count_known_bytes(report.costs[first], entries) for first, entries in counted.items()}
    known = {rank: firsts[first] for first, ranks in report.chosen.classes.items() for rank in ranks}
    rows = [row for row in sort_by_bytes(group_rows(counted[max(firsts, key=firsts.__getitem__)])) if row.nbytes]
    cells = [
        [format_bytes(row.nbytes), f"{row.calls:,} x {row.label}", row.module, row.phase, row.line, row.reason]
        for row in rows[:MOST_DETAILS]
    ]
    doubts, along = report.doubts_about("recv_bytes"), "" if axis is None else f" along {escape_controls(axis)}"
    if axis is not None and any(_may_exceed(report.costs[first], each, limit) for first, each in counted.items()):
        doubts.append("some traffic has no named axis or group, and would exceed the budget if it counted")
    check = _check_bytes("recv_bytes", "receives", along, limit, known, doubts, align_columns(cells, "><<<<<"))
    return check._replace(location=rows[0].location if rows else None)


def require_axes(programs: Sequence[Program], axes: Iterable[str]) -> None:
    """`programs` are one whole program, or rank programs, in which the names of process groups stand for axes."""
    is_whole = programs[0].rank is None
    if is_whole:
        known = {name for mesh in meshes_of(programs[0]) for name in mesh.sizes}
    else:
        known = {name for program in programs for name in program.groups}
    for axis in axes:
        if axis not in known:
            message = f"a budget is set for {axis!r}, which is no {'mesh axis' if is_whole else 'process group'}"
            raise InputError(message, Location(programs[0].source), suggest(axis, known))


def _runs_along(entry: Collective, axis: str, program: Program, report: CostSummary) -> bool:
    """Rank programs have groups only. `partition` names that of `dp*tp` `dp_tp`, and another tool as it likes."""
    if report.origins:
        return axis in entry.axes
    partners = set(entry.ranks) - {program.rank}
    is_named = any(f"_{axis}_" in f"_{name}_" for name in entry.axes)
    return is_named or not partners.isdisjoint(program.groups.get(axis, ()))


def _count_known_bytes(cost: RankCost, entries: Iterable[Collective]) -> int:
    """Tallied anew, since the side of a branch that brings most along one axis need not bring most in all."""
    each = {entry.op: entry.each for entry in entries if is_costed(entry.op)}
    return round(total_charge(Tally(cost.program, each.get).charges))


def _may_exceed(cost: RankCost, counted: Sequence[Collective], limit: int) -> bool:
    unnamed = [entry for entry in cost.collectives if not entry.axes and entry.each]
    return bool(unnamed) and _count_known_bytes(cost, counted) <= limit < _count_known_bytes(cost, [*counted, *unnamed])


def check_memory(report: CostSummary, limit: int) -> Check:
    known = {rank: figures.peak_memory_bytes for rank, figures in report.by_rank.items()}
    split = ", ".join(f"{role} {format_bytes(amount)}" for role, amount in report.memory.items())
    largest = align_columns(tensor_cells(report.fullest.memory.list_tensors())[:MOST_DETAILS], "><<<<<")
    doubts, details = report.doubts_about("peak_memory_bytes"), [f"at its peak: {split}", *largest]
    return _check_bytes("peak_memory_bytes", "holds", "", limit, known, doubts, details)


def _check_bytes(
    figure: str,
    verb: str,
    along: str,
    limit: int,
    known: Mapping[int, int],
    doubts: Sequence[str],
    details: Sequence[str],
) -> Check:
    """`known` is what each rank is known to spend, and `doubts` say why it may be more.

    `details` are those of the first rank that spends most.
    """
    rank = max(sorted(known), key=known.__getitem__)
    most, least, budget = known[rank], "at least " if doubts else "", f"the budget of {format_bytes(limit)}"
    name, spent = f"{figure}{along} within budget", f"{TITLES[figure]}{along} is {least}{format_bytes(most)}"
    if most > limit:
        message = f"rank {rank} {verb} {least}{most:,} bytes{along}"
        message += f", which is {most - limit:,} over the budget of {limit:,}"
        if others := [other for other, amount in known.items() if amount > limit and other != rank]:
            message += f" (also over it: {name_ranks(others)})"
        summary = f"{spent}, which is {format_bytes(most - limit)} over {budget}"
        return Check(name, "failed", summary, "\n  ".join([message, *details]))
    if doubts:
        message = f"cannot tell whether a rank {verb} more than the budget of {limit:,} bytes{along}"
        message = list_details(f"{message}; {most:,} are known, but", doubts)
        return Check(name, "undecided", f"{spent}, and may exceed {budget}: {doubts[0]}", message)
    return Check(name, "passed", f"{spent}, within {budget}")


def check_step_time(report: CostSummary, limit: float) -> Check:
    name, budget = "step_time_s within budget", f"the budget of {format_seconds(limit)}"
    estimate, doubts = report.estimate, report.doubts_about("step_time_s")
    if estimate:
        spent = f"step time is {'at least ' if doubts else ''}{format_seconds(estimate.step_time)}"
        if estimate.step_time > limit:
            summary = f"{spent}, which is {format_seconds(estimate.step_time - limit)} over {budget}"
            return Check(name, "failed", summary, list_details(summary, [describe_busiest(estimate)]))
        if not doubts:
            return Check(name, "passed", f"{spent}, within {budget}")
    headline = f"cannot tell whether step time exceeds {budget}"
    return Check(name, "undecided", f"{headline}: {doubts[0]}", list_details(f"{headline}:", doubts))


def tensor_cells(tensors: Iterable[Tensor]) -> list[list[str]]:
    """Bytes, count and type, a name, role, module and line, largest first. Layers and micro-batches share a row."""
    alike: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        value, role, op = tensor
        source = (op.kind, group_label(op.origin.module) or op.origin.location) if op else group_label(value.name)
        alike.setdefault((value.type, role, source), []).append(tensor)
    rows = sorted(alike.values(), key=lambda found: -len(found) * nbytes(found[0].value))
    return [_cells(len(found), *found[0]) for found in rows]


def _cells(count: int, value: Value, role: str, op: Op | None) -> list[str]:
    size = [format_bytes(count * nbytes(value)), f"{count:,} x {value.type}"]
    if op is None:
        return [*size, group_label(value.name) if count > 1 else value.name, role, "", ""]
    line = str(op.origin.location or op.location or "")
    return [*size, f"{value.name} = {op.kind.name}", role, group_label(op.origin.module), line]
