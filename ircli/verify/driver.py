"""Runs the checks in order. Each needs those before it to have found no fault."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ircli.ir import IllFormed, Program
from ircli.ir.rewriting.calls import inline_calls
from ircli.runtime.memory_guard import memory_to_compare
from ircli.support.errors import IllFormedRank, InputError, RankFault, suggest
from ircli.support.limits import available_memory
from ircli.support.progress import report_progress
from ircli.support.units import format_bytes
from ircli.verify.replication import with_replication
from ircli.verify.rules import check_plugin_rules
from ircli.verify.state import find_stale_state
from ircli.verify.structure import first_findings, interface_findings, local_findings
from ircli.verify.symmetry.rank_classes import ill_formed_members
from ircli.verify.verdict import CHECKS, CONDITIONS, OF_VALUES, Finding, Outcome, Verdict
from ircli.verify.world import World

if TYPE_CHECKING:
    from ircli.runtime.arrays import Array

_MALFORMED = Outcome("skipped", notes=("the rank programs are not well formed",))


@report_progress("structure")
def verify(
    reference: Program | None,
    ranks: Sequence[Program],
    checks: Sequence[str] | None = None,
    inputs: Mapping[str, Array] | None = None,
    *,
    by_class: bool | None = None,
    races: Iterable[RankFault] = (),
    source: Program | None = None,
    assume: Collection[str] = (),
) -> Verdict:
    """Checks rank programs, and with `reference` holds them against that one-device program.

    A check that was not asked for still runs if a later one rests on it, and is reported only if it fails.
    `by_class` says whether to follow one program for each class of ranks. By default that is tried first.
    `races` are those of the programs as they were before their writes were resolved.
    `source` is the program that `reference` was made of, which shows the gradient rules that it rests on.
    `assume` names the conditions that the proof may rest on.
    """
    for name in assume:
        if name not in CONDITIONS:
            raise InputError(f"unknown condition {name!r}", hint=suggest(name, CONDITIONS))
    for name in checks or ():
        if name not in CHECKS:
            raise InputError(f"unknown check {name!r}", hint=suggest(name, CHECKS))
    wanted = tuple(checks or CHECKS)
    outcomes = dict.fromkeys(CHECKS, Outcome("skipped"))
    for name, outcome in _outcomes(reference, ranks, wanted, inputs or {}, by_class, races, source, assume):
        if name in wanted or outcome.status == "failed":
            outcomes[name] = _add_sources(outcome, [*ranks, *filter(None, [reference])])
    return Verdict(outcomes, reference is not None, tuple(checks) if checks else None)


def _add_sources(outcome: Outcome, programs: Sequence[Program]) -> Outcome:
    if not (places := {finding.location for finding in outcome.findings} - {None}):
        return outcome
    origins = (op.origin for program in programs for op in program.walk())
    sources = {origin.written_at: origin.location for origin in origins if origin.written_at in places}
    return outcome._replace(
        findings=tuple(each._replace(source=sources.get(each.location)) for each in outcome.findings)
    )


def _outcomes(
    reference: Program | None,
    ranks: Sequence[Program],
    wanted: Sequence[str],
    inputs: Mapping[str, Array],
    by_class: bool | None,
    races: Iterable[RankFault],
    source: Program | None,
    assume: Collection[str],
) -> Iterator[tuple[str, Outcome]]:
    """Those of the `wanted` checks, and of the checks that they rest on."""
    malformed = local_findings(ranks) or first_findings(ill_formed_members(ranks, every=False))
    if not malformed:
        world = World(ranks, by_class)
        malformed = first_findings(world.ill_formed())
    if malformed:
        yield "structure", Outcome("failed", malformed)
        yield from ((name, _MALFORMED) for name in CHECKS[1:])
        return
    faults = interface_findings(reference, world.programs, world.shards)
    faults = faults or first_findings(find_stale_state(reference, world.programs, world.symbolic))
    yield "structure", Outcome("failed", faults) if faults else Outcome("passed", notes=world.notes)
    if set(wanted) == {"structure"}:
        return
    comm = world.check_comm(reference)
    if comm.status != "failed" and (raced := first_findings(map(Finding.of, races))):
        comm = Outcome("failed", raced)
    yield "comm", comm
    if reference is None:
        yield from ((name, _skip_check("there is no whole program to compare with")) for name in OF_VALUES)
    elif faults or comm.status == "failed":
        yield from ((name, _skip_check("an earlier check failed")) for name in OF_VALUES)
    else:
        yield from _value_outcomes(reference, world, wanted, inputs, source or reference, assume)


def _value_outcomes(
    reference: Program,
    world: World,
    wanted: Sequence[str],
    inputs: Mapping[str, Array],
    source: Program,
    assume: Collection[str],
) -> Iterator[tuple[str, Outcome]]:
    """Both checks trust the rules of the ops, so a plug-in's are tested first."""
    checks = [name for name in OF_VALUES if name in wanted]
    if not checks:
        return
    rules = check_plugin_rules([source, reference, *world.programs])
    if rules.status == "failed":
        yield checks[0], rules
        yield from ((name, _skip_check("an earlier check failed")) for name in checks[1:])
        return
    outcomes = dict(_prove_and_test(reference, world, checks, inputs, assume))
    for name, outcome in with_replication(outcomes, source).items():
        # Simulation tests all rules but the gradient's, which both sides share.
        if outcome.status == "passed" and (name == "proof" or "train" in source.plan.given):
            outcome = outcome._replace(
                status=rules.status, findings=rules.findings, notes=(*outcome.notes, *rules.notes)
            )
        yield name, outcome


def _prove_and_test(
    reference: Program, world: World, wanted: Sequence[str], inputs: Mapping[str, Array], assume: Collection[str]
) -> Iterator[tuple[str, Outcome]]:
    """A proof that fails is borne out by inputs wherever the programs can be run, even if `numeric` is not wanted."""
    proof = world.check_proof(reference, assume) if "proof" in wanted else Outcome("skipped")
    numeric = Outcome("skipped")
    if proof.conditions:
        numeric = _skip_check("its inputs would not keep to the proof's condition")
    elif "numeric" in wanted or proof.status == "failed":
        numeric = _numeric(reference, world, inputs, proved=proof.status == "passed")
    has_run = numeric.status != "skipped" and all(finding.code != "cannot-run" for finding in numeric.findings)
    if proof.status == "failed" and numeric.status == "failed":
        proof = proof._replace(witness=numeric.witness)
    elif proof.status == "failed" and has_run and proof.findings[0].code != "wrong-rule":
        proof = Outcome("undecided", proof.findings, ("no input that was tried bears this out",))
    yield from ((name, outcome) for name, outcome in zip(OF_VALUES, (proof, numeric)) if name in wanted)


def ill_formed_verdict(error: IllFormed) -> Verdict:
    """The verdict on rank programs that parse, but are refused as they are read."""
    outcomes = dict.fromkeys(CHECKS, _MALFORMED)
    ranks = (error.rank,) if isinstance(error, IllFormedRank) and error.rank is not None else ()
    outcomes["structure"] = Outcome(
        "failed", (Finding("ill-formed", error.message, ranks, error.location, error.hint),)
    )
    return Verdict(outcomes)


def _skip_check(reason: str) -> Outcome:
    return Outcome("skipped", notes=(reason,))


@report_progress("numeric")
def _numeric(reference: Program, world: World, inputs: Mapping[str, Array], proved: bool) -> Outcome:
    if not world.is_walkable:
        return _skip_check("there are too many ranks and ops to simulate; try a smaller --mesh")
    ranks, limit = list(map(inline_calls, world.every_rank)), available_memory() // 2
    advice = "try smaller sizes, for example with --dim"
    if (needed := memory_to_compare(reference, ranks)) > limit:
        return _skip_check(f"it would take about {format_bytes(needed)}, and may take {format_bytes(limit)}; {advice}")
    from ircli.verify.numeric import check_numeric  # only this check needs numpy

    try:
        return check_numeric(reference, ranks, inputs, proved)
    except MemoryError:
        return _skip_check(f"it ran out of memory; {advice}")
