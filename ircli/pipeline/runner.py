"""Running passes in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

from ircli.ir import IllFormed, Literal, Program, check_program
from ircli.ir.rank_classes import ranks_of
from ircli.pipeline.base import Pass, RankPass, check_rank
from ircli.support.errors import InputError, InternalError, IrcliError, Location
from ircli.support.plugin_faults import wrong_result
from ircli.support.plugins import is_built_in
from ircli.support.progress import advance_progress, report_progress


class Stage(NamedTuple):
    """A program as the named pass left it. The first stage of a run is called "input"."""

    name: str
    program: Program


Observer = Callable[[Stage], None]


class Pipeline:
    """Passes in order. The IR is checked after a user's, and with `verify_each` after all. `observer` sees stages."""

    def __init__(self, passes: Sequence[Pass], verify_each: bool = False, observer: Observer | None = None) -> None:
        self.passes = list(passes)
        self.verify_each = verify_each
        self.observer = observer

    @property
    def treats_ranks_alike(self) -> bool:
        """Whether layouts alone decide how ranks differ. A plug-in that runs per rank may single out any."""
        per_rank = dropwhile(lambda step: not isinstance(step, RankPass), self.passes)
        return all(is_built_in(type(step)) for step in per_rank)

    def run(self, program: Program, rank: int | None = None) -> Program:
        if rank is not None:
            check_rank(rank, program.count_ranks())
        return self._continue([Stage("input", program)], self.passes, rank)[-1].program

    def run_for_ranks(self, program: Program, ranks: Iterable[int] | None = None) -> Iterator[list[Stage]]:
        """The stages of each rank, by default of all. Those before the first rank pass are shared."""
        world = program.count_ranks()
        ranks = range(world) if ranks is None else list(ranks)
        for rank in ranks:
            check_rank(rank, world)
        shared = self.run_shared(program)
        with report_progress("ranks", len(ranks)):
            for rank in ranks:
                yield self.run_rest(shared, rank)
                advance_progress()

    def run_shared(self, program: Program) -> list[Stage]:
        """The stages before the first rank pass."""
        passes = list(takewhile(lambda step: not isinstance(step, RankPass), self.passes))
        return self._continue([Stage("input", program.replace(world=program.count_ranks()))], passes, None)

    def run_rest(self, shared: Sequence[Stage], rank: int) -> list[Stage]:
        """The stages of one rank, given those that `run_shared` made."""
        return self._continue(list(shared), self.passes[len(shared) - 1 :], rank)

    def _continue(self, stages: list[Stage], passes: Sequence[Pass], rank: int | None) -> list[Stage]:
        for step in passes:
            program = stages[-1].program
            given = None if is_built_in(type(step)) else _list_parts(program)
            try:
                with report_progress(step.name):
                    program = step.run(program, rank) if isinstance(step, RankPass) else step.run(program)
                if not isinstance(program, Program):
                    method = step.run_for if isinstance(step, RankPass) else step.run
                    raise wrong_result(method, f"the pass gave a {type(program).__name__}", "return the new program")
                if given and given != _list_parts(stages[-1].program):
                    hint = "the verifier reads those very ops; make new ones, with `op.replace(...)`"
                    raise InputError("the pass changed the program that it was given", hint=hint)
                _require_same_class(stages[-1].program, program)
            except IrcliError as error:
                error.message += f" (in pass {step.name})"
                source = stages[-1].program.source
                raise error.at(Location(source) if source else None) from None
            if program.dims:  # a pass may fix a size for good, as in the count of a mean
                program = program.replace(dims={}, inputs=tuple(entry._replace(dims=()) for entry in program.inputs))
            if self.verify_each or not is_built_in(type(step)):
                _check_result(step, program)
            stages.append(Stage(step.name, program))
            if self.observer:
                self.observer(stages[-1])
        return stages


def _list_parts(program: Program) -> list[object]:
    """All that could be changed in place."""
    ops = [(op.kind, op.operands, op.results, [*op.attrs.items()], op.regions, op.needs) for op in program.walk()]
    numbers = [value.number for op in program.walk() for value in op.operands if type(value) is Literal]
    return [ops, numbers, [(value.name, value.type) for value in program.values()]]


def _require_same_class(before: Program, after: Program) -> None:
    """A pass sees only the first rank of a class, so what it changes need not suit the others."""
    if before.stands_for and after is not before:
        hint = "give the pass to `partition --distinct`, or run it on the files of `partition --all-ranks`"
        raise InputError(f"this program stands for {len(ranks_of(before))} ranks, and cannot be changed", hint=hint)


def _check_result(step: Pass, program: Program) -> None:
    try:
        check_program(program)
    except IllFormed as error:
        kind = InternalError if is_built_in(type(step)) else InputError
        raise kind(f"pass {step.name} broke the program: {error.message}", error.location) from None
