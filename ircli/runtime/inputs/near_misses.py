"""Tells a tensor that was meant for an input, but is misnamed, from one that has nothing to do with the program."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from ircli.ir import Program
from ircli.ir.ports import tied_names
from ircli.runtime.inputs.optimizer_state import is_rate_name
from ircli.support.errors import InputError

_SHORTEST = 5  # characters; shorter names, such as `x` and `y`, are all one slip apart


def require_no_near_miss(programs: Sequence[Program], given: Collection[str], besides: Collection[str] = ()) -> None:
    """Raises InputError if a tensor that nothing reads is nearly named as an input that would go without it.

    The inputs in `besides` come from elsewhere.
    """
    tied = tied_names(programs)
    yielded = {output.name for program in programs for output in program.outputs}
    unread = [name for name in given if name not in tied and name not in yielded]
    if not unread:
        return
    lacking = [name for name, names in tied.items() if not any(each in given or each in besides for each in names)]
    # A later file may be meant to win over an earlier one, so another spelling counts even for an input that is given.
    spellings = {_letters(name): name for name in tied if len(name) >= _SHORTEST}
    index = _Index(lacking)
    for name in unread:
        if meant := index.near(name) or spellings.get(_letters(name)):
            entry = next(e for program in programs for e in program.inputs if e.name in tied[meant])
            message = f"{name!r} is given, but the program's input is named {meant!r}"
            raise InputError(message, entry.location, "rename the tensor, or take it out of its file")


class _Index:
    """Finds names that differ in case and punctuation, by a prefix such as `module.`, or by one slip of a letter."""

    def __init__(self, names: Sequence[str]) -> None:
        self._spellings = {_letters(name): name for name in names}
        self._names = {name: name for name in names}
        self._tails = {tail: name for name in names for tail in _tails(name)}
        self._rate = next(filter(is_rate_name, names), None)
        self._deletions: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            for key in _deletions(name):
                self._deletions[key].append(name)

    def near(self, name: str) -> str | None:
        slips = (other for key in _deletions(name) for other in self._deletions.get(key, ()))
        found: Iterable[str | None] = (
            self._spellings.get(_letters(name)),
            self._tails.get(name),
            *map(self._names.get, _tails(name)),
            self._rate if is_rate_name(name) else None,
            *(other for other in slips if _numbers(other) == _numbers(name)),  # layer 2 is no misspelt layer 3
        )
        return next(filter(None, found), None)


def _letters(name: str) -> str:
    """Numbers stay apart: `a.1.2` is not `a.12`."""
    return re.sub(r"(?<!\d)[\W_]+|[\W_]+(?!\d)", "", re.sub(r"[\W_]+", "_", name.casefold())) or name


def _numbers(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def _tails(name: str) -> Iterator[str]:
    return (name[found.end() :] for found in re.finditer("[./]", name))


def _deletions(name: str) -> list[str]:
    """Two names share one of these if a letter is added, dropped, changed or moved."""
    if len(name) < _SHORTEST:
        return []
    letters = _letters(name)[:200]
    return [letters, *(letters[:at] + letters[at + 1 :] for at in range(len(letters)))]
