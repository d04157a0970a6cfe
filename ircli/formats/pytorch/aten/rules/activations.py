"""Activation functions and dropout. At a kink, each has the gradient that PyTorch gives it."""

from __future__ import annotations

import math

from ircli.formats.pytorch.aten.history import recorder
from ircli.formats.pytorch.aten.parts import axis_of, fill_tensor
from ircli.formats.pytorch.aten.promotion import convert_number
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.pytorch.aten.rules.arithmetic import register_formula
from ircli.ir import Number, OpDef, Sym
from ircli.ir.dtypes import HALVES
from ircli.ops import elementwise as ops
from ircli.ops import nn
from ircli.ops.elementwise import equal, sigmoid, where
from ircli.ops.lib import elementwise as lib
from ircli.ops.lib.shapes import align_vector, reshape_once
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import max_
from ircli.ops.shape import split


@lowering("gelu")
def gelu(x: Sym, approximate: str = "none") -> Sym:
    return {"none": ops.gelu, "tanh": ops.gelu_tanh}[approximate](x)


@lowering("hardtanh")
def hardtanh(x: Sym, min_val: Number = -1, max_val: Number = 1) -> Sym:
    return lib.hardtanh(x, _limit(x, min_val), _limit(x, max_val), _upcast_to_compare(x))


@lowering("threshold")
def threshold_(x: Sym, threshold: Number, value: Number) -> Sym:
    return where(_upcast_to_compare(x) <= _limit(x, threshold), _limit(x, value), x)


def _upcast_to_compare(x: Sym) -> Sym:
    """Unlike a comparison, an activation does not round its limit to a half."""
    return upcast_half(x) if x.dtype in HALVES else x


def _limit(x: Sym, number: Number) -> Number:
    return number if x.dtype in HALVES else convert_number(number, x.dtype)


@lowering("prelu")
def prelu(x: Sym, weight: Sym) -> Sym:
    return lib.leaky_relu(x, align_vector(weight, 1, x.ndim) if x.ndim > 1 else reshape_once(weight, ()))


@lowering("glu")
def glu(x: Sym, dim: int = -1) -> Sym:
    value, gate = split.call([x], sections=2, axis=dim)
    return value * sigmoid(gate)


lowering("leaky_relu")(lambda x, negative_slope=0.01: lib.leaky_relu(x, negative_slope))
lowering("softplus")(lambda x, beta=1, threshold=20: lib.softplus(x, beta, threshold))
lowering("elu")(lib.elu)
lowering("_prelu_kernel")(lambda x, weight: lib.leaky_relu(x, weight))
lowering("hardshrink")(lambda x, lambd=0.5: where(ops.abs_(x) <= lambd, 0.0, x))
lowering("softshrink")(lambda x, lambd=0.5: where(ops.abs_(x) <= lambd, 0.0, x - ops.sign(x) * lambd))
lowering("relu6")(lambda x: hardtanh(x, 0, 6))
lowering("celu")(lambda x, alpha=1.0: lib.elu(x, alpha, input_scale=1 / alpha))
lowering("selu")(lambda x: lib.elu(x, 1.6732632423543772, 1.0507009873554805))
register_formula("hardsigmoid", of=lambda x: hardtanh(x + 3.0, 0, 6) / 6.0)
register_formula("hardswish", of=lambda x: x * hardtanh(x + 3.0, 0, 6) / 6.0)
register_formula("mish", of=lambda x: x * ops.tanh(lib.softplus(x, threshold=20)))
register_formula("log_sigmoid", of=lambda x: -lib.softplus(-x))


@lowering("log_sigmoid_forward")
def log_sigmoid_forward(x: Sym, *, call: Call) -> list[Sym | None]:
    """Only the CPU's kernel fills the second result."""
    buffer = call.results[1]
    return [-lib.softplus(-x), ops.exp(-ops.abs_(x)) if buffer and buffer.type.size else None]


def _register_softmax(op: OpDef, *names: str) -> None:
    @lowering(*names)
    def _(x: Sym, dim: int, dtype: str | None = None, half_to_float: bool = False) -> Sym:
        x = x.astype("f32" if half_to_float else dtype or x.dtype)
        return reshape_once(op(reshape_once(x, x.shape or (1,)), axis=dim), x.shape)


_register_softmax(nn.softmax, "softmax", "_softmax")
_register_softmax(nn.log_softmax, "log_softmax", "_log_softmax")


@lowering("_safe_softmax")
def safe_softmax(x: Sym, dim: int, dtype: str | None = None) -> Sym:
    """Zeros for a row that is masked out entirely."""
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
    return x * dropout(fill_tensor(x.builder, (*x.shape[:2], *[1] * (x.ndim - 2)), 1, x.dtype), p, train)


@lowering("bernoulli.p", "bernoulli.float")
def bernoulli(x: Sym, p: float = 0.5) -> Sym:
    return native_dropout(fill_tensor(x.builder, x.shape, 1, "f32"), 1 - p, train=True)[1].astype(x.dtype)


@lowering("native_dropout")
def native_dropout(x: Sym, p: float, train: bool | None) -> tuple[Sym, Sym]:
    rate, seed = 0.0 if train is False else p, next(recorder(x).seeds)
    mask = ops.not_equal(nn.dropout(x.full_like(1.0), rate=rate, seed=seed), 0)
    return nn.dropout(x, rate=rate, seed=seed) if rate else x, mask
