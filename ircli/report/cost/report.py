"""The cost report as its callers use it: budgets, JSON and the page."""

from __future__ import annotations

from typing import Any

from ircli.cost.step_time import ASSUMPTIONS
from ircli.report.collective_table import Row
from ircli.report.cost.budgets import check_budgets, memory_budget, recv_budget
from ircli.report.cost.summary import CostSummary


class CostReport(CostSummary):
    def check_budgets(self, *, recv: int | None = None, memory: int | None = None) -> None:
        """Raises `CheckFailed` if a rank receives or holds more bytes, and else `Undecided` if one may."""
        limits = ((memory_budget, memory), (recv_budget, recv))
        check_budgets([budget(self, limit) for budget, limit in limits if limit is not None])

    def check_recv(self, budget: int) -> None:
        self.check_budgets(recv=budget)

    def check_memory(self, budget: int) -> None:
        self.check_budgets(memory=budget)

    def to_html(self) -> str:
        from ircli.report.cost.html import render

        return render(self)

    def to_json(self) -> dict[str, Any]:
        times = self.estimate
        return {
            "world": self.source.world,
            "recv_bytes": self.recv_bytes,
            "matmul_flops": self.matmul_flops,
            "peak_memory_bytes": self.peak_memory_bytes,
            "bubble": self.bubble,
            "step_time_s": times and times.step_time,
            "mfu": times and times.mfu,
            "memory": self.memory,
            "estimate": {
                "cluster": self.cluster.name,
                "assumptions": list(ASSUMPTIONS),
                "busiest_rank": times and times.busiest,
                "seconds": times and times.spending._asdict(),
            },
            "by_rank": [{"ranks": ranks, **figures._asdict()} for figures, ranks in self.alike.items()],
            "by_axes": [{"axes": list(axes), "recv_bytes": nbytes} for axes, nbytes in self.by_axes.items()],
            "collectives": list(map(_row, self.rows)),
            "warnings": [
                {"code": code, "message": message, "module": module, "location": location and str(location)}
                for code, message, module, location in self.warnings
            ],
            "notes": self.notes,
        }


def _row(row: Row) -> dict[str, Any]:
    return {
        "kind": row.kind,
        "axes": list(row.axes),
        "module": row.module,
        "phase": row.phase,
        "count": row.calls,
        "bytes": row.nbytes,
        "reason": row.reason,
        "location": row.location and str(row.location),
    }
