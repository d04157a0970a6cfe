"""Running passes in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from ircli.ir import IllFormed, Literal, Program, check_program
from ircli.ir.rank_classes import ranks_of
from ircli.ops.scheduling import function
from ircli.pipeline.base import LayerwisePass, Pass, RankPass, check_rank
from ircli.support.errors import InputError, InternalError, IrcliError, Location
from ircli.support.plugin_faults import wrong_result
from ircli.support.plugins import is_built_in
from ircli.support.progress import advance_progress, report_progress
from ircli.support.warning_policy import hold_warnings

if TYPE_CHECKING:
    from ircli.pipeline.layers.repeating import Repeater

# With fewer, to find the layers and to repeat them costs more than it saves.
FEWEST_OPS = 500
_FEWEST_PASSES = 4


class Stage(NamedTuple):
    """A program as the named pass left it. The first stage of a run is called "input"."""

    name: str
    program: Program


Observer = Callable[[Stage], None]
Results = list[tuple[Pass, Program]]


class Pipeline:
    """Passes in order. The IR is checked after a user's, and with `verify_each` after all. `observer` sees stages.

    If it `shortens`, passes that treat layers alike run on a short model, and their layers are repeated afterwards.
    The stages between those passes are then made only for who asks: with `every_stage`, or to be checked or observed.
    """

    def __init__(
        self,
        passes: Sequence[Pass],
        verify_each: bool = False,
        observer: Observer | None = None,
        *,
        every_stage: bool = False,
        shortens: bool = True,
    ) -> None:
        self.passes = list(passes)
        self.verify_each = verify_each
        self.observer = observer
        self.every_stage = every_stage or verify_each or observer is not None
        self.shortens = shortens
        self.shared_passes = list(takewhile(lambda step: not isinstance(step, RankPass), self.passes))
        self.rank_passes = self.passes[len(self.shared_passes) :]

    @property
    def treats_ranks_alike(self) -> bool:
        """Whether layouts alone decide how ranks differ. A plug-in that runs per rank may single out any."""
        return all(is_built_in(type(step)) for step in self.rank_passes)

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
        return self._continue([Stage("input", program.replace(world=program.count_ranks()))], self.shared_passes, None)

    def run_rest(self, shared: Sequence[Stage], rank: int) -> list[Stage]:
        """The stages of one rank, given those that `run_shared` made."""
        return self._continue(list(shared), self.rank_passes, rank)

    def _continue(self, stages: list[Stage], passes: Sequence[Pass], rank: int | None) -> list[Stage]:
        while passes:
            program = stages[-1].program
            span = list(takewhile(partial(_treats_layers_alike, program), passes)) or passes[:1]
            is_worth = self.shortens and len(span) >= _FEWEST_PASSES and len(program.ops) >= FEWEST_OPS
            for step, result in (is_worth and self._run_by_layer(program, span)) or _run_each(program, span, rank):
                if self.verify_each or not is_built_in(type(step)):
                    _check_result(step, result)
                stages.append(Stage(step.name, result))
                if self.observer:
                    self.observer(stages[-1])
            passes = passes[len(span) :]
        return stages

    @report_progress("layers")
    def _run_by_layer(self, program: Program, passes: Sequence[Pass]) -> Results:
        """Empty if the passes have to see all layers. So they do to give an error or a warning, which may name any."""
        from ircli.pipeline.layers.shortening import list_short_models

        for short in list_short_models(program):
            from ircli.pipeline.layers.repeating import DoesNotRepeat, Repeater

            try:
                with hold_warnings() as warnings:
                    results = list(_run_each(short.program, passes, None))
            except IrcliError:
                break
            if warnings:
                break
            unscheduled = sum(function not in each.kinds() for _, each in results)
            for count in dict.fromkeys([len(passes), unscheduled]):
                with suppress(DoesNotRepeat):
                    done = self._repeat(program, results[:count], Repeater(short.runs))
                    return [*done, *_run_each(done[-1][1], passes[count:], None)]
        return []

    def _repeat(self, program: Program, results: Results, repeater: Repeater) -> Results:
        """What passes would have made of the program, given their results on its short model."""
        from ircli.pipeline.layers.repeating import DoesNotRepeat

        *earlier, (last, result) = results
        whole = repeater.repeat(result)
        if not self.every_stage:
            return [(last, whole)]
        try:
            return [*((step, repeater.repeat(each)) for step, each in earlier), (last, whole)]
        except DoesNotRepeat:  # the result must not depend on who watches
            return [*_run_each(program, [step for step, _ in earlier], None), (last, whole)]


def _treats_layers_alike(program: Program, step: Pass) -> bool:
    return isinstance(step, LayerwisePass) and is_built_in(type(step)) and step.treats_layers_alike(program)


def _run_each(program: Program, passes: Sequence[Pass], rank: int | None) -> Iterator[tuple[Pass, Program]]:
    for step in passes:
        try:
            program = _run_pass(step, program, rank)
        except IrcliError as error:
            error.message += f" (in pass {step.name})"
            raise error.at(Location(program.source) if program.source else None) from None
        yield step, program


def _run_pass(step: Pass, program: Program, rank: int | None) -> Program:
    given = None if is_built_in(type(step)) else _list_parts(program)
    with report_progress(step.name):
        result = step.run(program, rank) if isinstance(step, RankPass) else step.run(program)
    if not isinstance(result, Program):
        method = step.run_for if isinstance(step, RankPass) else step.run
        raise wrong_result(method, f"the pass gave a {type(result).__name__}", "return the new program")
    if given and given != _list_parts(program):
        hint = "the verifier reads those very ops; make new ones, with `op.replace(...)`"
        raise InputError("the pass changed the program that it was given", hint=hint)
    _require_same_class(program, result)
    if result.dims:  # a pass may fix a size for good, as in the count of a mean
        return result.replace(dims={}, inputs=tuple(entry._replace(dims=()) for entry in result.inputs))
    return result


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
