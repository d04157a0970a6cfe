"""`ircli export`."""

from __future__ import annotations

import shlex

import click

import ircli
from ircli.cli.options import examples, quiet_option
from ircli.cli.paths import OUTPUT


@click.command(
    "export",
    epilog=examples(
        "export HuggingFaceTB/SmolLM2-135M-Instruct -o smol.pt2 --batch 64 --length 2048",
        "export checkpoints/last -o model.pt2 --weights --no-labels",
        "export checkpoints/last -o decode.pt2 --decode --batch 64 --length 8192",
    ),
)
@click.argument("model")
@click.option("-o", "--output", type=OUTPUT, required=True, metavar="FILE.pt2", help="Where to write the export.")
@click.option("--batch", type=click.IntRange(1), default=8, show_default=True, help="The rows of the whole batch.")
@click.option("--length", type=click.IntRange(1), default=512, show_default=True, help="The tokens in a row.")
@click.option("--weights", is_flag=True, help="Load the weights, and store them. Only `run` needs them.")
@click.option("--labels/--no-labels", default=True, help="With labels, the first output is the loss, if there is one.")
@click.option("--dtype", type=click.Choice(["f32", "bf16", "f16"]), help="By default that of the checkpoint.")
@click.option("--decode", is_flag=True, help="One new token per row, with a KV cache of --length positions. No labels.")
@quiet_option
def command(
    model: str,
    output: str,
    batch: int,
    length: int,
    weights: bool,
    labels: bool,
    dtype: str | None,
    decode: bool,
    quiet: bool,
) -> None:
    """Export a Hugging Face model, from its name or its folder.

    Needs torch and transformers. Without --weights only the configuration is read, so any size works.
    """
    ircli.export_model(
        model, output, batch=batch, length=length, weights=weights, labels=labels, dtype=dtype, decode=decode
    )
    if not quiet:
        click.echo(f"wrote {output}; next: ircli {shlex.join(['inspect', output])}", err=True)
