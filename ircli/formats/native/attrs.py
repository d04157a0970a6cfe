"""An op's attributes in the other notations that files have for numbers and truth values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ircli.ir import Attrs, IllFormed, OpDef
from ircli.ir.attrs import Attr
from ircli.support.documents.scalars import parse_count, parse_literal, parse_number


def normalize_attrs(kind: OpDef, attrs: Attrs, ndim: int) -> Attrs:
    """The attributes, each in a notation that the op takes. One that has none stays, for the error."""
    changed = {}
    for key, value in attrs.items():
        attr = kind.attrs.get(key)
        if attr and value is None and attr.default != "none" and _accepts(attr, "none", ndim):
            hint = f"write `none`, or leave it out to have {attr.default}"
            raise IllFormed(f"a null {key} could mean `none` or the default", hint=hint)
        if attr and value is not None and not _accepts(attr, value, ndim):
            others = (_map_leaves(parse, value) for parse in (parse_literal, parse_count))
            changed[key] = next(
                (other for other in others if _accepts(attr, other, ndim)), _map_leaves(_quoted_count, value)
            )
    return Attrs(attrs | changed) if changed else attrs


def _quoted_count(value: Any) -> Any:
    """Named sizes may stand beside the numbers, and are looked up later."""
    return number if type(number := parse_number(value)) is int else value


def _accepts(attr: Attr, value: Any, ndim: int) -> bool:
    try:
        attr.convert(value, ndim)
    except (TypeError, ValueError, OverflowError, IllFormed):
        return False
    return True


def _map_leaves(parse: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Attrs):
        return Attrs({key: _map_leaves(parse, entry) for key, entry in value.items()})
    return tuple(_map_leaves(parse, entry) for entry in value) if isinstance(value, tuple) else parse(value)
