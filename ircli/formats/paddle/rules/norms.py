"""Normalisation. The statistics that Paddle saves for its gradient kernels are computed again instead."""

from __future__ import annotations

from ircli.formats.paddle.registry import Ints, dim_of, lowers
from ircli.formats.paddle.rules.elementwise import plus
from ircli.formats.paddle.rules.shape import along, channel_dim, channels_first, in_format
from ircli.ir import Sym, dtypes
from ircli.ops import nn
from ircli.ops.elementwise import rsqrt, square
from ircli.ops.reduction import mean as mean_of
from ircli.support.errors import InputError

_RUNNING = {1: 1, 2: 2}


def _per_channel(y: Sym, scale: Sym | None, bias: Sym | None, dim: int) -> Sym:
    y = y * along(scale, dim, y.ndim) if scale else y
    return plus(y, bias and along(bias, dim, y.ndim))


@lowers("layer_norm", "x, scale, bias, _, _, g")
def _layer_norm(
    x: Sym, scale: Sym | None, bias: Sym | None, *, epsilon: float, begin_norm_axis: int
) -> tuple[Sym, None, None]:
    dim = dim_of(begin_norm_axis, x.ndim)
    scale, bias = (part and part.reshape(x.shape[dim:]) for part in (scale, bias))
    if scale and bias:
        y = nn.layer_norm(x, scale, bias, eps=epsilon)
    else:
        y = nn.layer_norm(x, scale, eps=epsilon) if scale else plus(nn.layer_norm(x, eps=epsilon, axis=dim), bias)
    return y.astype(x.dtype), None, None


@lowers("rms_norm fused_rms_norm_ext", "x, scale, _, g")
def _rms_norm(x: Sym, scale: Sym | None, *, epsilon: float, normalized_shape: Ints = ()) -> tuple[Sym, None]:
    dim = x.ndim - (len(normalized_shape) or 1)
    gain = [scale.reshape(x.shape[dim:])] if scale else []
    return nn.rms_norm(x, *gain, eps=epsilon, axis=dim).astype(x.dtype), None


@lowers("instance_norm", "x, scale, bias, _, _, g")
def _instance_norm(x: Sym, scale: Sym | None, bias: Sym | None, *, epsilon: float) -> tuple[Sym, None, None]:
    return _per_channel(nn.layer_norm(x, eps=epsilon, axis=2), scale, bias, 1).astype(x.dtype), None, None


@lowers("group_norm", "x, scale, bias, _, _, _, g")
def _group_norm(
    x: Sym, scale: Sym | None, bias: Sym | None, *, epsilon: float, groups: int, data_format: str
) -> tuple[Sym, None, None]:
    x = channels_first(x, data_format)
    grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = _per_channel(nn.layer_norm(grouped, eps=epsilon, axis=2).reshape(x.shape), scale, bias, 1)
    return in_format(y.astype(x.dtype), data_format), None, None


@lowers("batch_norm sync_batch_norm", "x, scale, bias, mean, variance, _, _, _, g -> x, scale, bias", writes=_RUNNING)
@lowers("batch_norm_ sync_batch_norm_", writes=_RUNNING)
def _batch_norm(
    x: Sym,
    mean: Sym | None,
    variance: Sym | None,
    scale: Sym | None,
    bias: Sym | None,
    *,
    is_test: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> tuple[Sym | None, ...]:
    dim = channel_dim(data_format, x.ndim)
    wide = x.astype(dtypes.promote(x.dtype, "f32"))
    if use_global_stats or (is_test and not trainable_statistics):
        if not mean or not variance:
            raise InputError("its running statistics are missing")
        centred, spread = wide - along(mean, dim, x.ndim), variance
    elif x.type.size == x.shape[dim]:  # Paddle passes one element per channel through
        return x, mean, variance, None, None, None
    else:
        others = tuple(other for other in range(x.ndim) if other != dim)
        centre = mean_of(wide, axis=others)
        centred = wide - along(centre, dim, x.ndim)
        spread = mean_of(square(centred), axis=others)
        mean = mean and mean * momentum + centre * (1 - momentum)
        variance = variance and variance * momentum + spread * (1 - momentum)
    factor = rsqrt(spread + epsilon)
    y = _per_channel(centred, factor * scale if scale else factor, bias, dim)
    return y.astype(x.dtype), mean, variance, None, None, None
