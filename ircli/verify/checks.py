"""Runs the checks in order. Each needs those before it to have found no fault."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ircli.formats import IllFormedRank
from ircli.ir import IllFormed, InputError, Program, suggest
from ircli.ir.activity import activity
from ircli.ir.calls import inlined
from ircli.ir.limits import available_memory, spell_bytes
from ircli.runtime.faults import RankFault
from ircli.runtime.footprint import memory_to_compare
from ircli.verify.classes import ill_formed_members
from ircli.verify.structure import first_findings, interface_findings, local_findings, stale_parameters
from ircli.verify.verdict import CHECKS, OF_VALUES, Finding, Outcome, Verdict
from ircli.verify.world import World

if TYPE_CHECKING:
    from ircli.runtime.arrays import Array

TOLERANCE = 1e-9
_MALFORMED = Outcome("skipped", notes=("the rank programs are not well formed",))


class _Numeric(NamedTuple):
    inputs: Mapping[str, Array]
    tolerance: float
    max_memory: int | None


@activity("structure")
def verify(
    meaning: Program | None,
    ranks: Sequence[Program],
    checks: Sequence[str] | None = None,
    inputs: Mapping[str, Array] | None = None,
    *,
    tolerance: float = TOLERANCE,
    max_memory: int | None = None,
    by_class: bool | None = None,
    races: Iterable[RankFault] = (),
) -> Verdict:
    """Checks rank programs, and with `meaning` holds them against that one-device program.

    A check that was not asked for still runs if a later one rests on it, and is reported only if it fails.
    `tolerance` is relative to each tensor's scale. `max_memory` is the bytes that `numeric` may take.
    `by_class` follows one program for each class of ranks; by default that is done in worlds of over 32.
    `races` are those of the programs as they were before their writes were resolved.
    """
    for name in checks or ():
        if name not in CHECKS:
            raise InputError(f"unknown check {name!r}", hint=suggest(name, CHECKS))
    wanted = tuple(checks or CHECKS)
    outcomes = dict.fromkeys(CHECKS, Outcome("skipped"))
    settings = _Numeric(inputs or {}, tolerance, max_memory)
    for name, outcome in _outcomes(meaning, ranks, wanted, by_class, races, settings):
        if name in wanted or outcome.status == "failed":
            outcomes[name] = outcome
    return Verdict(outcomes, meaning is not None, tuple(checks) if checks else None)


def _outcomes(
    meaning: Program | None,
    ranks: Sequence[Program],
    wanted: Sequence[str],
    by_class: bool | None,
    races: Iterable[RankFault],
    numeric: _Numeric,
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
    faults = interface_findings(meaning, world.programs, world.pieces)
    notes = (*stale_parameters(world.programs), *world.notes)
    yield "structure", Outcome("failed", faults) if faults else Outcome("passed", notes=notes)
    if set(wanted) == {"structure"}:
        return
    comm = world.check_comm(meaning)
    if comm.status != "failed" and (raced := first_findings(map(Finding.of, races))):
        comm = Outcome("failed", raced)
    yield "comm", comm
    for name in filter(wanted.__contains__, OF_VALUES):
        if meaning is None:
            yield name, _skipped("there is no whole program to compare with")
        elif faults or comm.status == "failed":
            yield name, _skipped("an earlier check failed")
        else:
            yield name, world.check_proof(meaning) if name == "proof" else _numeric(meaning, world, numeric)


def ill_formed(error: IllFormed) -> Verdict:
    """The verdict on rank programs that parse, but are refused as they are read."""
    outcomes = dict.fromkeys(CHECKS, _MALFORMED)
    ranks = (error.rank,) if isinstance(error, IllFormedRank) and error.rank is not None else ()
    outcomes["structure"] = Outcome(
        "failed", (Finding("ill-formed", error.message, ranks, error.location, error.hint),)
    )
    return Verdict(outcomes)


def _skipped(reason: str) -> Outcome:
    return Outcome("skipped", notes=(reason,))


@activity("numeric")
def _numeric(meaning: Program, world: World, settings: _Numeric) -> Outcome:
    if not world.is_walkable:
        return _skipped("there are too many ranks and ops to simulate; try a smaller --mesh")
    ranks, limit = list(map(inlined, world.every_rank)), settings.max_memory or available_memory() // 2
    advice = "try smaller sizes, for example with --dim"
    if (needed := memory_to_compare(meaning, ranks)) > limit:
        return _skipped(f"it would take about {spell_bytes(needed)}, and may take {spell_bytes(limit)}; {advice}")
    from ircli.verify.numeric import check_numeric  # only this check needs numpy

    try:
        return check_numeric(meaning, ranks, settings.inputs, settings.tolerance)
    except MemoryError:
        return _skipped(f"it ran out of memory; {advice}")
