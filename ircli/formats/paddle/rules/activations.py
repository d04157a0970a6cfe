"""Activations. Each is written so that its gradient at a kink is Paddle's, and is never NaN for a finite x."""

from __future__ import annotations

from ircli.formats.paddle.registry import dim_of, lowers, require
from ircli.formats.paddle.rules.shape import channel_dim
from ircli.ir import Sym
from ircli.ops import elementwise as ew
from ircli.ops import nn
from ircli.ops.indexing import take_along_axis
from ircli.ops.lib import elementwise as lib
from ircli.ops.lib.shapes import align_vector, drop_axes, split_axis
from ircli.ops.reduction import argmax
from ircli.ops.shape import split


@lowers("gelu", "x, g")
def _gelu(x: Sym, *, approximate: bool = False) -> Sym:
    return ew.gelu_tanh(x) if approximate else ew.gelu(x)


@lowers("swiglu", "x, y, g")
def _swiglu(x: Sym, y: Sym | None) -> Sym:
    if y is None:
        x, y = split.call([x], sections=2, axis=-1)
    return ew.silu(x) * y


@lowers("softmax", "out, g")
def _softmax(x: Sym, *, axis: int = -1) -> Sym:
    return nn.softmax(x, axis=axis) if x.ndim else x.full_like(1)


@lowers("log_softmax", "out, g")
def _log_softmax(x: Sym, *, axis: int = -1) -> Sym:
    return nn.log_softmax(x, axis=axis) if x.ndim else x.full_like(0)


@lowers("leaky_relu", "x, g")
def _leaky_relu(x: Sym, *, negative_slope: float) -> Sym:
    return lib.leaky_relu(x, negative_slope, zero_is_positive=True)


@lowers("prelu", "x, alpha, g")
def _prelu(x: Sym, alpha: Sym, *, data_format: str, mode: str) -> Sym:
    require(mode in ("all", "channel", "element"), f"mode {mode!r}")
    if mode == "channel":
        alpha = align_vector(alpha, channel_dim(data_format, x.ndim), x.ndim)
    return lib.leaky_relu(x, alpha.reshape({"all": (), "element": x.shape[1:]}.get(mode, alpha.shape)))


@lowers("rrelu")
def _rrelu(x: Sym, *, lower: float, upper: float, is_test: bool) -> tuple[Sym, None]:
    require(is_test, "random slopes")
    return lib.leaky_relu(x, (lower + upper) / 2, zero_is_positive=True), None


@lowers("elu", "x, _, g")
@lowers("selu")
def _elu(x: Sym, *, alpha: float, scale: float = 1) -> Sym:
    return lib.elu(x, alpha, scale)


@lowers("celu", "x, g")
def _celu(x: Sym, *, alpha: float) -> Sym:
    return lib.elu(x, alpha, input_scale=1 / alpha)


@lowers("selu_grad")
def _selu_grad(out: Sym, g: Sym, *, scale: float, alpha: float) -> Sym:
    return g * ew.where(out > 0, scale, out + scale * alpha)


@lowers("relu6")
def _relu6(x: Sym) -> Sym:
    return lib.hardtanh(x, 0.0, 6.0)


@lowers("relu6_grad")
def _relu6_grad(out: Sym, g: Sym) -> Sym:
    return ew.where(ew.logical_and(out > 0, out < 6), g, 0.0)


@lowers("hardtanh", "x, g")
def _hardtanh(x: Sym, *, t_min: float, t_max: float) -> Sym:
    return lib.hardtanh(x, t_min, t_max)


@lowers("hardsigmoid")
def _hardsigmoid(x: Sym, *, slope: float, offset: float) -> Sym:
    return lib.hardtanh(x * slope + offset, 0.0, 1.0)


@lowers("hardsigmoid_grad")
def _hardsigmoid_grad(out: Sym, g: Sym, *, slope: float, offset: float) -> Sym:
    return ew.where(ew.logical_and(out > 0, out < 1), g * slope, 0.0)


@lowers("hardswish", "x, g")
def _hardswish(x: Sym) -> Sym:
    return x * (lib.hardtanh(x + 3.0, 0.0, 6.0) / 6.0)


@lowers("hardshrink", "x, g")
def _hardshrink(x: Sym, *, threshold: float) -> Sym:
    return ew.where(ew.abs_(x) < threshold, 0.0, x)


@lowers("softshrink", "x, g")
def _softshrink(x: Sym, *, threshold: float) -> Sym:
    return ew.where(ew.abs_(x) <= threshold, 0.0, x - ew.sign(x) * threshold)


@lowers("tanh_shrink", "x, g")
def _tanh_shrink(x: Sym) -> Sym:
    return x - ew.tanh(x)


@lowers("thresholded_relu", "x, g")
def _thresholded_relu(x: Sym, *, threshold: float, value: float = 0) -> Sym:
    return ew.where(x > threshold, x, value)


@lowers("softplus", "x, g")
def _softplus(x: Sym, *, beta: float, threshold: float) -> Sym:
    return lib.softplus(x, beta, min(threshold, lib.LINEAR_SOFTPLUS))


@lowers("logsigmoid", "x, g")
def _logsigmoid(x: Sym) -> Sym:
    return -lib.softplus(-x)


@lowers("mish", "x, g")
def _mish(x: Sym, *, lambda_: float = 20) -> Sym:
    return x * ew.tanh(_softplus(x, beta=1, threshold=lambda_))


@lowers("softsign", "x, g")
def _softsign(x: Sym) -> Sym:
    return x / (ew.abs_(x) + 1.0)


@lowers("stanh", "x, g")
def _stanh(x: Sym, *, scale_a: float, scale_b: float) -> Sym:
    return ew.tanh(x * scale_a) * scale_b


@lowers("maxout", "x, _, g")
def _maxout(x: Sym, *, groups: int, axis: int) -> Sym:
    dim = dim_of(axis, x.ndim)
    grouped = split_axis(x, dim, (-1, groups))
    return drop_axes(take_along_axis(grouped, argmax(grouped, axis=dim + 1, keepdims=True), axis=dim + 1), [dim + 1])
