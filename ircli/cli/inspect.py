"""`ircli inspect`."""

from __future__ import annotations

import click

import ircli
from ircli.cli.options import Source, console, examples, json_option, print_json, quiet_option, source_options
from ircli.cli.paths import INPUT


@click.command("inspect", epilog=examples("inspect prog.yaml", "inspect prog.yaml --plan plan.yaml --json"))
@click.argument("prog", type=INPUT)
@click.option("--rank", type=int, help="Of several rank programs, show this one; by default, the first.")
@json_option
@source_options
@quiet_option
def command(prog: str, rank: int | None, as_json: bool, source: Source, quiet: bool) -> None:
    """Show a program's inputs, modules and parameters, and what a plan's patterns match.

    Unsupported ops and dynamic sizes are listed, and are no errors. A plan that does not fit is one, after the listing.
    """
    inspection = ircli.inspect(prog, rank=rank, **source._asdict())
    if as_json:
        print_json(inspection.to_json())
    else:
        from ircli.report.inspect.terminal import render_inspection

        console(stderr=False).print(render_inspection(inspection), soft_wrap=True)
    if inspection.error:
        raise inspection.error
