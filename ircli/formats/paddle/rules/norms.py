"""Normalisation. The statistics that Paddle saves for its gradient kernels are computed again instead."""

from __future__ import annotations

from ircli.formats.paddle.registry import Ints, dim_of, lowers
from ircli.formats.paddle.rules.shape import channel_dim, from_format, to_format
from ircli.ir import Sym
from ircli.ops.elementwise import rsqrt, square
from ircli.ops.lib import norms as lib
from ircli.ops.lib.shapes import align_vector
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import mean as mean_of
from ircli.support.errors import InputError

_RUNNING = {1: 1, 2: 2}


@lowers("layer_norm", "x, scale, bias, _, _, g")
def _layer_norm(
    x: Sym, scale: Sym | None, bias: Sym | None, *, epsilon: float, begin_norm_axis: int
) -> tuple[Sym, None, None]:
    dim = dim_of(begin_norm_axis, x.ndim)
    scale, bias = (part and part.reshape(x.shape[dim:]) for part in (scale, bias))
    return lib.layer_norm(x, scale, bias, epsilon, dim), None, None


@lowers("rms_norm fused_rms_norm_ext", "x, scale, _, g")
def _rms_norm(x: Sym, scale: Sym | None, *, epsilon: float, normalized_shape: Ints = ()) -> tuple[Sym, None]:
    dim = x.ndim - (len(normalized_shape) or 1)
    return lib.rms_norm(x, scale and scale.reshape(x.shape[dim:]), epsilon, dim), None


@lowers("instance_norm", "x, scale, bias, _, _, g")
def _instance_norm(x: Sym, scale: Sym | None, bias: Sym | None, *, epsilon: float) -> tuple[Sym, None, None]:
    return lib.instance_norm(x, scale, bias, epsilon), None, None


@lowers("group_norm", "x, scale, bias, _, _, _, g")
def _group_norm(
    x: Sym, scale: Sym | None, bias: Sym | None, *, epsilon: float, groups: int, data_format: str
) -> tuple[Sym, None, None]:
    y = lib.group_norm(from_format(x, data_format), groups, scale, bias, epsilon)
    return to_format(y, data_format), None, None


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
    wide = upcast_half(x)
    if use_global_stats or (is_test and not trainable_statistics):
        if not mean or not variance:
            raise InputError("its running statistics are missing")
        centred, spread = wide - align_vector(mean, dim, x.ndim), variance
    elif x.type.size == x.shape[dim]:  # Paddle passes one element per channel through
        return x, mean, variance, None, None, None
    else:
        others = tuple(other for other in range(x.ndim) if other != dim)
        centre = mean_of(wide, axis=others)
        centred = wide - align_vector(centre, dim, x.ndim)
        spread = mean_of(square(centred), axis=others)
        mean = mean and mean * momentum + centre * (1 - momentum)
        variance = variance and variance * momentum + spread * (1 - momentum)
    factor = rsqrt(spread + epsilon)
    y = lib.apply_affine(centred, factor * scale if scale else factor, bias, dim)
    return y.astype(x.dtype), mean, variance, None, None, None
