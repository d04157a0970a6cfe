"""Budgets for CI. One that is passed names the rank, and what that rank spends it on.

One that is not passed holds only if the figure is complete.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ircli.analysis.aliasing import nbytes
from ircli.cost.memory import Memory, Tensor
from ircli.cost.memory_roles import ROLES
from ircli.ir import Op, Value
from ircli.report.collective_table import Row, group_label, sort_by_bytes
from ircli.support.errors import CheckFailed, Undecided
from ircli.support.text import align_columns, name_ranks
from ircli.support.units import format_bytes

_MOST_CULPRITS = 8


class Budget(NamedTuple):
    """`known` is what each rank is known to spend, and `doubts` say why it may be more.

    `details` are those of the first rank that spends most.
    """

    verb: str
    limit: int
    known: Mapping[int, int]
    doubts: Sequence[str]
    details: Sequence[str]

    @property
    def most(self) -> int:
        return max(self.known.values())

    def overspent(self) -> str:
        rank, most, limit = max(sorted(self.known), key=self.known.__getitem__), self.most, self.limit
        amount = f"{'at least ' * bool(self.doubts)}{most:,} bytes"
        message = f"rank {rank} {self.verb} {amount}, which is {most - limit:,} over the budget of {limit:,}"
        if others := [other for other, spent in self.known.items() if spent > limit and other != rank]:
            message += f" (also over it: {name_ranks(others)})"
        return "\n  ".join([message, *self.details])

    def undecided(self) -> str:
        message = f"cannot tell whether a rank {self.verb} more than the budget of {self.limit:,} bytes"
        more = len(self.doubts) - _MOST_CULPRITS
        doubts = [*self.doubts[:_MOST_CULPRITS], *[f"and {more} more"] * (more > 0)]
        return "\n  ".join([f"{message}; {self.most:,} are known, but", *doubts])


def check_budgets(budgets: Sequence[Budget]) -> None:
    """One error names all that are passed, and all that are undecided."""
    passed = [budget.overspent() for budget in budgets if budget.most > budget.limit]
    undecided = [budget.undecided() for budget in budgets if budget.most <= budget.limit and budget.doubts]
    if passed or undecided:
        raise (CheckFailed if passed else Undecided)("\n".join(passed + undecided))


def largest_collectives(rows: Sequence[Row]) -> list[str]:
    cells = [
        [format_bytes(row.nbytes), f"{row.calls:,} x {row.label}", row.module, row.phase, row.line, row.reason]
        for row in sort_by_bytes(rows)[:_MOST_CULPRITS]
        if row.nbytes
    ]
    return align_columns(cells, "><<<<<")


def largest_tensors(memory: Memory) -> list[str]:
    split = ", ".join(f"{role} {format_bytes(amount)}" for role, amount in zip(ROLES, memory.split))
    return [f"at its peak: {split}", *align_columns(tensor_cells(memory.tensors)[:_MOST_CULPRITS], "><<<<<")]


def tensor_cells(tensors: Iterable[Tensor]) -> list[list[str]]:
    """Bytes, count and type, a name, role, module and line, largest first. Layers and micro-batches share a row."""
    alike: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        value, role, op = tensor
        source = (op.kind, group_label(op.origin.module) or op.origin.location) if op else group_label(value.name)
        alike.setdefault((value.type, role, source), []).append(tensor)
    rows = sorted(alike.values(), key=lambda found: -len(found) * nbytes(found[0].value))
    return [_cells(len(found), *found[0]) for found in rows]


def _cells(count: int, value: Value, role: str, op: Op | None) -> list[str]:
    what = f"{value.name} = {op.kind.name}" if op else group_label(value.name) if count > 1 else value.name
    where = [group_label(op.origin.module), str(op.origin.location or op.location or "")] if op else ["", ""]
    return [format_bytes(count * nbytes(value)), f"{count:,} x {value.type}", what, role, *where]
