"""Tells a verdict in all the forms that were asked for."""

from __future__ import annotations

import os

import click

from ircli.cli.options import console, print_json
from ircli.cli.paths import OUTPUT
from ircli.support.files import write_files
from ircli.support.warning_policy import current_policy
from ircli.verify import Verdict, render_verdict, to_annotations, to_junit

junit_option = click.option("--junit", type=OUTPUT, metavar="FILE", help="Write the checks as JUnit XML.")


def tell_verdict(verdict: Verdict, as_json: bool, junit: str | None, subject: str, github: bool, quiet: bool) -> int:
    """Gives the exit code."""
    policy = current_policy()
    gate = verdict.with_fatal_warnings(policy.list_fatal()) if policy.fatal else verdict
    if junit:
        write_files({junit: to_junit(gate, subject)})
    if as_json:
        print_json(gate.to_json())
    if not quiet or verdict.exit_code:
        console().print(render_verdict(verdict), soft_wrap=True)  # fatal warnings are told as every command ends
    if github and (not quiet or gate.exit_code):
        click.echo(to_annotations(gate, os.environ.get("GITHUB_WORKSPACE", ".")), nl=False, err=True)
    return gate.exit_code
