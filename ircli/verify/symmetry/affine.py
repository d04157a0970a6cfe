"""Integers that depend on where a rank lies in its class: a constant plus a multiple of each coordinate.

Every operation gives what holds for all coordinates at once, or raises NotUniform.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

Variable = tuple[str, int]  # a name, and how many values it takes from 0 on
Slopes = tuple[tuple[Variable, int], ...]


class NotUniform(Exception):
    """The ranks of a class cannot be followed as one."""


class Affine:
    """Never a plain constant, which is an int. Interned, so two are equal only if they are for all coordinates."""

    __slots__ = ("base", "high", "low", "slopes")

    def __init__(self, base: int, slopes: Slopes) -> None:
        self.base, self.slopes = base, slopes
        self.low = base + sum(min(slope, 0) * (size - 1) for (_, size), slope in slopes)
        self.high = base + sum(max(slope, 0) * (size - 1) for (_, size), slope in slopes)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Affine):
            return _affine(self.base + other, self.slopes)
        return _affine(self.base + other.base, _sum(self.slopes, other.slopes))

    def __mul__(self, factor: int) -> Any:
        if not isinstance(factor, int):
            raise NotUniform
        return _affine(self.base * factor, tuple([(name, slope * factor) for name, slope in self.slopes if factor]))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def _leave_affine(self, *_: object) -> NoReturn:
        raise NotUniform

    __index__ = __abs__ = __pow__ = __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _leave_affine
    __rdivmod__ = _leave_affine

    def __divmod__(self, period: int) -> tuple[Any, Any]:
        return self // period, self % period

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: int) -> Any:
        return self * -1 + other

    def __mod__(self, period: int) -> Any:
        rest = _affine(self.base % period, tuple([entry for entry in self.slopes if entry[1] % period]))
        if isinstance(rest, Affine) and not 0 <= rest.low <= rest.high < period:
            raise NotUniform
        return rest

    def __floordiv__(self, period: int) -> Any:
        multiple = self - self % period
        if isinstance(multiple, int):
            return multiple // period
        return _affine(multiple.base // period, tuple([(name, slope // period) for name, slope in multiple.slopes]))

    def __lt__(self, other: Any) -> bool:
        is_parallel = type(other) is Affine and other.slopes == self.slopes
        return self.base < other.base if is_parallel else _negative(self - other)

    def __gt__(self, other: Any) -> bool:
        return _negative(other - self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __repr__(self) -> str:
        terms = [name if slope == 1 else f"{slope}*{name}" for (name, _), slope in self.slopes]
        return "+".join(terms + [str(self.base)] * bool(self.base))


@cache
def _affine(base: int, slopes: Slopes) -> Any:
    return Affine(base, slopes) if slopes else base


@cache
def _sum(first: Slopes, second: Slopes) -> Slopes:
    total = dict(first)
    for name, slope in second:
        total[name] = total.get(name, 0) + slope
    return tuple(sorted(entry for entry in total.items() if entry[1]))


def _negative(number: Any) -> bool:
    if not isinstance(number, Affine):
        return bool(number < 0)
    if number.low < 0 <= number.high:
        raise NotUniform
    return number.high < 0


def may_equal(first: Any, second: Any) -> bool:
    """False only if the two differ at all coordinates. None equals only itself."""
    if first is None or second is None:
        return first is second
    difference = first - second
    return difference.low <= 0 <= difference.high if isinstance(difference, Affine) else bool(difference == 0)


def coordinate(name: str, size: int) -> Any:
    return _affine(0, (((name, size), 1),)) if size > 1 else 0


def substitute(value: Any, known: Mapping[str, int]) -> Any:
    """A number, or nested tuples of them, where some coordinates are known."""
    if isinstance(value, tuple):
        return tuple([substitute(part, known) for part in value])
    if not isinstance(value, Affine):
        return value
    base = value.base + sum(slope * known[name] for (name, _), slope in value.slopes if name in known)
    return _affine(base, tuple([entry for entry in value.slopes if entry[0][0] not in known]))


def drop_primes(value: Any) -> Any:
    """The same with each coordinate `a'` renamed to `a`."""
    if isinstance(value, tuple):
        return tuple(map(drop_primes, value))
    if not isinstance(value, Affine):
        return value
    return sum((coordinate(name.rstrip("'"), size) * slope for (name, size), slope in value.slopes), value.base)


def names_in(value: Any) -> set[str]:
    if isinstance(value, tuple):
        return set().union(*[names_in(part) for part in value if type(part) is not int])
    return {name for (name, _), _ in value.slopes} if isinstance(value, Affine) else set()
