"""What CI makes of a cost report: its checks and warnings, as an exit code, JSON, JUnit, annotations and a comment."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ircli.report.baseline.comparison import Comparison
from ircli.report.baseline.reading import SavedReport, parse_report
from ircli.report.cost.checks import Check
from ircli.report.cost.increases import check_increases
from ircli.support.errors import IrcliWarning, Location
from ircli.support.github import Annotation, render_annotations
from ircli.support.junit import Case, render_junit
from ircli.support.warning_policy import current_policy

if TYPE_CHECKING:
    from ircli.report.cost.report import CostReport

_EXIT_CODES = {"failed": 1, "undecided": 3, "passed": 0}  # the first that any check has is the verdict


class CostVerdict:
    """`budgets` and `increases` are the checks on the figures.

    `warnings` are the report's own, and those that reading and partitioning gave; the `fatal` ones fail the verdict.
    """

    def __init__(
        self, report: CostReport, budgets: Sequence[Check], baseline: SavedReport | None, max_increase: float
    ) -> None:
        self.report, self.budgets = report, budgets
        self.comparison = Comparison(baseline, self.present) if baseline else None
        self.increases = check_increases(report, self.comparison, max_increase) if self.comparison else []
        self.outcomes = [*budgets, *self.increases]
        policy = current_policy()
        lints = [IrcliWarning(lint.code, lint.message, lint.location, lint.module) for lint in report.warnings]
        given = policy.given | {str(each): each for each in lints if not policy.accepts(each.code, each.module)}
        self.warnings = list(given.values())
        self.fatal = [warning for warning in self.warnings if policy.is_fatal(warning.code)]
        self.checks: dict[str, str] = {check.name: check.status for check in self.outcomes}
        if policy.fatal:
            self.checks["warnings"] = "failed" if self.fatal else "passed"

    @cached_property
    def present(self) -> SavedReport:
        """The report, in the form that its baseline has."""
        return parse_report(self.report.to_json(), self.report.source.source)

    @property
    def status(self) -> str:
        return next((status for status in _EXIT_CODES if status in self.checks.values()), "passed")

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    @property
    def ok(self) -> bool:
        return not self.exit_code

    def to_json(self) -> dict[str, Any]:
        """The report's own JSON, so it serves as a baseline too."""
        document = self.report.to_json()
        if self.checks:
            document |= {"ok": self.ok, "checks": self.checks}
        if self.comparison:
            document["comparison"] = self.comparison.to_json()
        return document

    def to_markdown(self) -> str:
        from ircli.report.cost.comment import render_markdown

        return render_markdown(self)

    def to_junit(self, subject: str | None = None) -> str:
        """JUnit knows no `undecided`: such a check is an error. The last case has the warnings.

        The `subject` ends the cases' class name, and is by default the program's file.
        """
        cases = []
        for name, status, summary, message, _ in self.outcomes:
            if status == "passed":
                cases.append(Case(name, "passed", details=summary))
            else:
                cases.append(Case(name, "failure" if status == "failed" else "error", summary, message))
        listed = "\n".join(map(str, self.warnings))
        if self.fatal:
            cases.append(Case("warnings", "failure", self.fatal[0].message, listed, self.fatal[0].code))
        else:
            cases.append(
                Case("warnings", "passed" if "warnings" in self.checks else "skipped", "none is fatal", listed)
            )
        return render_junit("report", subject or self.report.source.source or self.report.source.name, cases)

    def to_annotations(self, workspace: str | Path = ".", *, errors_only: bool = False) -> str:
        """An error for each check that has not passed and for each fatal warning, and a warning for each other."""
        file = self.report.source.source
        annotations = [
            Annotation("error", f"ircli report: {name}", message, location or (Location(file) if file else None))
            for name, status, _, message, location in self.outcomes
            if status != "passed"
        ]
        for each in self.fatal if errors_only else self.warnings:
            title = f"ircli report: {each.code}"
            annotations.append(
                Annotation("error" if each in self.fatal else "warning", title, each.message, each.location)
            )
        return render_annotations(annotations, workspace)
