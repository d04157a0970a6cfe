"""The table of collectives: one row for those that differ only in their layer and in the names of their values."""

import re
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from ircli.cost.traffic import Collective
from ircli.report.layer_names import group_label
from ircli.support.errors import Location


class Row(NamedTuple):
    """`calls` and `nbytes` are totals for one run. The reason and the line are those of the first collective."""

    kind: str
    axes: tuple[str, ...]
    module: str
    phase: str
    calls: int
    nbytes: int
    reason: str
    location: Location | None

    @property
    def key(self) -> Hashable:
        return self.kind, self.axes, self.module, self.phase, without_names(_cause(self.reason))

    @property
    def label(self) -> str:
        """`all_reduce over tp`."""
        return f"{self.kind} over {'*'.join(self.axes)}" if self.axes else self.kind

    @property
    def line(self) -> str:
        return str(self.location or "")

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "axes": list(self.axes),
            "module": self.module,
            "phase": self.phase,
            "count": self.calls,
            "bytes": self.nbytes,
            "reason": self.reason,
            "location": self.line or None,
        }


@cache
def without_names(reason: str) -> str:
    """Also without the numbers of stages."""
    return re.sub(r"`[^`]*`|(?<=at\()[^)]*", "", reason)


def _cause(reason: str) -> str:
    """What follows the semicolon names a user of the value, and the last layer's is not that of the others."""
    return reason.partition("; ")[0]


def group_rows(collectives: Iterable[Collective]) -> list[Row]:
    """One rank's rows, in order of first use."""
    alike: dict[Hashable, tuple[Row, list[Collective]]] = {}
    for entry in collectives:
        if entry.times:
            origin = entry.op.origin
            module, where = group_label(origin.module), origin.location or origin.place
            row = Row(entry.op.kind.name, entry.axes, module, origin.phase, 0, 0, origin.reason, where)
            alike.setdefault(row.key, (row, []))[1].append(entry)
    return [_sum_row(row, found) for row, found in alike.values()]


def _sum_row(row: Row, found: Sequence[Collective]) -> Row:
    one_reason = len({without_names(entry.op.origin.reason) for entry in found}) == 1
    return row._replace(
        calls=sum(entry.times for entry in found),
        nbytes=round(sum(entry.received for entry in found)),
        reason=row.reason if one_reason else _cause(row.reason),
    )


def max_over_ranks(rows: Iterable[Row]) -> list[Row]:
    """The rows of several ranks as one table, in which each figure is the largest over the ranks."""
    table: dict[Hashable, Row] = {}
    for row in rows:
        first = table.get(row.key, row)
        table[row.key] = first._replace(calls=max(first.calls, row.calls), nbytes=max(first.nbytes, row.nbytes))
    return list(table.values())


def sort_by_bytes(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.nbytes)
