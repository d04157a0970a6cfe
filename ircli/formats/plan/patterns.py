"""The patterns of a plan, and the names that they are matched against."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import accumulate

from ircli.ir import Program
from ircli.ir.rewriting.calls import inline_written_calls
from ircli.support.errors import InputError, Location, suggest


def glob(pattern: str) -> re.Pattern[str]:
    """A pattern, ready for `fullmatch`. `*` is any text, dots included, and `?` is one character."""
    first, *rest = (re.escape(part).replace(r"\?", ".") for part in pattern.split("*"))
    # Taking the earliest place for each inner part never loses a match, and saves backtracking.
    inner = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + inner + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


class NameTable:
    """Names, to be matched by many patterns. Each is tried only on those that begin, or end, as it does."""

    def __init__(self, names: Iterable[str]) -> None:
        self._order = {name: index for index, name in enumerate(names)}
        self._forwards = sorted(self._order)
        self._backwards = sorted(name[::-1] for name in self._order)

    def find(self, pattern: str) -> list[str]:
        """The names that match, in their order."""
        parts = re.split(r"[*?]", pattern)
        heads, tails = _starting_with(self._forwards, parts[0]), _starting_with(self._backwards, parts[-1][::-1])
        if len(heads) <= len(tails):
            tried = [self._forwards[index] for index in heads]
        else:
            tried = [self._backwards[index][::-1] for index in tails]
        matches = pattern.__eq__ if len(parts) == 1 else glob(pattern).fullmatch
        return sorted(filter(matches, tried), key=self._order.__getitem__)

    def require(self, pattern: str, what: str, location: Location | None) -> list[str]:
        """As `find`, but there must be one."""
        if found := self.find(pattern):
            return found
        raise InputError(
            f"{pattern!r} matches no {what}", location, suggest(pattern, _names_like(pattern, self._order))
        )


def _starting_with(texts: Sequence[str], start: str) -> range:
    return range(bisect_left(texts, start), bisect_right(texts, start, key=lambda text: text[: len(start)]))


def _names_like(pattern: str, names: Collection[str]) -> set[str]:
    """The names to suggest. For `*.q.weight` only their ends are shown, since their long heads are not the fault."""
    if not pattern.startswith("*."):
        return set(names)
    count = pattern.count(".")
    return {"*." + ".".join(name.split(".")[-count:]) if name.count(".") >= count else name for name in names}


def inputs_by_name(program: Program) -> dict[str, list[int]]:
    """For each outside name or alias, the indices of the inputs that have it."""
    by_name: dict[str, list[int]] = {}
    for index, entry in enumerate(program.inputs):
        for name in (entry.name, *entry.aliases):
            by_name.setdefault(name, []).append(index)
    return by_name


@cache
def enclosing_modules(module: str) -> tuple[str, ...]:
    """`a`, `a.b`, `a.b.c` for the path `a.b.c`."""
    return tuple(accumulate(module.split("."), lambda outer, name: f"{outer}.{name}")) if module else ()


def module_paths(program: Program) -> list[str]:
    """Every module that holds an op, directly or not, in order of first use and each before those inside it."""
    modules = dict.fromkeys(op.origin.module for op in program.walk())
    return list(dict.fromkeys(path for module in modules for path in enclosing_modules(module)))


def recompute_policies(program: Program, entries: Collection[str]) -> set[str]:
    """The entries of `train.recompute` that are no patterns. A module of that very name wins."""
    policies = {"selective", "full"}.intersection(entries)
    return policies and policies.difference(module_paths(inline_written_calls(program)))
