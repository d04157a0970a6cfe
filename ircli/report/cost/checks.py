"""The outcome of a budget, or of a limit on an increase. One that is not exceeded holds only on a full figure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ircli.support.errors import CheckFailed, Location, Undecided

MOST_DETAILS = 8


class Check(NamedTuple):
    """`summary` is one line in readable units. `message` is for one that has not passed, and has all the details."""

    name: str
    status: Literal["passed", "failed", "undecided"]
    summary: str
    message: str = ""
    location: Location | None = None


def list_details(headline: str, details: Sequence[str]) -> str:
    more = [f"and {len(details) - MOST_DETAILS:,} more"] if len(details) > MOST_DETAILS else []
    return "\n  ".join([headline, *details[:MOST_DETAILS], *more])


def require_passed(checks: Iterable[Check]) -> None:
    """One error names all that have failed, and then all that are undecided."""
    unpassed = sorted((check for check in checks if check.status != "passed"), key=lambda check: check.status)
    if unpassed:
        error = CheckFailed if unpassed[0].status == "failed" else Undecided
        raise error("\n".join(check.message for check in unpassed))
