"""`--no-origins`, for the commands that write programs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from ircli.formats.origins import strip_origins
from ircli.ir import Program

origins_option = click.option(
    "--no-origins", is_flag=True, help="Leave out source lines, modules and reasons, as for a golden copy."
)


def apply_origins_option(
    no_origins: bool, keywords: dict[str, Any]
) -> tuple[dict[str, Any], Callable[[Program], Program]]:
    """The passes' `keywords` with `--print-after` obeying the option, and what makes a program ready to be written."""
    if not no_origins:
        return keywords, lambda program: program
    if show := keywords["observer"]:
        keywords = keywords | {"observer": lambda stage: show(stage._replace(program=strip_origins(stage.program)))}
    return keywords, strip_origins
