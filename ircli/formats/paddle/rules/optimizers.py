"""Optimizer steps. With `multi_precision` the step is taken on a master copy, and the parameter follows it."""

from __future__ import annotations

from ircli.formats.paddle.registry import lowers, require
from ircli.ir import Sym
from ircli.ops import elementwise as ew
from ircli.ops.lib.elementwise import scale_by
from ircli.ops.optimizers import adam, sgd
from ircli.ops.reduction import sum_

_SPARSE_ONLY = "lazy_mode min_row_size_to_use_multithread"
_ADAM_WRITES = {0: 0, 1: 3, 2: 4, 3: 5, 4: 6, 5: 7, 6: 8}


def _stepped_copy(param: Sym, master: Sym | None, multi_precision: bool) -> Sym:
    return master if master and multi_precision else param


def _next_copies(new: Sym, param: Sym, master: Sym | None, multi_precision: bool) -> tuple[Sym, Sym | None]:
    """The next parameter and the next master copy."""
    return new.astype(param.dtype), new if master and multi_precision else master


@lowers("sgd")
@lowers("sgd_", writes={0: 0, 1: 3})
def _sgd(
    param: Sym, lr: Sym, grad: Sym, master: Sym | None, *, multi_precision: bool = False
) -> tuple[Sym, Sym | None]:
    new = sgd(_stepped_copy(param, master, multi_precision), grad, lr.reshape(()))
    return _next_copies(new, param, master, multi_precision)


@lowers("momentum")
@lowers("momentum_", writes={0: 0, 1: 2, 2: 4})
def _momentum(
    param: Sym,
    grad: Sym,
    velocity: Sym,
    lr: Sym,
    master: Sym | None,
    *,
    mu: float,
    use_nesterov: bool = False,
    regularization_method: str = "",
    regularization_coeff: float = 0,
    multi_precision: bool = False,
    rescale_grad: float = 1,
) -> tuple[Sym, Sym, Sym | None]:
    require(regularization_method in ("", "l2_decay"), f"regularization {regularization_method!r}")
    held = _stepped_copy(param, master, multi_precision)
    grad = scale_by(grad.astype(velocity.dtype), rescale_grad)
    grad = grad + held * regularization_coeff if regularization_method else grad
    velocity = (velocity * mu + grad).astype(velocity.dtype)
    new = sgd(held, grad + velocity * mu if use_nesterov else velocity, lr.reshape(()))
    param, master = _next_copies(new, param, master, multi_precision)
    return param, velocity, master


@lowers("adam adamw", ignores=_SPARSE_ONLY)
@lowers("adam_ adamw_", ignores=_SPARSE_ONLY, writes=_ADAM_WRITES)
def _adam(
    param: Sym,
    grad: Sym,
    lr: Sym,
    m: Sym,
    v: Sym,
    v_max: Sym | None,
    beta1_power: Sym,
    beta2_power: Sym,
    master: Sym | None,
    skip: Sym | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    *,
    lr_ratio: float = 1,
    coeff: float = 0,
    with_decay: bool = False,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> tuple[Sym | None, ...]:
    require(not amsgrad or v_max, "amsgrad but no largest second moment")
    held, decay = _stepped_copy(param, master, multi_precision), coeff if with_decay else 0
    lr, first, second = scale_by(lr.reshape(()), lr_ratio), beta1_power.reshape(()), beta2_power.reshape(())
    new, next_m, next_v = adam.call(
        [held, grad.astype(m.dtype), m, v, lr, first, second],
        beta1=beta1,
        beta2=beta2,
        eps=epsilon,
        weight_decay=decay,
        decoupled=bool(decay),
    )
    next_max = v_max
    if amsgrad and v_max:
        next_max = ew.maximum(v_max, next_v)
        direction = next_m / (1.0 - first) / (ew.sqrt(next_max / (1.0 - second)) + epsilon)
        new = sgd(held, direction + held * decay if decay else direction, lr)
    powers = (beta1_power, beta2_power) if use_global_beta_pow else (beta1_power * beta1, beta2_power * beta2)
    next_param, next_master = _next_copies(new, param, master, multi_precision)
    before = (param, m, v, v_max, beta1_power, beta2_power, master)
    after = (next_param, next_m, next_v, next_max, *powers, next_master)
    if skip is None:
        return after
    return tuple(old and new and ew.where(skip.reshape(()), old, new) for old, new in zip(before, after))


@lowers("clip_by_norm")
def _clip_by_norm(x: Sym, *, max_norm: float) -> Sym:
    return x * (max_norm / ew.maximum(ew.sqrt(sum_(ew.square(x))), max_norm))
