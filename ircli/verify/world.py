"""Decides how to follow the ranks: each by itself, or a class at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from ircli.ir import Program
from ircli.ir.rank_classes import SMALL_WORLD, expand_classes
from ircli.support.progress import report_progress
from ircli.support.text import format_count
from ircli.verify.comm import check_comm
from ircli.verify.proof import check_proof
from ircli.verify.symmetry.affine import NotUniform
from ircli.verify.symmetry.micro_batches import merge_micro_batches
from ircli.verify.symmetry.quotient import Quotient
from ircli.verify.symmetry.rank_classes import distinct_holders, ill_formed_members, sort_into_classes, steps_to_follow
from ircli.verify.verdict import Finding, Outcome

_MOST_STEPS = 1_000_000


class World:
    """Well-formed programs that cover a world, each of one rank or of a class.

    Following classes is quick but not always possible. Where it shows less than `passed`, every rank is followed
    after all, if that takes few enough steps.
    """

    def __init__(self, given: Sequence[Program], by_class: bool | None) -> None:
        self._given = given
        self._insists = by_class is True
        self._odd: Finding | None = None
        self._quotient: Quotient | None = None
        self.is_walkable = steps_to_follow(given) <= _MOST_STEPS
        classes = given
        if by_class is not False:
            if not any(program.stands_for for program in given):
                classes, self._odd = sort_into_classes(given)
            with suppress(NotUniform):
                self._quotient = Quotient(classes) if classes[0].stands_for else None
        self.programs = classes if self._quotient else self.every_rank
        self.symbolic = self._quotient.programs if self._quotient else self.programs  # with symbols for coordinates
        self.shards = distinct_holders(classes, self.symbolic) if self._quotient else None
        count = format_count(len(classes), "class", "es")
        is_noted = self._quotient and (by_class or given[0].world > SMALL_WORLD)
        self.notes = (f"the {given[0].world} ranks fall into {count}",) if is_noted else ()

    @cached_property
    def every_rank(self) -> list[Program]:
        return expand_classes(self._given)

    def ill_formed(self) -> Iterable[Finding]:
        """Faults of members between the corners of their classes. Symbols stand for those of a quotient."""
        return () if self._quotient else ill_formed_members(self._given, every=True)

    def _is_final(self, outcome: Outcome) -> bool:
        return outcome.status == "passed" or self._insists or not self.is_walkable

    @report_progress("comm")
    def check_comm(self, reference: Program | None) -> Outcome:
        with suppress(NotUniform):
            if self._quotient and self._is_final(outcome := check_comm(self._quotient.programs, reference)):
                return outcome
        return check_comm(self.every_rank, reference)

    @report_progress("proof")
    def check_proof(self, reference: Program, granted: Collection[str]) -> Outcome:
        if self._quotient:
            programs = self._quotient.programs
            with suppress(NotUniform):
                if self._is_final(outcome := check_proof(reference, merge_micro_batches(programs), granted)):
                    return outcome
            with suppress(NotUniform):
                if self._is_final(outcome := check_proof(reference, programs, granted)):
                    return outcome
        if self.is_walkable:
            return check_proof(reference, self.every_rank, granted)
        message = "the ranks cannot be followed by class, and are too many to follow one by one"
        return Outcome("undecided", (self._odd or Finding("not-followed", message, hint="try a smaller --mesh"),))
