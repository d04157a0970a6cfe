"""Kernels that work element by element."""

from __future__ import annotations

import torch
from torch import Tensor

from ircli.runtime.arrays import FLOATS
from ircli.runtime.kernels import Kernel
from ircli.runtime.torch_backend.tensors import INTEGERS, cast, kernel, promote_tensors, upcast_tensor


def _in_common_dtype(function: Kernel) -> Kernel:
    return lambda *xs: function(*promote_tensors(*xs))


def on_floats(function: Kernel) -> Kernel:
    return lambda *xs, **attrs: function(
        *(x if x.is_floating_point() else x.double() for x in promote_tensors(*xs)), **attrs
    )


def _zero_for_zero(divide: Kernel) -> Kernel:
    """Integer division by zero gives 0, where torch would raise."""
    return _in_common_dtype(lambda x, y: torch.where(y == 0, 0, divide(x, torch.where(y == 0, 1, y))))


for _name in (
    *("add", "subtract", "multiply", "maximum", "minimum", "negative", "abs", "square", "floor", "ceil", "round"),
    *("greater", "greater_equal", "less", "less_equal", "not_equal"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
):
    kernel(_name)(_in_common_dtype(getattr(torch, _name)))
for _name in (
    *("divide", "arctan2", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tanh", "sigmoid", "erf", "erfc", "erfinv"),
):
    kernel(_name, FLOATS)(on_floats(getattr(torch, _name)))
for _name in ("floor_divide", "remainder"):
    kernel(_name, FLOATS)(_in_common_dtype(getattr(torch, _name)))
    kernel(_name, INTEGERS)(_zero_for_zero(getattr(torch, _name)))

kernel("equal")(_in_common_dtype(torch.eq))
kernel("power")(_in_common_dtype(torch.pow))
kernel("invert")(_in_common_dtype(torch.bitwise_not))
kernel("identity")(lambda x: x)
kernel("stop_gradient")(lambda x: x)
kernel("where")(lambda condition, x, y: torch.where(condition.bool(), *promote_tensors(x, y)))
kernel("cast")(lambda x, dtype: cast(upcast_tensor(x), dtype))


@kernel("sign")
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())  # torch gives NaN the sign 0
