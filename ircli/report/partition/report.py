"""The report of `ircli partition`: what each pass did, and what each rank is left with."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING

from ircli.cost.traffic import meshes_of, traffic_of
from ircli.ir import Mesh, Program
from ircli.report.partition.pass_changes import Change, Stage
from ircli.report.partition.rank_summaries import RankClass, member, outline
from ircli.support.errors import InputError, suggest

if TYPE_CHECKING:
    from rich.console import Console

_RENDERERS = {".md": "markdown", ".json": "json", ".diff": "diff"}


class PartitionReport:
    """Gathers the stages of ranks. Of each class of ranks it keeps the programs of the first alone.

    `shared` are the stages that all ranks have in common, from the input on.
    """

    def __init__(self) -> None:
        self.shared: list[Stage] = []
        self._meshes: list[Mesh] = []
        self._classes: dict[Hashable, RankClass] = {}

    def add(self, rank: int, stages: Sequence[Stage]) -> None:
        """`stages` run from the input to the rank's program."""
        if not self.shared:
            self.shared, self._meshes = list(stages), meshes_of(stages[0][1])
        for index, ((_, ours), (_, theirs)) in enumerate(zip(self.shared, stages)):
            if index and (ours is not theirs or ours.rank is not None):
                del self.shared[index:]
                break
        program = stages[-1][1]
        traffic = traffic_of(program, self._meshes)
        alike = self._classes.setdefault(outline(program, traffic), RankClass([], stages, traffic))
        alike.members.append(member(rank, program, traffic))

    @property
    def classes(self) -> list[RankClass]:
        return list(self._classes.values())

    @property
    def source(self) -> Program:
        return self.shared[0][1]

    @property
    def whole(self) -> Program:
        """The last program that all ranks have in common."""
        return self.shared[-1][1]

    def own_stages(self, ranks: RankClass) -> Sequence[Stage]:
        """The stages of a class, from the last shared one on."""
        return ranks.stages[len(self.shared) - 1 :]

    def changes(self, ranks: RankClass | None = None) -> list[Change]:
        """What each pass did for one class or, by default, for all ranks at once."""
        return [Change.between(*pair) for pair in pairwise(self.own_stages(ranks) if ranks else self.shared)]

    def render(self, suffix: str) -> str:
        """The report in the form that a file's suffix stands for: `.md`, `.json` or `.diff`."""
        if suffix not in _RENDERERS:
            raise InputError(f"a report cannot be written as {suffix!r}", hint=suggest(suffix, _RENDERERS))
        return str(import_module(f"ircli.report.partition.{_RENDERERS[suffix]}").render(self))

    def print_summary(self, console: Console) -> None:
        from ircli.report.partition.terminal import render_partition

        console.print(render_partition(self), soft_wrap=True)
