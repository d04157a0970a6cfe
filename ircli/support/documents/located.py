"""Plain data that remembers where it was written, and checks on it that name the line."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ircli.support.documents.scalars import parse_count, parse_truth
from ircli.support.errors import InputError, Location, suggest
from ircli.support.limits import WHOLE_NUMBERS


class _Located:
    _places: dict[Any, Location | None] | None = None  # only for entries that are not at `location`

    def __init__(self, location: Location | None = None) -> None:
        self.location = location

    def where(self, key: object) -> Location | None:
        """The line of an entry, or of the container if there is no such entry."""
        return self._places.get(key, self.location) if self._places else self.location

    def _place(self, key: object, location: Location | None) -> None:
        if self._places is not None:
            self._places[key] = location
        elif location is not self.location:
            self._places = {key: location}


class Table(_Located, dict[Any, Any]):
    """A mapping that knows the line of each key."""

    def put(self, key: object, value: Any, location: Location | None) -> None:
        self[key] = value
        self._place(key, location)

    def add(self, key: object, value: Any, location: Location | None) -> None:
        """As `put`, for a key that must be new."""
        if key in self:
            first = self.where(key)
            hint = f"the first is on line {first.line}; keep one" if first and first.line else "keep one"
            raise InputError(f"{key!r} is given twice", location, hint)
        self.put(key, value, location)

    def allow(self, keys: Collection[str], what: str) -> None:
        """Refuses any other key."""
        for key in self:
            if key not in keys:
                raise InputError(f"unknown key {quote_value(key)} in {what}", self.where(key), suggest(key, keys))

    def require(self, key: str, what: str, example: str) -> Any:
        if self.get(key) is None:
            raise InputError(f"{what} needs the key {key!r}", self.location, f"add it, as in `{key}: {example}`")
        return self[key]

    def table(self, key: object, example: str) -> Table:
        """The mapping under `key`. One that is absent or null is empty."""
        value = self.get(key)
        return Table(self.where(key)) if value is None else as_table(value, f"`{key}`", self.where(key), example)

    def list(self, key: str, example: str) -> Items:
        """The list under `key`. One that is absent or null is empty."""
        value = self.get(key)
        if value is None:
            return Items(self.where(key))
        if not isinstance(value, Items):
            raise mismatch(f"`{key}`", "a list", value, self.where(key), f"write it as {example}")
        return value


class Items(_Located, list[Any]):
    """A list that knows the line of each entry."""

    def add(self, value: Any, location: Location | None) -> None:
        self._place(len(self), location)
        self.append(value)

    def located(self) -> list[tuple[Any, Location | None]]:
        return [(value, self.where(index)) for index, value in enumerate(self)]


def locate_data(value: Any, location: Location) -> Any:
    """Plain data as if it were all written at `location`."""
    if isinstance(value, Mapping):
        table = Table(location)
        table.update((key, locate_data(entry, location)) for key, entry in value.items())
        return table
    if isinstance(value, list | tuple):
        items = Items(location)
        items += [locate_data(entry, location) for entry in value]
        return items
    return value


def quote_value(value: object) -> str:
    """A value as a message quotes it."""
    if value is None:
        return "null"
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def mismatch(what: str, wanted: str, value: object, location: Location | None, hint: str | None = None) -> InputError:
    return InputError(f"{what} must be {wanted}, not {quote_value(value)}", location, hint)


def as_table(value: object, what: str, location: Location | None, example: str) -> Table:
    if not isinstance(value, Table):
        raise mismatch(what, "a mapping", value, location, f"write it as {example}")
    return value


def as_name(value: object, what: str, location: Location | None) -> str:
    if not isinstance(value, str):
        hint = "give one name" if isinstance(value, list | dict) else "put it in quotes if it is meant as a name"
        raise mismatch(what, "a name", value, location, hint)
    return value


def as_count(value: object, what: str, location: Location | None, least: int = 0) -> int:
    count = parse_count(value)
    if type(count) is not int or count < least:
        raise mismatch(what, f"an integer, {least} or more", value, location)
    return count


def as_counts(value: object, what: str, location: Location | None) -> tuple[int, ...]:
    counts = tuple(map(parse_count, value)) if isinstance(value, list) else None
    if counts is None or any(type(count) is not int or count < 0 for count in counts):
        raise mismatch(what, "a list of integers, 0 or more", value, location)
    return counts


def as_flag(value: object, what: str, location: Location | None) -> bool:
    flag = parse_truth(value)
    if not isinstance(flag, bool):
        raise mismatch(what, "true or false", value, location)
    return flag


def whole_number(text: str, location: Location | None, base: int = 10) -> int:
    if len(text) > 100 or (number := int(text, base)) not in WHOLE_NUMBERS:
        hint = "integers are signed, and have 64 bits"
        raise InputError(f"the number {quote_value(text)} is too large", location, hint)
    return number
