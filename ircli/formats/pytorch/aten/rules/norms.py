"""Normalisation layers. The `native_` forms also yield the mean and the reciprocal deviation."""

from __future__ import annotations

from math import prod

from ircli.formats.pytorch.aten.history import detach_if_tracked
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ops.elementwise import rsqrt, square
from ircli.ops.lib import norms as lib
from ircli.ops.lib.shapes import Ints, align_vector, reshape_once, split_axis
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import mean


def _moments(x: Sym, axes: Ints) -> tuple[Sym, Sym]:
    x = upcast_half(x)
    centre = mean(x, axis=tuple(axes), keepdims=True)
    return centre, mean(square(x - centre), axis=tuple(axes), keepdims=True)


def _fit_to_results(statistics: tuple[Sym, ...], call: Call) -> list[Sym | None]:
    """Their dtypes differ between devices, and they are empty where PyTorch has no use for them."""
    return [
        reshape_once(x, meta.type.shape).astype(meta.type.dtype) if meta and meta.type.size else None
        for x, meta in zip(statistics, call.results[1:])
    ]


@lowering("layer_norm")
def layer_norm(
    x: Sym,
    normalized_shape: Ints,
    weight: Sym | None = None,
    bias: Sym | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Sym:
    return lib.layer_norm(x, weight, bias, eps, -len(normalized_shape))


@lowering("native_layer_norm")
def native_layer_norm(
    x: Sym, normalized_shape: Ints, weight: Sym | None, bias: Sym | None, eps: float, *, call: Call
) -> list[Sym | None]:
    y = layer_norm(x, normalized_shape, weight, bias, eps)
    centre, variance = _moments(detach_if_tracked(x), range(-len(normalized_shape), 0))
    return [y, *_fit_to_results((centre, rsqrt(variance + eps)), call)]


@lowering("rms_norm", "_fused_rms_norm")
def rms_norm(x: Sym, normalized_shape: Ints, weight: Sym | None = None, eps: float | None = None) -> Sym:
    if eps is None:
        eps = 2.0**-52 if x.dtype == "f64" else 2.0**-23
    return lib.rms_norm(x, weight, eps, -len(normalized_shape))


@lowering("group_norm")
def group_norm(
    x: Sym,
    num_groups: int,
    weight: Sym | None = None,
    bias: Sym | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Sym:
    return lib.group_norm(x, num_groups, weight, bias, eps)


@lowering("native_group_norm")
def native_group_norm(
    x: Sym, weight: Sym | None, bias: Sym | None, N: int, C: int, HxW: int, group: int, eps: float, *, call: Call
) -> list[Sym | None]:
    """Of all norms, this one alone gives its statistics a gradient."""
    y = group_norm(x, group, weight, bias, eps)
    centre, variance = _moments(split_axis(x, 1, (group, -1)), range(2, x.ndim + 1))
    return [y, *_fit_to_results((centre, rsqrt(variance + eps)), call)]


@lowering("instance_norm")
def instance_norm(
    x: Sym,
    weight: Sym | None,
    bias: Sym | None,
    running_mean: Sym | None,
    running_var: Sym | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
    *,
    call: Call,
) -> Sym | None:
    if not use_input_stats:
        return functional_batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps, call=call)[0]
    if running_mean or running_var:
        raise Unsupported("while it tracks running statistics")
    return lib.instance_norm(x, weight, bias, eps)


@lowering("_native_batch_norm_legit_functional")
def functional_batch_norm(
    x: Sym,
    weight: Sym | None,
    bias: Sym | None,
    running_mean: Sym | None,
    running_var: Sym | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    call: Call,
) -> list[Sym | None]:
    """The last two results are the new running statistics."""
    running = [running_mean, running_var]
    if training:
        centre, variance = _moments(x, [0, *range(2, x.ndim)])
        count = prod(x.shape) // x.shape[1]
        for index, (old, seen) in enumerate(zip(running, (centre, variance * (count / max(count - 1, 1))))):
            if old:
                running[index] = (old * (1 - momentum) + detach_if_tracked(seen).reshape(old.shape) * momentum).astype(
                    old.dtype
                )
    elif running_mean and running_var:
        centre, variance = (
            upcast_half(detach_if_tracked(align_vector(part, 1, x.ndim))) for part in (running_mean, running_var)
        )
    else:
        raise Unsupported("in eval mode without running statistics")
    scale = rsqrt(variance + eps)
    y = lib.apply_affine((x - centre) * scale, weight, bias).astype(x.dtype)
    return [
        y,
        *(_fit_to_results((detach_if_tracked(centre), detach_if_tracked(scale)), call) or [None, None]),
        *running,
    ]


@lowering("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
def batch_norm(
    x: Sym,
    weight: Sym | None,
    bias: Sym | None,
    momentum: float,
    eps: float,
    running_mean: Sym | None = None,
    running_var: Sym | None = None,
    training: bool = False,
    cudnn_enabled: bool = True,
    *,
    call: Call,
) -> list[Sym | None]:
    results = functional_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps, call=call)
    for name, new in zip(("running_mean", "running_var"), results[3:]):
        if training and new:
            call.arguments[name].write(new)
    return results[:3]
