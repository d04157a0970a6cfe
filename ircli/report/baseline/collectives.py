"""The collectives that came, went or changed. Their lines and the names of their values play no part."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ircli.report.collective_table import Row


class RowChange(NamedTuple):
    """`row` is the present one, with no calls if it went."""

    row: Row
    old_calls: int
    old_nbytes: int

    @property
    def verb(self) -> str:
        return "came" if not self.old_calls else "changed" if self.row.calls else "went"

    @property
    def growth(self) -> int:
        return self.row.nbytes - self.old_nbytes

    def to_json(self) -> dict[str, Any]:
        return {"change": self.verb, **self.row.to_json(), "old_count": self.old_calls, "old_bytes": self.old_nbytes}


def compare_collectives(old: Sequence[Row], new: Sequence[Row]) -> list[RowChange]:
    """The largest change in bytes comes first.

    Rows match by their cause, then by their figures, and last by their place alone: a cause names the op that needs
    the value, which may change while the collective stays, and a baseline may have no causes.
    """
    changes = []
    for key in (lambda row: row.key), (lambda row: (_place(row), row.calls, row.nbytes)), _place:
        before, after = _group_rows(old, key), _group_rows(new, key)
        changes += [_compare_rows(before[each], rows) for each, rows in after.items() if each in before]
        old, new = [row for row in old if key(row) not in after], [row for row in new if key(row) not in before]
    changes += [RowChange(row, 0, 0) for row in new]
    changes += [RowChange(row._replace(calls=0, nbytes=0), row.calls, row.nbytes) for row in old]
    changed = [change for change in changes if change.growth or change.row.calls != change.old_calls]
    return sorted(changed, key=lambda change: (-abs(change.growth), -abs(change.row.calls - change.old_calls)))


def _place(row: Row) -> Hashable:
    return row.kind, row.axes, row.module, row.phase


def _group_rows(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> dict[Hashable, list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _compare_rows(old: Sequence[Row], new: Sequence[Row]) -> RowChange:
    """The largest of the present rows gives the reason and the line."""
    largest = max(new, key=lambda row: row.nbytes)
    total = largest._replace(calls=sum(row.calls for row in new), nbytes=sum(row.nbytes for row in new))
    return RowChange(total, sum(row.calls for row in old), sum(row.nbytes for row in old))
