"""The limit on how much each figure may grow over its baseline."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from ircli.report.baseline.causes import Cause
from ircli.report.baseline.comparison import Change, Comparison
from ircli.report.cost.checks import Check, list_details
from ircli.report.cost.figures import TITLES, format_amount, format_percentage
from ircli.report.cost.summary import CostSummary
from ircli.support.text import escape_controls


def check_increases(report: CostSummary, comparison: Comparison, limit: float) -> list[Check]:
    """As with a budget, growth past the limit fails whatever the doubts, and the rest passes only without any."""
    checks, causes = [], [f"changed: {_describe(cause)}" for cause in comparison.causes]
    for change in comparison.figures:
        name, title, allowed = f"{change.figure} against the baseline", TITLES[change.figure], format_percentage(limit)
        if _exceeds(change, limit):
            old, new = (format_amount(change.figure, amount) for amount in (change.old, change.new))
            by = f" by {format_percentage(change.growth)}," if change.old else ""
            summary = f"{title} grew{by} from {old} to {new}; the limit is {allowed}"
            grown = [each.row for each in comparison.collectives if each.growth > 0 and change.figure == "recv_bytes"]
            message, causes = list_details(summary, causes), []  # told once, with the largest increase
            checks.append(Check(name, "failed", summary, message, grown[0].location if grown else None))
        elif doubts := [*report.doubts_about(change.figure), *_doubts_of_comparing(change, comparison)]:
            headline = f"cannot tell whether {title} grew by more than {allowed}"
            checks.append(Check(name, "undecided", f"{headline}: {doubts[0]}", list_details(f"{headline}:", doubts)))
        else:
            checks.append(Check(name, "passed", f"{title} grew by no more than {allowed}"))
    return checks


def _exceeds(change: Change, limit: float) -> bool:
    """In exact arithmetic, so that growth by just the limit passes."""
    return change.difference > 0 and Fraction(change.difference) > Fraction(change.old or 0) * Fraction(str(limit))


def _doubts_of_comparing(change: Change, comparison: Comparison) -> Sequence[str]:
    if change.old is None:
        return ["the baseline has no step time"]
    if change.figure == "step_time_s" and not comparison.same_cluster:
        return ["the baseline is for another cluster; make both reports with the same --cluster"]
    return []


def _describe(cause: Cause) -> str:
    return escape_controls(f"{cause.what}: {cause.old or 'none'} -> {cause.new or 'none'}")
