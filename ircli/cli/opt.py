"""`ircli opt`."""

from __future__ import annotations

import click

import ircli
from ircli.cli.options import Passes, Source, examples, format_option, pass_options, quiet_option, source_options
from ircli.cli.origins import apply_origins_option, origins_option
from ircli.cli.paths import INPUT, OUTPUT, spare_inputs
from ircli.formats import form_of
from ircli.formats.rank_folders import is_as_written, write_programs
from ircli.formats.signature import mark_derived
from ircli.support.files import STANDARD_STREAM


@click.command(
    "opt",
    epilog=examples(
        "opt prog.yaml -o prog.ir",
        "opt prog.yaml -p backward:loss=loss -p dce",
        "opt prog.yaml -p propagate -p partition --print-after propagate",
    ),
)
@click.argument("prog", type=INPUT)
@click.option(
    "-o", "--output", type=OUTPUT, default=STANDARD_STREAM, metavar="FILE", help="Where to write the program."
)
@format_option
@origins_option
@click.option("--rank", type=int, help="The rank for passes that need one.")
@source_options
@pass_options
@quiet_option
def command(
    prog: str,
    output: str,
    form: str | None,
    no_origins: bool,
    rank: int | None,
    source: Source,
    passes: Passes,
    quiet: bool,
) -> None:
    """Run chosen passes on a program. With none, convert it."""
    spare_inputs(programs=True)
    keywords, prepare = apply_origins_option(no_origins, passes.keywords(default=None))
    programs = source.load_all(prog)
    results = (prepare(ircli.optimize(each, rank=rank, **keywords)) for each in programs)
    texts = [ircli.write(result, form_of(output, form)) for result in results]
    # Someone's work on a rank program must not come out as a file that `partition` would replace.
    if programs[0].rank is not None and (keywords["passes"] or not is_as_written(prog)):
        texts = [mark_derived(text) for text in texts]
    write_programs(output, "".join(texts))
