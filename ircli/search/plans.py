"""What a search has found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ircli.cost.cluster import Cluster
from ircli.formats.native.yaml_writer import write_plan
from ircli.report.cost.report import CostReport
from ircli.search.choices import Choice
from ircli.search.estimating import Estimate
from ircli.search.space import Keys
from ircli.search.summaries import PRODUCTS
from ircli.search.trainers import Settings
from ircli.support.errors import CheckFailed, Undecided
from ircli.support.units import format_bytes
from ircli.verify import Verdict


class Entry(NamedTuple):
    """A plan with its figures: those of `ircli report` if it `is_costed` in full, and else composed ones.

    `shares` says what the step of the busiest stage is spent on.
    """

    choice: Choice
    plan: Keys
    step_time: float
    peak_memory: int
    mfu: float
    shares: Mapping[str, float]
    is_costed: bool

    @property
    def limited_by(self) -> str:
        """What takes most time beside the model's own products."""
        return max(self.shares, key=lambda cause: (cause != PRODUCTS, self.shares[cause]), default=PRODUCTS)

    def to_json(self) -> dict[str, Any]:
        return {
            "plan": self.plan,
            "step_time_s": self.step_time,
            "peak_memory_bytes": self.peak_memory,
            "mfu": self.mfu,
            "costed_in_full": self.is_costed,
            "limited_by": self.limited_by,
            "shares": dict(self.shares),
        }


class Loser(NamedTuple):
    kind: str
    choice: Choice
    why: str


class Plans(NamedTuple):
    """`entries` has the best first, and `report` and `verdict` are on that one.

    If none fits there are no entries, but the `nearest` plan and `advice` on what would make one fit.
    """

    name: str
    devices: int
    cluster: Cluster
    memory_limit: int
    considered: Sequence[Estimate]
    entries: Sequence[Entry] = ()
    losers: Sequence[Loser] = ()
    report: CostReport | None = None
    verdict: Verdict | None = None
    settings: Settings | None = None
    nearest: Entry | None = None
    advice: Sequence[str] = ()

    @property
    def is_proved(self) -> bool:
        return self.verdict is not None and self.verdict.ok

    def require_proved(self) -> None:
        """Raises CheckFailed if no plan fits or the best is wrong, and Undecided if it is not proved."""
        if self.verdict is None:
            assert self.nearest is not None
            needed = f"{self.nearest.choice}, needs {format_bytes(self.nearest.peak_memory)}"
            ways = "".join(f"\n  {each}" for each in self.advice)
            raise CheckFailed(
                f"no plan fits in {format_bytes(self.memory_limit)}. The nearest, {needed}. It takes:{ways}"
            )
        if not self.verdict.ok:
            error = CheckFailed if self.verdict.exit_code == CheckFailed.exit_code else Undecided
            findings = "".join(f"\n  {each}" for each in self.verdict.findings[:1])
            raise error(f"the best plan, {self.entries[0].choice}, is not proved{findings}")

    def warn(self) -> None:
        """Gives the warnings of the best plan's report."""
        if self.report:
            self.report.warn()

    def to_yaml(self) -> str:
        """The best plan, as a file for `--plan`."""
        return write_plan(self.entries[0].plan)

    def to_html(self) -> str:
        from ircli.search.output.html import render

        return render(self)

    def to_json(self) -> dict[str, Any]:
        return {
            "considered": len(self.considered),
            "memory_limit_bytes": self.memory_limit,
            "plans": [entry.to_json() for entry in self.entries],
            "proved": self.is_proved,
            "others": [{"kind": kind, "best": str(choice), "why": why} for kind, choice, why in self.losers],
            "settings": self.settings and self.settings._asdict(),
            "nearest": self.nearest and self.nearest.to_json(),
            "advice": list(self.advice),
        }
