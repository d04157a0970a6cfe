"""`ircli run`."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

import ircli
from ircli.cli.options import Source, examples, inputs_option, quiet_option, source_options
from ircli.cli.paths import FOLDER, INPUT, OUTPUT, is_same_file, spare_inputs
from ircli.formats.dropout_masks import DROPOUTS
from ircli.ir.ports import tied_names
from ircli.ops.storage import PORT
from ircli.runtime.backends import TIMEOUT, find_backend
from ircli.support.files import overwrites_input
from ircli.support.text import escape_controls, escape_for_log

if TYPE_CHECKING:
    from ircli.runtime.arrays import Array

_SHOWN = 20


@click.command(
    "run",
    epilog=examples(
        "run prog.yaml --seed 0", "run ranks --inputs in.npz -o out.npz", "run ranks --seed 0 --save checkpoint"
    ),
)
@click.argument("target", type=INPUT, metavar="PROG|RANKS")
@inputs_option
@click.option("-o", "--output", type=OUTPUT, metavar="OUT.npz", help="Where to save the outputs and updates.")
@click.option("--seed", type=click.IntRange(0), help="Draw the inputs that no file supplies from this seed.")
@click.option("--backend", default="numpy", metavar="numpy|torch", help="What computes; torch runs a process per rank.")
@click.option("--no-fallback", "fallback", flag_value=False, default=True, help="Refuse to let numpy stand in.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=TIMEOUT,
    metavar="SECONDS",
    help=f"End the processes of a job that takes longer (default {TIMEOUT:g}).",
)
@click.option(
    "--resume", type=FOLDER, metavar="DIR", help="Take parameters and state from this checkpoint, whatever its mesh."
)
@click.option("--save", type=FOLDER, metavar="DIR", help="Write the new parameters and state as a checkpoint.")
@click.option("--files", type=FOLDER, metavar="DIR", help="The folder of the paths in save_combine and load_combine.")
@click.option(
    "--whole", type=INPUT, metavar="PROG", help="The whole program, for rank programs that do not name their shards."
)
@source_options
@quiet_option
def command(
    target: str,
    inputs: Sequence[str],
    output: str | None,
    whole: str | None,
    source: Source,
    quiet: bool,
    **options: Any,
) -> None:
    """Run a whole program on one device, or rank programs: simulated, or as real processes."""
    from ircli.runtime.checkpoints.store import load_checkpoint  # with numpy, which `ircli --help` does without

    continued = output if output and any(is_same_file(output, file) for file in inputs) else None
    spare_inputs(successor=continued)
    files = [path for path in inputs if not os.path.isdir(path)]
    programs = _load_completed_ranks(target, source.load(whole, files)) if whole else source.load_all(target, files)
    layers: list[Any] = [ircli.load_tensors(path) if path in files else load_checkpoint(path) for path in inputs]
    tensors: ChainMap[str, Array] = ChainMap(*reversed(layers))
    _refuse_idle_options(programs, tensors, options)
    results = ircli.run(programs, tensors, **options)
    if output and (results or find_backend(options["backend"]).simulated):  # under torchrun, only rank 0 has results
        # One file may carry a job from step to step, as long as each tensor in it has a successor.
        if continued and (lost := [name for name in ircli.load_tensors(continued) if name not in results]):
            raise overwrites_input(continued, f" without its tensor {lost[0]!r}")
        ircli.save_tensors(output, results)
    if not quiet:
        _print_results(results)


def _print_results(results: Mapping[str, Array]) -> None:
    import numpy as np

    for name, array in list(results.items())[:_SHOWN]:
        values = np.array2string(array.ravel(), precision=6, threshold=6, edgeitems=2, max_line_width=200)
        click.echo(escape_for_log(f"{escape_controls(name)} : {array.dtype}{list(array.shape)} = {values}"), err=True)
    if len(results) > _SHOWN:
        click.echo(f"... and {len(results) - _SHOWN} more", err=True)


def _refuse_idle_options(
    programs: Sequence[ircli.Program], given: Mapping[str, Array], options: Mapping[str, Any]
) -> None:
    if not options["fallback"] and options["backend"] == "numpy":
        raise click.UsageError("--no-fallback has no effect on the numpy backend")
    timed = click.get_current_context().get_parameter_source("timeout") is not click.core.ParameterSource.DEFAULT
    if timed and (programs[0].rank is None or find_backend(options["backend"]).simulated):
        raise click.UsageError("--timeout has no effect here: it ends the processes of RANKS with --backend torch")
    if options["seed"] is not None:
        _refuse_idle_seed(programs, given, resumes=options["resume"] is not None)


def _refuse_idle_seed(programs: Sequence[ircli.Program], given: Mapping[str, Array], resumes: bool) -> None:
    entries = [e for each in programs for e in each.inputs if e.init is None and not e.name.startswith(PORT)]
    if not entries:
        raise click.UsageError("--seed has no effect: the program has no input to draw")
    # One command line may serve steps that lack inputs and steps that lack none. But it never seeds a mask.
    tied = tied_names(programs)
    is_given = all((e.param and resumes) or any(name in given for name in tied[e.name]) for e in entries)
    if is_given and any(op.kind in DROPOUTS for each in programs for op in each.walk()):
        raise click.UsageError("--seed has no effect: every input is given, and a dropout has a `seed` of its own")


def _load_completed_ranks(target: str, whole: ircli.Program) -> list[ircli.Program]:
    ranks = ircli.load_all(target, whole=whole)
    if whole.rank is not None or ranks[0].rank is None:
        raise click.UsageError("--whole takes a whole program, and goes with rank programs")
    if all(port.shard for each in ranks for ports in (each.inputs, each.outputs) for port in ports):
        raise click.UsageError("--whole has no effect: these rank programs name all their shards")
    return ircli.complete_ranks(ranks, whole)
