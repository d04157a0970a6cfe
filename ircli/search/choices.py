"""What the search chooses."""

from __future__ import annotations

from typing import NamedTuple

from ircli.search.model import Starts
from ircli.support.text import format_count

ROLES = ("pp", "dp", "ep", "cp", "tp")  # in the order of a mesh: the last has the fastest links


class Choice(NamedTuple):
    """One plan. `recompute` is `given` for the user's own patterns, and `are_named` says that the plan has `starts`."""

    pp: int = 1
    dp: int = 1
    ep: int = 1
    cp: int = 1
    tp: int = 1
    sequence: bool = False
    micro_batches: int = 1
    zero: int = 0
    recompute: str = "none"
    overlap: bool = False
    schedule: str = "1f1b"
    chunks: int = 1
    starts: Starts = ()
    are_named: bool = False

    @property
    def degrees(self) -> dict[str, int]:
        return {role: getattr(self, role) for role in ROLES}

    def describe(self) -> dict[str, str]:
        """The cells of a table, by their headings."""
        mesh = [f"{role}={size}" for role, size in self.degrees.items() if size > 1] or ["dp=1"]
        chunks = f" x{self.chunks}" if self.chunks > 1 else ""
        return {
            "mesh": " ".join(mesh + ["sp"] * self.sequence),
            "micro-batches": str(self.micro_batches),
            "schedule": f"{self.schedule}{chunks}" if self.pp > 1 else "",
            "ZeRO": str(self.zero or ""),
            "recompute": "" if self.recompute == "none" else self.recompute,
            "overlap": "yes" if self.overlap else "",
        }

    def __str__(self) -> str:
        cells = self.describe()
        named = (f"{name} {cells[name]}" for name in ("ZeRO", "recompute") if cells[name])
        count = format_count(self.micro_batches, "micro-batch", "es")
        return ", ".join(filter(None, [cells["mesh"], count, cells["schedule"], *named]))


class Variant(NamedTuple):
    """What decides the ops of a layer on a rank. The choices of one variant are composed from one run of the passes.

    `rows` are those of a micro-batch on a rank. Unless it `accumulates`, the step has one micro-batch.
    """

    recompute: str
    zero: int
    tp: int
    cp: int
    ep: int
    rows: int
    accumulates: bool
    sequence: bool
    splits_backward: bool
