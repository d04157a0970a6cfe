"""The backward operators of loss functions."""

from __future__ import annotations

from typing import Any

from ircli.formats.pytorch.aten.registry import LOWERINGS, lowering
from ircli.formats.pytorch.aten.rules.backward.autodiff import differentiate
from ircli.formats.pytorch.aten.rules.losses import MEAN
from ircli.ir import Sym
from ircli.ops.elementwise import broadcast, maximum, not_equal, where
from ircli.ops.indexing import embedding, sum_along_axis
from ircli.ops.lib.shapes import insert_axis


@lowering("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad_output: Sym, self: Sym, target: Sym, weight: Sym | None, reduction: int, ignore_index: int, total_weight: Sym
) -> Sym:
    target = target.reshape(()) if self.ndim == 1 else target
    axis, counted = min(1, self.ndim - 1), not_equal(target, ignore_index)
    labels = where(counted, target, 0)
    g = -(grad_output / total_weight if reduction == MEAN else grad_output)
    g = where(counted, g * embedding(weight, labels) if weight else g, 0.0)
    return sum_along_axis(insert_axis(g, axis), insert_axis(labels, axis), axis=axis, size=self.shape[axis])


def _differentiate_loss(name: str, g: Sym, x: Sym, target: Sym, *settings: Any) -> Sym:
    forward = LOWERINGS[f"aten::{name}"].function
    x = x.broadcast_to(broadcast(x.shape, target.shape))
    return differentiate(g, lambda x: forward(x, target, *settings), x)


@lowering("mse_loss_backward")
def mse_loss_backward(grad_output: Sym, self: Sym, target: Sym, reduction: int) -> Sym:
    return _differentiate_loss("mse_loss", grad_output, self, target, reduction)


@lowering("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad_output: Sym, self: Sym, target: Sym, reduction: int, beta: float) -> Sym:
    return _differentiate_loss("smooth_l1_loss", grad_output, self, target, reduction, beta)


@lowering("huber_loss_backward")
def huber_loss_backward(grad_output: Sym, self: Sym, target: Sym, reduction: int, delta: float) -> Sym:
    return _differentiate_loss("huber_loss", grad_output, self, target, reduction, delta)


@lowering("soft_margin_loss_backward")
def soft_margin_loss_backward(grad_output: Sym, self: Sym, target: Sym, reduction: int) -> Sym:
    return _differentiate_loss("soft_margin_loss", grad_output, self, target, reduction)


@lowering("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad_output: Sym, self: Sym, target: Sym, weight: Sym | None = None, reduction: int = MEAN
) -> Sym:
    """PyTorch bounds the slope here, where the forward operator bounds the logarithms."""
    g = grad_output / float(self.type.size) if reduction == MEAN else grad_output
    g = g * (self - target) / maximum((1.0 - self) * self, 1e-12)
    return g * weight if weight else g
