"""The partition report, in each of its forms. A form is imported when it is asked for, to spare start-up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ircli.report.partition.summary import PartitionSummary
from ircli.support.errors import InputError, suggest

if TYPE_CHECKING:
    from ircli.report.terminal import Page


class PartitionReport(PartitionSummary):
    def render(self, suffix: str) -> str:
        """The report in the form that a file's suffix stands for: `.md`, `.json` or `.diff`."""
        from ircli.report.partition import diff, json, markdown

        renderers = {".md": markdown.render, ".json": json.render, ".diff": diff.render}
        if suffix not in renderers:
            raise InputError(f"a report cannot be written as {suffix!r}", hint=suggest(suffix, renderers))
        return renderers[suffix](self)

    def summarize(self) -> Page:
        from ircli.report.partition.terminal import render_partition

        return render_partition(self)
