"""The words and the cells that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.report.cost.bars import describe_error
from ircli.search.plans import Entry, Plans
from ircli.support.text import format_count
from ircli.support.units import format_bytes, format_seconds

LOSERS_HEADER = ["plans with", "the best that was tried", "why it lost"]


def describe_search(plans: Plans) -> str:
    fitting = sum(each.peak_memory <= plans.memory_limit for each in plans.considered) if plans.entries else 0
    count, limit = format_count(len(plans.considered), "plan"), format_bytes(plans.memory_limit)
    return f"{count} on {plans.devices:,} x {plans.cluster.name}, of which {fitting:,} fit in {limit}"


def tabulate(entries: Sequence[Entry]) -> tuple[list[str], str, list[list[str]]]:
    """The header, the alignment and the rows. A column that is empty throughout has no heading."""
    rows = []
    for entry in entries:
        mark, cause = "" if entry.is_costed else "~", entry.limited_by
        figures = {
            "step": mark + format_seconds(entry.step_time),
            "MFU": f"{entry.mfu:.1%}",
            "memory": mark + format_bytes(entry.peak_memory),
        }
        rows.append(figures | entry.choice.describe() | {"limited by": f"{cause}, {entry.shares.get(cause, 0):.0%}"})
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    alignment = "".join(">" if name in ("step", "MFU", "memory", "micro-batches") else "<" for name in header)
    return header, alignment, [[row[name] for name in header] for row in rows]


def list_remarks(plans: Plans) -> list[str]:
    remarks = ["The first plan is proved: its ranks cannot hang, and compute what one device does."] * plans.is_proved
    if not all(entry.is_costed for entry in plans.entries):
        remarks.append("Figures with ~ are composed from those of single layers.")
    return [*remarks, describe_error(plans.cluster), *(plans.settings.notes if plans.settings else ())]
