"""`ircli partition`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import click

import ircli
from ircli.cli.options import (
    Passes,
    Source,
    console,
    examples,
    format_option,
    pass_options,
    quiet_option,
    source_options,
)
from ircli.cli.paths import INPUT, OUTPUT, spare_inputs
from ircli.formats import form_of, member_writers
from ircli.formats.rank_folders import REPORT_FILE, write_programs, write_ranks, write_report
from ircli.formats.signature import sign_text
from ircli.ir.rank_classes import SMALL_WORLD
from ircli.report.partition.report import PartitionReport
from ircli.support.files import STANDARD_STREAM, Content, real_path, write_files
from ircli.support.progress import report_progress

_SUFFIXES = {"text": "ir", "yaml": "yaml"}
_BY_CLASS = "Each rank above is the first of a class of ranks that differ only in position."
_REPORT_SUFFIXES = (".md", ".json", ".diff")


@click.command(
    "partition",
    epilog=examples(
        "partition prog.yaml --rank 1",
        "partition prog.yaml --all-ranks -o ranks",
        "partition prog.yaml --distinct --mesh dp=8 --report changes.md",
    ),
)
@click.argument("prog", type=INPUT)
@click.option("--rank", type=int, help="Write the program of this rank.")
@click.option("--all-ranks", is_flag=True, help="Write the program of every rank.")
@click.option("--distinct", is_flag=True, help="Write one rank of each class of ranks that differ only in position.")
@click.option(
    "-o", "--output", type=OUTPUT, default=STANDARD_STREAM, metavar="PATH", help="A file or, for all ranks, a folder."
)
@format_option
@click.option("--report", "report_file", type=OUTPUT, metavar="FILE", help="Write what changed: .md, .json or .diff.")
@source_options
@pass_options
@quiet_option
def command(
    prog: str,
    rank: int | None,
    all_ranks: bool,
    distinct: bool,
    output: str,
    form: str | None,
    report_file: str | None,
    source: Source,
    passes: Passes,
    quiet: bool,
) -> None:
    """Write a rank's pruned program, and report what changed."""
    if all_ranks + distinct + (rank is not None) != 1:
        raise click.UsageError("give one of --rank R, --all-ranks and --distinct")
    if report_file and not report_file.lower().endswith(_REPORT_SUFFIXES):
        raise click.BadParameter(f"its suffix must be one of {', '.join(_REPORT_SUFFIXES)}", param_hint="--report")
    spare_inputs(programs=True)
    folder = _names_folder(output, rank is None)
    form = (form or "text") if folder else form_of(output, form)
    keywords = passes.keywords()
    report, program = PartitionReport(), source.load(prog)
    by_class = distinct or (all_ranks and program.count_ranks() > SMALL_WORLD)
    runs = ircli.partition_stages(program, None if rank is None else [rank], distinct=by_class, **keywords)
    writers: dict[int, Callable[[], str]] = {}
    for index, stages in enumerate(runs):
        result = stages[-1].program
        number = result.rank or (index if rank is None else rank)
        report.add(number, stages)
        expand = all_ranks and result.stands_for
        writers |= member_writers(result, form) if expand else {number: partial(ircli.write, result, form)}
    files: dict[str, Content] = {f"rank{number}.{_SUFFIXES[form]}": writers[number] for number in sorted(writers)}
    if folder:
        files[REPORT_FILE] = sign_text(report.render(".md") + f"\n{_BY_CLASS}\n" * by_class + "\n<!-- ", " -->\n")
        spare_inputs((os.path.join(output, name) for name in files), programs=True)
    if report_file and folder and real_path(report_file) == real_path(Path(output, REPORT_FILE)):
        write_files({report_file: files.pop(REPORT_FILE)})
    elif report_file:
        write_files({report_file: report.render(Path(report_file).suffix.lower())})
    if folder and rank is None:
        with report_progress("write", len(writers)):
            write_ranks(output, files)
    else:
        file = os.path.join(output, next(iter(files))) if folder else output
        text = "".join(writers[number]() for number in sorted(writers))
        write_programs(file, text, partial(_first_stale, program, keywords["passes"]))
        if folder and REPORT_FILE in files:
            write_report(output, files[REPORT_FILE])
    if not quiet:
        report.print_summary(console())
        if by_class:
            click.echo(f"\n{_BY_CLASS}", err=True)


def _names_folder(output: str, all_ranks: bool) -> bool:
    if os.path.isdir(output) or output.endswith(os.sep):
        return True
    is_stream = output == STANDARD_STREAM or re.search(r"\.(ir|ya?ml)(\.gz)?$|^/dev/", output.lower())
    return all_ranks and not is_stream


def _first_stale(program: ircli.Program, passes: Sequence[ircli.Pass], files: Mapping[Path, int]) -> Path | None:
    """The first of these ranks' files that does not hold what this partition gives its rank."""
    if beyond := [path for path, rank in files.items() if rank >= program.count_ranks()]:
        return beyond[0]
    runs = ircli.partition_stages(program, list(files.values()), passes=passes)
    for path, stages in zip(files, runs, strict=True):
        stored, fresh = ircli.load_all(path), stages[-1].program
        if ircli.write(stored[0]) != ircli.write(fresh) and not ircli.diff(stored, [fresh]).equal:
            return path
    return None
