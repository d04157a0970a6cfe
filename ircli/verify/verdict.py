"""What the checks found, and what that adds up to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ircli.support.errors import IrcliWarning, Location, RankFault, prefix_location

CHECKS = ("structure", "comm", "proof", "numeric")
OF_VALUES = ("proof", "numeric")  # either is enough, and both need the whole program
EQUAL_COUNTS = "equal-counts"
CONDITIONS = {EQUAL_COUNTS: "every rank has as many labels that count"}  # on which a proof may rest
_TRUSTED = " The proof passed, so suspect what it leaves out: an overflow, or the kernel of a custom op."

Status = Literal["passed", "failed", "undecided", "skipped"]


class Finding(NamedTuple):
    """A fault, or the place where a check could not decide. `code` is stable; docs/verify.md lists them.

    If `location` is an op's line in a generated file, `source` is the user's line that the op comes from.
    One about a script's values has the optimizer's `step`, and the `tensor` by its name on one rank.
    """

    code: str
    message: str
    ranks: tuple[int, ...] = ()
    location: Location | None = None
    hint: str | None = None
    faulty_pass: str | None = None
    source: Location | None = None
    step: int | None = None
    tensor: str | None = None

    @staticmethod
    def of(fault: RankFault) -> Finding:
        return Finding(fault.code, fault.message, fault.ranks, fault.location, fault.hint)

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "message": self.message,
            "ranks": list(self.ranks),
            "location": self.location and str(self.location),
            "instance": (self.location and self.location.instance) or None,
            "hint": self.hint,
            "pass": self.faulty_pass,
            **({"step": self.step, "tensor": self.tensor} if self.step else {}),
        }

    def __str__(self) -> str:
        return prefix_location(self.location, f"[{self.code}] {self.message}") + (
            f"\n  hint: {self.hint}" if self.hint else ""
        )


class Outcome(NamedTuple):
    """The result of one check. `notes` say why it was skipped, or what it left out.

    A `witness` has a tensor for each input of the whole program, on which the rank programs differ from it.
    A proof holds only under its `conditions`.
    """

    status: Status
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    witness: Mapping[str, Any] | None = None
    conditions: tuple[str, ...] = ()


class Verdict(NamedTuple):
    """`named` holds the checks that the user chose, and is None if all that apply were wanted.

    `blame` names the pass at fault, and says what it changed.
    """

    outcomes: Mapping[str, Outcome]
    has_meaning: bool = False
    named: tuple[str, ...] | None = None
    blame: str | None = None
    is_of_script: bool = False

    def blame_on(self, faulty_pass: str, blame: str) -> Verdict:
        outcomes = {
            name: outcome._replace(findings=tuple(each._replace(faulty_pass=faulty_pass) for each in outcome.findings))
            for name, outcome in self.outcomes.items()
        }
        return self._replace(outcomes=outcomes, blame=blame)

    def with_fatal_warnings(self, given: Sequence[IrcliWarning]) -> Verdict:
        """With one more check, `warnings`, which fails if any were given."""
        findings = tuple(Finding(each.code, each.message, location=each.location) for each in given)
        outcome = Outcome("failed" if findings else "passed", findings)
        return self._replace(outcomes={**self.outcomes, "warnings": outcome})

    @property
    def command(self) -> str:
        return "check" if self.is_of_script else "verify"

    @property
    def checks(self) -> dict[str, Status]:
        return {name: outcome.status for name, outcome in self.outcomes.items()}

    @property
    def findings(self) -> list[Finding]:
        return [finding for outcome in self.outcomes.values() for finding in outcome.findings]

    @property
    def notes(self) -> list[str]:
        return [f"{name}: {note}" for name, outcome in self.outcomes.items() for note in outcome.notes]

    @property
    def witness(self) -> Mapping[str, Any] | None:
        """Inputs on which the rank programs differ from the whole program, if a check has found any."""
        return next((outcome.witness for outcome in self.outcomes.values() if outcome.witness is not None), None)

    @property
    def exit_code(self) -> int:
        checks = self.checks
        if "failed" in checks.values():
            return 1
        if checks["comm"] == "undecided" or any(checks[name] == "skipped" for name in self.named or ()):
            return 3
        wanted = [checks[name] for name in OF_VALUES if self.named is None or name in self.named]
        return 3 if self.has_meaning and wanted and "passed" not in wanted else 0

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def conclusion(self) -> str:
        """One sentence that claims no more than was shown."""
        checks, ranks = self.checks, "the ranks" if self.is_of_script else "the rank programs"
        if failed := [name for name in checks if checks[name] == "failed"]:
            wrong = f"Wrong: {ranks} fail the {' and '.join(failed)} check{'s' * (len(failed) > 1)}."
            return wrong + _TRUSTED * (checks["proof"] == "passed" and checks["numeric"] == "failed")
        if checks["comm"] == "undecided":
            return f"Undecided: {ranks} may hang."
        if self.exit_code:
            return f"Undecided: {ranks} could be neither confirmed nor refuted."
        if checks["proof"] == "passed":
            inputs = "all parameters and batches, in the steps named" if self.is_of_script else "all inputs"
            proved = " and ".join(f"if {each}" for each in self.outcomes["proof"].conditions)
            return f"Proved{proved and ' '}{proved}: {ranks} compute what one device does, for {inputs}."
        if checks["numeric"] == "passed":
            return f"Tested, not proved: on the inputs tried, {ranks} compute what one device does."
        if self.has_meaning:
            return "What the rank programs compute was not checked: that takes `numeric` or `proof`."
        return "Structure and communication only: give the whole program too, to check what the ranks compute."

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        told = {"findings": findings, "notes": self.notes, "conditions": list(self.outcomes["proof"].conditions)}
        return {"ok": self.ok, "checks": self.checks, **told, "blame": self.blame}
