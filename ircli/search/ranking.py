"""Puts the estimates in order, and has the best go through the whole pipeline."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from ircli.report.cost.report import CostReport
from ircli.search.estimating import Estimate
from ircli.search.space import Keys, Space
from ircli.sharding.rank_classes import find_asymmetries, uniform_axes
from ircli.support.errors import InputError
from ircli.support.progress import report_progress

_MOST_FINALISTS = 4
_RIVAL = 1.02  # a plan within so much of the best may turn out faster
_QUICK = 60_000  # values in the lowered programs of the finalists so far; beyond that, one that fits is enough
_MOST_SIMULATED = 40
_MOST_CLASSES = 16  # of ranks in a stage; the proof follows each


class Finalist(NamedTuple):
    estimate: Estimate
    report: CostReport
    step_time: float
    is_quick_to_prove: bool

    @staticmethod
    def of(estimate: Estimate, report: CostReport) -> Finalist:
        assert report.estimate and report.origins, "the ranks of a whole program never wait for each other"
        lowered, simulated = report.origins.lowered, estimate if estimate.is_simulated else estimate.simulate()
        alike = prod(axis.size for axis in uniform_axes(lowered, find_asymmetries(lowered)))
        is_quick = lowered.count_ranks() <= _MOST_CLASSES * alike * estimate.choice.pp
        return Finalist(simulated, report, report.estimate.step_time, is_quick)

    def rank(self, limit: int) -> tuple[bool, bool, float]:
        return self.report.peak_memory_bytes > limit, not self.is_quick_to_prove, self.step_time


def list_fastest(estimates: Iterable[Estimate], most: int = _MOST_SIMULATED) -> Iterator[Estimate]:
    """In order of their simulated times.

    A bound is seldom above that time, so only the plans that may come next are simulated, and at `most` so many.
    """
    waiting, simulated = sorted(estimates, key=_order, reverse=True), list[Estimate]()
    while waiting or simulated:
        for _ in range(most):
            if waiting and (not simulated or _order(waiting[-1]) < _order(simulated[0])):
                insort(simulated, waiting.pop().simulate(), key=_order)
        yield simulated.pop(0)


def _order(estimate: Estimate) -> tuple[float, int]:
    """Of plans that are as fast, the one that needs less memory."""
    return float(f"{estimate.step_time:.4g}"), estimate.peak_memory


@report_progress("finalists")
def find_finalists(
    space: Space, estimates: Sequence[Estimate], limit: int, cost: Callable[[Keys], CostReport]
) -> tuple[list[Finalist], list[InputError]]:
    """Those that were costed in full, by their `rank`, and the errors of those that could not be.

    If one needs more memory than was composed, plans on its mesh are taken to need as much more.
    """
    finalists: list[Finalist] = []
    errors: list[InputError] = []
    shortfalls: dict[tuple[int, ...], float] = {}
    size = 0
    for estimate in list_fastest(each for each in estimates if each.peak_memory <= limit):
        mesh = (*estimate.choice.degrees.values(), estimate.choice.zero)
        fitting = [each for each in finalists if each.report.peak_memory_bytes <= limit and each.is_quick_to_prove]
        if fitting and estimate.step_time > _RIVAL * min(each.estimate.step_time for each in fitting):
            break
        if estimate.peak_memory * shortfalls.get(mesh, 1) > limit:
            continue
        try:
            report = cost(space.write_keys(estimate.choice))
        except InputError as error:
            errors.append(error)
            if len(errors) == _MOST_FINALISTS:
                break
            continue
        size += len(report.origins.lowered.values()) if report.origins else 0
        shortfalls[mesh] = max(shortfalls.get(mesh, 1), report.peak_memory_bytes / estimate.peak_memory)
        finalists.append(Finalist.of(estimate, report))
        has_fit = bool(fitting) or (report.peak_memory_bytes <= limit and finalists[-1].is_quick_to_prove)
        if (has_fit and size > _QUICK) or len(finalists) == _MOST_FINALISTS * (1 if has_fit else 2):
            break
    return sorted(finalists, key=lambda each: each.rank(limit)), errors
