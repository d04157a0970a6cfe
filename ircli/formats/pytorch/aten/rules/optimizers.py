"""The fused optimizers and the gradient scaler. Each overwrites several of its operands."""

from __future__ import annotations

from functools import partial, reduce

from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import Operand, Sym
from ircli.ops.elementwise import equal, logical_and, logical_not, logical_or, maximum, not_equal, power, sqrt, where
from ircli.ops.lib.elementwise import PREDICATES, scale_by
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import max_

_is_finite = PREDICATES["isfinite"]


def _overwrite(call: Call, news: dict[str, Sym], index: int | None = None, skipped: Sym | None = None) -> None:
    """Writes the arguments of these names, or their entries at `index`, unless the step is `skipped`."""
    for name, new in news.items():
        target = call.arguments[name] if index is None else call.arguments[name][index]
        if target.shares_a_gradient:
            raise Unsupported("as a write, hidden from autograd, to a tensor that has a gradient")
        target.write(where(skipped, target.read(), new.astype(target.meta.type.dtype)) if skipped else new)


def _as_scalar(x: Operand, dtype: str) -> Operand:
    return x.reshape(()).astype(dtype) if isinstance(x, Sym) else x


def _skips_step(found_inf: Sym | None) -> Sym | None:
    return equal(found_inf.reshape(()), 1) if found_inf else None


def _unscale(grad: Sym, grad_scale: Sym | None, maximize: bool) -> tuple[Sym, dict[str, Sym]]:
    """The gradient to descend along, and the write that stores an unscaled one."""
    grad = upcast_half(grad)
    if grad_scale:
        grad = grad / _as_scalar(grad_scale, grad.dtype)
    return -grad if maximize else grad, {"grads": grad} if grad_scale else {}


def fused_adam(
    params: list[Sym],
    grads: list[Sym],
    exp_avgs: list[Sym],
    exp_avg_sqs: list[Sym],
    max_exp_avg_sqs: list[Sym],
    state_steps: list[Sym],
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Sym | None = None,
    found_inf: Sym | None = None,
    *,
    decoupled: bool,
    call: Call,
) -> None:
    skipped = _skips_step(found_inf)
    for index, param in enumerate(map(upcast_half, params)):
        grad, news = _unscale(grads[index], grad_scale, maximize)
        rate = _as_scalar(lr, param.dtype)
        if weight_decay and decoupled:
            param = param * (1 - rate * weight_decay)
        elif weight_decay:
            grad = grad + param * weight_decay
        first = news["exp_avgs"] = upcast_half(exp_avgs[index]) * beta1 + grad * (1 - beta1)
        second = news["exp_avg_sqs"] = upcast_half(exp_avg_sqs[index]) * beta2 + grad * grad * (1 - beta2)
        if amsgrad:
            second = news["max_exp_avg_sqs"] = maximum(max_exp_avg_sqs[index], second)
        step = _as_scalar(state_steps[index], "f64")  # in f32, 1 - beta ** step would lose half of its digits
        bias1, bias2 = ((1.0 - power(beta, step)).astype(param.dtype) for beta in (beta1, beta2))
        news["params"] = param - first * (rate / bias1) / (sqrt(second) / sqrt(bias2) + eps)
        _overwrite(call, news, index, skipped)


lowering("_fused_adam_")(partial(fused_adam, decoupled=False))
lowering("_fused_adamw_")(partial(fused_adam, decoupled=True))


@lowering("_fused_sgd_")
def fused_sgd(
    params: list[Sym],
    grads: list[Sym],
    momentum_buffer_list: list[Sym],
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Sym | None = None,
    found_inf: Sym | None = None,
    *,
    call: Call,
) -> None:
    skipped = _skips_step(found_inf)
    for index, param in enumerate(map(upcast_half, params)):
        grad, news = _unscale(grads[index], grad_scale, maximize)
        if weight_decay:
            grad = grad + param * weight_decay
        if momentum:
            old = momentum_buffer_list[index]
            velocity = grad if is_first_step else upcast_half(old) * momentum + scale_by(grad, 1 - dampening)
            news["momentum_buffer_list"] = velocity
            grad = grad + velocity * momentum if nesterov else velocity
        news["params"] = param - grad * _as_scalar(lr, param.dtype)
        _overwrite(call, news, index, skipped)


@lowering("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(grads: list[Sym], found_inf: Sym, inv_scale: Sym, *, call: Call) -> None:
    overflows = reduce(logical_or, (max_(logical_not(_is_finite(grad))) for grad in grads))
    _overwrite(call, {"found_inf": where(overflows, 1.0, found_inf)})
    for index, grad in enumerate(grads):
        _overwrite(call, {"grads": grad * inv_scale.reshape(())}, index)


@lowering("_amp_update_scale_")
def update_scale(
    scale: Sym,
    growth_tracker: Sym,
    found_inf: Sym,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
    *,
    call: Call,
) -> Sym:
    overflows, good_steps = not_equal(found_inf.reshape(()), 0), growth_tracker + 1
    is_due, grown = equal(good_steps.reshape(()), growth_interval), scale * scale_growth_factor
    new = where(overflows, scale * scale_backoff_factor, where(logical_and(is_due, _is_finite(grown)), grown, scale))
    _overwrite(call, {"scale": new, "growth_tracker": where(logical_or(overflows, is_due), 0, good_steps)})
    return new
