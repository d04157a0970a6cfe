"""Derives the facts about an op's results from those about its operands, by the factor rules and the lemmas."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from typing import NamedTuple

from ircli.ir import Box, IndexMap, Literal, Op, Value, dtypes, trace
from ircli.ops.attention import attention, attention_grad
from ircli.ops.shape import concat, pad
from ircli.support.errors import Location
from ircli.verify.proof.canonical.equalities import Equalities
from ircli.verify.proof.canonical.forms import match_forms
from ircli.verify.proof.facts import AbstractValue, Flaw, Step, literal_tensor
from ircli.verify.proof.halo import add_blocks_read, add_facts_of_blocks, add_halo_facts
from ircli.verify.proof.lemmas import lemmas_for
from ircli.verify.proof.lemmas.algebra import is_count
from ircli.verify.proof.lemmas.identities import apply_identities, may_be_rewritten
from ircli.verify.proof.matching import Match, find_candidates, match_boxes, result_share
from ircli.verify.proof.partial_sums import Partial, multiply_share
from ircli.verify.proof.reference import ReferenceOp
from ircli.verify.proof.routing import derive_routed
from ircli.verify.proof.traps import may_trap, runs_too
from ircli.verify.symmetry.affine import NotUniform, names_in


class Coverage(NamedTuple):
    """For messages: the boxes of a reduced range that a rank took, and the op in which it took less than all."""

    boxes: dict[tuple[ReferenceOp, int], tuple[Box, ...]]
    ops: dict[tuple[ReferenceOp, int], Op]


class Deriver:
    """`traps` are the steps that may stop their rank where the whole program goes on.

    `assumed` has those of the `granted` conditions that a fact rests on, each with the first line that needs it.
    """

    def __init__(self, equalities: Equalities, coverage: Coverage, granted: Collection[str] = ()) -> None:
        self.equalities, self.reference, self.coverage = equalities, equalities.reference, coverage
        self.granted = granted
        self.assumed: dict[str, Location | None] = {}
        self.counts: set[Partial] = set()  # that `equal-counts` was applied to
        self.traps: list[Step] = []
        self._matched: list[ReferenceOp] = []  # by the step at hand
        self._matches: tuple[Step, list[Match]] | None = None

    def derive(self, step: Step) -> list[AbstractValue]:
        """An op may be one of the whole program's, on shards; it may also be the rank's own scaling, slicing or sum."""
        if routed := derive_routed(step, self):
            return routed
        if not (self.reference.in_blocks or self.reference.stands_for):
            return self._derive(step)
        add_blocks_read(self.reference, step)
        results = self._derive(step)
        for result in results:
            add_facts_of_blocks(self.reference, result)
        return results

    def _derive(self, step: Step) -> list[AbstractValue]:
        op, operands = step.op, step.operands
        results = [AbstractValue.about(value, operands) for value in op.results]
        if all(result.empty for result in results) and not _may_trap_here(step):
            return results
        first, later = lemmas_for(op.kind)
        for lemma in first if results else ():
            if own := lemma.derive(step, self):
                for result, known in zip(results, own):
                    result.copy_facts(known)
                break
        outer, self._matched = self._matched, []
        candidates = list(find_candidates(self.reference, op, operands))
        for theirs in candidates:
            for match in match_boxes(theirs, step, self.equalities.placed):
                self.add_facts(match, step, results)
        may_be_strided = op.kind in (attention, attention_grad) or (op.kind is pad and operands[0].maps)
        if not self._matched and may_be_strided:  # its decomposition, or its tiles, would hide that it is theirs
            for match in self.list_matches(step):
                self.add_facts(match, step, results)
        if not self._matched and op.kind.expansion and not op.kind.selects:
            self._matched = outer
            return apply_identities(step, self._derive_by_decomposition(step), self)
        if op.kind is concat:
            add_halo_facts(self.reference, results[0], operands, op.attrs["axis"])
        is_open = not all(result.is_known or result.empty for result in results)
        if is_open and not any(known.is_stack for known in (*operands, *results)):
            for lemma in later:
                if all(result.is_known or result.empty for result in results):
                    break
                with suppress(NotUniform):  # to lose a fact is sound
                    for result, known in zip(results, lemma.derive(step, self) or ()):
                        result.learn(known)
        if _may_trap_here(step) and not any(runs_too(theirs.guards, step.guards) for theirs in self._matched):
            self.traps.append(step)
        self._matched = outer
        self._explain_no_facts(step, results)
        return results

    def list_matches(self, step: Step) -> list[Match]:
        """Every way in which the step is an op of the whole program, in any form and at any shares."""
        if self._matches is None or self._matches[0] is not step:
            self._matches = step, match_forms(self.equalities, step)
        return self._matches[1]

    def add_facts(
        self, match: Match, step: Step, results: Sequence[AbstractValue], share: Partial | None = None
    ) -> bool:
        """Adds the facts that follow from a match. By default, the op's linearity gives the results' `share`."""
        theirs, shares, placing, _ = match
        placings = placing.each or (placing,)
        each = [share or result_share(self.reference, theirs, shares, own) for own in placings]
        if None in each:
            return False
        self._matched.append(theirs)
        for found, own in zip(each, placings):
            if isinstance(found, Partial):
                self.coverage.boxes[theirs, step.rank] = own.covered
                if not own.covers_all:
                    self.coverage.ops[theirs, step.rank] = step.shown
        for result, ref, place, found in zip(results, theirs.results, placing.results, cycle(each)):
            assert found is not None
            if type(place) is IndexMap:
                result.add_map(ref.node, place, multiply_share(found, ref.scale))
            else:
                result.add(ref.node, place, multiply_share(found, ref.scale))  # type: ignore[arg-type]
        return True

    def stop_only_with(self, theirs: ReferenceOp) -> None:
        """The step at hand refuses its operands only if that op of the whole program does."""
        self._matched.append(theirs)

    def _explain_no_facts(self, step: Step, results: Sequence[AbstractValue]) -> None:
        is_shift = any(result.rescaled and result.rescaled.is_logarithm for result in results)  # it may yet cancel
        if results and not is_shift and not any(x.is_known or x.tiles or x.reshaped for x in results):
            outer, self._matched = self._matched, []
            for match in self.list_matches(step):
                if self._matched in ([], [match.theirs] * len(self._matched)):
                    self._add_facts_but_for_shares(match, step, results)
            self._matched = outer
        for result in results:
            result.forget_oldest()
            result.lost = None if result.is_known else result.lost or step
            if result.lost or not dtypes.is_float(result.type.dtype):
                result.made_by = step

    def _add_facts_but_for_shares(self, match: Match, step: Step, results: Sequence[AbstractValue]) -> None:
        """Operands at a wrong share are taken to be right, and the results remember that flaw."""
        shares = match.shares
        if 0 in shares or all(share == 1 for share in shares) or may_be_rewritten(step.shown.kind):
            return
        if self.add_facts(match._replace(shares=[1] * len(shares)), step, results):
            blame = [(isinstance(x, Partial) and is_count(x), isinstance(x, Partial), x != 1) for x in shares]
            index = blame.index(max(blame))
            for result in results:
                own = len(shares) - 1 - index if match.is_swapped else index
                result.flaw = result.flaw or Flaw(step, own, shares[index], match.theirs.number)

    def _derive_by_decomposition(self, step: Step) -> list[AbstractValue]:
        if names_in(tuple(step.op.attrs.values())):  # ops are built from numbers, not from symbols
            raise NotUniform
        inside = trace(step.op.kind, tuple([value.type.bare for value in step.op.operands]), step.op.attrs)
        scope = dict(zip(inside.args, step.operands))
        for op in inside.ops:
            part = Step(step.rank, op, read(scope, op.operands, op), step.within or step, step.guards)
            scope.update(zip(op.results, self.derive(part)))
        return read(scope, inside.yields)


def _may_trap_here(step: Step) -> bool:
    """Indices come last, and where there are none, none is out of range."""
    return may_trap(step.op) and not any(known.empty for known in step.operands[-1:])


def read(scope: Mapping[Value, AbstractValue], values: Iterable[Value], user: Op | None = None) -> list[AbstractValue]:
    return [literal_tensor(value, user) if isinstance(value, Literal) else scope[value] for value in values]
