"""`ircli partition`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

import ircli
from ircli.api.partitioning import build_pipeline, run_for_ranks
from ircli.cli.options import (
    Passes,
    Source,
    examples,
    format_option,
    pass_options,
    quiet_option,
    source_options,
    tell_page,
)
from ircli.cli.origins import apply_origins_option, origins_option
from ircli.cli.paths import INPUT, OUTPUT, spare_inputs
from ircli.formats import form_of, member_writers
from ircli.formats.native.text.printer import Printed
from ircli.formats.origins import strip_origins
from ircli.formats.rank_folders import REPORT_FILE, write_programs, write_ranks, write_report
from ircli.formats.signature import sign_text
from ircli.ir.rank_classes import SMALL_WORLD
from ircli.pipeline import Stage
from ircli.support.files import STANDARD_STREAM, Content, real_path, write_files
from ircli.support.progress import report_progress

if TYPE_CHECKING:
    from ircli.report.partition.report import PartitionReport

_SUFFIXES = {"text": "ir", "yaml": "yaml"}
_REPORT_SUFFIXES = (".md", ".json", ".diff")


@click.command(
    "partition",
    epilog=examples(
        "partition prog.yaml --rank 1",
        "partition prog.yaml --all-ranks -o ranks",
        "partition prog.yaml --all-ranks --no-origins -o golden",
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
@origins_option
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
    no_origins: bool,
    report_file: str | None,
    source: Source,
    passes: Passes,
    quiet: bool,
) -> None:
    """Write a rank's pruned program, and report what changed."""
    _check_usage([all_ranks, distinct, rank is not None], report_file)
    spare_inputs(programs=True)
    folder = _is_folder(output, rank is None)
    form = form_of(None if folder else output, form)
    keywords, prepare = apply_origins_option(no_origins, passes.keywords())
    program = source.load(prog)
    by_class = distinct or (all_ranks and program.count_ranks() > SMALL_WORLD)
    report = _start_report(no_origins) if folder or report_file or not quiet else None
    pipeline = build_pipeline(**keywords, every_stage=report is not None)
    runs = run_for_ranks(program, pipeline, None if rank is None else [rank], by_class)
    writers = _collect_ranks(runs, rank, report, prepare, form, expand=all_ranks)
    files: dict[str, Content] = {f"rank{number}.{_SUFFIXES[form]}": write for number, write in writers.items()}
    if report and folder:
        files[REPORT_FILE] = sign_text(f"{report.render('.md')}\n<!-- ", " -->\n")
        spare_inputs((os.path.join(output, name) for name in files), programs=True)
    if report and report_file:
        is_folders_own = folder and real_path(report_file) == real_path(Path(output, REPORT_FILE))
        suffix = Path(report_file).suffix.lower()
        write_files({report_file: files.pop(REPORT_FILE) if is_folders_own else report.render(suffix)})
    if folder and rank is None:
        with report_progress("write", len(writers)):
            write_ranks(output, files)
    else:
        file = os.path.join(output, next(iter(files))) if folder else output
        text = "".join(write() for write in writers.values())
        write_programs(file, text, partial(_find_stale_rank, program, keywords["passes"]))
        if REPORT_FILE in files:
            write_report(output, files[REPORT_FILE])
    if report and not quiet:
        tell_page(report.summarize())


def _check_usage(rank_choices: list[bool], report_file: str | None) -> None:
    if rank_choices.count(True) != 1:
        raise click.UsageError("give one of --rank R, --all-ranks and --distinct")
    if report_file and not report_file.lower().endswith(_REPORT_SUFFIXES):
        raise click.BadParameter(f"its suffix must be one of {', '.join(_REPORT_SUFFIXES)}", param_hint="--report")


def _start_report(no_origins: bool) -> PartitionReport:
    from ircli.report.partition.report import PartitionReport

    return PartitionReport(locations=not no_origins)


def _collect_ranks(
    runs: Iterable[list[Stage]],
    rank: int | None,
    report: PartitionReport | None,
    prepare: Callable[[ircli.Program], ircli.Program],
    form: str,
    expand: bool,
) -> dict[int, Callable[[], str]]:
    """What writes each rank, in order; the report gets them too. With `expand`, a class gives all its members."""
    writers: dict[int, Callable[[], str]] = {}
    printed: Printed = {}
    for index, stages in enumerate(runs, rank or 0):
        result = prepare(stages[-1].program)
        number = result.rank or index
        if report:
            report.add(number, stages)
        if expand and result.rank is not None:
            writers |= member_writers(result, form, printed)
        else:
            writers[number] = partial(ircli.write, result, form)
    return dict(sorted(writers.items()))


def _is_folder(output: str, all_ranks: bool) -> bool:
    if os.path.isdir(output) or output.endswith(os.sep):
        return True
    is_stream = output == STANDARD_STREAM or re.search(r"\.(ir|ya?ml)(\.gz)?$|^/dev/", output.lower())
    return all_ranks and not is_stream


def _find_stale_rank(program: ircli.Program, passes: Sequence[ircli.Pass], files: Mapping[Path, int]) -> Path | None:
    """The first of these ranks' files that does not hold what this partition gives its rank."""
    if beyond := [path for path, rank in files.items() if rank >= program.count_ranks()]:
        return beyond[0]
    for path, fresh in zip(files, ircli.partition(program, list(files.values()), passes=passes), strict=True):
        stored = ircli.load_all(path)
        if ircli.write(stored[0]) != ircli.write(fresh):
            # Either side may be without origins.
            old, new = ([strip_origins(each) for each in side] for side in (stored, [fresh]))
            if not ircli.diff(old, new).equal:
                return path
    return None
