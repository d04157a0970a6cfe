"""A verdict as workflow commands, which GitHub Actions shows as annotations on the lines at fault."""

from __future__ import annotations

from pathlib import Path

from ircli.support.errors import Location
from ircli.support.text import escape_controls
from ircli.verify.verdict import Verdict

_IN_MESSAGES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_MESSAGES | str.maketrans({":": "%3A", ",": "%2C"})


def to_annotations(verdict: Verdict, workspace: str | Path = ".") -> str:
    """An error for each fault, and a warning for each doubt. GitHub wants paths relative to the `workspace`."""
    lines = []
    for status, findings, *_ in verdict.outcomes.values():
        for finding in findings:
            message = finding.message + (f"\nhint: {finding.hint}" if finding.hint else "")
            properties = _place(finding.location, Path(workspace)) | {"title": f"ircli verify: {finding.code}"}
            lines.append(_command("error" if status == "failed" else "warning", properties, message))
    if verdict.exit_code == 3:
        lines.append(_command("error", {"title": "ircli verify"}, "\n".join([verdict.conclusion, *verdict.notes])))
    return "".join(lines)


def _place(location: Location | None, workspace: Path) -> dict[str, str]:
    if location is None or location.file == "<stdin>":
        return {}
    file, root = Path(location.file).absolute(), workspace.absolute()
    place = {"file": file.relative_to(root).as_posix() if file.is_relative_to(root) else location.file}
    return place | {"line": str(location.line)} if location.line else place


def _command(level: str, properties: dict[str, str], message: str) -> str:
    listed = ",".join(f"{name}={_escape_text(value, _IN_PROPERTIES)}" for name, value in properties.items())
    return f"::{level} {listed}::{_escape_text(message, _IN_MESSAGES)}\n"


def _escape_text(text: str, table: dict[int, str]) -> str:
    """GitHub's own escapes come first, so that it still shows the lines of a message."""
    return escape_controls(text.translate(table))
