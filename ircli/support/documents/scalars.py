"""Other ways to write numbers and booleans. They count only where no name can stand."""

from __future__ import annotations

import re
from typing import Any

from ircli.support.limits import WHOLE_NUMBERS

_NUMBER = re.compile(
    r"[-+]?(?:(?P<integer>[0-9]+(?:_[0-9]{3})*)"
    r"|(?:[0-9]++\.?[0-9]*+|\.[0-9]+)(?:e[-+]?[0-9]+)?|\.?(?:inf|nan)|infinity)",
    re.IGNORECASE | re.ASCII,
)
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_LONGEST = 40  # characters
_EXACT = 1 << 53  # up to here, a float holds every integer


def parse_number(value: Any) -> Any:
    """The number that text such as "8", `1e-5` or `50_257` stands for. Anything else stays as it is."""
    if not isinstance(value, str) or len(value) > _LONGEST or not (found := _NUMBER.fullmatch(value.strip())):
        return value
    if found["integer"]:
        return int(value) if int(value) in WHOLE_NUMBERS else value
    return float(re.sub(r"\.(?=[iInN])", "", value))


def parse_count(value: Any) -> Any:
    """As `parse_number`, with `4.0` and `1e3` as integers."""
    if type(value) is int:
        return value
    number = parse_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) <= _EXACT else number


def parse_truth(value: Any) -> Any:
    """The boolean that text such as "true" or YAML 1.1's `yes` stands for. Anything else stays as it is."""
    return _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


def parse_literal(value: Any) -> Any:
    return parse_truth(parse_number(value))
