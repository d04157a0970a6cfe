"""A report beside its baseline: the causes, and the figures, stages and collectives that changed."""

from __future__ import annotations

from math import inf, isclose
from typing import Any, NamedTuple

from ircli.report.baseline.causes import compare_clusters, find_causes
from ircli.report.baseline.collectives import RowChange, compare_collectives
from ircli.report.baseline.reading import FIGURES, SavedReport, SavedStage


class Change(NamedTuple):
    """Of the figure with this JSON key, or of a `part` of it: an axis, a role in memory, the bubble or the MFU."""

    figure: str
    part: str | None
    old: float | None
    new: float | None

    @property
    def difference(self) -> float:
        """0 if a side is unknown. Sums of seconds in another order differ in their last digits, which is no change."""
        if self.old is None or self.new is None:
            return 0
        is_noise = self.figure == "step_time_s" and isclose(self.old, self.new, rel_tol=1e-9)
        return 0 if is_noise else self.new - self.old

    @property
    def growth(self) -> float:
        """As a fraction of the old figure."""
        return self.difference and (self.difference / self.old if self.old else inf)


class StageChange(NamedTuple):
    place: str
    old: SavedStage | None
    new: SavedStage | None


def _list_names(report: SavedReport) -> tuple[set[str], bool]:
    """The axes, and whether there are modules. Rank programs have process groups, and a golden copy has no modules."""
    return set(report.parts.get("recv_bytes", ())), any(row.module for row in report.collectives or ())


class Comparison:
    """`figures` and `collectives` have their largest change first. `figures` has all four, changed or not."""

    def __init__(self, old: SavedReport, new: SavedReport) -> None:
        self.old, self.new = old, new
        self.causes = find_causes(old, new)
        self.same_cluster = not compare_clusters(old, new)
        figures = [Change(figure, None, old.figures[figure], new.figures[figure]) for figure in FIGURES]
        self.figures = sorted(figures, key=lambda change: -abs(change.growth))
        self.collectives: list[RowChange] = []
        self.named_alike = old.is_of_ranks == new.is_of_ranks or _list_names(old) == _list_names(new)
        if old.collectives is not None and new.collectives is not None and self.named_alike:
            self.collectives = compare_collectives(old.collectives, new.collectives)

    def parts_of(self, figure: str) -> list[Change]:
        """Those that changed. An axis that one side lacks has no traffic there, but a missing bubble is unknown."""
        if figure not in self.old.parts or figure not in self.new.parts:
            return []
        if figure == "recv_bytes" and not self.named_alike:
            return []
        old, new = self.old.parts[figure], self.new.parts[figure]
        absent = 0 if figure == "recv_bytes" else None
        changes = [Change(figure, part, old.get(part, absent), new.get(part, absent)) for part in {**new, **old}]
        return sorted((each for each in changes if each.difference), key=lambda change: -abs(change.difference))

    @property
    def stages(self) -> list[StageChange]:
        """Those that changed."""
        old, new = self.old.stages, self.new.stages
        if old is None or new is None:
            return []
        stages = [StageChange(place, old.get(place), new.get(place)) for place in {**new, **old}]
        return [stage for stage in stages if stage.old != stage.new]

    @property
    def notes(self) -> list[str]:
        """What the comparison cannot tell."""
        old, notes = self.old, []
        if not self.new.configuration:
            notes.append("rank programs tell no mesh, plan, layouts or stages, so those are not compared")
        elif not old.configuration:
            notes.append("the baseline tells no mesh, plan, layouts or stages, so those are not compared")
        if old.collectives is None:
            notes.append("the baseline lists no collectives, so those are not compared")
        if not self.named_alike:
            notes.append("the rank programs name other axes or no modules, so only the total traffic is compared")
        if old.cluster is None and old.rates is None:
            notes.append(f"the baseline names no cluster, and is taken to be for {self.new.cluster}")
        if old.lower_bounds:
            notes.append(f"the baseline has only lower bounds for {', '.join(old.lower_bounds)}")
        return notes

    def to_json(self) -> dict[str, Any]:
        figures = [each for change in self.figures for each in (change, *self.parts_of(change.figure))]
        return {
            "baseline": self.old.file,
            "causes": [cause._asdict() for cause in self.causes],
            "figures": [change._asdict() for change in figures],
            "stages": [
                {"place": place, "old": old and old.modules, "new": new and new.modules}
                for place, old, new in self.stages
            ],
            "collectives": [change.to_json() for change in self.collectives],
            "notes": self.notes,
        }
