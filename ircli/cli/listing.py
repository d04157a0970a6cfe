"""`ircli list`."""

from __future__ import annotations

import click

import ircli
from ircli.api.catalog import TOPICS
from ircli.cli.options import console, examples, json_option, load_option, print_json, quiet_option


@click.command("list", epilog=examples("list ops", "list passes --json"))
@click.argument("topic", type=click.Choice(list(TOPICS)))
@json_option
@load_option
@quiet_option
def command(topic: str, as_json: bool, quiet: bool) -> None:
    """List the ops, passes, pipelines, kernels or clusters."""
    rows = ircli.listing(topic)
    if as_json:
        return print_json(rows)
    from rich.table import Table

    columns = [key for key in rows[0] if key != "name" or "signature" not in rows[0]]
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(_format_cell(row[column]) for column in columns))
    output = console(stderr=False)
    if not output.is_terminal:
        output.width = 1000  # one row per line, for grep
    with output.capture() as captured:
        output.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)


def _format_cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {entry}" for name, entry in value.items())
    return ", ".join(value) if isinstance(value, list | tuple) else str(value)
