"""One trial: both sides run on the same inputs, and every result is compared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ircli.ir import Program
from ircli.ir.ports import Holder, Result, contains, holders_of, shard_of, tied_names
from ircli.runtime.arrays import Array, is_float, magnitude
from ircli.runtime.backends import RankError
from ircli.runtime.dispatch import NoKernel
from ircli.runtime.inputs.bindings import bind_inputs
from ircli.runtime.inputs.shards import assemble_shards
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.jobs import make_job
from ircli.runtime.simulator import run_ranks
from ircli.support.errors import InputError, IrcliError, RankFault
from ircli.verify.numeric.comparison import Comparison
from ircli.verify.numeric.constants import constants_of, narrowest_digits, nudge_constants, random_nudges
from ircli.verify.numeric.probe import MAX_ITERATIONS, Probe, Record, Steering
from ircli.verify.structure import counterparts
from ircli.verify.verdict import Finding

Inputs = Mapping[str, Array]

_ROUNDED_DIGITS = (43, 45)  # some hundreds of times the rounding of an f64
_HARMLESS_ROUNDING = 1e-8
_NUDGED_RUNS = 4
_HARMLESS_NUDGE = 256  # units in the last place
_EXACT_TOLERANCE = 1e-9  # relative to each tensor's scale
_DECLARED_TOLERANCE = 1e-5
_OVERHEAD = 40  # of a trial, in ops


@dataclass(eq=False)
class Trial:
    """`evidence` is the share of each result that the trial confirms. `gap` says how plainly it shows a fault."""

    inputs: Inputs
    record: Record = field(default_factory=Record)
    refusal: InputError | None = None  # the whole program stopped, or an op has no kernel
    faults: list[Finding] = field(default_factory=list)
    faulty_result: Result | None = None
    gap: float = 0.0
    has_finite_fault: bool = False
    doubts: dict[Result, Finding] = field(default_factory=dict)
    evidence: dict[Result, float] = field(default_factory=dict)


class _Run(NamedTuple):
    expected: Mapping[Result, Array]
    shards: Mapping[Holder, Array]


class Sides:
    """The whole program and the ranks, with a probe each: first the whole program's."""

    def __init__(self, reference: Program, ranks: Sequence[Program], probes: Sequence[Probe]) -> None:
        self.reference, self.ranks, self.probes = reference, ranks, probes
        self.counterparts, self.holders = counterparts(reference), holders_of(ranks)
        self.trials = self.work = 0
        self._tied = tied_names([reference])

    @cached_property
    def constants(self) -> set[int | float]:
        return constants_of([self.reference, *self.ranks])

    @cached_property
    def unshared_constants(self) -> set[int | float]:
        return constants_of([self.reference]) ^ constants_of(self.ranks)

    def try_exactly(self, inputs: Inputs, steering: Steering | None = None) -> Trial:
        """A trial in f64."""
        trial, steering = Trial(inputs), steering or Steering()
        if run := self._attempt(trial, self._steer_interpreters(steering, trial.record), widen=True):
            _Judge(self, trial, run, _EXACT_TOLERANCE, _exact_margins(self, trial, run, steering)).compare_all()
        self.trials += 1
        self.work += trial.record.work + _OVERHEAD
        return trial

    def try_as_declared(self, inputs: Inputs, digits: int | None) -> Trial:
        """A trial in the programs' own dtypes.

        The ranks may round to so many binary `digits`, or as coarsely as the whole program does anywhere. Without
        `digits`, only an overflow counts.
        """
        trial = Trial(inputs)
        interpreters = [Interpreter(max_iterations=MAX_ITERATIONS)] * len(self.probes)
        if run := self._attempt(trial, interpreters, widen=False):
            _Judge(self, trial, run, _DECLARED_TOLERANCE, _declared_margins(self, trial, run, digits)).compare_all()
        hint = "look for a cast to a narrower dtype, or for a sum that overflows"
        trial.faults = [
            fault._replace(message=f"in the declared dtypes, {fault.message}", hint=hint) for fault in trial.faults
        ]
        trial.gap, trial.faulty_result = np.inf, None
        return trial

    def rerun(self, inputs: Inputs, steering: Steering, nudges: Mapping[float, float] | None = None) -> _Run | None:
        reference, *ranks = (
            nudge_constants(program, nudges, narrowest_digits(self.reference)) if nudges else program
            for program in (self.reference, *self.ranks)
        )
        record = Record()
        one_device, *others = self._steer_interpreters(steering, record)
        try:
            expected = one_device.evaluate(reference, bind_inputs([reference], inputs, widen=True))
            return _Run(expected, self._run_ranks(ranks, others, inputs, widen=True))
        except IrcliError:
            return None
        finally:
            self.work += record.work

    def by_any_name(self, inputs: Inputs) -> dict[str, Array]:
        return {alias: tensor for name, tensor in inputs.items() for alias in self._tied[name]}

    def _steer_interpreters(self, steering: Steering, record: Record) -> Sequence[Probe]:
        for probe in self.probes:
            probe.steering, probe.record = steering, record
        return self.probes

    def _run_ranks(
        self, ranks: Sequence[Program], interpreters: Sequence[Interpreter], inputs: Inputs, widen: bool
    ) -> dict[Holder, Array]:
        job = make_job(ranks, self.by_any_name(inputs), widen)
        return {
            Holder(rank, output): x.astype(np.float64, copy=False) if is_float(x) else x
            for rank, (program, yielded) in enumerate(zip(job.programs, run_ranks(job, interpreters, widen)))
            for output, x in zip(program.outputs, yielded)
        }

    def _attempt(self, trial: Trial, interpreters: Sequence[Interpreter], widen: bool) -> _Run | None:
        """The ranks run even on inputs that the whole program refuses, since that shows what only those reach."""
        expected = None
        try:
            expected = interpreters[0].evaluate(self.reference, bind_inputs([self.reference], trial.inputs, widen))
        except InputError as error:
            trial.refusal = error
        try:
            shards = self._run_ranks(self.ranks, interpreters[1:], trial.inputs, widen)
        except (RankFault, RankError) as error:
            if expected is not None:
                _note_stop(trial, error)
            return None
        return None if expected is None else _Run(expected, shards)


def _note_stop(trial: Trial, error: RankFault | RankError) -> None:
    if isinstance(error, RankFault):
        trial.faults.append(Finding.of(error))
    elif isinstance(error.cause, NoKernel):
        trial.refusal = error.cause
    else:
        trial.faults.append(Finding("rank-error", error.message, (error.rank,), error.location, error.hint))
    trial.gap, trial.has_finite_fault = np.inf, True


class _Margin(NamedTuple):
    """How far rounding may move each result. That is `harmless` up to this share of the result's size."""

    noise: Mapping[Result, float]
    harmless: float


def _noise(sides: Sides, run: _Run, reruns: Sequence[_Run | None], factor: float = 1) -> dict[Result, float]:
    """How far each result moves, on either side, from `run` to the reruns."""
    noise = dict.fromkeys(sides.holders, 0.0)
    for rerun in filter(None, reruns):
        for result, holders in sides.holders.items():
            own = sides.counterparts[result]
            pairs = [(run.expected[own], rerun.expected[own]), *((run.shards[h], rerun.shards[h]) for h in holders)]
            moved = max(magnitude(before.astype(np.float64) - after) for before, after in pairs)
            noise[result] = max(noise[result], factor * moved)
    return noise


def _exact_margins(sides: Sides, trial: Trial, run: _Run, steering: Steering) -> Iterator[_Margin]:
    """First the rounding of arithmetic. Then that of constants which only one side has, as 1/3 in place of 3."""
    steering = steering._replace(keeps_operands=False)
    rounded = [sides.rerun(trial.inputs, steering._replace(digits=digits)) for digits in _ROUNDED_DIGITS]
    yield _Margin(_noise(sides, run, rounded), _HARMLESS_ROUNDING)
    if random_nudges(sides.unshared_constants, 0):
        nudges = (random_nudges(sides.unshared_constants, seed) for seed in range(_NUDGED_RUNS))
        nudged = [sides.rerun(trial.inputs, steering, each) for each in nudges]
        digits = min(narrowest_digits(sides.reference), 24)
        yield _Margin(_noise(sides, run, nudged, factor=2), min(_HARMLESS_NUDGE * 2.0**-digits, 0.05))


def _declared_margins(sides: Sides, trial: Trial, run: _Run, digits: int | None) -> Iterator[_Margin]:
    exact = sides.rerun(trial.inputs, Steering()) if digits else None
    if exact is None or digits is None:
        yield _Margin(dict.fromkeys(sides.holders, float(np.finfo(np.float32).max)), np.inf)
        return
    digits = min(digits, narrowest_digits(sides.reference))
    coarse = [sides.rerun(trial.inputs, Steering(digits - fewer)) for fewer in (0, 1, 2)]
    # A kernel rounds many times inside, which shows in the whole program's own run.
    yield _Margin(_noise(sides, exact, [*coarse, exact._replace(expected=run.expected)], factor=4), np.inf)


class _Judge:
    """Compares the results of one run. Margins are worked out only once something differs."""

    def __init__(self, sides: Sides, trial: Trial, run: _Run, tolerance: float, margins: Iterator[_Margin]) -> None:
        self._sides, self._trial, self._run, self._tolerance = sides, trial, run, tolerance
        self._pending, self._known = margins, list[_Margin]()
        self._inputs = sides.by_any_name(trial.inputs)

    def compare_all(self) -> None:
        for result in self._sides.holders:
            if fault := self._compare(result):
                self._trial.faults.append(fault)
                self._trial.faulty_result = self._trial.faulty_result or result

    def _margins(self) -> Iterator[_Margin]:
        yield from list(self._known)
        for margin in self._pending:
            self._known.append(margin)
            yield margin

    def _assemble(self, result: Result) -> Array:
        """Raises RankFault if replicas differ by more than any margin."""
        held = {holder: self._run.shards[holder] for holder in self._sides.holders[result]}
        try:
            return assemble_shards(result, held)
        except RankFault:
            noise = max(margin.noise[result] for margin in self._margins())
            return assemble_shards(result, held, slack=min(noise, self._harmless_noise(result)))

    def _harmless_noise(self, result: Result) -> float:
        size = max(magnitude(self._run.expected[self._sides.counterparts[result]]), 1)
        return max(min(margin.noise[result], margin.harmless * size) for margin in self._margins())

    def _compare(self, result: Result) -> Finding | None:
        trial, expected = self._trial, self._run.expected[self._sides.counterparts[result]]
        try:
            got = self._assemble(result)
        except RankFault as fault:
            trial.gap = np.inf
            trial.has_finite_fault |= all(np.isfinite(self._run.shards[h]).all() for h in self._sides.holders[result])
            return Finding.of(fault)
        before = self._inputs[result.name].astype(np.float64) if result.update else np.zeros(())
        comparison = Comparison(expected, got, np.nan_to_num(before, posinf=0, neginf=0))
        excess = comparison.excess(self._tolerance)
        if (excess > 0).any():
            margin = next((each for each in self._margins() if excess.max() <= each.noise[result]), None)
            if margin is None:
                trial.gap = max(trial.gap, comparison.gap)
                trial.has_finite_fault |= bool(np.isfinite(excess[excess > 0]).any())
                return self._difference("wrong-value", result, comparison, excess)
            if margin.noise[result] > margin.harmless * max(magnitude(expected), 1):
                hint = "rounding alone changes it as much, so these inputs decide nothing"
                trial.doubts[result] = self._difference("ill-conditioned", result, comparison, excess)._replace(
                    hint=hint
                )
                return None
        trial.evidence[result] = comparison.evidence / got.size if got.size else 1
        return None

    def _difference(self, code: str, result: Result, comparison: Comparison, excess: Array) -> Finding:
        place = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        holders = [holder for holder in self._sides.holders[result] if contains(shard_of(holder.output).box, place)]
        message = (
            f"{result} differs in {(excess > 0).sum()} of {excess.size} elements: "
            f"{f'at {list(place)} ' if place else ''}the ranks give {comparison.got[place].item():.12g}, "
            f"and one device {comparison.expected[place].item():.12g}"
        )
        hint = comparison.pattern("change" if result.update else "tensor")
        return Finding(code, message, tuple(sorted({rank for rank, _ in holders})), holders[0].output.location, hint)
