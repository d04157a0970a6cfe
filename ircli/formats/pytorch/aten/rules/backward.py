"""PyTorch's backward operators: the gradient rules, applied to the lowering of the forward operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ircli.formats.pytorch.aten.history import recorder
from ircli.formats.pytorch.aten.parts import fill_tensor
from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.pytorch.aten.rules.convolution import avg_pool, convolution
from ircli.formats.pytorch.aten.rules.views import flatten
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ir.rewriting.gradients import Gradients, pull_back_ops
from ircli.ops.elementwise import equal, where
from ircli.ops.indexing import segment_sum, sum_along_axis
from ircli.ops.lib.resampling import adaptive_avg_pool
from ircli.ops.lib.shapes import Ints, insert_axis, reshape_once
from ircli.ops.reduction import mean as average


def _differentiate(g: Sym, forward: Callable[[], Sym], *operands: Sym) -> list[Sym | None]:
    builder = recorder(g)
    for x in operands:
        builder.producers.pop(x.value, None)  # so that the lowering cannot take a short cut past them
    first = len(builder.ops)
    gradients: Gradients = {forward().value: g}
    pull_back_ops(builder, builder.ops[first:], gradients, kept={})
    return [gradients.get(x.value) for x in operands]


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
    def forward() -> Sym:
        return convolution(input, weight, None, stride, padding, dilation, transposed, output_padding, groups)

    bias = grad_output.sum([0, *range(2, grad_output.ndim)])
    return _keep_wanted([*_differentiate(grad_output, forward, input, weight), bias], output_mask)


def _keep_wanted(gradients: Sequence[Sym | None], output_mask: Sequence[bool]) -> list[Sym | None]:
    return [gradient if wanted else None for gradient, wanted in zip(gradients, output_mask)]


@lowering("avg_pool2d_backward")
def avg_pool2d_backward(
    grad_output: Sym,
    self: Sym,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> list[Sym | None]:
    settings = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return _differentiate(grad_output, lambda: avg_pool(self, *settings, count=2), self)


@lowering("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool2d_backward(grad_output: Sym, self: Sym) -> list[Sym | None]:
    return _differentiate(grad_output, lambda: adaptive_avg_pool(self, grad_output.shape[-2:]), self)


@lowering("max_pool2d_with_indices_backward")
def max_pool2d_backward(
    grad_output: Sym,
    self: Sym,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Sym,
) -> Sym:
    """`indices` says all that the windows' geometry would."""
    size = self.shape[-2] * self.shape[-1]
    return reshape_once(sum_along_axis(flatten(grad_output, -2), flatten(indices, -2), size=size), self.shape)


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
    return _keep_wanted([x.astype(input.dtype), *(g.astype((weight or input).dtype) for g in affine)], output_mask)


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
    return _keep_wanted([reshape_once(x, input.shape).astype(input.dtype), *affine], output_mask)
