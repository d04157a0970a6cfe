"""Locations, and the errors that ircli shows to its users."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from ircli.support.text import escape_controls

_KEPT = 1000  # characters at each end of a message's line


class Location(NamedTuple):
    """A line of a file. Line 0 stands for the file as a whole. A module's line serves each `instance` of it."""

    file: str
    line: int = 0
    instance: str = ""

    def __str__(self) -> str:
        return escape_controls(f"{self.file}:{self.line}" if self.line else self.file)

    @property
    def with_instance(self) -> str:
        return f"{self} in {escape_controls(self.instance)}" if self.instance else str(self)


def prefix_instance(location: Location | None, message: str) -> str:
    return f"in {escape_controls(location.instance)}: {message}" if location and location.instance else message


def prefix_location(location: Location | None, message: str) -> str:
    return f"{location}: {prefix_instance(location, message)}" if location else message


class IrcliError(Exception):
    """A problem that is told to the user as one message: where, what, and what to do."""

    exit_code = 2

    def __init__(self, message: str, location: Location | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.hint = hint

    def at(self, location: Location | None) -> Self:
        """Supplies the location, unless the error already knows a closer one."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        text = prefix_location(self.location, self.message) + (f"\n  hint: {self.hint}" if self.hint else "")
        return "\n".join(map(_shorten_line, text.split("\n")))


def _shorten_line(line: str) -> str:
    """A message quotes its input, in which one name or number may be of any length."""
    return line if len(line) <= 2 * _KEPT else f"{line[:_KEPT]} ... {line[-_KEPT:]}"


class InputError(IrcliError):
    """Bad usage, or input that cannot be read or used."""


class IllFormed(InputError):
    """A program that parses, but has a wrong operand, attribute or type."""


class IllFormedRank(IllFormed):
    """An ill-formed rank program. That is a failed check, not bad input."""

    exit_code = 1
    rank: int


class NoMeaning(InputError):
    """A program that can be partitioned, but cannot be written out for one device."""


class CheckFailed(IrcliError):
    """Rank programs that are ill typed, hang, or disagree."""

    exit_code = 1


class Undecided(IrcliError):
    """A budget, or a limit on an increase, that could be neither confirmed nor refuted."""

    exit_code = 3


class InternalError(IrcliError):
    """A fault in ircli itself."""

    exit_code = 70


class IrcliWarning(UserWarning):
    """Something that is probably a mistake, but does not stop the work. A `module` stands for all of its layers."""

    def __init__(self, code: str, message: str, location: Location | None = None, module: str = "") -> None:
        super().__init__(code, message, location, module)
        self.code, self.module = code, module
        self.message = escape_controls(f"in {module}: {message}" if module else message)
        self.location = location._replace(instance="") if location and module else location

    def __str__(self) -> str:
        return prefix_location(self.location, f"{self.message} [{self.code}]")


def suggest(name: object, known: Iterable[str]) -> str:
    """A hint for a name that is not among the `known` ones."""
    from difflib import get_close_matches
    from unicodedata import normalize

    names, written = sorted(known), str(name)[:_KEPT]
    folded = normalize("NFKC", written).casefold()
    if close := get_close_matches(written, names, n=3) or [each for each in names if each.casefold() == folded]:
        return f"did you mean {' or '.join(map(repr, close))}?"
    if not names:
        return "there are none to choose from"
    return f"choose from {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}"


class RankFault(CheckFailed):
    """A fault of rank programs, with a stable `code` and the ranks concerned. Its hint may cite a `rule`."""

    rule: str | None = None

    def __init__(
        self, code: str, message: str, ranks: Iterable[int], location: Location | None, hint: str | None = None
    ) -> None:
        super().__init__(message, location, hint)
        self.code = code
        self.ranks = tuple(sorted(set(ranks)))
