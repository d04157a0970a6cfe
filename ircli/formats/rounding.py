"""Rounds or wraps a number as a dtype does, without numpy."""

from __future__ import annotations

import math
import struct

from ircli.ir import Number, dtypes

STRUCT_CODES = {"bool": "?", "u8": "B", "i8": "b", "i16": "h", "u32": "I", "i32": "i", "i64": "q"}
STRUCT_CODES |= {"f16": "e", "f32": "f", "f64": "d"}


def bits(dtype: str) -> int:
    return 8 * dtypes.WIDTH[dtype]


def limits(dtype: str) -> tuple[Number, Number]:
    """The lowest and the highest value."""
    if not dtypes.is_integer(dtype):
        return (False, True) if dtype == "bool" else (-math.inf, math.inf)
    lowest = 0 if dtype.startswith("u") else -(1 << (bits(dtype) - 1))
    return lowest, lowest + (1 << bits(dtype)) - 1


def fitted(number: Number, dtype: str) -> Number:
    """The number as `dtype` holds it. Raises ValueError or OverflowError for an integer from NaN or infinity."""
    if dtype == "bool":
        return bool(number)
    if dtypes.is_integer(dtype):
        lowest = int(limits(dtype)[0])
        return (int(number) - lowest) % (1 << bits(dtype)) + lowest
    if dtype == "bf16" and math.isfinite(number):
        step = 2.0 ** (max(math.frexp(number)[1], -125) - 8)  # eight significant bits, and f32's exponents
        return fitted(math.copysign(round(number / step) * step, number), "f32")
    code = "<" + STRUCT_CODES.get(dtype, "d")
    try:
        return float(struct.unpack(code, struct.pack(code, float(number)))[0])
    except OverflowError:
        return math.copysign(math.inf, number)
