"""`ircli init`."""

from __future__ import annotations

import os
import shlex

import click

import ircli
from ircli.api.starters import starter_names
from ircli.cli.options import examples, quiet_option
from ircli.cli.paths import INPUT, OUTPUT
from ircli.support.errors import InputError, Location
from ircli.support.files import STANDARD_STREAM, write_files


@click.command(
    "init",
    epilog=examples("init", "init plan --for prog.yaml", "init llama -o llama.yaml"),
)
@click.argument("name", type=click.Choice(starter_names()), required=False)
@click.option("--for", "prog", type=INPUT, metavar="PROG", help="Write this program's own names into the plan.")
@click.option("-o", "--output", type=OUTPUT, metavar="FILE", help="By default prog.yaml or plan.yaml; - prints it.")
@quiet_option
def command(name: str | None, prog: str | None, output: str | None, quiet: bool) -> None:
    """Write a starter program, a starter plan, or the plan for a family of models.

    A file that exists is never replaced.
    """
    name = name or ("plan" if prog else "program")
    output = output or ("prog.yaml" if name == "program" else "plan.yaml")
    if os.path.isfile(output):
        raise InputError("this file exists already", Location(output), "name another with -o")
    write_files({output: ircli.starter(name, prog)})
    if not quiet and output != STANDARD_STREAM:
        following = ["verify", output] if name == "program" else ["inspect", prog or "PROG", "--plan", output]
        click.echo(f"wrote {output}; next: ircli {shlex.join(following)}", err=True)
