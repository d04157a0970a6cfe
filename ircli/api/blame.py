"""Finds the first pass after which a program is wrong.

A program that is half-way through a pipeline has no rank programs to check. So it is judged by what built-in passes
make of it, with the checks that found the fault: where it is too large to run, that is the proof alone.
"""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

from ircli.api.partitioning import build_pipeline
from ircli.cost.traffic import is_local
from ircli.ir import Program
from ircli.ir.rank_classes import SMALL_WORLD
from ircli.pipeline import Pass, Pipeline, RankPass, find_built_in_pass
from ircli.report.diff.edits import Edit, list_edits
from ircli.support.errors import InputError, IrcliWarning
from ircli.support.plugins import is_built_in
from ircli.support.progress import report_progress
from ircli.support.text import format_count, name_ranks
from ircli.support.warning_policy import handle_warnings
from ircli.verify import Verdict

_SHOWN = 3  # kinds of edit
_OF_OPS = ("wrong-rule", "untested-rule")

Partition = Callable[[Sequence[Pass]], list[Program]]
Check = Callable[[list[Program]], Verdict]


@report_progress("blame")
def blame_pass(
    verdict: Verdict, program: Program, passes: Sequence[Pass], partition: Partition, check: Check
) -> Verdict:
    """The verdict on what `passes` make of `program`, with the pass at fault if there is one."""
    if all(finding.code in _OF_OPS for finding in verdict.findings):
        return verdict
    with warnings.catch_warnings(action="ignore", category=IrcliWarning), handle_warnings():  # the first run gave them
        search = _Search(passes, partition, check, verdict.exit_code)
        index = search.bisect()
        if index is None:
            index = search.leave_one_out(built_in=verdict.exit_code == 1 and verdict.checks["proof"] != "passed")
        if index is None:
            return verdict
        step = passes[index]
        usual = _find_stand_in(step) if _is_suspect(step) else []
        by_rank = _edits_by_rank(program, passes[:index], step, usual, verdict)
    state = "is wrong" if verdict.exit_code == 1 else "cannot be shown to be right"
    blame = f"The program {state} after the pass `{step.name}`."
    if edits := _summarize_edits(by_rank, verdict, program.count_ranks()):
        blame += f" Unlike the built-in `{usual[0].name}`," if usual else ""
        blame += f" `{step.name}` {edits}."
    return verdict.blame_on(step.name, blame)


@cache
def _passes_of_meaning() -> set[str]:
    return {step.name for step in build_pipeline("meaning").passes}


def _is_suspect(step: Pass) -> bool:
    """A plug-in that replaces a pass of `meaning` decides what the program means."""
    return not is_built_in(type(step)) and step.name not in _passes_of_meaning()


def _find_stand_in(step: Pass) -> list[Pass]:
    """The built-in pass that a plug-in's replaces or derives from, if there is one, with the options that it has."""
    for kind in type(step).__mro__:
        if built_in := find_built_in_pass(vars(kind).get("name", "")):
            options = {name: getattr(step, name, None) for name in built_in.options()}
            return [built_in(**{name: value for name, value in options.items() if value is not None})]
    return []


def _without_suspects(passes: Sequence[Pass]) -> list[Pass]:
    return [each for step in passes for each in (_find_stand_in(step) if _is_suspect(step) else [step])]


class _Search:
    """A pass is named only if the fault is seen to be absent without it."""

    def __init__(self, passes: Sequence[Pass], partition: Partition, check: Check, exit_code: int) -> None:
        self.passes, self.partition, self.check, self.exit_code = passes, partition, check, exit_code

    def judge(self, *choices: Sequence[Pass]) -> int | None:
        """The exit code for the first of the pipelines that gives rank programs, if any does."""
        for passes in choices:
            # Nobody wrote this pipeline, so a pass may fail on it in any way. That must not change the verdict.
            with suppress(Exception):
                if all(map(is_local, ranks := self.partition(passes))):
                    return self.check(ranks).exit_code
        return None

    def bisect(self) -> int | None:
        @cache
        def judge_before(index: int) -> int | None:
            rests = (self.passes[index:], build_pipeline("default").passes)
            return self.judge(*([*self.passes[:index], *_without_suspects(rest)] for rest in rests))

        suspects = [index for index, step in enumerate(self.passes) if _is_suspect(step)]
        first_after = bisect_left(suspects, True, key=lambda index: judge_before(index) in (1, self.exit_code))
        if first_after and judge_before(suspects[first_after - 1]) is not None:
            return suspects[first_after - 1]
        return None

    def leave_one_out(self, built_in: bool) -> int | None:
        """The first without which the result is right, plug-ins' first. One that is needed cannot be told so."""
        for index, step in sorted(enumerate(self.passes), key=lambda entry: not _is_suspect(entry[1])):
            if _is_suspect(step) or (built_in and step.name not in _passes_of_meaning()):
                stand_in = _find_stand_in(step) if _is_suspect(step) else []
                if self.judge([*self.passes[:index], *stand_in, *self.passes[index + 1 :]]) == 0:
                    return index
        return None


def _edits_by_rank(
    program: Program, earlier: Sequence[Pass], step: Pass, usual: Sequence[Pass], verdict: Verdict
) -> dict[int | None, list[Edit]]:
    """What `step` does and the `usual` passes do not. Of many ranks, those that findings name and a few others."""

    def compare(given: Program, rank: int | None) -> list[Edit]:
        after = Pipeline([step]).run(given, rank)
        with suppress(InputError):
            return list_edits(Pipeline(usual).run(given, rank), after)
        return list_edits(given, after)

    pipeline = Pipeline(earlier)
    shared = pipeline.run_shared(program)
    if not pipeline.rank_passes and not isinstance(step, RankPass):
        return {None: compare(shared[-1].program, None)}
    named = [rank for finding in verdict.findings for rank in finding.ranks if rank < program.count_ranks()]
    ranks = dict.fromkeys([*named, *range(program.count_ranks())])
    edits = ((rank, compare(pipeline.run_rest(shared, rank)[-1].program, rank)) for rank in ranks)
    return dict(islice((pair for pair in edits if pair[1]), SMALL_WORLD))


def _summarize_edits(by_rank: dict[int | None, list[Edit]], verdict: Verdict, world: int) -> str:
    """An edit at a line that a finding names comes first, and then the rarest: a fault is an exception."""
    alike: defaultdict[str, list[tuple[int | None, Edit]]] = defaultdict(list)
    for rank, edits in by_rank.items():
        for edit in edits:
            alike[edit.text].append((rank, edit))
    lines = {finding.location for finding in verdict.findings if finding.location}

    def order(text: str) -> tuple[bool, int]:
        return not any(edit.origin.place in lines for _, edit in alike[text]), len(alike[text])

    parts = []
    for text in sorted(alike, key=order)[:_SHOWN]:
        origins = dict.fromkeys((edit.origin.module, edit.origin.place) for _, edit in alike[text])
        module, line = next((origin for origin in origins if origin[1] in lines), next(iter(origins)))
        ranks = sorted({rank for rank, _ in alike[text] if rank is not None})
        part = text + (f" in {module}" if module else "")
        if line:
            part += f" ({line})" if module else f" at {line}"
        if len(origins) > 1:
            part += f", and in {format_count(len(origins) - 1, 'other place')}"
        if 0 < len(ranks) < min(world, SMALL_WORLD):
            part += f" on {name_ranks(ranks)}"
        parts.append(part)
    if len(alike) > _SHOWN:
        parts.append(f"and made {format_count(len(alike) - _SHOWN, 'other kind')} of change")
    return "; ".join(parts)
