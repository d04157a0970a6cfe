"""The backward operators of convolution, pooling, embedding and the norms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

from ircli.formats.pytorch.aten.parts import fill_tensor
from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.pytorch.aten.rules.backward.autodiff import differentiate, keep_wanted, transpose_linear
from ircli.formats.pytorch.aten.rules.convolution import avg_pool, convolution
from ircli.formats.pytorch.aten.rules.views import flatten
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ops.elementwise import equal, rsqrt, where
from ircli.ops.indexing import segment_sum, sum_along_axis
from ircli.ops.lib.resampling import adaptive_avg_pool
from ircli.ops.lib.shapes import Ints, align_vector, insert_axis, reshape_once
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import mean as average


@lowering("convolution_backward")
def convolution_backward(
    grad_output: Sym,
    input: Sym,
    weight: Sym,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> list[Sym | None]:
    def forward(x: Sym, w: Sym) -> Sym:
        return convolution(x, w, None, stride, padding, dilation, transposed, output_padding, groups)

    return [
        differentiate(grad_output, lambda x: forward(x, weight), input) if output_mask[0] else None,
        differentiate(grad_output, lambda w: forward(input, w), weight) if output_mask[1] else None,
        grad_output.sum([0, *range(2, grad_output.ndim)]) if output_mask[2] else None,
    ]


def avg_pool_backward(
    grad_output: Sym,
    self: Sym,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    *,
    count: int,
) -> Sym:
    settings = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return differentiate(grad_output, lambda x: avg_pool(x, *settings, count=count), self)


def adaptive_avg_pool_backward(grad_output: Sym, self: Sym, *, count: int) -> Sym:
    return transpose_linear(grad_output, lambda x: adaptive_avg_pool(x, grad_output.shape[-count:]), self.shape)


def max_pool_backward(
    grad_output: Sym,
    self: Sym,
    indices: Sym,
    kernel_size: Ints = (),
    stride: Ints = (),
    padding: Ints = (),
    dilation: Ints = (),
    ceil_mode: bool = False,
    *,
    count: int,
) -> Sym:
    """`indices` says all that the windows' geometry would."""
    g, ids = flatten(grad_output, -count), flatten(indices, -count)
    return reshape_once(sum_along_axis(g, ids, size=prod(self.shape[-count:])), self.shape)


for _count in (2, 3):
    lowering(f"avg_pool{_count}d_backward")(partial(avg_pool_backward, count=_count))
    lowering(f"_adaptive_avg_pool{_count}d_backward")(partial(adaptive_avg_pool_backward, count=_count))
    lowering(f"max_pool{_count}d_with_indices_backward", f"adaptive_max_pool{_count}d_backward")(
        partial(max_pool_backward, count=_count)
    )


@lowering("embedding_dense_backward")
def embedding_backward(
    grad_output: Sym, indices: Sym, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Sym:
    if scale_grad_by_freq:
        raise Unsupported("with scale_grad_by_freq")
    if padding_idx >= 0:
        grad_output = where(insert_axis(equal(indices, padding_idx), indices.ndim), 0.0, grad_output)
    return segment_sum(grad_output, indices, size=num_weights)


def _pull_back_norm(g: Sym, normal: Sym, rstd: Sym, axes: Ints) -> Sym:
    """The gradient of x, from that of `normal` = (x - mean) * rstd."""
    over = {"axis": tuple(axes), "keepdims": True}
    return (g - average(g, **over) - normal * average(g * normal, **over)) * rstd


@lowering("native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Sym,
    input: Sym,
    normalized_shape: Ints,
    mean: Sym,
    rstd: Sym,
    weight: Sym | None,
    bias: Sym | None,
    output_mask: Sequence[bool],
) -> list[Sym | None]:
    normal, batch = (input - mean) * rstd, range(input.ndim - len(normalized_shape))
    x = _pull_back_norm(grad_out * weight if weight else grad_out, normal, rstd, range(len(batch), input.ndim))
    affine = [(grad_out * normal).sum(batch), grad_out.sum(batch)]
    return keep_wanted([x.astype(input.dtype), *(g.astype((weight or input).dtype) for g in affine)], output_mask)


@lowering("native_group_norm_backward")
def group_norm_backward(
    grad_out: Sym,
    input: Sym,
    mean: Sym,
    rstd: Sym,
    weight: Sym | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    output_mask: Sequence[bool],
) -> list[Sym | None]:
    g, x = (reshape_once(each, (N, group, C // group, HxW)) for each in (grad_out, input))
    mean, rstd = (reshape_once(each, (N, group, 1, 1)) for each in (mean, rstd))
    weight = weight or fill_tensor(x.builder, (C,), 1, x.dtype)
    normal = (x - mean) * rstd
    x = _pull_back_norm(g * reshape_once(weight, (group, C // group, 1)), normal, rstd, (2, 3))
    affine = [reshape_once(each.sum([0, 3]), (C,)).astype(weight.dtype) for each in (g * normal, g)]
    return keep_wanted([reshape_once(x, input.shape).astype(input.dtype), *affine], output_mask)


@lowering("native_batch_norm_backward")
def batch_norm_backward(
    grad_out: Sym,
    input: Sym,
    weight: Sym | None,
    running_mean: Sym | None,
    running_var: Sym | None,
    save_mean: Sym | None,
    save_invstd: Sym | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> list[Sym | None]:
    mean, spread = (save_mean, save_invstd) if train else (running_mean, running_var)
    if not mean or not spread:
        raise Unsupported("without statistics")
    mean, spread = (upcast_half(align_vector(each, 1, input.ndim)) for each in (mean, spread))
    g, rstd, batch = upcast_half(grad_out), spread if train else rsqrt(spread + eps), [0, *range(2, input.ndim)]
    normal, of_normal = (input - mean) * rstd, g * align_vector(weight, 1, input.ndim) if weight else g
    x = _pull_back_norm(of_normal, normal, rstd, batch) if train else of_normal * rstd
    affine = [each.sum(batch).astype((weight or input).dtype) for each in (g * normal, g)]
    return keep_wanted([x.astype(input.dtype), *affine], output_mask)
