"""`ircli check`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import click

import ircli
from ircli.cli.options import examples, github_option, json_option, quiet_option
from ircli.cli.paths import FOLDER, INPUT, spare_inputs
from ircli.cli.scripts import script_options
from ircli.cli.verdicts import junit_option, tell_verdict


def _split_arguments(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    try:
        return None if text is None else shlex.split(text)
    except ValueError as error:
        raise click.BadParameter(str(error).lower()) from None


@click.command(
    "check",
    epilog=examples(
        "check --world 4 train.py",
        'check --world 4 --steps 2 --reference "--batch-size 32" train.py --batch-size 8',
    ),
    context_settings={"allow_interspersed_args": False},
)
@script_options
@click.option("--reference", callback=_split_arguments, metavar='"ARGS"', help="The script's arguments on one rank.")
@click.option("-o", "--output", type=FOLDER, metavar="DIR", help="Keep both runs as programs, with their inputs.")
@json_option
@junit_option
@github_option
@quiet_option
@click.argument("script", type=INPUT, metavar="(SCRIPT | -m MODULE)")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
def command(
    script: str,
    arguments: Sequence[str],
    output: str | None,
    as_json: bool,
    junit: str | None,
    github: bool,
    quiet: bool,
    **options: Any,
) -> int:
    """Show that a training script cannot hang on N ranks, and computes what it does on one.

    This runs the script's code. All that follows SCRIPT is passed on to it.
    """
    spare_inputs()
    verdict = ircli.check_script(script, arguments, output=output, quiet=quiet, **options)
    subject = shlex.join([script, *arguments, f"world={options['world']}"])
    return tell_verdict(verdict, as_json, junit, subject, github, quiet)
