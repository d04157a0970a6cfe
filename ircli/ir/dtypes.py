"""Element types, known by their short names."""

from __future__ import annotations

import math
import re
import sys
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ircli.support.errors import IllFormed, suggest

if TYPE_CHECKING:
    from fractions import Fraction

LONG_NAMES = {
    "bool": "bool",
    "u8": "uint8",
    "i8": "int8",
    "i16": "int16",
    "u32": "uint32",
    "i32": "int32",
    "i64": "int64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}
WIDTH = {"bool": 1, "u8": 1, "i8": 1, "i16": 2, "u32": 4, "i32": 4, "i64": 8}
WIDTH |= {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}

HALVES = ("f16", "bf16")


class FloatFormat(NamedTuple):
    digits: int  # binary, and significant
    smallest: float  # of the normal numbers
    largest: float


FLOAT_FORMATS = {
    "f16": FloatFormat(11, 2.0**-14, 65504.0),
    "bf16": FloatFormat(8, 2.0**-126, 2.0**128 - 2.0**120),
    "f32": FloatFormat(24, 2.0**-126, 2.0**128 - 2.0**104),
    "f64": FloatFormat(53, sys.float_info.min, sys.float_info.max),
}

# A literal operand has a weak type: it takes on the type of the tensors beside it.
WEAK = {"int": "i64", "float": "f32"}

_FLOATS = frozenset({"f16", "bf16", "f32", "f64", "float"})
_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()} | {short: short for short in LONG_NAMES}
_FRAMEWORK = re.compile(r"^(?:torch|paddle|numpy|np|jnp)\.")
_ORDER = ["bool", "int", "u8", "i8", "i16", "u32", "i32", "i64", "float", "f16", "bf16", "f32", "f64"]
_NEITHER_HOLDS_THE_OTHER = {
    ("u8", "i8"): "i16",
    ("i8", "u32"): "i64",
    ("i16", "u32"): "i64",
    ("u32", "i32"): "i64",
    ("f16", "bf16"): "f32",
}


def short_name(name: object) -> str | None:
    """For `f32`, `float32`, `FP32` or `torch.float32`. Widths must be given: `float` and `int` vary by framework."""
    if not isinstance(name, str):
        return None
    return _SHORT_NAMES.get(name) or _SHORT_NAMES.get(_FRAMEWORK.sub("", name.lower()).replace("fp", "f"))


def parse(name: object) -> str:
    if (short := short_name(name)) is None:
        raise IllFormed(f"unknown dtype {name!r}", hint=suggest(str(name).lower(), _SHORT_NAMES))
    return short


def is_float(dtype: str) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: str) -> bool:
    return dtype not in _FLOATS and dtype != "bool"


def concrete(dtype: str) -> str:
    return WEAK.get(dtype, dtype)


@cache
def promote(*dtypes: str) -> str:
    """The type in which mixed operands meet. As in PyTorch and JAX, an integer never widens a float."""
    result = "bool"
    for dtype in dtypes:
        low, high = sorted((result, dtype), key=_ORDER.index)
        result = _NEITHER_HOLDS_THE_OTHER.get((low, high), high)
    return concrete(result)


def bits(dtype: str) -> int:
    return 8 * WIDTH[concrete(dtype)]


def limits(dtype: str) -> tuple[int | float, int | float]:
    """The lowest and the highest value."""
    if not is_integer(dtype):
        return (False, True) if dtype == "bool" else (-math.inf, math.inf)
    lowest = 0 if dtype.startswith("u") else -(1 << (bits(dtype) - 1))
    return lowest, lowest + (1 << bits(dtype)) - 1


def exact_integers(dtype: str) -> tuple[int | float, int | float]:
    """The ends of the range in which `dtype` holds every integer."""
    if not is_float(dtype):
        return limits(dtype)
    highest = 1 << FLOAT_FORMATS[dtype].digits
    return -highest, highest


def convert(number: int | float, dtype: str) -> int | float:
    """The number as `dtype` holds it. Raises ValueError or OverflowError for an integer from NaN or infinity."""
    if dtype == "bool":
        return bool(number)
    if is_integer(dtype):
        lowest, highest = map(int, limits(dtype))
        return (int(number) - lowest) % (highest - lowest + 1) + lowest
    if dtype in ("f64", "float") or not math.isfinite(number):
        return float(number)
    digits, smallest, largest = FLOAT_FORMATS[dtype]
    step = math.ldexp(1, math.frexp(max(abs(number), smallest))[1] - digits)
    rounded = round(number / step) * step
    return math.copysign(rounded if abs(rounded) <= largest else math.inf, number)


def in_normal_range(number: int | float | Fraction, dtype: str) -> bool:
    """Whether `dtype` holds a finite number, give or take a rounding of its last digit."""
    if not is_float(dtype):
        lowest, highest = limits(dtype)
        return lowest <= number <= highest
    _, smallest, largest = FLOAT_FORMATS[concrete(dtype)]
    return number == 0 or smallest <= number <= largest or -largest <= number <= -smallest


def constant_value(number: int | float, dtype: str) -> int | float:
    """What a float constant stands for where arithmetic is exact.

    A half, or a number outside the dtype's normal range, is what the dtype makes of it. Any other is as written, so
    that a product with 0.1 and a division by 10 agree.
    """
    return number if dtype not in HALVES and in_normal_range(number, dtype) else convert(number, dtype)


def round_to_f32(number: float) -> float:
    return convert(number, "f32")
