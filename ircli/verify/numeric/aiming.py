"""Aims trials at what seeded inputs do not reach: both sides of each decision, and the very edge between them."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ircli.analysis.intervals import analyse
from ircli.ir import Program, dtypes
from ircli.ops.elementwise import cast, exp
from ircli.ops.reduction import max_
from ircli.runtime.arrays import Array
from ircli.support.text import format_count
from ircli.verify.numeric.counterparts import drop_mask_fills, pair_counterparts
from ircli.verify.numeric.decisions import (
    COMPARISONS,
    Decision,
    Limits,
    computed_dtypes,
    find_decisions,
    holds_integers_in_floats,
    narrower_dtypes,
    shard_edges,
    widened_integers,
)
from ircli.verify.numeric.negative_indices import wrapped_on_one_side
from ircli.verify.numeric.probe import Probe, Steering
from ircli.verify.numeric.trial import Inputs, Sides, Trial
from ircli.verify.numeric.variations import Ray, Variations, halfway, with_one_element_of
from ircli.verify.verdict import Finding

# Work is counted in ops that have run, so that a verdict never depends on the machine's speed.
_NEEDED_WORK = 300_000  # for the cases that are not reached yet
_EXTRA_WORK = 50_000  # for each of the searches that no verdict waits for
_HALVINGS = 40
_MOST_STARTS = 4
_GUARD_RAYS = 16
_MOST_NEGATIONS = 8


class Instruments(NamedTuple):
    """`probes` begins with the whole program's."""

    probes: list[Probe]
    decisions: list[Decision]
    narrow: set[str]
    ranks_use_f16: bool
    has_softmax: bool
    variations: Variations
    from_zero: frozenset[str]  # indices that the ranks need not count from the end


def instrument(reference: Program, ranks: Sequence[Program]) -> Instruments:
    names = frozenset(entry.name for entry in reference.inputs)
    global_ops, *others = analysed = [analyse(program, names) for program in (reference, *ranks)]
    local = [at for ops in others for at in ops]
    edges, narrow = shard_edges(ranks, local), narrower_dtypes(global_ops, local)
    as_floats = holds_integers_in_floats(local, global_ops)
    probes, decisions = [], []
    for program, ops in zip((reference, *ranks), analysed):
        limits = Limits(edges, narrow, as_floats and program.rank is not None)
        own = find_decisions(program.rank, ops, limits)
        probes.append(Probe(program.rank, ops, own, limits))
        decisions += own
    variations = Variations(reference, ranks, (edge for each in edges.values() for edge in each))
    has_softmax = {exp, max_} <= {at.op.kind for at in global_ops}
    narrow = narrow | widened_integers(global_ops)
    from_zero = wrapped_on_one_side(global_ops, local) & variations.indices
    return Instruments(probes, decisions, narrow, "f16" in computed_dtypes(local), has_softmax, variations, from_zero)


class Refuted(Exception):
    """A trial has shown a fault."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class Aim:
    """Raises Refuted as soon as the sides differ."""

    def __init__(self, sides: Sides, instruments: Instruments) -> None:
        self._sides, self._instruments, self._decisions = sides, instruments, instruments.decisions
        self._starts: list[Trial] = []  # the trials that reached something new
        self._tried: dict[tuple[Trial, Ray, float], Trial] = {}
        self._outside: dict[Decision, set[int]] = {}  # sides seen where the whole program stops, or has no number
        self._rare: set[Decision] = set()  # with a case that seeded inputs do not reach
        self._finite_checks: set[Decision] = set()  # only for these are infinity and NaN tried
        self._have_run: set[Decision] = set()
        self._hidden: list[Finding] = []
        self._differ_if_negative: set[str] = set()

    @property
    def unreached(self) -> list[Decision]:
        """One that has never run lies in dead code, or in a region whose own condition is unreached."""
        return [decision for decision in self._decisions if decision.cases and decision in self._have_run]

    def credit(self, trial: Trial, may_start: bool = True) -> None:
        """Crosses off the cases that a trial has reached, if it compared anything."""
        is_new = False
        self._have_run.update(trial.record.sides)
        for decision, runs in trial.record.sides.items():
            if not decision.cases or trial.faults or trial.doubts:
                continue
            sides = set(np.unique(np.concatenate(runs)).tolist())
            if any(trial.evidence.values()):
                left = [case for case in decision.cases if case.sides.isdisjoint(sides)]
                is_new |= left != decision.cases
                decision.cases = left
            elif not trial.record.left_f64:
                self._outside.setdefault(decision, set()).update(sides)
        if may_start and (is_new or (not self._starts and any(trial.evidence.values()))):
            self._starts.append(trial)

    def search(self, first: Trial) -> None:
        """`first` is a trial that kept its operands."""
        pair_counterparts(first.record.operands)
        drop_mask_fills(first.record.operands)
        self._rare = {decision for decision in self._decisions if decision.cases}
        self._finite_checks = {decision for decision in self._rare if decision.may_check_finiteness}
        self._spend(_EXTRA_WORK, [self._try_broadly(first)], fewest=2)
        limit, searched = self._sides.work + _NEEDED_WORK, set[Decision]()
        while fresh := [each for each in self.unreached if each not in searched]:  # a region may hold more of them
            searches = [self._reach(each) for each in sorted(fresh, key=_has_counterparts)]
            self._spend(limit - self._sides.work, searches, fewest=4)
            searched.update(fresh)
        doubtful = [
            each for each in self._decisions if each in self._rare or not each.counterparts or not _on_floats(each)
        ]
        self._spend(_EXTRA_WORK, [self._skirt(each) for each in sorted(doubtful, key=_has_counterparts)])
        self._try_as_declared(first)
        alike = [each for each in self.unreached if each.counterparts and each.op.kind not in COMPARISONS]
        for decision in [*alike, *(each for each in self.unreached if each.is_idle_guard)]:
            decision.cases = []
        self._excuse_outside()
        self._negate_counterparts(first)
        self._excuse_outside()

    def _try_as_declared(self, first: Trial) -> None:
        """Only the declared dtypes show what overflows in f16, or in a softmax whose shift is not the maximum."""
        instruments, trials = self._instruments, list[tuple[Inputs, int | None]]()
        if instruments.ranks_use_f16:
            digits = dtypes.FLOAT_FORMATS["f16"].digits
            trials += [(inputs, digits) for inputs in instruments.variations.across_f16(first.inputs)]
        if instruments.has_softmax:
            trials += [(inputs, None) for inputs in instruments.variations.beyond_exp(first.inputs)]
        for inputs, allowed in trials:
            if (trial := self._sides.try_as_declared(inputs, allowed)).faults:
                raise Refuted(trial)

    def _excuse_outside(self) -> None:
        """A case that only inputs outside the whole program's domain have reached, as a stray index does, is left."""
        for decision in self.unreached:
            outside = self._outside.get(decision, set())
            decision.cases = [case for case in decision.cases if case.sides.isdisjoint(outside)]

    def doubts(self) -> Iterator[Finding]:
        yield from self._hidden
        places = set()
        for decision in self.unreached:
            shown, ranks = decision.at.shown, () if decision.rank is None else (decision.rank,)
            if (place := (shown.origin.location or shown, shown.kind)) not in places:
                places.add(place)
                side = "the whole program" if decision.rank is None else f"rank {decision.rank}"
                message = f"{shown.kind.name} in {side} is untested: no input that was tried {decision.cases[0].text}"
                yield Finding("hidden-difference", message, ranks, shown.location, "give such inputs with --inputs")

    def notes(self) -> Iterator[str]:
        kinds = ", ".join(sorted({decision.at.shown.kind.name for decision in self._decisions}))
        yield format_count(self._sides.trials, "trial") + f", some aimed at each {kinds}" * bool(kinds)
        for name in sorted(self._differ_if_negative):
            yield f"only for indices from 0 on: the whole program counts a negative one in {name} from the end"

    def _spend(self, work: int, searches: Iterable[Iterator[Trial]], fewest: int = 0) -> None:
        """The searches take turns, a trial each."""
        queue, limit, trials = deque(searches), self._sides.work + work, self._sides.trials + fewest
        while queue and (self._sides.work < limit or self._sides.trials < trials):
            if next(queue[0], None) is None:
                queue.popleft()
            else:
                queue.rotate(-1)

    def _try(self, inputs: Inputs) -> Trial:
        """Far-out inputs may part two programs that are equal over the reals. Such a trial counts for nothing."""
        trial = self._sides.try_exactly(inputs)
        if trial.faults and (negative := {name for name in self._instruments.from_zero if (inputs[name] < 0).any()}):
            self._differ_if_negative |= negative
            trial.faults, trial.evidence = [], {}
        is_plain = trial.has_finite_fault or not trial.record.left_f64
        if trial.faults and is_plain and not trial.record.reached_mask:
            raise Refuted(trial)
        self.credit(trial)
        return trial

    def _try_broadly(self, first: Trial) -> Iterator[Trial]:
        variations, narrow = self._instruments.variations, self._instruments.narrow
        return map(
            self._try, variations.broad(first.inputs, self._sides.constants, self._sides.unshared_constants, narrow)
        )

    def _reach(self, decision: Decision) -> Iterator[Trial]:
        """Follows each ray until the decision has no case left. Other searches may bring new starts meanwhile."""
        used: list[Trial] = []
        while len(used) < _MOST_STARTS:
            starts = [start for start in self._starts if start not in used]
            starts.sort(key=lambda start: decision not in start.record.sides)
            if not starts:
                return
            used.append(start := starts[0])
            for number, ray in enumerate(self._instruments.variations.rays(decision.inputs)):
                if not decision.cases or (number >= _GUARD_RAYS and decision.is_idle_guard):
                    return
                yield from self._follow(decision, start, ray, to_the_edge=True)

    def _skirt(self, decision: Decision) -> Iterator[Trial]:
        """Tries the edge of a decision. If it is a rare one, each element or shard also crosses it alone."""
        start = next((start for start in self._starts if decision in start.record.sides), None)
        crossings = 0
        for ray in self._instruments.variations.rays(decision.inputs):
            if start is None or decision.op.kind.takes_indices or decision.is_idle_guard:
                return
            if crossings >= 2 and decision not in self._rare:
                return
            to_the_edge = crossings < 2 and decision.op.kind in COMPARISONS
            crossings += yield from self._follow(decision, start, ray, to_the_edge)

    def _follow(self, decision: Decision, start: Trial, ray: Ray, to_the_edge: bool) -> Generator[Trial, None, bool]:
        """Goes along a ray until an element changes sides, and says whether one has."""
        near = start
        for amount in self._instruments.variations.amounts(ray, decision.bounds, decision in self._finite_checks):
            if (start, ray, amount) not in self._tried:
                self._tried[start, ray, amount] = self._try(ray.at(start.inputs, amount))
                yield self._tried[start, ray, amount]
            far = self._tried[start, ray, amount]
            element = _first_change(decision, start, far)
            if element is not None and not decision.op.kind.takes_indices:
                if np.isfinite(amount) and (to_the_edge or not any(far.evidence.values())):
                    yield from self._bisect(decision, element, near, far)
                if decision.op.kind is cast:  # a count that is odd, where the ray's own is round
                    yield self._try(with_one_element_of(near.inputs, far.inputs))
                    yield self._try(with_one_element_of(far.inputs, near.inputs))
                return True
            if far.refusal and not decision.cases:
                break
            near = far
        return False

    def _bisect(self, decision: Decision, element: int, near: Trial, far: Trial) -> Iterator[Trial]:
        """Closes in on where the element changes sides. There `>` and `>=` part, and so do two near thresholds."""
        side = _sides_in(near, decision)[element : element + 1]
        for _ in range(_HALVINGS):
            inputs = halfway(near.inputs, far.inputs)
            if inputs is None or (decision.op.kind not in COMPARISONS and not decision.cases and far.evidence):
                return
            yield (middle := self._try(inputs))
            if np.array_equal(_sides_in(middle, decision)[element : element + 1], side):
                near = middle
            else:
                far = middle

    def _negate_counterparts(self, first: Trial) -> None:
        """Where no input turns a comparison that both sides make alike, it is turned by force on both.

        That tests what follows from it. No input shows a difference that is found so, and it stays a doubt.
        """
        of_reference = [each for each in self._decisions if each.rank is None and each.counterparts]
        groups = [
            [each, *each.counterparts] for each in of_reference if any(one.cases for one in (each, *each.counterparts))
        ]
        everything = [decision for group in groups for decision in group]
        negations: list[dict[Decision, float | None]] = [dict.fromkeys(everything)] if groups else []
        for group in groups[:_MOST_NEGATIONS]:
            one = float(np.ravel(first.record.operands[group[0]][0][0])[-1])
            negations += [dict.fromkeys(group), dict.fromkeys(group, one)]
        for negated in negations:
            trial = self._sides.try_exactly(first.inputs, Steering(negated=negated))
            if trial.faults and trial.has_finite_fault:
                shown = next(iter(negated)).at.shown
                message = f"no input that was tried turns {shown.kind.name}; if one does, {trial.faults[0].message}"
                self._hidden = [Finding("hidden-difference", message, trial.faults[0].ranks, shown.location)]
                return
            self.credit(trial, may_start=False)
        for decision in everything:
            decision.cases = []


def _has_counterparts(decision: Decision) -> bool:
    return bool(decision.counterparts)


def _on_floats(decision: Decision) -> bool:
    """Equal floats are no accident, as equal integers may be."""
    return dtypes.is_float(decision.op.operands[0].dtype)


def _sides_in(trial: Trial, decision: Decision) -> Array:
    return np.concatenate(trial.record.sides.get(decision) or [np.zeros(0, np.int8)])


def _first_change(decision: Decision, start: Trial, trial: Trial) -> int | None:
    """An element that is on another side in `trial`, or that only `trial` has decided on."""
    before, after = _sides_in(start, decision), _sides_in(trial, decision)
    count = min(len(before), len(after))
    changed = np.flatnonzero(before[:count] != after[:count])
    return int(changed[0]) if len(changed) else 0 if len(after) and not len(before) else None
