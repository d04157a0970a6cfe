"""Budgets for CI. One that is exceeded names the rank, and what that rank spends it on.

One that is not exceeded holds only if the figure is complete.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ircli.analysis.aliasing import nbytes
from ircli.comm.received_bytes import is_costed, received_bytes
from ircli.cost.memory import Tensor
from ircli.cost.op_counts import Tally, total_charge
from ircli.ir import Op, Program, Value
from ircli.report.collective_table import group_label, sort_by_bytes
from ircli.report.cost.summary import CostSummary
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

    def describe_exceeded(self) -> str:
        rank, most, limit = max(sorted(self.known), key=self.known.__getitem__), self.most, self.limit
        amount = f"at least {most:,} bytes" if self.doubts else f"{most:,} bytes"
        message = f"rank {rank} {self.verb} {amount}, which is {most - limit:,} over the budget of {limit:,}"
        if others := [other for other, spent in self.known.items() if spent > limit and other != rank]:
            message += f" (also over it: {name_ranks(others)})"
        return "\n  ".join([message, *self.details])

    def describe_undecided(self) -> str:
        message = f"cannot tell whether a rank {self.verb} more than the budget of {self.limit:,} bytes"
        doubts = list(self.doubts[:_MOST_CULPRITS])
        if more := len(self.doubts) - len(doubts):
            doubts.append(f"and {more} more")
        return "\n  ".join([f"{message}; {self.most:,} are known, but", *doubts])


def check_budgets(budgets: Sequence[Budget]) -> None:
    """One error names all that are exceeded, and all that are undecided."""
    exceeded = [budget.describe_exceeded() for budget in budgets if budget.most > budget.limit]
    undecided = [budget.describe_undecided() for budget in budgets if budget.most <= budget.limit and budget.doubts]
    if exceeded or undecided:
        raise (CheckFailed if exceeded else Undecided)("\n".join(exceeded + undecided))


def recv_budget(report: CostSummary, limit: int) -> Budget:
    firsts = {first: _known_recv(cost.program) for first, cost in report.costs.items()}
    known = {rank: firsts[first] for first, ranks in report.chosen.classes.items() for rank in ranks}
    rows = report.costs[max(firsts, key=firsts.__getitem__)].rows
    cells = [
        [format_bytes(row.nbytes), f"{row.calls:,} x {row.label}", row.module, row.phase, row.line, row.reason]
        for row in sort_by_bytes(rows)[:_MOST_CULPRITS]
        if row.nbytes
    ]
    doubts = [*report.coverage_notes(), *report.recv_doubts]
    return Budget("receives", limit, dict(sorted(known.items())), doubts, align_columns(cells, "><<<<<"))


def _known_recv(program: Program) -> int:
    tally = Tally(program, lambda op: received_bytes(op, program.rank or 0) if is_costed(op) else None)
    return round(total_charge(tally.charges))


def memory_budget(report: CostSummary, limit: int) -> Budget:
    known = {rank: figures.peak_memory_bytes for rank, figures in report.by_rank.items()}
    split = ", ".join(f"{role} {format_bytes(amount)}" for role, amount in report.memory.items())
    largest = align_columns(tensor_cells(report.fullest.memory.tensors)[:_MOST_CULPRITS], "><<<<<")
    doubts = [*report.coverage_notes(), *report.memory_doubts]
    return Budget("holds", limit, known, doubts, [f"at its peak: {split}", *largest])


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
    size = [format_bytes(count * nbytes(value)), f"{count:,} x {value.type}"]
    if op is None:
        return [*size, group_label(value.name) if count > 1 else value.name, role, "", ""]
    line = str(op.origin.location or op.location or "")
    return [*size, f"{value.name} = {op.kind.name}", role, group_label(op.origin.module), line]
