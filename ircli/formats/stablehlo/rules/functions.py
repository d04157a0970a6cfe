"""Functions that ircli has no op for, as formulas that keep their accuracy near zero and far from it."""

from __future__ import annotations

import math
from collections.abc import Callable

from ircli.formats.stablehlo.registry import lowering
from ircli.formats.stablehlo.rules.arithmetic import sign
from ircli.ir import Sym
from ircli.ops.elementwise import abs_, equal, exp, expm1, log, log1p, minimum, sqrt, where
from ircli.ops.lib.elementwise import FORMULAS
from ircli.ops.nn import upcast_half

_LARGE = 1e9  # from here on x * x + 1 is x * x, even in f64


def _sinh(x: Sym) -> Sym:
    half = x * 0.5  # exp(x) would overflow a little before sinh(x) does
    return (expm1(half) - expm1(-half)) * ((exp(half) + exp(-half)) * 0.5)


def _asinh(x: Sym) -> Sym:
    size = where(x < 0, -x, x)
    near = minimum(size, _LARGE)
    small = log1p(near + near * near / (sqrt(near * near + 1.0) + 1.0))
    magnitude = where(size < _LARGE, small, log(where(size < _LARGE, 1.0, size)) + math.log(2))
    return where(x < 0, -magnitude, where(equal(x, 0), x, magnitude))


def _acosh(x: Sym) -> Sym:
    return where(x < _LARGE, log1p(x - 1.0 + sqrt(x - 1.0) * sqrt(x + 1.0)), log(x) + math.log(2))


_FORMULAS: dict[str, Callable[[Sym], Sym]] = {
    "stablehlo.cbrt": lambda x: sign(x) * abs_(x) ** (1 / 3),
    "stablehlo.tan": FORMULAS["tan"],
    **{f"chlo.{name}": FORMULAS[name] for name in ("tan", "asin", "acos", "atan")},
    "chlo.sinh": _sinh,
    "chlo.cosh": lambda x: exp(x - math.log(2)) + exp(-x - math.log(2)),
    "chlo.asinh": _asinh,
    "chlo.acosh": _acosh,
    "chlo.atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
}


def _register(name: str, formula: Callable[[Sym], Sym]) -> None:
    # Halves would be rounded after every step.
    lowering(name, elementwise=True)(lambda op, x: formula(upcast_half(x)).astype(x.dtype))


for _name, _formula in _FORMULAS.items():
    _register(_name, _formula)
