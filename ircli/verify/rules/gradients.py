"""Holds a gradient against finite differences, along a seeded direction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ircli.ir import Builder
from ircli.ir.rewriting.gradients import is_differentiable, pull_back
from ircli.runtime.arrays import Array, convert_array, magnitude, storage_dtype
from ircli.verify.rules.trials import Trial

_STEP, _STEP_IN_F32 = 1e-5, 4e-3  # relative to the operand's largest element
_SHORTER = 0.37  # of the second step, beside the first
_CLEAR = 0.01  # the share of a slope that its error may be
_MARGIN = 20  # times the estimated error, beyond which two slopes differ


class Slopes(NamedTuple):
    """How fast a weighted sum of the results changes: by the gradient rule, and by differences, within `error`."""

    claimed: float
    measured: float
    error: float
    flat: bool  # no result changed

    @property
    def agree(self) -> bool:
        return abs(self.claimed - self.measured) <= self.error


def gradients(trial: Trial, seeds: Sequence[Array | None]) -> list[Array]:
    """The gradient of each operand, from `seeds` for the results; zeros where the rule gives none."""
    builder = Builder()
    op = trial.use.build(builder)
    given = [None if seed is None else builder.value(value.type) for seed, value in zip(seeds, op.results)]
    syms = [None if value is None else builder.sym(value) for value in given]
    pulled = pull_back(builder, op.kind, op.operands, op.results, op.attrs, syms)
    tensors = dict(zip(op.operands, trial.operands))
    for value, seed in zip(given, seeds):
        if value is not None and seed is not None:
            tensors[value] = convert_array(seed, storage_dtype(value.dtype, trial.widen))
    computed = iter(trial.run(builder, tensors, [gradient.value for gradient in pulled if gradient is not None]))
    return [np.zeros(v.shape) if gradient is None else next(computed) for v, gradient in zip(op.operands, pulled)]


def slopes(trial: Trial, operand: int, rng: np.random.Generator) -> Slopes | None:
    """None if these operands show nothing. Elements at a kink or a jump get no weight, so they raise no alarm."""
    x = np.asarray(trial.operands[operand])
    direction = rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
    step = (_STEP_IN_F32 if trial.coarse else _STEP) * min(magnitude(x) or 1, 1)
    # The error of a slope, for each unit in the size of a number that is rounded.
    rounding = np.finfo(np.float32 if trial.coarse else np.float64).eps.item() / (step * _SHORTER)

    def shift(by: float) -> list[Array]:
        operands = [x + by * direction if at == operand else other for at, other in enumerate(trial.operands)]
        return trial.evaluate(trial.convert(operands))

    around = [shift(by * step) for by in (1, -1, _SHORTER, -_SHORTER)]
    seeds: list[Array | None] = []
    terms, errors, clear = [np.zeros(0)], [np.zeros(0)], [np.zeros(0, bool)]
    for value, *ys in zip(trial.op.results, trial.results, *around):
        slope, doubt, is_clear = _differences(ys, step, rounding)
        seed = np.asarray(np.where(is_clear, rng.standard_normal(value.shape), 0))
        seeds.append(seed if is_differentiable(value) else None)
        if is_differentiable(value):
            terms.append((seed * slope)[is_clear])
            errors.append((seed * doubt)[is_clear])
            clear.append(is_clear.ravel())
    measured, kept = np.concatenate(terms, None), np.concatenate(clear)
    claimed = gradients(trial, seeds)[operand] * direction
    error, scale = _length(np.concatenate(errors, None)), max(_length(measured), _length(claimed))
    if not np.isfinite(claimed).all() or 4 * kept.sum() < kept.size or error > _CLEAR * scale > 0:
        return None
    error += trial.tolerance * scale + rounding * magnitude(x) * np.sqrt(x.size)
    return Slopes(float(claimed.sum()), float(measured.sum()), _MARGIN * float(error), not measured.any())


def _differences(ys: Sequence[Array], step: float, rounding: float) -> tuple[Array, Array, Array]:
    """Each element's slope, a bound on its error, and whether that is small. `ys` are at 0, and at the two steps."""
    here, far_up, far_down, up, down = (y.astype(float) for y in ys)
    short = step * _SHORTER
    slope, coarser = (up - down) / (2 * short), (far_up - far_down) / (2 * step)
    # The two one-sided slopes differ in proportion to the step where the op is smooth, and by a constant at a kink.
    kink = (up + down - 2 * here) / short - _SHORTER * (far_up + far_down - 2 * here) / step
    doubt = np.abs(slope - coarser) + np.abs(kink)
    # A small element may be the difference of larger ones. One that does not move may be the huge fill of a mask.
    moves = np.isfinite(here) & (far_up != far_down)
    noise = np.where(moves, rounding * (np.abs(here) + np.median(np.abs(here[moves]))), 0) if moves.any() else 0
    return slope, doubt + noise, np.asarray(doubt <= _CLEAR * np.abs(slope) + 10 * noise)


def _length(x: Array) -> float:
    """The norm, where squares would overflow too."""
    return float(np.hypot.reduce(x.astype(float).ravel(), initial=0))
