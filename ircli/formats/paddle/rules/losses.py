"""Losses that Paddle has as single ops."""

from __future__ import annotations

from ircli.formats.paddle.registry import dim_of, lowers, require
from ircli.ir import Sym
from ircli.ops import elementwise as ew
from ircli.ops import nn
from ircli.ops.creation import arange
from ircli.ops.indexing import take_along_axis
from ircli.ops.lib.elementwise import softplus
from ircli.ops.lib.losses import nll_losses, reduce_losses
from ircli.ops.lib.shapes import align_vector, move_axes
from ircli.ops.reduction import sum_
from ircli.ops.shape import resize_dim


def _bounded_log(chances: Sym) -> Sym:
    """Paddle's logarithm of 0 is finite, so a class without weight adds nothing."""
    return ew.maximum(ew.log(chances), -1e20)


@lowers("cross_entropy_with_softmax", ignores="numeric_stable_mode")
def cross_entropy(
    x: Sym, labels: Sym, *, soft_label: bool = False, use_softmax: bool = True, ignore_index: int, axis: int = -1
) -> tuple[Sym, Sym]:
    dim = dim_of(axis, x.ndim)
    kept = resize_dim(x.shape, dim, 1)
    if soft_label:
        loss = -(labels * (nn.log_softmax(x, axis=dim) if use_softmax else _bounded_log(x))).sum([dim], keepdims=True)
    elif use_softmax:
        logits = move_axes(x, [dim], [x.ndim - 1])
        labels = labels.reshape(logits.shape[:-1])
        loss = nn.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none").reshape(kept)
    else:
        counted = ew.not_equal(labels, ignore_index)
        chosen = take_along_axis(x, ew.where(counted, labels, 0).reshape(kept), axis=dim)
        loss = ew.where(counted.reshape(kept), -_bounded_log(chosen), 0.0)
    return nn.softmax(x, axis=dim) if use_softmax else x, loss


@lowers("cross_entropy_with_softmax_grad", ignores="numeric_stable_mode")
def cross_entropy_gradient(
    labels: Sym,
    softmax: Sym,
    g: Sym,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    ignore_index: int,
    axis: int,
    first_class: int = 0,
) -> Sym:
    """Elementwise in the classes, so it needs no communication where those are sharded."""
    dim = dim_of(axis, softmax.ndim)
    if not soft_label:
        labels = labels.reshape(g.shape)
        g = ew.where(ew.equal(labels, ignore_index), 0.0, g)
        classes = align_vector(g.builder.call(arange, size=softmax.shape[dim], offset=first_class), dim, softmax.ndim)
        labels = ew.equal(labels, classes).astype(softmax.dtype)
    return (softmax - labels) * g if use_softmax else ew.where(ew.equal(labels, 0), 0.0, -labels / softmax) * g


@lowers("nll_loss", "x, labels, weight, _, g")
def _nll_loss(x: Sym, labels: Sym, weight: Sym | None, *, ignore_index: int, reduction: str) -> tuple[Sym, None]:
    require(reduction in ("none", "sum", "mean"), f"reduction {reduction!r}")
    losses, total = nll_losses(x, labels, weight, ignore_index, axis=1)
    return reduce_losses(losses, reduction, ew.where(ew.equal(total, 0), 1.0, total)), None


@lowers("bce_loss")
def _bce_loss(x: Sym, labels: Sym) -> Sym:
    return (labels - 1.0) * ew.maximum(ew.log1p(-x), -100.0) - labels * ew.maximum(ew.log(x), -100.0)


@lowers("bce_loss_grad")
def _bce_loss_grad(x: Sym, labels: Sym, g: Sym) -> Sym:
    return g * (x - labels) / ew.maximum(x * (1.0 - x), 1e-12)


@lowers("log_loss", "x, labels, g")
def _log_loss(x: Sym, labels: Sym, *, epsilon: float) -> Sym:
    return (labels - 1.0) * ew.log(1.0 - x + epsilon) - labels * ew.log(x + epsilon)


@lowers("sigmoid_cross_entropy_with_logits", "x, labels, pos_weight, g")
def _sigmoid_cross_entropy(x: Sym, labels: Sym, pos_weight: Sym | None, *, normalize: bool, ignore_index: int) -> Sym:
    counted = ew.not_equal(labels, ignore_index)
    missed = softplus(-x)
    loss = ew.where(counted, x * (1.0 - labels) + (missed * pos_weight if pos_weight else missed), 0.0)
    return loss / ew.maximum(sum_(counted).astype(x.dtype), 1e-5) if normalize else loss


@lowers("huber_loss")
def _huber_loss(x: Sym, labels: Sym, *, delta: float) -> tuple[Sym, Sym]:
    residual = labels - x
    size = ew.abs_(residual)
    return ew.where(size <= delta, ew.square(residual) * 0.5, (size - 0.5 * delta) * delta), residual


@lowers("huber_loss_grad")
def _huber_loss_grad(residual: Sym, g: Sym, *, delta: float) -> tuple[Sym, Sym]:
    slope = g * ew.clip(residual, -delta, delta)
    return -slope, slope


@lowers("kldiv_loss", "x, labels, g")
def _kldiv_loss(x: Sym, labels: Sym, *, reduction: str, log_target: bool = False) -> Sym:
    require(reduction in ("none", "sum", "mean", "batchmean"), f"reduction {reduction!r}")
    loss = ew.exp(labels) * (labels - x) if log_target else ew.where(labels <= 0, 0.0, labels * (ew.log(labels) - x))
    return sum_(loss) / float(x.shape[0]) if reduction == "batchmean" else reduce_losses(loss, reduction)


@lowers("label_smooth", "g")
def _label_smooth(labels: Sym, prior: Sym | None, *, epsilon: float) -> Sym:
    spread = prior.reshape(labels.shape[-1:]) * epsilon if prior else epsilon / labels.shape[-1]
    return labels * (1 - epsilon) + spread
