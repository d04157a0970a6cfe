"""The options of the commands that run a script."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click


def script_options(command: Callable[..., Any]) -> Callable[..., Any]:
    timeout = click.FloatRange(0, 1e6, min_open=True)
    options = (
        click.option("--world", type=int, required=True, metavar="N", help="The number of ranks."),
        click.option("--steps", type=click.IntRange(1), metavar="K", help="Stop after K optimizer steps."),
        click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as for `python -m`."),
        click.option(
            "--timeout",
            type=timeout,
            default=600.0,
            metavar="SECONDS",
            help="End a run that takes longer (default 600).",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command
