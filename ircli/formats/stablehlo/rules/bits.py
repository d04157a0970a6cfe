"""Ops on the bits of numbers. Random numbers are made of these."""

from __future__ import annotations

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym, dtypes
from ircli.ops import elementwise as ops
from ircli.ops.bitwise import bitcast, right_shift
from ircli.ops.creation import arange


def _pick_signed_dtype(dtype: str) -> str:
    return f"i{dtypes.bits(dtype)}"


def _reinterpret_bits(x: Sym, dtype: str) -> Sym:
    if x.dtype == dtype or (dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype)):
        return x.astype(dtype)
    return bitcast(x, source=x.dtype, target=dtype)


def total_order(x: Sym) -> Sym:
    """Integers that order floats from -NaN over -0 and +0 to +NaN."""
    pattern = _reinterpret_bits(x, _pick_signed_dtype(x.dtype))
    return ops.where(pattern < 0, ops.bitwise_xor(pattern, dtypes.limits(pattern.dtype)[1]), pattern)


@lowering("stablehlo.bitcast_convert", elementwise=True)
def _(op: Use, x: Sym) -> Sym:
    if dtypes.bits(x.dtype) != dtypes.bits(op.dtype) or "bool" in (x.dtype, op.dtype):
        raise Unsupported("between widths")
    return _reinterpret_bits(x, op.dtype)


@lowering("chlo.next_after", elementwise=True)
def _(op: Use, x: Sym, towards: Sym) -> Sym:
    """Neighbouring floats of one sign have neighbouring bits."""
    pattern = _reinterpret_bits(x, _pick_signed_dtype(x.dtype))
    stepped = ops.where(ops.equal(x < towards, x > 0), pattern + 1, pattern - 1)
    least = ops.bitwise_and(_reinterpret_bits(towards, pattern.dtype), dtypes.limits(pattern.dtype)[0]) + 1
    moved = _reinterpret_bits(ops.where(ops.equal(x, 0), least, stepped), x.dtype)
    return ops.where(ops.logical_or(x < towards, x > towards), moved, ops.maximum(x, towards))  # equal, or NaN


@lowering("stablehlo.shift_right_arithmetic", elementwise=True)
def _(op: Use, x: Sym, count: Sym) -> Sym:
    signed = _pick_signed_dtype(x.dtype)
    return right_shift(x.astype(signed), count.astype(signed)).astype(x.dtype)


def _shift_in_zeros(x: Sym, count: Sym) -> Sym:
    if x.dtype.startswith("u"):
        return right_shift(x, count)
    halved = ops.bitwise_and(right_shift(x, 1), dtypes.limits(x.dtype)[1])
    return ops.where(ops.equal(count, 0), x, right_shift(halved, count - 1))


lowering("stablehlo.shift_right_logical", elementwise=True)(lambda op, x, count: _shift_in_zeros(x, count))


def _every_shift(x: Sym) -> Sym:
    """x shifted right by each count below its width, along a new last dimension."""
    return _shift_in_zeros(x.reshape((*x.shape, 1)), x.builder.call(arange, size=dtypes.bits(x.dtype), dtype=x.dtype))


lowering("stablehlo.popcnt", elementwise=True)(lambda op, x: ops.bitwise_and(_every_shift(x), 1).sum([x.ndim]))
lowering("stablehlo.count_leading_zeros", elementwise=True)(
    lambda op, x: ops.equal(_every_shift(x), 0).astype(x.dtype).sum([x.ndim])
)
