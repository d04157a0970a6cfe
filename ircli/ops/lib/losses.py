"""The parts of loss functions."""

from __future__ import annotations

from ircli.ir import Sym
from ircli.ops.elementwise import not_equal, where
from ircli.ops.indexing import embedding, take_along_axis
from ircli.ops.lib.shapes import drop_axes, insert_axis
from ircli.ops.reduction import mean, sum_


def reduce_losses(losses: Sym, reduction: str, total_weight: Sym | None = None) -> Sym:
    """`reduction` is "none", "sum" or "mean"."""
    if reduction == "mean":
        return sum_(losses) / total_weight if total_weight else mean(losses)
    return sum_(losses) if reduction == "sum" else losses


def nll_losses(scores: Sym, target: Sym, weight: Sym | None, ignore_index: int, axis: int) -> tuple[Sym, Sym]:
    """Minus each label's weighted score, and the sum of the weights. The classes lie along `axis`."""
    counted = not_equal(target, ignore_index)
    labels = where(counted, target, 0)
    chosen = drop_axes(take_along_axis(scores, insert_axis(labels, axis), axis=axis), [axis])
    weights = where(counted, embedding(weight, labels), 0.0) if weight else counted.astype(scores.dtype)
    return where(counted, -chosen * weights, 0.0), sum_(weights)
