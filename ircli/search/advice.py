"""Says why the plans that people would try have lost, and what would make a plan fit."""

from __future__ import annotations

from collections.abc import Callable, Container

from ircli.search.choices import Choice
from ircli.search.estimating import Estimate
from ircli.search.exploring import Explorer
from ircli.search.plans import Entry, Loser
from ircli.search.ranking import list_fastest
from ircli.search.trainers import Trainer
from ircli.support.limits import MAX_RANKS
from ircli.support.units import format_bytes

_MOST_DOUBLINGS = 7


def _list_usual(node: int) -> dict[str, Callable[[Choice], bool]]:
    return {
        "data parallelism alone": lambda choice: choice.pp * choice.cp * choice.tp == 1,
        "tensor parallelism over a node": lambda choice: choice.tp == node,
        "no tensor parallelism": lambda choice: choice.tp == 1,
        "no pipeline": lambda choice: choice.pp == 1,
        "a 1f1b pipeline": lambda choice: choice.pp > 1 and choice.schedule == "1f1b",
        "ZeRO 3": lambda choice: choice.zero == 3,
        "no recomputation": lambda choice: choice.recompute == "none",
    }


def explain_losers(explorer: Explorer, best: Estimate, costed: Container[Choice]) -> list[Loser]:
    """Of each usual kind that the best is not, the fastest plan that was tried and fits, or else the smallest."""
    losers: dict[Choice, Loser] = {}
    own = best.composer.split_time(best.choice, best.step_time)
    for kind, is_of_kind in _list_usual(explorer.cluster.devices_per_node).items():
        tried = [each for each in explorer.estimates if is_of_kind(each.choice) and each.choice not in costed]
        if is_of_kind(best.choice) or not tried:
            continue
        if other := next(list_fastest([each for each in tried if each.peak_memory <= explorer.limit], 4), None):
            seconds = other.composer.split_time(other.choice, other.step_time)
            cause = max(seconds, key=lambda cause: seconds[cause] - own.get(cause, 0))
            loss = other.step_time / best.step_time - 1
            why = f"{loss:.0%} slower, mostly by {cause}" if loss >= 0.005 else "about as fast"
        else:
            other = min(tried, key=lambda each: each.peak_memory)
            why = f"does not fit: it needs {format_bytes(other.peak_memory)}"
        losers.setdefault(other.choice, Loser(kind, other.choice, why))
    return list(losers.values())


def advise_on_memory(explorer: Explorer, nearest: Entry, trainer: Trainer | None) -> list[str]:
    advice = [f"devices that hold {format_bytes(nearest.peak_memory)}, or --max-memory {nearest.peak_memory}"]
    if devices := _find_enough_devices(explorer):
        advice.append(f"--devices {devices}")
    if fixed := explorer.space.list_fixed():
        advice.append(f"perhaps leaving open {', '.join(fixed)}")
    if trainer:
        advice.append(f"perhaps another trainer: {trainer.limits}")
    return advice


def _find_enough_devices(explorer: Explorer) -> int | None:
    counts = (explorer.space.devices << doublings for doublings in range(1, _MOST_DOUBLINGS + 1))
    return next((devices for devices in counts if devices <= MAX_RANKS and explorer.finds_fit(devices)), None)
