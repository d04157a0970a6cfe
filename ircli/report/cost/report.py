"""The cost report as its callers use it: budgets, a baseline, JSON and the page."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Any, TypedDict, Unpack

from ircli.cost.step_time import ASSUMPTIONS
from ircli.report.baseline.reading import FIGURES, SavedReport, parse_report, read_baseline
from ircli.report.cost import budgets
from ircli.report.cost.checks import Check, require_passed
from ircli.report.cost.configuration import describe_configuration, describe_rates
from ircli.report.cost.summary import CostSummary
from ircli.report.cost.verdict import CostVerdict
from ircli.report.stages import StageSummary, stages_of
from ircli.support.errors import InputError
from ircli.support.warning_policy import warn

_DEFAULT_INCREASE = 0.05


class Budgets(TypedDict, total=False):
    """What no rank may exceed, in bytes and in seconds."""

    recv: int | None
    recv_by_axis: Mapping[str, int] | None
    memory: int | None
    step_time: float | None


class CostReport(CostSummary):
    def judge(
        self,
        baseline: str | Path | Mapping[str, Any] | SavedReport | None = None,
        *,
        max_increase: float | None = None,
        **limits: Unpack[Budgets],
    ) -> CostVerdict:
        """The verdict on budgets, and on growth over a `baseline`: the file of an earlier report, or its `to_json()`.

        `max_increase` is a fraction, by default 0.05.
        """
        if baseline is None and max_increase is not None:
            raise InputError("`max_increase` can take no effect without a baseline", hint="give one, or leave it out")
        _require_limits({"max_increase": max_increase})
        earlier = None if baseline is None else _load_baseline(baseline)
        limit = _DEFAULT_INCREASE if max_increase is None else max_increase
        return CostVerdict(self, self._check_each_budget(**limits), earlier, limit)

    def check_budgets(self, **limits: Unpack[Budgets]) -> None:
        """Raises `CheckFailed` if any is exceeded, and else `Undecided` if one may be."""
        require_passed(self._check_each_budget(**limits))

    def check_recv(self, budget: int) -> None:
        self.check_budgets(recv=budget)

    def check_memory(self, budget: int) -> None:
        self.check_budgets(memory=budget)

    def _check_each_budget(
        self,
        recv: int | None = None,
        recv_by_axis: Mapping[str, int] | None = None,
        memory: int | None = None,
        step_time: float | None = None,
    ) -> list[Check]:
        by_axis = recv_by_axis or {}
        _require_limits({"recv": recv, "memory": memory, "step_time": step_time})
        _require_limits(by_axis)
        budgets.require_axes([self.source] if self.origins else [cost.program for cost in self.costs.values()], by_axis)
        checks = [] if memory is None else [budgets.check_memory(self, memory)]
        checks += [] if recv is None else [budgets.check_recv(self, recv)]
        checks += [budgets.check_recv(self, limit, axis) for axis, limit in by_axis.items()]
        return checks + ([] if step_time is None else [budgets.check_step_time(self, step_time)])

    def warn(self) -> None:
        """Gives each of `warnings` as a Python warning."""
        for code, message, module, location in self.warnings:
            warn(code, message, location, module)

    def to_html(self) -> str:
        from ircli.report.cost.html import render

        return render(self)

    def to_json(self) -> dict[str, Any]:
        times = self.estimate
        return {
            "world": self.source.world,
            "recv_bytes": self.recv_bytes,
            "matmul_flops": self.matmul_flops,
            "peak_memory_bytes": self.peak_memory_bytes,
            "bubble": self.bubble,
            "step_time_s": times and times.step_time,
            "mfu": times and times.mfu,
            "tokens_per_s": self.tokens_per_second,
            "step": (self.captured_step and self.captured_step.number) or None,
            "memory": self.memory,
            "estimate": {
                "cluster": self.cluster.name,
                "rates": describe_rates(self.cluster),
                "measured": self.cluster.measured and self.cluster.measured._asdict(),
                "assumptions": list(ASSUMPTIONS),
                "busiest_rank": times and times.busiest,
                "seconds": times and times.spending._asdict(),
            },
            "by_rank": [{"ranks": ranks, **figures._asdict()} for figures, ranks in self.alike.items()],
            "by_axes": [{"axes": list(axes), "recv_bytes": nbytes} for axes, nbytes in self.by_axes.items()],
            "collectives": [row.to_json() for row in self.rows],
            "warnings": [
                {"code": code, "message": message, "module": module, "location": location and str(location)}
                for code, message, module, location in self.warnings
            ],
            "notes": self.notes,
            "lower_bounds": {figure: self.doubts_about(figure) for figure in FIGURES},
            "stages": list(map(_describe_stage, stages_of(self.origins.lowered))) if self.origins else None,
            "configuration": self.origins and describe_configuration(self.origins),
        }


def _load_baseline(baseline: str | Path | Mapping[str, Any] | SavedReport) -> SavedReport:
    if isinstance(baseline, SavedReport):
        return baseline
    return read_baseline(baseline) if isinstance(baseline, str | Path) else parse_report(baseline, "<baseline>")


def _require_limits(limits: Mapping[str, float | None]) -> None:
    """Nothing exceeds a NaN, so such a limit would pass everything."""
    for name, limit in limits.items():
        if limit is not None and (isinstance(limit, str) or not 0 <= limit < inf):
            raise InputError(f"the limit `{name}` must be a finite number, 0 or more, not {limit!r}")


def _describe_stage(stage: StageSummary) -> dict[str, Any]:
    ends = {"first": stage.first, "last": stage.last}
    return {"place": stage.place, "modules": list(stage.modules), **ends, "param_bytes": stage.param_bytes}
