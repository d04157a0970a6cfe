"""One optimizer step for one parameter, as PyTorch defines it."""

from __future__ import annotations

from typing import Any

from ircli.ir import Factors, IllFormed, OpDef, Sym, TensorType
from ircli.ir.attrs import BOOL, FLOAT
from ircli.ir.factors import broadcast_dims, every_dim
from ircli.ops.elementwise import sqrt


def _elementwise(results: TensorType | list[TensorType], *operands: TensorType, **attrs: Any) -> Factors:
    shapes = [result.shape for result in results] if isinstance(results, list) else [results.shape]
    return Factors([broadcast_dims(x.shape, shapes[0]) for x in operands], [every_dim(len(s)) for s in shapes])


def _check(param: Sym, like: tuple[Sym, ...], scalars: tuple[Sym, ...]) -> None:
    if any(x.shape != param.shape for x in like):
        raise IllFormed("the gradient and the state need the parameter's shape")
    if any(x.shape for x in scalars):
        raise IllFormed("the learning rate and the powers of the betas must be scalars")


sgd = OpDef("sgd", "param, grad, lr", "param - lr * grad.")
sgd.factors(_elementwise)


@sgd.decomposition
def _(param: Sym, grad: Sym, lr: Sym) -> Sym:
    _check(param, (grad,), (lr,))
    return (param - grad * lr).astype(param.dtype)


adam = OpDef(
    "adam",
    "param, grad, m, v, lr, beta1_power, beta2_power",
    "The next param, m and v. The powers are beta ** step, with steps counted from 1. With `decoupled` this is "
    "AdamW, where weight decay shrinks the parameter; otherwise the decay is added to the gradient.",
    {
        "beta1": FLOAT(0.9),
        "beta2": FLOAT(0.999),
        "eps": FLOAT(1e-8),
        "weight_decay": FLOAT(0),
        "decoupled": BOOL(False),
    },
)
adam.factors(_elementwise)


@adam.decomposition
def _(
    param: Sym,
    grad: Sym,
    m: Sym,
    v: Sym,
    lr: Sym,
    beta1_power: Sym,
    beta2_power: Sym,
    *,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
) -> list[Sym]:
    _check(param, (grad, m, v), (lr, beta1_power, beta2_power))
    start = param
    if weight_decay and decoupled:
        start = param * (1.0 - lr * weight_decay)
    elif weight_decay:
        grad = grad + param * weight_decay
    next_m = m * beta1 + grad * (1 - beta1)
    next_v = v * beta2 + grad * grad * (1 - beta2)
    step = next_m * (lr / (1.0 - beta1_power)) / (sqrt(next_v) / sqrt(1.0 - beta2_power) + eps)
    return [(start - step).astype(param.dtype), next_m.astype(m.dtype), next_v.astype(v.dtype)]
