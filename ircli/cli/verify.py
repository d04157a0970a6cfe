"""`ircli verify`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import click

import ircli
from ircli.api.reading import load_classes
from ircli.cli.options import (
    Passes,
    Source,
    examples,
    github_option,
    inputs_option,
    json_option,
    name_subject,
    pass_options,
    quiet_option,
    source_options,
)
from ircli.cli.paths import INPUT, OUTPUT, spare_inputs
from ircli.cli.verdicts import junit_option, tell_verdict
from ircli.support.errors import IllFormedRank, InputError, Location, suggest
from ircli.support.files import STANDARD_STREAM
from ircli.verify import CHECKS, Verdict, ill_formed_verdict
from ircli.verify.verdict import CONDITIONS, OF_VALUES


def _parse_checks(ctx: click.Context, option: click.Parameter, given: str | None) -> list[str] | None:
    if given is None:
        return None
    names = [name.strip() for name in given.split(",")]
    for name in names:
        if name not in CHECKS:
            raise click.BadParameter(f"unknown check {name!r}; {suggest(name, CHECKS)}")
    return names


@click.command(
    "verify",
    epilog=examples(
        "verify prog.yaml",
        "verify prog.yaml ranks --junit verify.xml",
        "partition prog.yaml --all-ranks | ircli verify",
    ),
)
@click.argument("first", type=INPUT, metavar="[PROG]", default=STANDARD_STREAM)
@click.argument("second", type=INPUT, metavar="[RANKS]", required=False)
@click.option(
    "--checks", callback=_parse_checks, metavar=",".join(CHECKS), help="The checks to run; by default, all that can."
)
@click.option("--assume", multiple=True, type=click.Choice(list(CONDITIONS)), help="A condition for the proof.")
@inputs_option
@json_option
@junit_option
@click.option("--witness", type=OUTPUT, metavar="OUT.npz", help="Save inputs on which wrong rank programs differ.")
@github_option
@source_options
@pass_options
@quiet_option
def command(
    first: str,
    second: str | None,
    checks: list[str] | None,
    assume: Sequence[str],
    inputs: Sequence[str],
    as_json: bool,
    junit: str | None,
    witness: str | None,
    github: bool,
    source: Source,
    passes: Passes,
    quiet: bool,
) -> int:
    """Show that rank programs cannot hang, and compute what one device would.

    PROG alone is partitioned first. RANKS alone is checked for structure and communication only. With neither,
    standard input is read.
    """
    spare_inputs()
    try:
        verdict = _run_checks(first, second, checks, assume, inputs, source, passes, witness)
    except IllFormedRank as error:
        verdict = ill_formed_verdict(error)
    if witness and verdict.witness is not None:
        ircli.save_tensors(witness, verdict.witness)
    subject = name_subject([first, second], source, passes, junit)
    return tell_verdict(verdict, as_json, junit, subject, github, quiet)


def _run_checks(
    first: str,
    second: str | None,
    checks: list[str] | None,
    assume: Sequence[str],
    inputs: Sequence[str],
    source: Source,
    passes: Passes,
    witness: str | None,
) -> Verdict:
    classes = load_classes(second or first) if second or not any(source) else None
    programs = classes if classes and second is None else source.load_all(first, inputs)
    whole = programs[0] if programs[0].rank is None else None
    ranks = programs
    if second is not None:
        ranks = classes or ircli.load_all(second, whole=whole)
        if whole is None or ranks[0].rank is None:
            path, found = (first, "rank programs") if whole is None else (second, "a whole program")
            raise InputError(f"this holds {found}", Location(path), "give the whole program, and then its ranks")
    if witness and (whole is None or not set(checks or CHECKS) & set(OF_VALUES)):
        hint = "it needs the whole program, and the check `proof` or `numeric`"
        raise InputError("--witness can take no effect, since no values are compared", hint=hint)
    tensors = ircli.load_tensors(inputs) if inputs else None
    if whole and second is None:
        return ircli.verify_program(whole, checks=checks, inputs=tensors, assume=assume, **passes.keywords())
    passes.refuse_if_given("these are rank programs")
    verify = partial(ircli.verify_ranks, program=whole, checks=checks, inputs=tensors, assume=assume)
    verdict = verify(ranks)
    # A finding must name the file of its own rank, and a class has only that of its first.
    return verify(ircli.load_all(second or first, whole=whole)) if classes and not verdict.ok else verdict
