"""Holds the estimates of time and memory against published runs, and fits the clusters' constants to them.

    python benchmarks/measured_runs.py SETTING... [--fit] [--plot docs/estimates.svg]

A SETTING is a folder with program.pt2, cluster.yaml and a case.json that lists its `runs`, each with a `plan`, its
`step_s` and perhaps its `peak_bytes`. Its name begins with its source. --fit prints new constants, and each source's
error when they are fitted without it.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

import ircli
from ircli.cost.cluster import Cluster
from ircli.cost.durations import Durations
from ircli.cost.step_time import simulate_step

# Each constant with a usual value, and the most that it can be. A fit pulls the clusters towards their common value,
# and that towards the usual one, so a constant on which no run depends stays sensible.
CONSTANTS = {
    "efficiency.products": (0.7, 0.8),  # the best that any product reaches on an H100
    "efficiency.attention": (0.35, 1),
    "efficiency.memory": (0.8, 1),
    "ramp": (60, np.inf),
    "launch": (60e-6, np.inf),
    "inside.efficiency": (0.8, 1),
    "between.efficiency": (0.8, 1),
    "between.step_latency": (14e-6, np.inf),
    "adapters": (4, 8),
    "cross_rail": (0.8, 1),
}
PULL = 0.15  # a constant that is e times another costs as much as an error of 15% in one run
TYPICAL_ERROR = 0.05  # larger errors count in proportion, and not squared
MISORDER = 5  # the weight of a setting's favourite being over 10% slower than its best run, by how far it leads
STEP = 0.15  # of a constant's logarithm, for its slope


class Run(NamedTuple):
    setting: str
    plan: dict[str, Any]
    seconds: float
    peak_bytes: int | None
    report: Any

    @property
    def source(self) -> str:
        return self.setting.partition("-")[0]

    @property
    def base(self) -> str:
        return self.report.cluster.measured.cluster

    def estimate(self, constants: dict[str, float] | None = None) -> float:
        cluster, (programs, stand_in) = with_constants(self.report.cluster, constants or {}), self.report.simulated()
        return simulate_step(programs, [Durations(program, cluster) for program in programs], stand_in).length


def with_constants(cluster: Cluster, constants: dict[str, float]) -> Cluster:
    for name, value in constants.items():
        outer, _, inner = name.partition(".")
        cluster = cluster._replace(**{outer: getattr(cluster, outer)._replace(**{inner: value}) if inner else value})
    return cluster


def constant_of(cluster: Cluster, name: str) -> float:
    outer, _, inner = name.partition(".")
    return getattr(getattr(cluster, outer), inner) if inner else getattr(cluster, outer)


def read_runs(setting: Path) -> list[Run]:
    runs = []
    for run in json.loads((setting / "case.json").read_text())["runs"]:
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as plan:
            print(json.dumps(run["plan"]), file=plan, flush=True)
            program = ircli.load(setting / "program.pt2", plan=plan.name)
        report = ircli.report_cost(program, cluster=setting / "cluster.yaml")
        runs.append(Run(setting.name, run["plan"], run["step_s"], run.get("peak_bytes"), report))
    return runs


class Slopes:
    """The estimates near some constants. Between two kinks a time is linear in each latency and each inverse rate."""

    def __init__(self, runs: Sequence[Run], at: dict[str, np.ndarray]) -> None:
        self.runs, self.bases = runs, sorted(at)
        self.at = np.log([at[base] for base in self.bases])
        self.which = np.array([self.bases.index(run.base) for run in runs])
        self.signs = np.array([1 if most == np.inf else -1 for _, most in CONSTANTS.values()])
        times = np.array([self.around(run, dict(zip(CONSTANTS, at[run.base]))) for run in runs])
        self.times, self.slopes = times[:, 0], (times[:, 1:] - times[:, :1]) / np.expm1(STEP)

    def around(self, run: Run, constants: dict[str, float]) -> list[float]:
        slower = ({name: constants[name] * np.exp(STEP * sign)} for name, sign in zip(CONSTANTS, self.signs))
        return [run.estimate(constants | change) for change in ({}, *slower)]

    def errors(self, logarithms: np.ndarray) -> np.ndarray:
        changes = np.expm1((logarithms - self.at) * self.signs)[self.which]
        return (self.times + (self.slopes * changes).sum(1)) / [run.seconds for run in self.runs] - 1

    def fit(self, counts: Callable[[Run], bool]) -> np.ndarray:
        """By a seeded random descent. Each setting weighs as the root of its number of runs."""
        usual, most = np.log(list(zip(*CONSTANTS.values())))
        settings, seconds = np.array([(run.setting, run.seconds) for run in self.runs]).T
        seconds, counted = seconds.astype(float), np.array([counts(run) for run in self.runs])
        weights = counted * 2 / np.sqrt([np.sum(settings == each) for each in settings])
        groups = [settings == each for each in sorted(set(settings[counted]))]
        rivals = [
            (own & (seconds <= 1.1 * seconds[own].min()), own & (seconds > 1.1 * seconds[own].min())) for own in groups
        ]
        rivals = [(fast, slow) for fast, slow in rivals if slow.any()]

        def loss(x: np.ndarray) -> float:
            errors = self.errors(x)
            times = (1 + errors) * seconds
            misfit = weights @ np.hypot(errors, TYPICAL_ERROR) * 2 * TYPICAL_ERROR
            misfit += MISORDER * sum(max(1.01 - times[slow].min() / times[fast].min(), 0) for fast, slow in rivals)
            return misfit + PULL**2 * (((x - x.mean(0)) ** 2).sum() + ((x.mean(0) - usual) ** 2).sum())

        x, rng = np.minimum(self.at, most), np.random.default_rng(0)
        least = loss(x)
        for step in np.geomspace(0.2, 0.004, 15000):
            moved = x.copy()
            moved[rng.integers(len(x))] += step * rng.normal(size=len(most)) * (rng.random(len(most)) < 0.35)
            if (tried := loss(moved := np.minimum(moved, most))) < least:
                x, least = moved, tried
        return x


def fit(runs: Sequence[Run]) -> None:
    """Takes one step from the clusters' files. Repeat it until the constants stay."""
    at = {run.base: np.array([constant_of(run.report.cluster, name) for name in CONSTANTS]) for run in runs}
    slopes = Slopes(runs, at)
    for base, values in zip(slopes.bases, np.exp(slopes.fit(lambda run: True))):
        print(base, ", ".join(f"{name} {value:.3g}" for name, value in zip(CONSTANTS, values)))
    for source in sorted({run.source for run in runs}):
        without = dict(zip(slopes.bases, np.exp(slopes.fit(lambda run, source=source: run.source != source))))
        own = [run for run in runs if run.source == source]
        errors = [run.estimate(dict(zip(CONSTANTS, without[run.base]))) / run.seconds - 1 for run in own]
        print(f"{source}, fitted without it: {np.mean(np.abs(errors)):.1%} in time")


def print_errors(runs: Sequence[Run], times: Sequence[float]) -> None:
    for run, time in zip(runs, times):
        memory = f"{run.report.peak_memory_bytes / run.peak_bytes - 1:+.1%}" if run.peak_bytes else ""
        degrees = f"{','.join(map(str, run.plan['mesh'].values()))} x{run.plan['train']['micro_batches']}"
        print(f"{run.setting:45} {degrees:16} {run.seconds:8.3f} s {time / run.seconds - 1:+7.1%} {memory}")
    for group in (*sorted({run.source for run in runs}), *sorted({run.base for run in runs}), "all"):
        own = [(run, time) for run, time in zip(runs, times) if group in (run.source, run.base, "all")]
        time = np.mean([abs(time / run.seconds - 1) for run, time in own])
        memory = [abs(run.report.peak_memory_bytes / run.peak_bytes - 1) for run, _ in own if run.peak_bytes]
        print(f"{group}: {len(own)} runs, time {time:.1%}" + (f", memory {np.mean(memory):.1%}" if memory else ""))


def plot(runs: Sequence[Run], times: Sequence[float]) -> str:
    """Estimated against measured seconds, on logarithmic axes from 0.2 to 50."""
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox="0 0 480 480", width="480")
    svg.set("style", "background:white;font:13px sans-serif")

    def add(tag: str, text: str = "", **attrs: object) -> None:
        SubElement(svg, tag, {name.replace("_", "-"): str(value) for name, value in attrs.items()}).text = text

    def x(seconds: float) -> float:
        return round(60 + 400 * float(np.log(seconds / 0.2) / np.log(250)), 1)

    def y(seconds: float) -> float:
        return round(490 - x(seconds), 1)

    for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50):
        add("path", d=f"M{x(tick)} 30V430M60 {y(tick)}H460", stroke="#e4e4e4")
        add("text", f"{tick:g}", x=x(tick), y=448, text_anchor="middle")
        add("text", f"{tick:g}", x=54, y=y(tick) + 4, text_anchor="end")
    add("path", d="M60 430L460 30", stroke="#666")
    add("text", "measured seconds per step", x=260, y=470, text_anchor="middle")
    add("text", "estimated seconds per step", transform="translate(18 230) rotate(-90)", text_anchor="middle")
    sources = sorted({run.source for run in runs})
    for row, (source, colour) in enumerate(
        zip(sources, ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000"))
    ):
        add("circle", cx=80, cy=48 + 18 * row, r=4, fill=colour)
        add("text", source, x=90, y=52 + 18 * row)
        for run, time in zip(runs, times):
            if run.source == source:
                add("circle", cx=x(run.seconds), cy=y(time), r=4, fill=colour, fill_opacity=0.7)
    return tostring(svg, encoding="unicode") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", type=Path, nargs="+", metavar="SETTING")
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    runs = [run for setting in args.settings for run in read_runs(setting)]
    times = [run.estimate() for run in runs]
    print_errors(runs, times)
    if args.plot:
        args.plot.write_text(plot(runs, times))
    if args.fit:
        fit(runs)


if __name__ == "__main__":
    main()
