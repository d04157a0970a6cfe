"""`ircli plan`."""

from __future__ import annotations

import click

import ircli
from ircli.cli.options import Source, as_bytes, console, examples, json_option, print_json, quiet_option, source_options
from ircli.cli.paths import INPUT, OUTPUT, spare_inputs
from ircli.search.trainers import TRAINERS
from ircli.support.files import is_standard_output, write_files


@click.command(
    "plan",
    epilog=examples(
        "plan prog.yaml --devices 4 -o best.yaml",
        "plan prog.yaml --devices 8 --cluster a100 --max-memory 38GiB --mesh tp=2 --html plans.html",
        "plan prog.yaml --devices 8 --for deepspeed",
    ),
)
@click.argument("prog", type=INPUT)
@click.option("--devices", type=click.IntRange(1), required=True, metavar="N", help="How many devices to use.")
@click.option("--cluster", type=INPUT, metavar="NAME|FILE", help="What the devices are; h100 by default.")
@click.option("--max-memory", metavar="SIZE", callback=as_bytes, help="Per device; by default, all that is usable.")
@click.option("-o", "--output", type=OUTPUT, metavar="PLAN", help="Write the best plan.")
@click.option("--for", "trainer", type=click.Choice(list(TRAINERS)), help="Print settings that this trainer can run.")
@json_option
@click.option(
    "--html", type=OUTPUT, metavar="FILE", help="Also plot time against memory, on a page that works offline."
)
@source_options
@quiet_option
def command(
    prog: str,
    devices: int,
    cluster: str | None,
    max_memory: int | None,
    output: str | None,
    trainer: str | None,
    as_json: bool,
    html: str | None,
    source: Source,
    quiet: bool,
) -> None:
    """Search for the fastest plan of a training step that fits, and prove it.

    What --plan, --set and --mesh fix is kept. Exits 1 if no plan fits, and as `verify` does if the best is not proved.
    """
    from ircli.search.output.terminal import render_plans

    printed = ["--json"] * as_json + [
        f"{flag} {path}" for flag, path in (("-o", output), ("--html", html)) if is_standard_output(path)
    ]
    if len(printed) > 1:
        raise click.UsageError(f"{printed[0]} and {printed[1]} cannot share standard output")
    spare_inputs()
    options = {"devices": devices, "cluster": cluster, "max_memory": max_memory, "trainer": trainer}
    plans = ircli.search_plans(prog, **options, **source._asdict())  # type: ignore[arg-type]

    writers = {html: plans.to_html} | ({output: plans.to_yaml} if plans.is_proved else {})
    write_files({path: write for path, write in writers.items() if path})
    is_alone = not (printed or trainer)
    if is_alone or not quiet:
        console(stderr=not is_alone).print(render_plans(plans), soft_wrap=True)
    if as_json:
        print_json(plans.to_json())
    elif plans.settings and plans.is_proved:
        click.echo(plans.settings.text, err=bool(printed))
    plans.warn()
    plans.require_proved()
