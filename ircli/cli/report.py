"""`ircli report`."""

from __future__ import annotations

import click

import ircli
from ircli.cli.options import (
    Passes,
    Source,
    console,
    examples,
    json_option,
    pass_options,
    print_json,
    quiet_option,
    source_options,
)
from ircli.cli.paths import INPUT, OUTPUT, spare_inputs
from ircli.support.errors import warn
from ircli.support.files import STANDARD_STREAM, write_files
from ircli.support.text import escape_controls
from ircli.support.units import parse_size


def _as_size(ctx: click.Context, option: click.Parameter, given: str | None) -> int | None:
    try:
        return None if given is None else parse_size(given)
    except ValueError:
        raise click.BadParameter(f"{given!r} is no size; write it as 512, 64KiB or 1.5GB") from None


@click.command(
    "report",
    epilog=examples(
        "report prog.yaml",
        "report prog.yaml --cluster a100 --html report.html",
        "report ranks --max-recv 1MiB --max-memory 80GiB",
    ),
)
@click.argument("target", type=INPUT, metavar="PROG|RANKS")
@click.option("--cluster", type=INPUT, metavar="NAME|FILE", help="What times are estimated for; h100 by default.")
@json_option
@click.option("--html", type=OUTPUT, metavar="FILE", help="Also write the report as a page that works offline.")
@click.option("--max-memory", metavar="SIZE", callback=_as_size, help="Exit 1 if a rank holds more: 80GiB.")
@click.option(
    "--max-recv", metavar="SIZE", callback=_as_size, help="Exit 1 if a rank receives more: 512, 64KiB, 1.5GB."
)
@source_options
@pass_options
@quiet_option
def command(
    target: str,
    cluster: str | None,
    as_json: bool,
    html: str | None,
    max_memory: int | None,
    max_recv: int | None,
    source: Source,
    passes: Passes,
    quiet: bool,
) -> None:
    """Show what each rank receives, computes and holds, and estimate the time of a step.

    PROG is partitioned first. A budget exits 3 if the figure is only a lower bound that stays within it.
    """
    if as_json and html == STANDARD_STREAM:
        raise click.UsageError("--json and --html - cannot share standard output")
    spare_inputs()
    keywords, programs = passes.keywords(), source.load_all(target)
    if programs[0].rank is not None:
        passes.refuse_if_given("rank programs are costed as they are")
        keywords = {}
    report = ircli.report_cost(programs, cluster=cluster, **keywords)
    if html:
        write_files({html: report.to_html()})
    if as_json:
        print_json(report.to_json())
    elif html != STANDARD_STREAM:
        from ircli.report.cost.terminal import render_cost

        console(stderr=False).print(render_cost(report), soft_wrap=True)
    for _, message, module, location in report.warnings:
        warn(escape_controls(f"in {module}: {message}" if module else message), location)
    report.check_budgets(recv=max_recv, memory=max_memory)
