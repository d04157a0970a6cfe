"""Finds the decisions that both sides make alike. Such a clamp is no difference between them, reached or not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ircli.ops import elementwise as ew
from ircli.ops.control import if_, while_
from ircli.runtime.arrays import MASK_FILL, Array, scale_of
from ircli.verify.numeric.decisions import Decision

Operands = Mapping[Decision, Sequence[Sequence[Array]]]  # of each time that a decision ran in one trial

_COMMUTATIVE = (ew.maximum, ew.minimum, ew.equal, ew.not_equal)
_CLOSE = 1e-9


def pair_counterparts(operands: Operands) -> None:
    """Ops of the ranks are the counterparts of one of the whole program if, together, they read just its numbers.

    What a branch or a look-up does lies in more than the operand that decides, so they have no counterparts.
    """
    numbers = {
        decision: [np.unique(np.concatenate([np.ravel(x) for x in each]).astype(np.float64)) for each in zip(*runs)]
        for decision, runs in operands.items()
        if decision.op.kind not in (ew.where, if_, while_) and not decision.op.kind.takes_indices
    }
    of_ranks = [decision for decision in numbers if decision.rank is not None]
    for theirs in (decision for decision in numbers if decision.rank is None):
        parts: dict[Decision, list[Array]] = {}
        for local in of_ranks:
            if (local.op.kind, local.op.attrs) == (theirs.op.kind, theirs.op.attrs):
                orders = [numbers[local], numbers[local][::-1]] if local.op.kind in _COMMUTATIVE else [numbers[local]]
                if order := next((order for order in orders if all(map(_is_among, order, numbers[theirs]))), None):
                    parts[local] = order
        together = [np.unique(np.concatenate(each)) for each in zip(*parts.values())]
        if parts and all(map(_is_among, numbers[theirs], together)):
            theirs.counterparts += parts
            for local in parts:
                local.counterparts.append(theirs)


def _is_among(some: Array, others: Array) -> bool:
    """Both are sorted. Most pairs are told apart by one number."""
    if not len(some) or not len(others):
        return not len(some)
    scale = scale_of(others)
    for x in (some[:1], some):
        after = np.searchsorted(others, x).clip(max=len(others) - 1)
        nearest = (others[after], others[after - 1])
        if not np.logical_or(*(np.isclose(x, y, _CLOSE, _CLOSE * scale, equal_nan=True) for y in nearest)).all():
            return False
    return True


def drop_mask_fills(operands: Operands) -> None:
    """A maximum with a mask's fill, which stands for minus infinity, need not be seen to choose the fill."""
    for decision, runs in operands.items():
        if decision.op.kind is ew.maximum and all((np.minimum(*run) <= -MASK_FILL).all() for run in runs):
            decision.cases = []
