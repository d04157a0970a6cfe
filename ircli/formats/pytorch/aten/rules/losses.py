"""Loss functions."""

from __future__ import annotations

from ircli.formats.pytorch.aten.history import without_known_gradient
from ircli.formats.pytorch.aten.registry import lowering
from ircli.ir import Sym, dtypes
from ircli.ops import nn
from ircli.ops.elementwise import abs_, log, log1p, maximum, not_equal, square, where
from ircli.ops.lib.elementwise import softplus
from ircli.ops.lib.losses import nll_losses, reduce_losses
from ircli.ops.lib.shapes import move_axes
from ircli.ops.reduction import sum_

_REDUCTIONS = ("none", "mean", "sum")
MEAN = _REDUCTIONS.index("mean")


def _reduce(losses: Sym, reduction: int, total_weight: Sym | None = None) -> Sym:
    return reduce_losses(losses, _REDUCTIONS[reduction], total_weight)


def _move_classes_last(x: Sym) -> Sym:
    return move_axes(x, [min(1, x.ndim - 1)], [x.ndim - 1])


@lowering("nll_loss", "nll_loss_nd", "nll_loss2d", "nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Sym, target: Sym, weight: Sym | None = None, reduction: int = MEAN, ignore_index: int = -100
) -> list[Sym]:
    losses, total_weight = nll_losses(_move_classes_last(x), target, weight, ignore_index, target.ndim)
    if _REDUCTIONS[reduction] == "none":  # PyTorch then sums the weights of no batch
        return [losses, total_weight.full_like(0) if x.ndim > 1 else total_weight]
    return [_reduce(losses, reduction, total_weight), total_weight]


@lowering("cross_entropy_loss")
def cross_entropy(
    x: Sym,
    target: Sym,
    weight: Sym | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Sym:
    logits, soft = _move_classes_last(x), dtypes.is_float(target.dtype)
    if not (soft or weight or label_smoothing):
        return nn.cross_entropy(logits, target, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])
    scores = nn.log_softmax(logits)
    weighted, spread = scores * weight if weight else scores, label_smoothing / logits.shape[-1]
    if soft:
        return _reduce(
            -sum_(weighted * (_move_classes_last(target) * (1 - label_smoothing) + spread), axis=-1), reduction
        )
    losses, total_weight = nll_losses(scores, target, weight, ignore_index, target.ndim)
    if label_smoothing:
        smoothed = where(not_equal(target, ignore_index), sum_(weighted, axis=-1), 0.0) * spread
        losses = losses * (1 - label_smoothing) - smoothed
    return _reduce(losses, reduction, total_weight)


lowering("mse_loss")(lambda x, target, reduction=MEAN: _reduce(square(x - target), reduction))
lowering("l1_loss")(lambda x, target, reduction=MEAN: _reduce(abs_(x - target), reduction))


@lowering("smooth_l1_loss")
def smooth_l1_loss(x: Sym, target: Sym, reduction: int = MEAN, beta: float = 1.0) -> Sym:
    error = abs_(x - target)
    return _reduce(where(error < beta, square(error) * (0.5 / beta), error - 0.5 * beta) if beta else error, reduction)


lowering("huber_loss")(lambda x, target, reduction=MEAN, delta=1.0: smooth_l1_loss(x, target, reduction, delta) * delta)


@lowering("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Sym, target: Sym, weight: Sym | None = None, pos_weight: Sym | None = None, reduction: int = MEAN
) -> Sym:
    surprise = softplus(-x)
    losses = (1.0 - target) * x + (surprise * ((pos_weight - 1.0) * target + 1.0) if pos_weight else surprise)
    return _reduce(losses * weight if weight else losses, reduction)


@lowering("binary_cross_entropy")
def binary_cross_entropy(x: Sym, target: Sym, weight: Sym | None = None, reduction: int = MEAN) -> Sym:
    x = without_known_gradient(x, "PyTorch bounds the slope of binary_cross_entropy; use the one with logits")
    losses = (target - 1.0) * maximum(log1p(-x), -100.0) - target * maximum(log(x), -100.0)
    return _reduce(losses * weight if weight else losses, reduction)


lowering("soft_margin_loss")(lambda x, target, reduction=MEAN: _reduce(softplus(-(x * target)), reduction))
