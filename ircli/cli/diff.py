"""`ircli diff`."""

from __future__ import annotations

import os
from typing import Literal

import click

import ircli
from ircli.api.reading import load_together
from ircli.cli.options import Source, examples, json_option, print_json, quiet_option, source_options
from ircli.cli.paths import INPUT
from ircli.support.files import STANDARD_STREAM, display_name


@click.command("diff", epilog=examples("diff prog.yaml prog.ir", "diff prog.yaml ranks --only comm"))
@click.argument("old", type=INPUT, metavar="A")
@click.argument("new", type=INPUT, metavar="B")
@click.option("--only", type=click.Choice(["comm"]), help="Compare only the communication of the rank programs.")
@json_option
@source_options
@quiet_option
def command(old: str, new: str, only: Literal["comm"] | None, as_json: bool, source: Source, quiet: bool) -> int:
    """Compare two programs, or two folders of rank programs. Exit 1 if they differ.

    Source locations, reasons, and the names of intermediate values and of groups do not count.
    """
    if old == new == STANDARD_STREAM:
        raise click.UsageError("only one of A and B can be standard input")
    if len(source.plan) > 1:
        raise click.UsageError(
            "diff takes one --plan, which applies to both sides; to compare two plans, write each side with "
            "`ircli opt PROG --plan FILE -o FILE`"
        )
    before, after = load_together([old, new], **source._asdict())
    difference = ircli.diff(before, after, only=only)
    if as_json:
        print_json(difference.to_json())
    else:
        colors = {} if os.environ.get("NO_COLOR") else {"-": "red", "+": "green", "@": "cyan"}
        for line in difference.to_text(display_name(old), display_name(new)).splitlines():
            click.echo(click.style(line, fg=colors[line[0]]) if line[0] in colors else line)
    return int(not difference.equal)
