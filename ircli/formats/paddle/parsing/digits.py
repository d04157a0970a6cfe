"""Printing keeps six digits of a float, and Paddle passes most integer constants as floats."""

from __future__ import annotations

import math
from functools import cache

from ircli.formats.paddle.parsing.dump import Declared, Record, input_name, walk
from ircli.ir import Attrs, dtypes
from ircli.ir.attrs import as_tuple
from ircli.support.errors import InputError, Location

# How the limits of i32 and i64 are printed. They stand for absent bounds, and fill masks.
LIMITS = {"2.14748e+09": 2.0**31, "9.22337e+18": 2.0**63}
_HINT = "read the model's .json, which holds every digit, or write the number out in the dump, with no exponent"


def check_digits(records: list[Record], file: str) -> None:
    """Refuses an op that makes integers of a number of more than six digits, its own or a constant operand's."""
    constants: dict[str | None, frozenset[float]] = {None: frozenset()}  # the rounded numbers that each is made of
    for record in walk(records):
        rounded = _rounded_numbers(record.traits.attrs).union(*(constants.get(id_, ()) for id_ in record.operands))
        result = record.types[0] if record.types else None
        if rounded and isinstance(result, Declared) and dtypes.is_integer(result.dtype):
            limit = -dtypes.limits(result.dtype)[0] if result.dtype in ("i32", "i64") else math.inf
            if abs(least := min(rounded, key=abs)) < limit:
                message = f"{record.title}: the integer {least:.6g} may have lost digits in printing"
                raise InputError(message, Location(file, record.line), _HINT)
        elif not input_name(record) and all(id_ in constants for id_ in record.operands):
            constants.update(dict.fromkeys(record.results, rounded))


@cache
def _rounded_numbers(attrs: Attrs) -> frozenset[float]:
    numbers = (each for value in attrs.values() for each in as_tuple(value))
    return frozenset(number for number in numbers if isinstance(number, float) and 1e6 <= abs(number) < math.inf)
