"""The `structure` check: each rank program is well formed, and together they offer what the whole program does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from ircli.comm.world import rank_of, world_faults
from ircli.ir import IllFormed, Program, check_program
from ircli.ir.ports import Holder, Result, global_type, holders_of, shard_faults, tied_names
from ircli.support.errors import suggest
from ircli.verify.verdict import Finding

MAX_FINDINGS = 20
_PART_HINT = (
    "if the rank holds a part, give the whole program its layout, or write the rank's as `piece[0:4 of 8, ...]`"
)
_SAME_PLAN = "if the rank programs are a training step, give the --plan and --set that they were made with"


def first_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(islice(findings, MAX_FINDINGS))


def local_findings(ranks: Sequence[Program]) -> tuple[Finding, ...]:
    """Faults that leave no world whose communication could be followed."""
    return first_findings(chain(map(Finding.of, world_faults(ranks)), _ill_formed(ranks)))


def _ill_formed(ranks: Sequence[Program]) -> Iterator[Finding]:
    for program in ranks:
        try:
            check_program(program)
        except IllFormed as error:
            concerned = () if program.rank is None else (program.rank,)
            yield Finding("ill-formed", error.message, concerned, error.location, error.hint)


def interface_findings(
    reference: Program | None, ranks: Sequence[Program], shards: Mapping[Result, Sequence[Holder]] | None = None
) -> tuple[Finding, ...]:
    """Faults in the inputs and outputs. Without a reference, an output that names no shard is its rank's own.

    For classes of ranks, `shards` has those of all their members.
    """
    holders = holders_of(ranks)
    faults = (
        Finding.of(fault)
        for result, held in (holders if shards is None else shards).items()
        if reference or any(holder.output.shard for holder in held)
        for fault in shard_faults(result, held)
    )
    if reference is None:
        return first_findings(faults)
    return first_findings(chain(_input_findings(reference, ranks), _output_findings(reference, holders), faults))


def counterparts(reference: Program) -> dict[Result, Result]:
    """For each name under which ranks may yield a result, the reference's own."""
    tied = tied_names([reference])
    return {
        Result(name, result.update): result
        for result in holders_of([reference])
        for name in (tied[result.name] if result.update else [result.name])
    }


def _input_findings(reference: Program, ranks: Sequence[Program]) -> Iterator[Finding]:
    types = {name: global_type(entry) for entry in reference.inputs for name in (entry.name, *entry.aliases)}
    inits = {name: entry.init for entry in reference.inputs for name in (entry.name, *entry.aliases)}
    reported = set()
    for program in ranks:
        for entry in program.inputs:
            name, ours, theirs = entry.name, global_type(entry), types.get(entry.name)
            if entry.init not in (None, inits.get(name, entry.init)) and name not in reported:
                reported.add(name)
                message = (
                    f"{name!r} starts as {inits[name]} in the whole program, but as {entry.init} on rank {program.rank}"
                )
                hint = "were the rank programs made with another plan?"
                yield Finding("initial-value", message, (rank_of(program),), entry.location, hint)
            if name in reported or ours is theirs or (theirs is None and entry.init is not None):
                continue
            reported.add(name)
            if theirs is None:
                message = f"rank {program.rank} reads {name!r}, which is no input of the whole program"
                yield Finding("unknown-input", message, (rank_of(program),), entry.location, suggest(name, types))
            else:
                message = f"input {name!r} is a {theirs} in the whole program, but a {ours} on rank {program.rank}"
                yield Finding(
                    "input-type", message, (rank_of(program),), entry.location, None if entry.shard else _PART_HINT
                )


def _output_findings(reference: Program, holders: Mapping[Result, Sequence[Holder]]) -> Iterator[Finding]:
    wanted = {result: held[0].output for result, held in holders_of([reference]).items()}
    counterpart = counterparts(reference)
    yielded = set(map(counterpart.get, holders))
    for result, output in wanted.items():
        if counterpart[result] not in yielded:
            yield Finding("missing-output", f"no rank yields {result}", (), output.location)
    for result, ((rank, output), *_) in holders.items():
        if result not in counterpart:
            message = f"rank {rank} yields {result}, which the whole program does not"
            trains = result.update or result.name.endswith(".grad")
            yield Finding("extra-output", message, (rank,), output.location, _SAME_PLAN if trains else None)
        elif (ours := global_type(output)) is not (theirs := global_type(wanted[counterpart[result]])):
            message = f"{result} is a {theirs} in the whole program, but a {ours} on rank {rank}"
            yield Finding("output-type", message, (rank,), output.location, None if output.shard else _PART_HINT)
