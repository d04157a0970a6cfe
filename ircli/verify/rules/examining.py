"""Runs the trials of one use, and says which of its rules are wrong or could not be tested."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from ircli.ir import Op
from ircli.ir.dtypes import HALVES
from ircli.ir.rewriting.gradients import is_differentiable
from ircli.runtime.dispatch import dtype_key
from ircli.runtime.kernels import find_kernel
from ircli.support.errors import IrcliError
from ircli.support.plugin_faults import defined_at
from ircli.verify.rules.factors import check_linearity, check_seam, check_shards
from ircli.verify.rules.gradients import slopes
from ircli.verify.rules.shrinking import stand_ins
from ircli.verify.rules.trials import Contradiction, Trial, draws
from ircli.verify.rules.uses import Need, Use
from ircli.verify.verdict import Finding

T = TypeVar("T")

_TYPES, _DECOMPOSITION, _FACTORS, _GRADIENT = "type rule", "decomposition", "factor rule", "gradient rule"
_SURROGATE = "if it is on purpose not the derivative, as a straight-through gradient, declare the op `surrogate=True`"


class Untested(Exception):
    """Why a rule was neither confirmed nor contradicted."""


def examine(use: Use, need: Need) -> dict[str, Finding]:
    """A finding for each rule that is wrong, or untested."""
    kind = use.kind
    checks: dict[str, Callable[[Sequence[Trial]], None]] = {}
    if kind.factor_rule and need.sharded:
        checks[_FACTORS] = check_factors
    if need.gradients and not kind.surrogate:
        checks[_GRADIENT] = partial(check_gradient, operands=sorted(need.gradients))
    if kind.expansion:
        checks[_DECOMPOSITION] = check_decomposition
    findings = {}
    with np.errstate(all="ignore"):
        try:
            trials = run_trials(use)
        except (Contradiction, Untested) as error:
            rule = next(iter(checks), _TYPES) if isinstance(error, Untested) else _TYPES
            return {rule: _finding(use, need, rule, error)}
        for rule, check in checks.items():
            try:
                check(trials)
            except (Contradiction, Untested) as error:
                findings[rule] = _finding(use, need, rule, error)
    return findings


def _finding(use: Use, need: Need, rule: str, error: Exception) -> Finding:
    kind, op = use.kind, use.build()
    rules = {
        _TYPES: [kind.type_rule],
        _DECOMPOSITION: [kind.expansion],
        _FACTORS: [kind.factor_rule, kind.local_rule],
        _GRADIENT: [kind.gradient_rule],
    }
    written = map(defined_at, [*rules[rule], *(find_kernel(kind, dtype_key(op, widen)) for widen in (True, False))])
    location = next(filter(None, written), kind.declared_at or need.location)
    if rule == _FACTORS and kind.local_rule:
        local = defined_at(kind.local_rule)
        rule += ", with the local rule" + (f" at {local}," if local else ",")
    used = f" (used at {need.location})" if need.location else ""
    hint = _SURROGATE if rule == _GRADIENT else None
    if isinstance(error, Contradiction):
        return Finding("wrong-rule", f"the {rule} of {kind}{used} is wrong: {error}", (), location, hint)
    return Finding("untested-rule", f"the {rule} of {kind}{used} is not tested: {error}", (), location, hint)


def run_trials(use: Use) -> list[Trial]:
    """Those that run, on the first shapes on which any does. A result of the wrong shape may be due to shrinking."""
    errors: list[Exception] = []
    for small in stand_ins(use):
        for widen in _precisions(small.build()):
            trials = []
            for operands in draws(small):
                try:
                    trials.append(Trial(small, operands, widen))
                except Contradiction as error:
                    if small is use:
                        raise
                    errors.append(error)
                except Exception as error:  # a plug-in's kernel may refuse operands in any way
                    errors.append(error)
            if trials := [trial for trial in trials if trial.shows_something]:
                return _repeatable(trials)
    if not errors:
        large = next(stand_ins(use), None) is None
        raise Untested(f"{use} is too large, and does not shrink" if large else "no seeded input gives a finite result")
    raise next((Untested(_describe(e)) for e in errors if not isinstance(e, Contradiction)), errors[0])


def _precisions(op: Op) -> Iterator[bool]:
    """Whether to compute in f64: by preference, unless another kernel serves the op's own dtype."""
    dtype = dtype_key(op)
    if any(value.dtype in HALVES for value in op.operands + op.results):
        yield True
    elif find_kernel(op.kind, dtype) in (None, find_kernel(op.kind, dtype_key(op, widen=True))):
        yield from (True, False)
    else:
        yield False


def _repeatable(trials: list[Trial]) -> list[Trial]:
    first = trials[0]
    if not all(map(partial(np.array_equal, equal_nan=True), first.results, first.evaluate(first.operands))):
        raise Untested("its kernel gives different results for the same operands")
    return trials


def _describe(error: Exception) -> str:
    return error.message if isinstance(error, IrcliError) else f"it raises {type(error).__name__}: {error}"


def run_on_each(trials: Sequence[Trial], check: Callable[[Trial], T]) -> list[T]:
    """What `check` gives on those trials on which it runs. Raises Untested if it runs on none."""
    results, errors = [], []
    for trial in trials:
        try:
            results.append(check(trial))
        except Contradiction:
            raise
        except Exception as error:
            errors.append(error)
    if not results:
        raise Untested(_describe(errors[0]))
    return results


def check_factors(trials: Sequence[Trial]) -> None:
    run_on_each(trials, check_seam)
    if not any(run_on_each(trials, check_shards)):
        raise Untested(f"its type rule takes no shards of {trials[0].use}")
    others = next(draws(trials[0].use, seed=1))
    run_on_each(trials, partial(check_linearity, others=others))


def check_decomposition(trials: Sequence[Trial]) -> None:
    def check(trial: Trial) -> None:
        results = trial.by_decomposition(trial.operands, trial.op)
        if (shapes := [list(y.shape) for y in results]) != [list(y.shape) for y in trial.results]:
            raise Contradiction(f"on {trial.use}, it gives results of the shapes {shapes}, and the kernel does not")
        for got, expected in zip(results, trial.results):
            overflowed = ~np.isfinite(got) & (trial is not trials[0])  # a kernel may be the more stable of the two
            message = "it gives {got}, but the kernel gives {expected}"
            trial.compare(expected, np.where(overflowed, expected, got), message)

    if trials[0].kernel is not None:
        run_on_each(trials, check)


def check_gradient(trials: Sequence[Trial], operands: Sequence[int]) -> None:
    """Where the op is flat on all inputs, as rounding is, a gradient is a choice that differences cannot judge."""
    op, rng, doubt = trials[0].op, np.random.default_rng(0), None
    for at in operands:
        if not is_differentiable(op.operands[at]) or not op.operands[at].tensor.size:
            continue
        name = op.kind.operands[min(at, len(op.kind.operands) - 1)].rstrip("?.")
        found = list(filter(None, run_on_each(trials, partial(slopes, operand=at, rng=rng))))
        wrong = [each for each in found if not each.agree]
        if not found:
            doubt = f"no seeded input gives a finite and smooth slope in `{name}`"
        elif wrong and all(each.flat for each in found):
            doubt = f"the op does not change with small changes of `{name}`, but the rule gives it a gradient"
        elif wrong:
            claimed, measured, *_ = wrong[0]
            message = f"along a direction of `{name}` it gives a slope of {claimed:.6g}"
            raise Contradiction(f"on {trials[0].use}, {message}, but finite differences give {measured:.6g}")
    if doubt:
        raise Untested(doubt)
