"""Names that differ only in their numbers, as one label: `layers.*.mlp`, or `layers.{0-3}.mlp` for some of them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from os.path import commonprefix
from typing import TypeVar

from ircli.support.text import format_ranks

T = TypeVar("T")

_split = re.compile(r"([0-9]{1,9})").split  # text at the even places, and numbers at the odd ones
_FEW = 8


@cache
def group_label(module: str) -> str:
    """`layers.3.mlp` as `layers.*.mlp`, and `block_3/mlp` as `block_*/mlp`.

    A module that is named after its class drops its number, since Paddle gives the first of them none.
    """
    return star_indices(re.sub(r"(?<![^./])([A-Z]\w*)_\d+(?![^./])", r"\1", module))


def star_indices(name: str) -> str:
    """A pattern for the names that differ from this one only in a layer's number."""
    return re.sub(r"(?<![^._/])\d+(?![^./])", "*", name)


class Families:
    """A number is an index if it stands alone between dots, or takes many values. So `fc1` stays apart from `fc2`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._numbers: defaultdict[Hashable, set[str]] = defaultdict(set)
        for parts in map(_split, names):
            for place in range(1, len(parts), 2):
                self._numbers[*parts[::2], place].add(parts[place])

    def grouped(
        self, entries: Iterable[T], name: Callable[[T], str] = str, kind: Callable[[T], Hashable] = type
    ) -> list[tuple[str, list[T]]]:
        """The entries of one `kind` whose names differ only in indices, each group with its label."""
        groups: dict[Hashable, list[T]] = {}
        for entry in entries:
            groups.setdefault((self._without_indices(name(entry)), kind(entry)), []).append(entry)
        return [(self.label(list(map(name, group))), group) for group in groups.values()]

    def label(self, names: Sequence[str]) -> str:
        rows = list(map(_split, names))
        parts = rows[0].copy()
        if any(row[::2] != parts[::2] for row in rows):
            return commonprefix(names) + "*"  # noqa: RUF071  (these are no file paths)
        for place in range(1, len(parts), 2):
            numbers = {row[place] for row in rows}
            if len(numbers) > 1:
                is_all = numbers == self._numbers[*parts[::2], place]
                parts[place] = "*" if is_all else f"{{{format_ranks(map(int, numbers), most=3)}}}"
        return "".join(parts)

    def _without_indices(self, name: str) -> tuple[str, ...]:
        parts = _split(name)
        for place in range(1, len(parts), 2):
            stands_alone = parts[place - 1][-1:] in ("", ".") and parts[place + 1][:1] in ("", ".")
            if stands_alone or len(self._numbers[*parts[::2], place]) > _FEW:
                parts[place] = ""
        return tuple(parts)


def module_tree(paths: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's depth, label and paths. Siblings share a row if they differ only in numbers, inside too.

    `paths` has each module before those inside it.
    """
    children: defaultdict[str | None, list[str]] = defaultdict(list)
    for path in paths:
        children[path.rpartition(".")[0] if "." in path else None].append(path)
    forms: dict[Hashable, int] = {}
    form_of: dict[str, int] = {}
    for path in reversed(paths):
        form = (group_label(_last(path)), *sorted(form_of[child] for child in children[path]))
        form_of[path] = forms.setdefault(form, len(forms))
    stack = _rows(0, children[None], form_of)
    while stack:
        depth, _, alike = row = stack.pop()
        yield row
        stack += _rows(depth + 1, [child for path in alike for child in children[path]], form_of)


def _rows(depth: int, siblings: Sequence[str], form_of: Mapping[str, int]) -> list[tuple[int, str, list[str]]]:
    """Last first."""
    groups: dict[int, list[str]] = {}
    for path in siblings:
        groups.setdefault(form_of[path], []).append(path)
    families = Families(map(_last, siblings))
    return [(depth, families.label(list(map(_last, group))), group) for group in reversed(groups.values())]


def _last(path: str) -> str:
    return path.rpartition(".")[2]
