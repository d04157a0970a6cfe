"""The `_foreach_` operators, which apply the lowering of one tensor's operator to each entry of their lists."""

from __future__ import annotations

from functools import partial
from typing import Any

from ircli.formats.pytorch.aten.registry import LOWERINGS, lowering
from ircli.formats.pytorch.aten.rules.reductions import sum_powers
from ircli.formats.pytorch.aten.rules.views import unbind
from ircli.formats.unsupported import Unsupported
from ircli.ir import Number, Sym

_UNARY = """abs acos asin atan ceil clone cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 max.default
neg reciprocal round.default rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero"""


def _apply_to_each(name: str, *arguments: Any) -> list[Sym]:
    """An argument that is no list serves for every entry."""
    if f"aten::{name}" not in LOWERINGS:
        raise Unsupported
    count = next(len(argument) for argument in arguments if isinstance(argument, list))
    columns = (argument if isinstance(argument, list) else [argument] * count for argument in arguments)
    return [LOWERINGS[f"aten::{name}"].function(*row) for row in zip(*columns, strict=True)]


def _given(*alternatives: Any) -> Any:
    """Overloads have different names for one argument."""
    return next(each for each in alternatives if each is not None)


def _register_unary(name: str) -> None:
    lowering(f"_foreach_{name.partition('.')[0]}")(lambda xs: _apply_to_each(name, xs))


def _register_binary(name: str, single: str, *between: None) -> None:
    @lowering(f"_foreach_{name}")
    def _(xs: list[Sym], other: Any = None, scalar: Any = None, scalars: Any = None, alpha: Number = 1) -> list[Sym]:
        return _apply_to_each(single, xs, *between, _given(other, scalar, scalars), *([] if alpha == 1 else [alpha]))


def _add_scaled(
    xs: list[Sym], tensor1: list[Sym], tensor2: list[Sym], value: Number = 1, scalars: Any = None, *, name: str
) -> list[Sym]:
    factors = unbind(scalars) if isinstance(scalars, Sym) else _given(scalars, value)
    return _apply_to_each(name, xs, tensor1, tensor2, factors)


for _name in _UNARY.split():
    _register_unary(_name)
for _name in ("add", "sub", "mul", "div", "maximum", "minimum"):
    _register_binary(_name, _name)
_register_binary("clamp_min", "clamp")
_register_binary("clamp_max", "clamp", None)
for _name in ("addcmul", "addcdiv"):
    lowering(f"_foreach_{_name}")(partial(_add_scaled, name=_name))
lowering("_foreach_copy")(lambda xs, src: _apply_to_each("copy", xs, src))
lowering("_foreach_mm")(lambda xs, mat2: _apply_to_each("mm", xs, mat2))
lowering("_foreach_pow")(lambda xs, exponent: _apply_to_each("pow", xs, exponent))
lowering("_foreach_norm")(lambda xs, ord=2, dtype=None: _apply_to_each("norm", xs, ord, None, False, dtype))
lowering("_foreach_powsum")(lambda xs, ord=2, dtype=None: [sum_powers(x, ord, dtype=dtype) for x in xs])
lowering("_foreach_lerp")(
    lambda xs, tensors1, weight=None, weights=None: _apply_to_each("lerp", xs, tensors1, _given(weight, weights))
)
