"""Normalisation layers. Each yields the dtype of x, whatever its weight and bias have."""

from __future__ import annotations

from ircli.ir import Sym
from ircli.ops import nn
from ircli.ops.lib.shapes import align_vector, reshape_once, split_axis


def layer_norm(x: Sym, weight: Sym | None, bias: Sym | None, eps: float, axis: int) -> Sym:
    """Over the dimensions from `axis` on, which are those of the weight and the bias."""
    if weight:
        return nn.layer_norm(x, *filter(None, [weight, bias]), eps=eps).astype(x.dtype)
    y = nn.layer_norm(x, eps=eps, axis=axis)
    return (y + bias if bias else y).astype(x.dtype)


def rms_norm(x: Sym, weight: Sym | None, eps: float, axis: int) -> Sym:
    return (nn.rms_norm(x, weight, eps=eps) if weight else nn.rms_norm(x, eps=eps, axis=axis)).astype(x.dtype)


def apply_affine(y: Sym, weight: Sym | None, bias: Sym | None, axis: int = 1) -> Sym:
    """The weight and the bias have an element for each channel."""
    y = y * align_vector(weight, axis, y.ndim) if weight else y
    return y + align_vector(bias, axis, y.ndim) if bias else y


def instance_norm(x: Sym, weight: Sym | None, bias: Sym | None, eps: float) -> Sym:
    return apply_affine(nn.layer_norm(x, eps=eps, axis=2), weight, bias).astype(x.dtype)


def group_norm(x: Sym, groups: int, weight: Sym | None, bias: Sym | None, eps: float) -> Sym:
    y = nn.layer_norm(split_axis(x, 1, (groups, -1)), eps=eps, axis=2)
    return apply_affine(reshape_once(y, x.shape), weight, bias).astype(x.dtype)
