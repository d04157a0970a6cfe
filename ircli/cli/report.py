"""`ircli report`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import click

import ircli
from ircli.cli.options import (
    Passes,
    Source,
    as_bytes,
    console,
    examples,
    github_option,
    json_option,
    name_subject,
    parse_with,
    pass_options,
    print_json,
    quiet_option,
    source_options,
)
from ircli.cli.paths import INPUT, OUTPUT, spare_inputs
from ircli.support.errors import InputError
from ircli.support.files import STANDARD_STREAM, is_standard_output, write_files
from ircli.support.units import parse_percentage, parse_seconds
from ircli.support.warning_policy import current_policy

_as_time = parse_with(parse_seconds, "is no time; write it with its unit, as 450ms or 1.5s")
_as_percentage = parse_with(parse_percentage, "is no percentage; write it as 5%, 0.5% or 0")


def _as_recv_budgets(ctx: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str | None, int | None]:
    """By axis. None stands for all traffic."""
    budgets: dict[str | None, int | None] = {}
    for entry in (entry for text in given for entry in (text.split(",") if "=" in text else [text])):
        name, equals, size = entry.rpartition("=")
        axis = name.strip() if equals else None
        if axis in budgets:
            raise click.BadParameter(
                f"the budget for {'all traffic' if axis is None else axis} is given twice; keep one"
            )
        budgets[axis] = as_bytes(ctx, option, size)
    return budgets


@click.command(
    "report",
    epilog=examples(
        "report prog.yaml",
        "report prog.yaml --cluster a100 --html report.html",
        "report ranks --max-recv 1MiB --max-memory 79GiB",
        "report prog.yaml --max-recv tp=1MiB --max-step-time 450ms --junit report.xml",
        "report prog.yaml --json | ircli report prog.yaml --baseline - --markdown comment.md",
    ),
)
@click.argument("target", type=INPUT, metavar="PROG|RANKS")
@click.option("--cluster", type=INPUT, metavar="NAME|FILE", help="What times are estimated for; h100 by default.")
@json_option
@click.option("--html", type=OUTPUT, metavar="FILE", help="Also write the report as a page that works offline.")
@click.option("--markdown", type=OUTPUT, metavar="FILE", help="Also write a short comment for a pull request.")
@click.option("--junit", type=OUTPUT, metavar="FILE", help="Write the checks as JUnit XML.")
@github_option
@click.option("--baseline", type=INPUT, metavar="OLD.json", help="Show what has changed since an earlier --json.")
@click.option(
    "--max-increase",
    metavar="PERCENT",
    callback=_as_percentage,
    help="Exit 1 if traffic, flops, memory or step time grew by more; 5% by default.",
)
@click.option("--max-memory", metavar="SIZE", callback=as_bytes, help="Exit 1 if a rank holds more: 79GiB.")
@click.option(
    "--max-recv",
    multiple=True,
    metavar="[AXIS=]SIZE",
    callback=_as_recv_budgets,
    help="Exit 1 if a rank receives more, in all or along an axis: 1.5GB, tp=64KiB.",
)
@click.option("--max-step-time", metavar="TIME", callback=_as_time, help="Exit 1 if a step takes longer: 450ms.")
@source_options
@pass_options
@quiet_option
def command(
    target: str,
    cluster: str | None,
    as_json: bool,
    html: str | None,
    markdown: str | None,
    junit: str | None,
    github: bool,
    baseline: str | None,
    max_increase: float | None,
    max_memory: int | None,
    max_recv: Mapping[str | None, int],
    max_step_time: float | None,
    source: Source,
    passes: Passes,
    quiet: bool,
) -> None:
    """Show what each rank receives, computes and holds, and estimate the time of a step.

    PROG is partitioned first. A budget or a baseline exits 3 if a figure that stays within it is only a lower bound.
    """
    from ircli.report.baseline.reading import read_baseline
    from ircli.report.cost.budgets import require_axes
    from ircli.report.cost.checks import require_passed

    outputs = {"--html": html, "--markdown": markdown, "--junit": junit}
    printed = ["--json"] * as_json + [f"{flag} {path}" for flag, path in outputs.items() if is_standard_output(path)]
    _check_usage(printed, baseline, [target, *source.plan], max_increase)
    spare_inputs()
    # Whatever can be refused is refused before the slow work.
    earlier = read_baseline(baseline) if baseline else None
    keywords, programs = passes.keywords(), source.load_all(target)
    by_axis = {axis: limit for axis, limit in max_recv.items() if axis is not None}
    require_axes(programs, by_axis)
    if programs[0].rank is not None:
        _refuse_on_ranks(passes)
        keywords = {}
    report = ircli.report_cost(programs, cluster=cluster, **keywords)
    verdict = report.judge(
        earlier,
        max_increase=max_increase,
        recv=max_recv.get(None),
        recv_by_axis=by_axis,
        memory=max_memory,
        step_time=max_step_time,
    )
    subject = name_subject([target, cluster], source, passes, junit)
    writers = {html: report.to_html, markdown: verdict.to_markdown, junit: lambda: verdict.to_junit(subject)}
    write_files({path: write for path, write in writers.items() if path})
    if as_json:
        print_json(verdict.to_json())
    elif not printed:
        from ircli.report.cost.comment import render_text
        from ircli.report.cost.terminal import render_cost

        console(stderr=False).print(render_text(verdict) if baseline else render_cost(report), soft_wrap=True)
    report.warn()
    if github:
        workspace = os.environ.get("GITHUB_WORKSPACE", ".")
        click.echo(verdict.to_annotations(workspace, errors_only=quiet), nl=False, err=True)
    require_passed(verdict.outcomes)


def _check_usage(printed: Sequence[str], baseline: str | None, read: Sequence[str], max_increase: float | None) -> None:
    if len(printed) > 1:
        raise click.UsageError(f"{printed[0]} and {printed[1]} cannot share standard output")
    if baseline == STANDARD_STREAM and STANDARD_STREAM in read:
        raise click.UsageError("--baseline - cannot share standard input with the program or its plan")
    if max_increase is not None and not baseline:
        raise InputError("--max-increase can take no effect without --baseline", hint="add it, or leave this out")


def _refuse_on_ranks(passes: Passes) -> None:
    passes.refuse_if_given("rank programs are costed as they are")
    if "repeated-work" in current_policy().fatal:
        message = "--fatal repeated-work can take no effect on rank programs, which have no layouts"
        raise InputError(message, hint="give the whole program, or leave it out")
