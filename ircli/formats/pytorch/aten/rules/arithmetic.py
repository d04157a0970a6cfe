"""Elementwise arithmetic that takes more than one op."""

from __future__ import annotations

import math
from collections.abc import Callable

from ircli.formats.pytorch.aten.history import detach_if_tracked, is_tracked
from ircli.formats.pytorch.aten.parts import fill_tensor, scale_in_dtype
from ircli.formats.pytorch.aten.promotion import apply_scaling, common_dtype, convert_number, promote_operands
from ircli.formats.pytorch.aten.registry import lowering
from ircli.ir import Number, Operand, Sym, dtypes
from ircli.ir.dtypes import HALVES
from ircli.ops import elementwise as ops
from ircli.ops.elementwise import arctan2, equal, floating, log, log1p, logical_and, sqrt, where
from ircli.ops.lib.elementwise import FORMULAS, PREDICATES, trunc
from ircli.ops.nn import upcast_half


def register_formula(*names: str, of: Callable[[Sym], Sym]) -> None:
    """Registers a function of one float, worked out in f32 at least."""
    lowering(*names)(lambda x: of(upcast_half(x)).astype(floating(x.dtype)))


def _asinh(x: Sym) -> Sym:
    # Unlike `sign`, the mirror keeps the gradient at 0. Far out the square would overflow, and the 1 is lost anyway.
    mirror = where(x < 0, -1.0, x.full_like(1.0))
    far = x * mirror > 1e9
    near = where(far, 1.0, x * mirror)
    exact = log1p(near + near * near / (1.0 + sqrt(1.0 + near * near)))
    return mirror * where(far, log(where(far, x * mirror, 1.0)) + math.log(2), exact)


for _name, _formula in FORMULAS.items():
    register_formula(_name, of=_formula)
for _name, _predicate in PREDICATES.items():
    lowering(_name)(_predicate)
register_formula("arctan", of=FORMULAS["atan"])
register_formula("arcsin", of=FORMULAS["asin"])
register_formula("arccos", of=FORMULAS["acos"])
register_formula("exp2", of=lambda x: ops.power(2.0, x))
register_formula("asinh", "arcsinh", of=_asinh)
register_formula("acosh", "arccosh", of=lambda x: log(sqrt((x - 1.0) * 0.5) + sqrt((x + 1.0) * 0.5)) * 2.0)
register_formula("atanh", "arctanh", of=lambda x: (log1p(x) - log1p(-x)) * 0.5)

lowering("isposinf")(lambda x: equal(x, math.inf))
lowering("isneginf")(lambda x: equal(x, -math.inf))
lowering("trunc", "fix")(trunc)
lowering("frac")(lambda x: x - trunc(x))
lowering("mul", "multiply")(lambda x, other: apply_scaling(ops.multiply, x, other))
lowering("floor_divide")(lambda x, other: apply_scaling(ops.floor_divide, x, other))


@lowering("pow")
def power(x: Operand, exponent: Operand) -> Sym:
    if isinstance(x, Sym) and x.dtype in ("f32", "f64") and exponent in (0.5, -0.5):  # they differ at -0 and -inf
        return sqrt(x) if exponent == 0.5 else ops.rsqrt(x)
    return ops.power(*promote_operands(x, exponent))


@lowering("sign", "sgn")
def sign(x: Sym) -> Sym:
    if x.dtype == "bool":
        return x
    return where(ops.not_equal(x, x), 0.0, ops.sign(x)) if dtypes.is_float(x.dtype) else ops.sign(x)


@lowering("atan2", "arctan2")
def atan2(y: Sym, other: Sym) -> Sym:
    """At the origin the gradient is 0."""
    y, x = map(y.builder.sym, promote_operands(y, other, floats=True))
    if not is_tracked(y) and not is_tracked(x):
        return arctan2(y, x)
    origin = logical_and(equal(y, 0), equal(x, 0))
    return arctan2(where(origin, detach_if_tracked(y), y), where(origin, detach_if_tracked(x), x))


def _terms(x: Operand, other: Operand, alpha: Number) -> tuple[Operand, Operand]:
    """x, and `other` times `alpha`."""
    dtype = common_dtype(x, other)
    x, other = promote_operands(x, other)
    if alpha == 1:
        return x, other
    if isinstance(other, Sym):
        return x, other.astype(dtype) * convert_number(alpha, dtype)
    return x, convert_number(other * convert_number(alpha, dtype), dtype)


@lowering("add")
def add(x: Operand, other: Operand, alpha: Number = 1) -> Sym:
    x, other = _terms(x, other, alpha)
    if isinstance(x, Sym) and type(other) is int and other == 0 and dtypes.is_integer(x.dtype):
        return x  # positions with no offset stay recognisable as positions
    return ops.add(x, other)


@lowering("sub", "subtract")
def sub(x: Operand, other: Operand, alpha: Number = 1) -> Sym:
    return ops.subtract(*_terms(x, other, alpha))


@lowering("rsub")
def rsub(x: Operand, other: Operand, alpha: Number = 1) -> Sym:
    return sub(other, x, alpha)


@lowering("fmod")
def fmod(x: Sym, other: Operand) -> Sym:
    """The remainder with the sign of x."""
    dividend, divisor = map(x.builder.sym, promote_operands(x, other))
    if dtypes.is_float(common_dtype(x, other)):
        size = ops.abs_(divisor) if divisor.number is None else abs(divisor.number)
        return where(dividend < 0, ops.remainder(dividend, -size), ops.remainder(dividend, size))
    rest = ops.remainder(dividend, divisor)
    return where(logical_and(ops.not_equal(rest, 0), ops.not_equal(rest < 0, dividend < 0)), rest - divisor, rest)


@lowering("div", "divide", "true_divide")
def div(x: Sym, other: Operand, rounding_mode: str | None = None) -> Sym:
    if rounding_mode is None:
        return apply_scaling(ops.divide, x, other, floats=True)
    if rounding_mode == "floor":
        return apply_scaling(ops.floor_divide, x, other)
    dtype = common_dtype(x, other)
    if dtype in HALVES and (not isinstance(other, Sym) or other.type.size == 1):
        quotient = upcast_half(x.astype(dtype)) / (other.astype("f32") if isinstance(other, Sym) else other)
        return trunc(quotient).astype(dtype)
    dividend, divisor = promote_operands(x, other)
    if dtypes.is_float(dtype):
        return trunc(ops.divide(dividend, divisor))
    return ops.floor_divide(ops.subtract(dividend, fmod(x, other)), divisor)


@lowering("where")
def choose(condition: Sym, self: Operand, other: Operand) -> Sym:
    return where(condition, *promote_operands(self, other))


@lowering("masked_fill")
def masked_fill(x: Sym, mask: Sym, value: Operand) -> Sym:
    if isinstance(value, Sym):
        return where(mask, value.astype(x.dtype), x)
    return where(mask, value if dtypes.is_float(x.dtype) else convert_number(value, x.dtype), x)


@lowering("clamp", "clip", "clamp_min", "clamp_max")
def clamp(x: Sym, min: Operand | None = None, max: Operand | None = None) -> Sym:
    """An element that lies on a bound keeps its full gradient, which `maximum` would halve."""
    if isinstance(min, Sym) and isinstance(max, Sym) and is_tracked(min):
        # Bounds that meet get none from below.
        min = where(equal(*promote_operands(min, max)), detach_if_tracked(min), min)
    x = x.astype(common_dtype(x, *(bound for bound in (min, max) if bound is not None)))
    for bound, within, nearest in ((min, ops.greater_equal, ops.maximum), (max, ops.less_equal, ops.minimum)):
        if bound is not None:
            bound = bound.astype(x.dtype) if isinstance(bound, Sym) else convert_number(bound, x.dtype)
            x = where(within(x, bound), x, nearest(x, bound))
    return x


def _apply_fused(function: Callable[..., Sym], *xs: Sym) -> Sym:
    """One kernel, which rounds halves only at its end."""
    dtype = common_dtype(*xs)
    return function(*(x.astype(dtype).astype("f32" if dtype in HALVES else dtype) for x in xs)).astype(dtype)


@lowering("addcmul")
def addcmul(x: Sym, tensor1: Sym, tensor2: Sym, value: Number = 1) -> Sym:
    return _apply_fused(lambda x, a, b: x + scale_in_dtype(a, value) * b, x, tensor1, tensor2)


@lowering("addcdiv")
def addcdiv(x: Sym, tensor1: Sym, tensor2: Sym, value: Number = 1) -> Sym:
    return _apply_fused(lambda x, a, b: x + scale_in_dtype(a, value) / b, x, tensor1, tensor2)


@lowering("lerp")
def lerp(x: Sym, end: Sym, weight: Operand) -> Sym:
    """It steps from the nearer end, and so meets each exactly."""

    def between(a: Sym, b: Sym, w: Operand = weight) -> Sym:
        first, second = a + (b - a) * w, b - (b - a) * (1 - w)
        if isinstance(w, Sym):
            return where(ops.abs_(w) < 0.5, first, second)
        return first if abs(w) < 0.5 else second

    return _apply_fused(between, x, end, *([weight] if isinstance(weight, Sym) else []))


@lowering("nan_to_num")
def nan_to_num(x: Sym, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Sym:
    if not dtypes.is_float(x.dtype):
        return x
    largest = dtypes.FLOAT_FORMATS[x.dtype].largest
    y = where(ops.not_equal(x, x), nan or 0.0, x)
    y = where(equal(x, math.inf), largest if posinf is None else posinf, y)
    return where(equal(x, -math.inf), -largest if neginf is None else neginf, y)


@lowering("logaddexp")
def logaddexp(x: Sym, other: Sym) -> Sym:
    def combine(a: Sym, b: Sym) -> Sym:
        gap = where(logical_and(equal(a, b), equal(ops.abs_(a), math.inf)), 0.0, a - b)  # inf - inf is NaN
        return ops.maximum(a, b) + log1p(ops.exp(-ops.abs_(gap)))

    return _apply_fused(combine, x, other)


@lowering("xlogy")
def xlogy(x: Operand, other: Operand) -> Sym:
    builder = next(each.builder for each in (x, other) if isinstance(each, Sym))
    dtype = common_dtype(x, other, floats=True)
    factor, y = (a.astype(dtype) if isinstance(a, Sym) else fill_tensor(builder, (), a, dtype) for a in (x, other))
    # A factor of 0 hides a logarithm that is not finite, but not a NaN in y.
    return factor * log(where(logical_and(equal(factor, 0), ops.logical_or(y <= 0, equal(y, math.inf))), 1.0, y))
