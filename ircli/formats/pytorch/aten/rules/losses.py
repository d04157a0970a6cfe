"""Loss functions."""

from __future__ import annotations

from ircli.formats.pytorch.aten.parts import moved, with_axis, without_axes
from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.pytorch.aten.rules.activations import softplus
from ircli.ir import Sym, dtypes
from ircli.ops import nn
from ircli.ops.elementwise import abs_, not_equal, square, where
from ircli.ops.indexing import embedding, take_along_axis
from ircli.ops.reduction import mean, sum_

_REDUCTIONS = ("none", "mean", "sum")
_MEAN = _REDUCTIONS.index("mean")


def _reduced(losses: Sym, reduction: int, total_weight: Sym | None = None) -> Sym:
    if reduction == _MEAN:
        return sum_(losses) / total_weight if total_weight else mean(losses)
    return sum_(losses) if _REDUCTIONS[reduction] == "sum" else losses


def _classes_last(x: Sym) -> Sym:
    return moved(x, [min(1, x.ndim - 1)], [x.ndim - 1])


def _label_losses(scores: Sym, target: Sym, weight: Sym | None, ignore_index: int) -> tuple[Sym, Sym]:
    """Minus each label's weighted score, and the sum of the weights. Classes come last."""
    counted = not_equal(target, ignore_index)
    labels = where(counted, target, 0)
    chosen = without_axes(take_along_axis(scores, with_axis(labels, labels.ndim), axis=-1), [labels.ndim])
    weights = where(counted, embedding(weight, labels), 0.0) if weight else counted.astype(scores.dtype)
    return where(counted, -chosen * weights, 0.0), sum_(weights)


@lowering("nll_loss", "nll_loss_nd", "nll_loss2d", "nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Sym, target: Sym, weight: Sym | None = None, reduction: int = _MEAN, ignore_index: int = -100
) -> list[Sym]:
    losses, total_weight = _label_losses(_classes_last(x), target, weight, ignore_index)
    return [_reduced(losses, reduction, total_weight), *[total_weight] * bool(reduction)]


@lowering("cross_entropy_loss")
def cross_entropy(
    x: Sym,
    target: Sym,
    weight: Sym | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Sym:
    logits, soft = _classes_last(x), dtypes.is_float(target.dtype)
    if not (soft or weight or label_smoothing):
        return nn.cross_entropy(logits, target, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])
    scores = nn.log_softmax(logits)
    weighted, spread = scores * weight if weight else scores, label_smoothing / logits.shape[-1]
    if soft:
        return _reduced(-sum_(weighted * (_classes_last(target) * (1 - label_smoothing) + spread), axis=-1), reduction)
    losses, total_weight = _label_losses(scores, target, weight, ignore_index)
    if label_smoothing:
        losses = (
            losses * (1 - label_smoothing)
            - where(not_equal(target, ignore_index), sum_(weighted, axis=-1), 0.0) * spread
        )
    return _reduced(losses, reduction, total_weight)


lowering("mse_loss")(lambda x, target, reduction=_MEAN: _reduced(square(x - target), reduction))
lowering("l1_loss")(lambda x, target, reduction=_MEAN: _reduced(abs_(x - target), reduction))


@lowering("smooth_l1_loss")
def smooth_l1_loss(x: Sym, target: Sym, reduction: int = _MEAN, beta: float = 1.0) -> Sym:
    error = abs_(x - target)
    return _reduced(where(error < beta, square(error) * (0.5 / beta), error - 0.5 * beta) if beta else error, reduction)


lowering("huber_loss")(
    lambda x, target, reduction=_MEAN, delta=1.0: smooth_l1_loss(x, target, reduction, delta) * delta
)


@lowering("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Sym, target: Sym, weight: Sym | None = None, pos_weight: Sym | None = None, reduction: int = _MEAN
) -> Sym:
    surprise = softplus(-x, threshold=40)
    losses = (1.0 - target) * x + (surprise * ((pos_weight - 1.0) * target + 1.0) if pos_weight else surprise)
    return _reduced(losses * weight if weight else losses, reduction)
