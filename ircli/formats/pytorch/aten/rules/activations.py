"""Activation functions and dropout. At a kink, each has the gradient that PyTorch gives it."""

from __future__ import annotations

import math

from ircli.formats.pytorch.aten.history import recorder
from ircli.formats.pytorch.aten.parts import axis_of, filled, reshaped, scaled
from ircli.formats.pytorch.aten.promotion import HALVES, held, widened
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.pytorch.aten.rules.arithmetic import formula
from ircli.ir import Number, OpDef, Sym
from ircli.ops import elementwise as ops
from ircli.ops import nn
from ircli.ops.elementwise import equal, exp, log1p, sigmoid, where
from ircli.ops.reduction import max_
from ircli.ops.shape import split


@lowering("gelu")
def gelu(x: Sym, approximate: str = "none") -> Sym:
    return {"none": ops.gelu, "tanh": ops.gelu_tanh}[approximate](x)


@lowering("hardtanh")
def hardtanh(x: Sym, min_val: Number = -1, max_val: Number = 1) -> Sym:
    return where(_compared(x) >= _limit(x, max_val), _limit(x, max_val), threshold_(x, min_val, min_val))


@lowering("threshold")
def threshold_(x: Sym, threshold: Number, value: Number) -> Sym:
    return where(_compared(x) <= _limit(x, threshold), _limit(x, value), x)


def _compared(x: Sym) -> Sym:
    """Unlike a comparison, an activation does not round its limit to a half."""
    return widened(x) if x.dtype in HALVES else x


def _limit(x: Sym, number: Number) -> Number:
    return number if x.dtype in HALVES else held(number, x.dtype)


@lowering("leaky_relu")
def leaky_relu(x: Sym, negative_slope: Number = 0.01) -> Sym:
    return where(x > 0, x, x * negative_slope)


@lowering("prelu")
def prelu(x: Sym, weight: Sym) -> Sym:
    slopes = reshaped(weight, (weight.type.size, *[1] * (x.ndim - 2)) if x.ndim > 1 else ())
    return where(x > 0, x, x * slopes)


@lowering("elu")
def elu(x: Sym, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Sym:
    # The side that is not chosen must stay finite, or its zero gradient would turn into NaN.
    return where(x > 0, scaled(x, scale), scaled(ops.expm1(scaled(where(x > 0, 0.0, x), input_scale)), alpha * scale))


@lowering("softplus")
def softplus(x: Sym, beta: Number = 1, threshold: Number = 20) -> Sym:
    inner = scaled(widened(x), beta)
    linear = inner > threshold
    return where(linear, x, scaled(log1p(exp(where(linear, 0.0, inner))), 1 / beta).astype(x.dtype))


@lowering("glu")
def glu(x: Sym, dim: int = -1) -> Sym:
    value, gate = split.call([x], sections=2, axis=dim)
    return value * sigmoid(gate)


lowering("relu6")(lambda x: hardtanh(x, 0, 6))
lowering("celu")(lambda x, alpha=1.0: elu(x, alpha, input_scale=1 / alpha))
lowering("selu")(lambda x: elu(x, 1.6732632423543772, 1.0507009873554805))
formula("hardsigmoid", of=lambda x: hardtanh(x + 3.0, 0, 6) / 6.0)
formula("hardswish", of=lambda x: x * hardtanh(x + 3.0, 0, 6) / 6.0)
formula("mish", of=lambda x: x * ops.tanh(softplus(x)))
formula("log_sigmoid", of=lambda x: -softplus(-x, threshold=40))


def _softmax(op: OpDef, *names: str) -> None:
    @lowering(*names)
    def _(x: Sym, dim: int, dtype: str | None = None, half_to_float: bool = False) -> Sym:
        x = x.astype("f32" if half_to_float else dtype or x.dtype)
        return reshaped(op(reshaped(x, x.shape or (1,)), axis=dim), x.shape)


_softmax(nn.softmax, "softmax", "_softmax")
_softmax(nn.log_softmax, "log_softmax", "_log_softmax")


@lowering("_safe_softmax")
def safe_softmax(x: Sym, dim: int, dtype: str | None = None) -> Sym:
    """Zeros for a row that is masked out whole."""
    x = x.astype(dtype or x.dtype)
    unseeing = equal(max_(x, axis=axis_of(x, dim), keepdims=True), -math.inf)
    return where(unseeing, 0.0, nn.softmax(where(unseeing, 0.0, x), axis=dim))


def _drops_nothing(call: Call) -> bool:
    return not call.arguments["train"] or not call.arguments["p"]


@lowering("dropout", view=_drops_nothing)
def dropout(x: Sym, p: float, train: bool) -> Sym:
    if not train or not p:
        return x
    return x * 0.0 if p == 1 else nn.dropout(x, rate=p, seed=next(recorder(x).seeds))


@lowering("feature_dropout", view=_drops_nothing)
def feature_dropout(x: Sym, p: float, train: bool) -> Sym:
    if not train or not p:
        return x
    return x * dropout(filled(x.builder, (*x.shape[:2], *[1] * (x.ndim - 2)), 1, x.dtype), p, train)


@lowering("bernoulli.p", "bernoulli.float")
def bernoulli(x: Sym, p: float = 0.5) -> Sym:
    return native_dropout(filled(x.builder, x.shape, 1, "f32"), 1 - p, train=True)[1].astype(x.dtype)


@lowering("native_dropout")
def native_dropout(x: Sym, p: float, train: bool | None) -> tuple[Sym, Sym]:
    rate, seed = 0.0 if train is False else p, next(recorder(x).seeds)
    mask = ops.not_equal(nn.dropout(x.full_like(1.0), rate=rate, seed=seed), 0)
    return nn.dropout(x, rate=rate, seed=seed) if rate else x, mask
