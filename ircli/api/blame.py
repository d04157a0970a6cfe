"""Finds the first pass after which a program is wrong.

A program that is half-way through a pipeline has no rank programs to check. So it is judged by what built-in passes
make of it, with the checks that found the fault: where it is too large to run, that is the proof alone.
"""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from ircli.api.partitioning import build_pipeline
from ircli.cost.traffic import is_local
from ircli.ir import Program
from ircli.ir.rank_classes import SMALL_WORLD
from ircli.pipeline import Pass, Pipeline, find_built_in_pass
from ircli.report.diff.edits import Edit, list_edits
from ircli.support.errors import InputError, IrcliWarning
from ircli.support.plugins import is_built_in
from ircli.support.progress import report_progress
from ircli.support.text import format_count, name_ranks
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IrcliWarning)  # the first run gave them
        search = _Search(passes, partition, check, verdict.exit_code)
        index = search.find_plugin_pass()
        if index is None and verdict.exit_code == 1 and verdict.checks["proof"] != "passed":
            index = search.find_built_in_pass()
        if index is None:
            return verdict
        edits = _summarize_edits(_edits_by_rank(program, passes[: index + 1], verdict), verdict, program.count_ranks())
    name, state = passes[index].name, "is wrong" if verdict.exit_code == 1 else "cannot be shown to be right"
    return verdict.blame_on(name, f"The program {state} after the pass `{name}`." + (edits and f" `{name}` {edits}."))


class _Search:
    def __init__(self, passes: Sequence[Pass], partition: Partition, check: Check, exit_code: int) -> None:
        self.passes, self.partition, self.check, self.exit_code = passes, partition, check, exit_code
        self.meaning = {step.name for step in build_pipeline("meaning").passes}

    def is_suspect(self, step: Pass) -> bool:
        """A plug-in that replaces a pass of `meaning` decides what the program means."""
        return not is_built_in(type(step)) and step.name not in self.meaning

    def without_suspects(self, passes: Sequence[Pass]) -> Iterator[Pass]:
        for step in passes:
            if not self.is_suspect(step):
                yield step
            elif replaced := find_built_in_pass(step.name):
                yield replaced()

    def judge(self, *choices: Sequence[Pass]) -> int | None:
        """The exit code for the first of the pipelines that gives rank programs, if any does."""
        for passes in choices:
            with suppress(InputError):
                if all(map(is_local, ranks := self.partition(passes))):
                    return self.check(ranks).exit_code
        return None

    def is_wrong_before(self, index: int) -> bool:
        rests = (self.passes[index:], build_pipeline("default").passes)
        choices = ([*self.passes[:index], *self.without_suspects(rest)] for rest in rests)
        return self.judge(*choices) in (1, self.exit_code)

    def find_plugin_pass(self) -> int | None:
        suspects = [index for index, step in enumerate(self.passes) if self.is_suspect(step)]
        first_after = bisect_left(suspects, True, key=self.is_wrong_before)
        return suspects[first_after - 1] if first_after else None

    def find_built_in_pass(self) -> int | None:
        """The first without which the result is right. One that cannot be left out cannot be told from the rest."""
        for index, step in enumerate(self.passes):
            others = [*self.passes[:index], *self.passes[index + 1 :]]
            if step.name not in self.meaning and self.judge(others) == 0:
                return index
        return None


def _edits_by_rank(program: Program, passes: Sequence[Pass], verdict: Verdict) -> dict[int | None, list[Edit]]:
    """Those of the last pass. Of a large world, the ranks that findings name come first, and a few others follow."""
    pipeline = Pipeline(passes)
    shared = pipeline.run_shared(program)
    if len(shared) > len(passes):
        return {None: list_edits(shared[-2].program, shared[-1].program)}
    named = [rank for finding in verdict.findings for rank in finding.ranks if rank < program.count_ranks()]
    runs = ((rank, pipeline.run_rest(shared, rank)) for rank in dict.fromkeys([*named, *range(program.count_ranks())]))
    edits = ((rank, list_edits(stages[-2].program, stages[-1].program)) for rank, stages in runs)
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
