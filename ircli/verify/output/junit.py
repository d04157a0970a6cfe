"""A verdict as JUnit XML, with one test case per check."""

from __future__ import annotations

from ircli.support.junit import Case, render_junit
from ircli.verify.verdict import Verdict


def to_junit(verdict: Verdict, subject: str) -> str:
    """JUnit knows no `undecided`: such a check is skipped, and exit code 3 adds a case with an error."""
    cases = []
    for name, (status, findings, notes, *_) in verdict.outcomes.items():
        details = "\n".join([*map(str, findings), *notes, *([verdict.blame] if findings and verdict.blame else [])])
        if status == "failed":
            cases.append(Case(name, "failure", findings[0].message.partition("\n")[0], details, findings[0].code))
        else:
            cases.append(Case(name, "passed" if status == "passed" else "skipped", status, details))
    if verdict.exit_code == 3:
        cases.append(Case("verdict", "error", verdict.conclusion))
    return render_junit(verdict.command, subject, cases)
