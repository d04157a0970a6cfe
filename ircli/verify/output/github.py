"""A verdict as annotations for GitHub Actions."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from ircli.support.github import Annotation, render_annotations
from ircli.verify.verdict import Verdict


def to_annotations(verdict: Verdict, workspace: str | Path = ".") -> str:
    """An error for each fault, and a warning for each doubt, on the user's own line where that is known."""
    annotations = []
    for status, findings, *_ in verdict.outcomes.values():
        for finding in findings:
            title = f"ircli {verdict.command}: {finding.code}"
            message = finding.message + (f"\nhint: {finding.hint}" if finding.hint else "")
            if finding.source:
                message += f"\nthe op is at {finding.location}"
            level: Literal["error", "warning"] = "error" if status == "failed" else "warning"
            annotations.append(Annotation(level, title, message, finding.source or finding.location))
    if verdict.blame:
        annotations.insert(0, Annotation("error", f"ircli {verdict.command}", verdict.blame))
    if verdict.exit_code == 3:
        annotations.append(
            Annotation("error", f"ircli {verdict.command}", "\n".join([verdict.conclusion, *verdict.notes]))
        )
    return render_annotations(annotations, workspace)
