"""The `proof` check: derives that every output is the right shard of the one-device result, for all inputs.

It reads the whole program and the rank programs, and nothing else. It trusts the ops' factor rules and
decompositions, computes over the real numbers, and looks at no tensor data. docs/proof.md has the argument.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import NamedTuple

from ircli.analysis.repetition import Cut
from ircli.comm.world import rank_of
from ircli.ir import Literal, Program, Shard, dtypes
from ircli.ir.ports import Holder, Result, group_by_term, holders_of, shard_of
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.support.errors import Location, RankFault
from ircli.verify.proof import diagnostics
from ircli.verify.proof.canonical.equalities import Equalities
from ircli.verify.proof.collective_rules import OutOfStep
from ircli.verify.proof.deriving import Coverage
from ircli.verify.proof.facts import AbstractValue, Flaw, meet
from ircli.verify.proof.interpreter import Walked, walk_ranks
from ircli.verify.proof.layers.reference import LayeredReference
from ircli.verify.proof.layers.walking import NotByLayer, walk_by_layer
from ircli.verify.proof.lemmas.identities import IDENTITIES
from ircli.verify.proof.partial_sums import Partial, Share, divide_share
from ircli.verify.proof.reductions import reduce_tensors
from ircli.verify.proof.reference import CONSTANTS, Ref, Reference
from ircli.verify.proof.views import view_tensor
from ircli.verify.symmetry.affine import NotUniform
from ircli.verify.verdict import CONDITIONS, Finding, Outcome

_SHOWN = 5
_SURE_DIGITS = 18  # binary: frameworks print constants with as few as six decimal ones


class _Unproved(NamedTuple):
    """`sure` says that the rank programs have the whole program's form but for this fault, which reaches an output
    with nothing on the way that could make up for it.

    Those of several ranks are told as one if they have the same `source`: the user's own line, or an output.
    """

    finding: Finding
    sure: bool = False
    source: Location | Result | None = None
    order: float = inf


def check_proof(
    reference: Program, ranks: Sequence[Program], granted: Collection[str] = (), by_layer: bool | None = None
) -> Outcome:
    """Needs rank programs that pass `structure`, and do not fail `comm`. It may rest on the `granted` conditions.

    `by_layer` says whether to follow one layer of each kind. By default that is tried first.
    """
    reference, ranks = unpack_vectors(reference), [unpack_vectors(rank) for rank in ranks]
    world = max((program.world or 1 for program in ranks), default=1)
    if by_layer is not False and _is_proved_by_layer(reference, ranks, world):
        return Outcome("passed")
    if by_layer:
        return Outcome("undecided")

    prover = _Prover(Reference(reference, world), ranks)
    doubts = list(prover.doubts(partial(walk_ranks, granted=granted)))
    faults = list(prover.examine_identities())
    if wrong := tuple(fault for fault in faults if fault.code == "wrong-rule"):
        return Outcome("failed", wrong[:_SHOWN])
    if faults and not doubts:
        return Outcome("undecided", tuple(faults[:_SHOWN]))
    if not doubts:
        conditions = tuple(CONDITIONS[name] + (f" ({at})" if at else "") for name, at in prover.assumed.items())
        return Outcome("passed", conditions=conditions)
    sure = [doubt for doubt in doubts if doubt.sure]
    places: dict[object, Finding] = {}
    for finding, _, source, _ in sorted(sure or doubts, key=lambda doubt: doubt.order):
        key = (finding.code, finding.hint, finding.code == "pending-reduction" or source)
        first = places.setdefault(key, finding)
        places[key] = first._replace(ranks=tuple(sorted({*first.ranks, *finding.ranks})))
    return Outcome("failed" if sure else "undecided", tuple(places.values())[:_SHOWN])


def _is_proved_by_layer(reference: Program, ranks: Sequence[Program], world: int) -> bool:
    """A plug-in's lemmas are left to the walk through every layer, which tests those that it uses."""
    names = [name for entry in reference.inputs for name in (entry.name, *entry.aliases)]
    if IDENTITIES or len(set(names)) < len(names) or any(op.regions for op in reference.ops):
        return False
    if any(isinstance(output.value, Literal) for output in reference.outputs):
        return False
    cut = Cut(reference)
    if 2 * len(cut.rest.ops) > len(reference.ops):
        return False  # too little to gain
    with suppress(NotByLayer, NotUniform):
        return not any(_Prover(LayeredReference(cut, world), ranks).doubts(walk_by_layer))
    return False


class _Prover:
    def __init__(self, reference: Reference, ranks: Sequence[Program]) -> None:
        self.ranks = {rank_of(program): program for program in ranks}
        self.reference, self.equalities = reference, Equalities(reference)
        self.assumed: dict[str, Location | None] = {}
        self.known: dict[tuple[int, int], AbstractValue] = {}
        self.coverage = Coverage({}, {})

    def doubts(self, walk: Callable[[Equalities, Sequence[Program]], Walked]) -> Iterator[_Unproved]:
        for program in self.ranks.values():
            if write := program.first_write():
                message, hint = f"{write.kind.name} writes in place", "run `ircli opt -p functionalize` on the ranks"
                yield _Unproved(Finding("not-followed", message, (rank_of(program),), write.location, hint))
                return
        try:
            walked = walk(self.equalities, [*self.ranks.values()])
        except OutOfStep as stop:
            message = (
                f"{stop.post} on rank {stop.post.rank} is not known to meet its peers in the same branch or iteration"
            )
            yield _Unproved(Finding("not-followed", message, (stop.post.rank,), stop.post.op.location))
            return
        except RankFault as fault:
            yield _Unproved(Finding.of(fault)._replace(code="not-followed"))
            return
        results, flaw, trap, self.coverage, self.assumed = walked
        for program in self.ranks.values():
            rank = rank_of(program)
            self.known |= {(rank, id(output)): known for output, known in zip(program.outputs, results[rank])}
        for result, holders in holders_of(self.ranks.values()).items():
            for terms in group_by_term(holders):
                yield from self.check_box(result, terms)
        if trap:
            yield _Unproved(diagnostics.explain_trap(trap), source=trap.shown.origin.location)
        if flaw:  # it may act through a condition or a later iteration, where no output shows it
            yield _Unproved(self.explain_flaw(flaw), source=flaw.step.shown.origin.location)

    def examine_identities(self) -> Iterator[Finding]:
        """Tests those lemmas of plug-ins that a fact rests on."""
        for (identity, types), used_at in self.equalities.identities.items():
            from ircli.verify.rules.identities import examine_identity  # only this needs numpy

            if finding := examine_identity(identity.left, identity.right, types, used_at):
                yield finding

    def explain_flaw(self, flaw: Flaw) -> Finding:
        return diagnostics.explain_flaw(flaw, self.ranks[flaw.step.rank], self.coverage)

    def check_box(self, result: Result, terms: dict[Shard, list[Holder]]) -> Iterator[_Unproved]:
        """Every replica of every term must make up the box, together with the first replicas of the other terms."""
        firsts = {shard: holders[0] for shard, holders in terms.items()}
        others = [(shard, holder) for shard, holders in terms.items() for holder in holders[1:]]
        for shard, holder in [next(iter(firsts.items())), *others]:
            chosen = firsts | {shard: holder}
            known = _combine_terms({each: self.known[rank, id(output)] for each, (rank, output) in chosen.items()})
            if doubt := self.check_value(result, holder, known) or self.check_replica(result, firsts[shard], holder):
                yield doubt

    def check_replica(self, result: Result, first: Holder, other: Holder) -> _Unproved | None:
        """Two terms that complete one sum are equal. Two that complete one maximum need not be."""
        if first is other or all(term.reduce not in ("max", "min") for term in shard_of(first.output).pending):
            return None
        ours, theirs = (self.known[rank, id(output)] for rank, output in (first, other))
        shares = [{share for _, share in known.of(self.reference.outputs[result])} for known in (ours, theirs)]
        if shares[0] & shares[1] or (ours.neutral and ours.neutral == theirs.neutral):
            return None
        message = f"ranks {first.rank} and {other.rank} hold the same term of {result}, but cover different parts of it"
        return _Unproved(
            Finding("wrong-terms", message, (first.rank, other.rank), other.output.location), source=result
        )

    def check_value(self, result: Result, holder: Holder, known: AbstractValue) -> _Unproved | None:
        (rank, output), ref = holder, self.reference.outputs[result]
        shard = shard_of(output)
        held = [] if shard.elements else [share for place, share in known.of(ref) if meet(place, shard.box) is not None]
        if 1 not in held:
            held = self.find_shares(known, ref, shard) or held
        if known.flaw:
            finding = self.explain_flaw(known.flaw)
            # A maximum over part of the range may serve as well as the full one, as the shift of a softmax does.
            lacking = diagnostics.missing_terms(known.flaw.share)
            matters = bool(held) and 0 not in held and ref.node not in CONSTANTS and not known.unsure
            sure = matters and lacking is not None and lacking.reduction.kind == "sum"
            return _Unproved(finding, sure, known.flaw.step.shown.origin.location, known.flaw.order)
        if 1 in held:
            return None
        if held and held[0] != 0:
            subject, use, program = f"`{output.value.name}`", f"it leaves as {result}", self.ranks[rank]
            finding = diagnostics.explain_share(subject, use, held[0], program, output.location, self.coverage)
            is_off = finding.code == "pending-reduction" or _is_beyond_rounding(held[0], ref.type.dtype)
            return _Unproved(finding, is_off and len(held) == 1 and not known.unsure, result)
        if known.lost and (shift := diagnostics.find_partial_shift(known.lost)):
            return _Unproved(self.explain_flaw(shift), False, known.lost.shown.origin.location, shift.order)
        if known.lost:
            return _Unproved(
                diagnostics.explain_lost_facts(known.lost, self.reference), source=known.lost.shown.origin.location
            )
        message = f"on rank {rank}, {result} at {shard.place} is {diagnostics.describe(known)}"
        roots = [node for node, *_ in self.equalities.list_rooted(known)]
        code = "wrong-piece" if self.equalities.find_root(ref.node).node in roots else "other-value"
        message += f", where the whole program has {ref.node.name}"
        return _Unproved(Finding(code, message, (rank,), output.location), source=result)

    def find_shares(self, known: AbstractValue, ref: Ref, shard: Shard) -> list[Share]:
        """Those at which the tensor is a shard of a value, by any view of it."""
        with suppress(NotUniform):
            wanted = view_tensor(self.equalities.value_of(ref), shard.index_map, known.type.shape)
            maps, rooted = wanted.list_maps(), self.equalities.list_rooted(known)
            if self.equalities.are_equal(known, wanted):
                return [1]
            shares = (divide_share(a[2], b[2]) for a in rooted for b in maps if a[:2] == b[:2])  # type: ignore[arg-type]
            return [share for share in shares if share is not None]
        return []


def _is_beyond_rounding(share: Share, dtype: str) -> bool:
    """Constants that are rounded, or folded into each other, leave a scale that is only nearly 1."""
    if isinstance(share, Partial):
        return False
    digits = min(dtypes.FLOAT_FORMATS[dtype].digits, _SURE_DIGITS) if dtypes.is_float(dtype) else _SURE_DIGITS
    return not 1 - 2.0 ** (2 - digits) <= share <= 1 + 2.0 ** (2 - digits)


def _combine_terms(terms: dict[Shard, AbstractValue]) -> AbstractValue:
    """The value that the terms of one box stand for. An average is of sums, if the terms are of both."""
    pending = next(iter(terms)).pending
    for index in reversed(range(len(pending))):
        groups: dict[Shard, list[AbstractValue]] = {}
        for shard, known in terms.items():
            groups.setdefault(shard._replace(pending=shard.pending[:index]), []).append(known)
        terms = {shard: reduce_tensors(members, pending[index].reduce) for shard, members in groups.items()}
    (known,) = terms.values()
    return known
