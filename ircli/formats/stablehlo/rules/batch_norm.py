"""Batch normalisation. PyTorch/XLA also writes layer, group and instance norms with it."""

from __future__ import annotations

from math import prod

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.ir import IllFormed, Sym
from ircli.ops.elementwise import rsqrt
from ircli.ops.lib.shapes import align_vector
from ircli.ops.nn import upcast_half


def _align_features(op: Use, x: Sym, *vectors: Sym) -> list[Sym]:
    """x, and vectors with an element per feature in a shape that broadcasts against it. Halves become f32."""
    axis, x = op.attr("feature_index"), upcast_half(x)
    if axis not in range(x.ndim) or any(vector.shape != (x.shape[axis],) for vector in vectors):
        raise IllFormed(f"its vectors need the size of dimension {axis} of a {x.type.bare}")
    return [x, *(align_vector(vector.astype(x.dtype), axis, x.ndim) for vector in vectors)]


def _sum_batch(op: Use, x: Sym) -> Sym:
    axes = [axis for axis in range(x.ndim) if axis != op.attr("feature_index")]
    return x.sum(axes, keepdims=True) if axes else x


def _batch_size(op: Use, x: Sym) -> float:
    return float(prod(size for axis, size in enumerate(x.shape) if axis != op.attr("feature_index")))


def _as_results(op: Use, full: Sym, *per_feature: Sym) -> list[Sym]:
    results = [full, *(x.reshape((x.type.size,)) for x in per_feature)]
    return [x.astype(type_.dtype or "") for x, type_ in zip(results, op.written.result_types, strict=True)]


@lowering("stablehlo.batch_norm_inference")
def _(op: Use, *operands: Sym) -> list[Sym]:
    x, scale, offset, mean, variance = _align_features(op, *operands)
    return _as_results(op, (x - mean) * rsqrt(variance + op.attr("epsilon")) * scale + offset)


@lowering("stablehlo.batch_norm_training")
def _(op: Use, *operands: Sym) -> list[Sym]:
    x, scale, offset = _align_features(op, *operands)
    mean = _sum_batch(op, x) / _batch_size(op, x)
    centred = x - mean
    variance = _sum_batch(op, centred * centred) / _batch_size(op, x)
    return _as_results(op, centred * rsqrt(variance + op.attr("epsilon")) * scale + offset, mean, variance)


@lowering("stablehlo.batch_norm_grad")
def _(op: Use, *operands: Sym) -> list[Sym]:
    x, scale, mean, variance = _align_features(op, *operands[:-1])
    grad, inverse_deviation = operands[-1].astype(x.dtype), rsqrt(variance + op.attr("epsilon"))
    normalised = (x - mean) * inverse_deviation
    grad_scale, grad_offset = _sum_batch(op, grad * normalised), _sum_batch(op, grad)
    through_statistics = (grad_offset + normalised * grad_scale) / _batch_size(op, x)
    return _as_results(op, (grad - through_statistics) * (scale * inverse_deviation), grad_scale, grad_offset)
