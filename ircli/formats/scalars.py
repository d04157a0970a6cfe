"""The other spellings of numbers and truth values. They count only where no name can stand."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ircli.ir import Attrs, IllFormed, OpDef
from ircli.ir.attrs import Attr
from ircli.ir.limits import WHOLE_NUMBERS

_NUMBER = re.compile(
    r"[-+]?(?:(?P<whole>[0-9]+(?:_[0-9]{3})*)|(?:[0-9]++\.?[0-9]*+|\.[0-9]+)(?:e[-+]?[0-9]+)?|\.?(?:inf|nan)|infinity)",
    re.IGNORECASE | re.ASCII,
)
_TRUTHS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_LONGEST = 40  # characters
_EXACT = 1 << 53  # up to here, a float holds every whole number


def spelled_number(value: Any) -> Any:
    """The number that text such as "8", `1e-5` or `50_257` spells. Anything else stays as it is."""
    if not isinstance(value, str) or len(value) > _LONGEST or not (found := _NUMBER.fullmatch(value.strip())):
        return value
    if found["whole"]:
        return int(value) if int(value) in WHOLE_NUMBERS else value
    return float(re.sub(r"\.(?=[iInN])", "", value))


def spelled_count(value: Any) -> Any:
    """As `spelled_number`, with `4.0` and `1e3` as whole numbers."""
    if type(value) is int:
        return value
    number = spelled_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) <= _EXACT else number


def spelled_truth(value: Any) -> Any:
    """The truth value that text such as "true" or YAML 1.1's `yes` spells. Anything else stays as it is."""
    return _TRUTHS.get(value.lower(), value) if isinstance(value, str) else value


def spelled_literal(value: Any) -> Any:
    return spelled_truth(spelled_number(value))


def respelled(kind: OpDef, attrs: Attrs, ndim: int) -> Attrs:
    """The attributes, each in a spelling that the op takes. One that has no such spelling stays, for the error."""
    changed = {}
    for key, value in attrs.items():
        attr = kind.attrs.get(key)
        if attr and value is None and attr.default != "none" and _takes(attr, "none", ndim):
            hint = f"write `none`, or leave it out to have {attr.default}"
            raise IllFormed(f"a null {key} could mean `none` or the default", hint=hint)
        if attr and value is not None and not _takes(attr, value, ndim):
            others = (_each(spell, value) for spell in (spelled_literal, spelled_count))
            changed[key] = next((other for other in others if _takes(attr, other, ndim)), _each(_quoted_count, value))
    return Attrs(attrs | changed) if changed else attrs


def _quoted_count(value: Any) -> Any:
    """Named sizes may stand beside the numbers, and are looked up later."""
    return number if type(number := spelled_number(value)) is int else value


def _takes(attr: Attr, value: Any, ndim: int) -> bool:
    try:
        attr.convert(value, ndim)
    except (TypeError, ValueError, OverflowError, IllFormed):
        return False
    return True


def _each(spell: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Attrs):
        return Attrs({key: _each(spell, entry) for key, entry in value.items()})
    return tuple(_each(spell, entry) for entry in value) if isinstance(value, tuple) else spell(value)
