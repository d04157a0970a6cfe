"""Workflow commands, which GitHub Actions shows as annotations on the lines at fault."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from ircli.support.errors import Location, prefix_instance
from ircli.support.text import escape_controls

_IN_MESSAGES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_MESSAGES | str.maketrans({":": "%3A", ",": "%2C"})


class Annotation(NamedTuple):
    level: Literal["error", "warning"]
    title: str
    message: str
    location: Location | None = None


def render_annotations(annotations: Iterable[Annotation], workspace: str | Path) -> str:
    """A line for each. GitHub wants paths relative to the `workspace`."""
    lines = []
    for level, title, message, location in _sort_by_novelty(annotations):
        properties = _place(location, Path(workspace)) | {"title": title}
        listed = ",".join(f"{name}={_escape_text(value, _IN_PROPERTIES)}" for name, value in properties.items())
        lines.append(f"::{level} {listed}::{_escape_text(prefix_instance(location, message), _IN_MESSAGES)}\n")
    return "".join(lines)


def _sort_by_novelty(annotations: Iterable[Annotation]) -> list[Annotation]:
    """GitHub shows ten of a level for each step. So the titles take turns, and a repeat on one line comes last."""
    seen: Counter[Hashable] = Counter()
    keyed = []
    for each in annotations:
        title = each.level, each.title
        line = *title, each.location and each.location._replace(instance="")
        keyed.append(((seen[line], seen[title]), each))
        seen.update([line] if seen[line] else [line, title])
    return [each for _, each in sorted(keyed, key=lambda pair: pair[0])]


def _place(location: Location | None, workspace: Path) -> dict[str, str]:
    if location is None or location.file == "<stdin>":
        return {}
    file = Path(os.path.abspath(location.file))
    # The current folder is known only by its real path, and the workspace may be given through a link.
    roots = (root for root in (Path(os.path.abspath(workspace)), workspace.resolve()) if file.is_relative_to(root))
    inside = next(map(file.relative_to, roots), None)
    place = {"file": inside.as_posix() if inside else os.path.normpath(location.file)}
    return place | {"line": str(location.line)} if location.line else place


def _escape_text(text: str, table: dict[int, str]) -> str:
    """GitHub's own escapes come first, so that it still shows the lines of a message."""
    return escape_controls(text.translate(table))
