"""Attributes of ops: the kinds that an op can declare, and their canonical values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any, NamedTuple

from ircli.ir import dtypes
from ircli.ir.boxes import Box
from ircli.support.errors import IllFormed
from ircli.support.limits import WHOLE_NUMBERS

Number = bool | int | float
_SCALARS = frozenset({int, float, bool, str, type(None)})
REQUIRED: Any = type("Required", (), {"__repr__": lambda self: "required"})()


class Attrs(dict[str, Any]):
    """An op's attributes: complete, canonical, hashable, and never changed."""

    __slots__ = ("_hash", "_text")
    _hash: int
    _text: str

    def __hash__(self) -> int:  # type: ignore[override]
        try:
            return self._hash
        except AttributeError:
            self._hash = hash(frozenset(self.items()))
            return self._hash

    def __eq__(self, other: object) -> bool:
        """Python takes 1, 1.0 and True for equal, and 0.0 and -0.0. A cache of attributes must not."""
        if self is other:
            return True
        if type(other) is not Attrs:
            return super().__eq__(other)
        if not dict.__eq__(self, other):
            return False
        return all(map(is_, self.values(), map(other.get, self))) or self._as_text() == other._as_text()

    def _as_text(self) -> str:
        if not hasattr(self, "_text"):
            self._text = repr(sorted(self.items()))
        return self._text

    def __ne__(self, other: object) -> bool:
        return not self == other


class NamedSize(int):
    """A size that remembers its name in `dims`, or its expression, so that a written program can still be resized."""

    name: str

    def __new__(cls, size: int, name: str) -> NamedSize:
        self = super().__new__(cls, size)
        self.name = name
        return self


class Transfer(NamedTuple):
    """One message of an `exchange`: a box of operand or result number `tensor`."""

    peer: int
    box: Box
    tensor: int = 0


class Attr(NamedTuple):
    """A kind of attribute. `convert` takes a value and the first operand's number of dimensions.

    It returns the canonical value, or raises ValueError or TypeError.
    """

    what: str
    convert: Callable[[Any, int], Any]
    default: Any = REQUIRED

    def __call__(self, default: Any) -> Attr:
        """The same kind, optional. With a default of None the attribute may be absent."""
        return self._replace(default=default)


def freeze(value: Any) -> Any:
    """A hashable equal of a value made of lists and mappings."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, (list, tuple)):
        return tuple(value) if _SCALARS.issuperset(map(type, value)) else tuple(map(freeze, value))
    if isinstance(value, (dict, Mapping)):
        return Attrs({key: freeze(entry) for key, entry in value.items()})
    return value


def as_tuple(value: Any) -> tuple[Any, ...]:
    """An attribute that is one entry, or a list of them."""
    return value if isinstance(value, tuple) else (value,)


def _of_type(*types: type) -> Callable[[Any, int], Any]:
    def convert(value: Any, ndim: int = 0) -> Any:
        if type(value) is NamedSize:
            value = int(value)
        if type(value) not in types:
            raise TypeError
        if type(value) is int and value not in WHOLE_NUMBERS:
            raise OverflowError
        return value

    return convert


_int = _of_type(int)


def _sequence(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        raise TypeError
    return value


def _ints(value: Any, ndim: int = 0) -> tuple[int, ...]:
    entries = as_tuple(value)
    if set(map(type, entries)) == {int} and min(entries) in WHOLE_NUMBERS and max(entries) in WHOLE_NUMBERS:
        return tuple(entries)  # a group may have thousands
    return tuple([_int(entry, 0) for entry in entries])


def _at_least(least: int, convert: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    def check_least(value: Any, ndim: int) -> Any:
        result = convert(value, ndim)
        if any(entry < least for entry in _ints(result)):
            raise ValueError
        return result

    return check_least


def _axis(value: Any, ndim: int) -> int:
    if not -ndim <= _int(value, 0) < ndim:
        raise IllFormed(f"axis {value} is outside a tensor of {ndim} dimensions")
    return int(value) % ndim


def _ordered_axes(value: Any, ndim: int) -> tuple[int, ...]:
    axes = tuple(_axis(entry, ndim) for entry in _ints(value))
    if len(set(axes)) != len(axes):
        raise IllFormed(f"{list(value)} names an axis twice")
    return axes


def _axes(value: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if value == "all" else tuple(sorted(_ordered_axes(value, ndim)))


def _pairs(value: Any, ndim: int = 0) -> tuple[tuple[int, int], ...]:
    pairs = (_ints(entry) if isinstance(entry, tuple) else _ints(entry) * 2 for entry in as_tuple(value))
    result = tuple((low, high) for low, high in pairs)
    if any(low < 0 or high < 0 for low, high in result):
        raise ValueError
    return result


def _ranks(value: Any, ndim: int) -> tuple[int, ...]:
    ranks = _ints(_sequence(value))
    if not ranks or min(ranks) < 0 or len(set(ranks)) != len(ranks):
        raise ValueError
    return ranks


def _transfers(value: Any, ndim: int) -> tuple[Transfer, ...]:
    parts = (Transfer(**part) if isinstance(part, Mapping) else Transfer(*part) for part in _sequence(value))
    return tuple(
        Transfer(COUNT.convert(peer, 0), _pairs(tuple(map(_sequence, box))), COUNT.convert(tensor, 0))
        for peer, box, tensor in parts
    )


def one_of(*choices: str) -> Attr:
    def convert(value: Any, ndim: int) -> str:
        return choices[choices.index(value)]

    return Attr(f"one of {', '.join(choices)}", convert)


_number = _of_type(bool, int, float)

BOOL = Attr("true or false", _of_type(bool))
INT = Attr("an integer", _int)
COUNT = Attr("an integer, 0 or more", _at_least(0, _int))
POSITIVE = Attr("an integer, 1 or more", _at_least(1, _int))
INTS = Attr("a list of integers", _ints)
SIZES = Attr("a list of sizes", _at_least(0, _ints))
STEPS = Attr("one or a list of positive integers", _at_least(1, _ints))
PAIRS = Attr("a list of [before, after] pairs, 0 or more", _pairs)
FLOAT = Attr("a number", lambda value, ndim: float(_of_type(int, float)(value, 0)))
NUMBER = Attr("a number or a truth value", _number)
NUMBERS = Attr("a flat list of numbers", lambda value, ndim: tuple(_number(x, 0) for x in _sequence(value)))
STRING = Attr("a string", _of_type(str))
DTYPE = Attr("a dtype", lambda value, ndim: dtypes.parse(value))
AXIS = Attr("an axis", _axis)
AXES = Attr("an axis or a list of axes", _axes)
ORDERED_AXES = Attr("a list of axes", _ordered_axes)
RANKS = Attr("a group's name or a list of different ranks", _ranks)
TRANSFERS = Attr("a list of {peer, box}", _transfers)
