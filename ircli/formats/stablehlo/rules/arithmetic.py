"""Arithmetic, comparisons and conversions. The ops that ircli has under another name are in the spec."""

from __future__ import annotations

import math

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.bits import total_order
from ircli.formats.stablehlo.spec import SPEC
from ircli.formats.stablehlo.syntax import HELD_AS_SIGNED
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym, dtypes, lookup
from ircli.ops import elementwise as ops
from ircli.ops.nn import upcast_half


def _one_to_one(name: str) -> None:
    kind = lookup(SPEC["one_to_one"][name])
    logical = lookup(SPEC["on_truth_values"].get(name, kind.name))
    lowering(name, elementwise=True)(lambda op, *xs: op.builder.call(logical if op.dtype == "bool" else kind, *xs))


for _name in SPEC["one_to_one"]:
    _one_to_one(_name)


def _quotient(x: Sym, y: Sym) -> Sym:
    """Of integers, rounded towards zero. Dividing by zero sets all bits, as in XLA."""
    quotient = ops.floor_divide(x, y)
    if not x.dtype.startswith("u"):
        rounded_down = ops.logical_and(ops.not_equal(quotient * y, x), ops.logical_xor(x < 0, y < 0))
        quotient = quotient + rounded_down.astype(x.dtype)
    return ops.where(ops.equal(y, 0), dtypes.convert(-1, x.dtype), quotient)


@lowering("stablehlo.divide", elementwise=True)
def _(op: Use, x: Sym, y: Sym) -> Sym:
    return x / y if dtypes.is_float(x.dtype) else _quotient(x, y)


@lowering("stablehlo.remainder", elementwise=True)
def _(op: Use, x: Sym, y: Sym) -> Sym:
    """The result has the sign of x, where ircli's has that of y."""
    if dtypes.is_integer(x.dtype):
        return x - _quotient(x, y) * y
    magnitude = ops.remainder(ops.where(x < 0, -x, x), ops.abs_(y))
    return ops.where(x < 0, -magnitude, ops.where(ops.equal(magnitude, x), x, magnitude))  # -0 stays


def sign(x: Sym) -> Sym:
    """That of -0 is -0."""
    return ops.where(ops.equal(x, 0), ops.stop_gradient(x), ops.sign(x)) if dtypes.is_float(x.dtype) else ops.sign(x)


lowering("stablehlo.sign", elementwise=True)(lambda op, x: sign(x))


@lowering("stablehlo.power", elementwise=True)
def _(op: Use, x: Sym, y: Sym) -> Sym:
    """The kernels take a power of 0.5 for a square root, which of -inf is NaN."""
    return ops.power(ops.where(ops.equal(x, -math.inf), math.inf, x) if y.number == 0.5 else x, y)


@lowering("stablehlo.clamp", elementwise=True)
def _(op: Use, low: Sym, x: Sym, high: Sym) -> Sym:
    return ops.clip(x, low, high)


@lowering("stablehlo.round_nearest_afz", elementwise=True)
def _(op: Use, x: Sym) -> Sym:
    # Adding a half before rounding down would carry the float just below a half over to 1.
    floor = ops.floor(magnitude := ops.abs_(x))
    return sign(x) * ops.where(magnitude - floor >= 0.5, floor + 1.0, floor)


lowering("stablehlo.is_finite", elementwise=True)(lambda op, x: ops.abs_(x) < math.inf)
lowering("chlo.is_inf", elementwise=True)(lambda op, x: ops.equal(ops.abs_(x), math.inf))
lowering("chlo.is_pos_inf", elementwise=True)(lambda op, x: ops.equal(x, math.inf))
lowering("chlo.is_neg_inf", elementwise=True)(lambda op, x: ops.equal(x, -math.inf))


@lowering("stablehlo.compare", elementwise=True)
def _(op: Use, x: Sym, y: Sym) -> Sym:
    if op.written.operand_types[0].element in HELD_AS_SIGNED:
        x, y = (ops.bitwise_xor(side, dtypes.limits(side.dtype)[0]) for side in (x, y))
    elif op.attrs.get("compare_type") == "TOTALORDER" and dtypes.is_float(x.dtype):
        x, y = total_order(x), total_order(y)
    return lookup(SPEC["comparisons"][op.attr("comparison_direction")])(x, y)


def convert_dtype(x: Sym, dtype: str) -> Sym:
    """As in XLA, a float beyond an integer's range becomes the nearest limit, and NaN becomes 0."""
    if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
        return x.astype(dtype)
    # Both bounds are exact in f32, where the highest integer itself need not be.
    (lowest, highest), x = dtypes.limits(dtype), upcast_half(x)
    beyond = float(highest + 1)
    within = ops.where(x < beyond, ops.maximum(x, float(lowest)), 0.0)
    return ops.where(x >= beyond, highest, within.astype(dtype))


@lowering("stablehlo.convert", elementwise=True)
def _(op: Use, x: Sym) -> Sym:
    source, target = op.written.operand_types[0].element, op.written.result_types[0].element
    if "ui64" in (source, target) and (dtypes.is_float(x.dtype) or dtypes.is_float(op.dtype)):
        raise Unsupported("between ui64 and floats")
    if source == "ui16":
        x = ops.bitwise_and(x.astype("i32"), 0xFFFF)
    if target == "ui16":
        x = ops.clip(convert_dtype(x, "i32"), 0, 0xFFFF) if dtypes.is_float(x.dtype) else x.astype("i32")
    return convert_dtype(x, op.dtype)


# The bits of the exponent, and those of the mantissa.
_FORMATS = {dtype: (dtypes.bits(dtype) - form.digits, form.digits - 1) for dtype, form in dtypes.FLOAT_FORMATS.items()}


@lowering("stablehlo.reduce_precision", elementwise=True)
def _(op: Use, x: Sym) -> Sym:
    if "format" in op.attrs:
        exponent, mantissa = map(int, op.attr("format").removeprefix("e").split("m"))
    else:
        exponent, mantissa = op.attr("exponent_bits"), op.attr("mantissa_bits")
    own_exponent, own_mantissa = _FORMATS[x.dtype]
    wanted = (min(exponent, own_exponent), min(mantissa, own_mantissa))
    if wanted == _FORMATS[x.dtype]:
        return x
    dtype = next((dtype for dtype, format_ in _FORMATS.items() if format_ == wanted), None)
    if dtype is None or dtypes.bits(dtype) > dtypes.bits(x.dtype):
        raise Unsupported("to a format that is no dtype")
    rounded = x.astype(dtype).astype(x.dtype)
    if wanted[0] == own_exponent:
        return rounded
    # A narrower exponent has no subnormals here. The bound is the least number that rounds up to a normal one.
    least = 2.0 ** (2 - 2 ** (exponent - 1)) * (1 - 2.0 ** -(mantissa + 2))
    return ops.where(ops.abs_(x) < least, rounded * 0.0, rounded)
