"""`ircli capture`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

import click

import ircli
from ircli.capture import Capture
from ircli.capture.paddle import WHOLE_FILE
from ircli.cli.options import console, examples, quiet_option
from ircli.cli.paths import FOLDER, INPUT
from ircli.cli.scripts import script_options
from ircli.support.errors import IllFormedRank, Location, Undecided
from ircli.support.text import escape_for_log, format_count
from ircli.verify import ill_formed_verdict, render_verdict

_SHOWN = 8


def _parse_ranks(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = [re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7}))?", part.strip()) for part in text.split(",")]
    if not all(spans):
        raise click.BadParameter("list ranks and ranges, as in 0,8-11")
    return [rank for span in spans if span for rank in range(int(span[1]), int(span[2] or span[1]) + 1)]


@click.command(
    "capture",
    epilog=examples(
        "capture --world 4 --steps 2 -o ranks train.py --batch-size 8",
        "capture --world 64 --fake --ranks 0 -o ranks train.py",
    ),
    context_settings={"allow_interspersed_args": False},
)
@script_options
@click.option("-o", "--output", required=True, type=FOLDER, metavar="DIR", help="Where to write.")
@click.option("--fake", is_flag=True, help="Record without data or weights, each rank on its own.")
@click.option("--ranks", callback=_parse_ranks, metavar="0,8-11", help="With --fake, record only these ranks.")
@click.option("--framework", metavar="torch|paddle", help="By default, the one that the script imports.")
@quiet_option
@click.argument("script", type=INPUT, metavar="(SCRIPT | -m MODULE)")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
def command(script: str, arguments: Sequence[str], output: str, quiet: bool, **options: Any) -> int:
    """Run a training script once per rank, write what each rank does, and check that they cannot hang.

    This runs the script's code. All that follows SCRIPT is passed on to it.
    """
    capture = ircli.capture_script(script, arguments, quiet=quiet, **options)
    capture.save(output)
    if capture.stuck:
        click.echo(escape_for_log(_describe_hang(capture)), err=True)
    elif not capture.is_distributed:
        message = "the run was not distributed: no rank communicates, so there is nothing to check"
        hint = "does the script call init_process_group, and wrap its model, when it is given several GPUs?"
        raise Undecided(message, Location(script), hint)
    elif not quiet:
        click.echo(_summarize(capture, output, options["world"]), err=True)
        if capture.steps < (options["steps"] or 0):
            click.echo(
                f"the script has ended after {format_count(capture.steps, 'step')} of a torch.optim optimizer", err=True
            )
    if _count_ranks(capture) < options["world"]:
        return 1 if capture.stuck else 0
    whole = ircli.load(os.path.join(output, WHOLE_FILE)) if WHOLE_FILE in capture.files else None
    try:
        verdict = ircli.verify_ranks(ircli.load_all(output, whole=whole), whole, checks=["structure", "comm"])
    except IllFormedRank as error:
        verdict = ill_formed_verdict(error)
    if verdict.exit_code or not (quiet or capture.stuck):
        console().print(render_verdict(verdict), soft_wrap=True)
    return 1 if capture.stuck else verdict.exit_code


def _describe_hang(capture: Capture) -> str:
    lines = [f"\n  rank {rank} {where}" for rank, where in capture.stuck.items()]
    more = f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return f"error: the script hangs, and is recorded up to there:{''.join(lines[:_SHOWN])}{more}"


def _count_ranks(capture: Capture) -> int:
    return len([name for name in capture.files if name.startswith("rank")])


def _summarize(capture: Capture, output: str, world: int) -> str:
    count = _count_ranks(capture)
    following = ["report", output]
    if count == world and WHOLE_FILE in capture.files:
        following = ["verify", os.path.join(output, WHOLE_FILE), output]
    unchecked = ", too few to check their communication" if count < world else ""
    return f"captured {count} of {world} ranks{unchecked}; next: ircli {shlex.join(following)}"
