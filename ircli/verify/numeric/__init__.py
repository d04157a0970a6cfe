"""The `numeric` check: runs the whole program and simulates the ranks, and compares all results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from ircli.comm.world import rank_of
from ircli.ir import Program, dtypes
from ircli.ir.ports import Result
from ircli.runtime.dispatch import NoKernel
from ircli.runtime.inputs.bindings import supplied_inputs
from ircli.runtime.inputs.seeded import random_inputs
from ircli.verify.numeric.aiming import Aim, Instruments, Refuted, instrument
from ircli.verify.numeric.first_divergence import add_first_divergence
from ircli.verify.numeric.probe import Probe, Steering
from ircli.verify.numeric.trial import Inputs, Sides, Trial
from ircli.verify.structure import MAX_FINDINGS, first_findings
from ircli.verify.verdict import Finding, Outcome

_SEEDS = 12
_ENOUGH_TRIALS = 3
_MAX_REFUSALS = 3
_PLAIN_GAP = 1e-2
_WITNESS_TRIALS = 12
_SUITABLE = "supply inputs that suit the program with --inputs"


def check_numeric(reference: Program, ranks: Sequence[Program], given: Inputs, proved: bool) -> Outcome:
    """Rank programs that are `proved` get a few seeded trials. Others also get trials aimed at each decision."""
    ranks = sorted(ranks, key=rank_of)
    instruments = None if proved else instrument(reference, ranks)
    probes = instruments.probes if instruments else [Probe(None)] * (1 + len(ranks))
    check = _Check(Sides(reference, ranks, probes), instruments)
    with np.errstate(all="ignore"):
        try:
            return check.run(supplied_inputs([reference], given))
        except Refuted as refuted:
            return check.refutation(refuted.trial)


def _samples(reference: Program, given: Inputs) -> Iterator[Inputs]:
    """In turn the given inputs completed with seeded ones, and seeded ones alone."""
    complete = all(entry.name in given for entry in reference.inputs)
    for seed in range(_SEEDS):
        if not (seed and complete):
            yield random_inputs(reference, seed, given)
        if given:
            yield random_inputs(reference, seed)


class _Check:
    def __init__(self, sides: Sides, instruments: Instruments | None) -> None:
        self._sides, self._instruments = sides, instruments
        self._aim = instruments and Aim(sides, instruments)
        self._evidence = dict.fromkeys(sides.holders, 0.0)  # the largest share of each result that one trial confirmed
        self._doubts: dict[Result, Finding] = {}
        self._refusals: list[Finding] = []
        self._compared = 0
        self._base: Trial | None = None

    def run(self, given: Inputs) -> Outcome:
        reference = self._sides.reference
        # Given inputs can hide a step's gradients, as a learning rate of 0 does, so seeded ones follow them.
        fewest = 2 if given and (self._aim or any(output.update for output in reference.outputs)) else 1
        if any(op.regions for op in reference.walk()):
            fewest = _ENOUGH_TRIALS
        for number, inputs in enumerate(_samples(reference, given)):
            is_given = bool(given) and number == 0
            trial = self._try(inputs, may_be_base=not is_given)
            if is_given and trial.refusal and not isinstance(trial.refusal, NoKernel):
                if all(entry.name in given for entry in reference.inputs):
                    raise trial.refusal
            elif is_given and not trial.refusal:
                self._try_as_declared(inputs)
            if self._has_enough(fewest):
                break
        if not self._compared:
            return Outcome("undecided", tuple(self._refusals[:1]))
        if self._aim and self._base:
            self._aim.search(self._base)
        return self._outcome()

    def _has_enough(self, fewest: int) -> bool:
        if len(self._refusals) >= _MAX_REFUSALS:
            return True
        return self._compared >= _ENOUGH_TRIALS or (self._compared >= fewest and all(self._evidence.values()))

    def _try(self, inputs: Inputs, may_be_base: bool) -> Trial:
        """The base of the aimed trials is seeded if it can be: given inputs may be all zeros, or all equal."""
        trial = self._sides.try_exactly(inputs, Steering(keeps_operands=bool(self._aim)))
        if trial.faults:
            raise Refuted(trial)
        if error := trial.refusal:
            lacks_kernel = isinstance(error, NoKernel)
            message = (
                error.message if lacks_kernel else f"the whole program does not run on seeded inputs: {error.message}"
            )
            self._refusals.append(
                Finding("cannot-run", message, (), error.location, error.hint if lacks_kernel else _SUITABLE)
            )
            return trial
        self._compared += 1
        self._doubts |= trial.doubts
        for result, share in trial.evidence.items():
            self._evidence[result] = max(self._evidence[result], share)
        if self._aim:
            self._aim.credit(trial)
            if any(trial.evidence.values()) and (may_be_base or self._base is None):
                self._base = trial
        return trial

    def _try_as_declared(self, inputs: Inputs) -> None:
        """Proved rank programs round in the same dtypes as the whole program, so only an overflow sets them apart."""
        trial = self._sides.try_as_declared(inputs, dtypes.FLOAT_FORMATS["f64"].digits if self._aim else None)
        if trial.faults:
            raise Refuted(trial)

    def refutation(self, trial: Trial) -> Outcome:
        trial = self._plainest(trial)
        first, *others = trial.faults
        if trial.faulty_result:
            first = add_first_divergence(first, self._sides, trial.inputs, trial.faulty_result)
        return Outcome("failed", first_findings([first, *others]), witness=trial.inputs)

    def _plainest(self, trial: Trial) -> Trial:
        """A fault that shows in f64 may vanish in the declared dtypes, so inputs on which it is larger are sought."""
        if trial.gap >= _PLAIN_GAP or self._instruments is None:
            return trial
        varied = self._instruments.variations.broad(trial.inputs, self._sides.constants, (), ())
        for inputs in islice(varied, _WITNESS_TRIALS):
            other = self._sides.try_exactly(inputs)
            if other.has_finite_fault and other.gap >= _PLAIN_GAP and not other.record.reached_mask:
                return other
        return trial

    def _outcome(self) -> Outcome:
        """When no trial has shown a fault."""
        blank = [result for result, share in self._evidence.items() if not share]
        doubts = [self._doubts.get(result) or self._blank(result) for result in blank]
        if not self._evidence:
            doubts.append(Finding("no-evidence", "the program has no output to compare"))
        notes = [
            f"{1 - share:.1%} of {result} is NaN or infinite on one device, and shows nothing"
            for result, share in self._evidence.items()
            if 0 < share < 1
        ]
        if self._aim and not doubts:
            doubts += self._aim.doubts()
            notes[:0] = self._aim.notes()
        return Outcome("undecided" if doubts else "passed", first_findings(doubts), tuple(notes[:MAX_FINDINGS]))

    def _blank(self, result: Result) -> Finding:
        message = f"{result} is all NaN or infinite on one device, so comparing it shows nothing"
        return Finding("no-evidence", message, (), self._sides.holders[result][0].output.location, _SUITABLE)
