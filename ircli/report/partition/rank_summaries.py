"""The share of a program that a rank gets, and the ranks whose shares differ only in position."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ircli.cost.traffic import Traffic
from ircli.ir import Op, Program, Shard, Type
from ircli.ops.scheduling import call, function
from ircli.report.partition.pass_changes import Stage
from ircli.support.units import format_bytes

FIGURES = ("ops kept", "pruned", "communication ops", "each receives")


class Member(NamedTuple):
    """What sets a rank apart from the others of its class: its partners, and where its shards lie."""

    rank: int
    partners: list[tuple[int, ...]]
    shards: list[Shard | None]


class Resized(NamedTuple):
    """A value with its global and its local type. `role` is input, param, output, update or value."""

    role: str
    name: str
    whole: Type
    local: Type
    shard: Shard | None = None


class RankClass(NamedTuple):
    """Ranks that run the same ops on the same shapes. `stages` and `traffic` are those of the first member."""

    members: list[Member]
    stages: Sequence[Stage]
    traffic: Traffic

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self.members]

    @property
    def program(self) -> Program:
        return self.stages[-1][1]

    def kept_and_pruned(self, whole: Program) -> tuple[list[Op], list[Op]]:
        """The ops of `whole` that this rank runs, and the others. Changes of layout are not among them."""
        names = {value.name for op in self.program.walk() for value in op.results}
        lines = {_line(op) for op in self.program.walk() if not op.results or op.regions}
        kept: list[Op] = []
        pruned: list[Op] = []
        for op in whole.walk():
            if not (op.kind.is_reshard or op.kind.meshless):
                stays = any(value.name in names for value in op.results) or _line(op) in lines
                (kept if stays else pruned).append(op)
        return kept, pruned

    def figures(self, kept: Sequence[Op], pruned: Sequence[Op]) -> list[str]:
        """Its cells under `FIGURES`."""
        counts = (f"{len(listed):,}" for listed in (kept, pruned, self.traffic.collectives))
        return [*counts, format_bytes(self.traffic.recv_bytes)]

    def ports(self) -> list[Resized]:
        """The inputs and outputs that are shards of global tensors."""
        ports = [("param" if e.param else "input", e.name, e.value, e.shard) for e in self.program.inputs]
        ports += [("update" if o.update else "output", o.name, o.value, o.shard) for o in self.program.outputs]
        return [
            Resized(role, name, value.tensor.reshaped(shard.shape), value.type, shard)
            for role, name, value, shard in ports
            if shard
        ]

    def values(self, whole: Program) -> list[Resized]:
        """The results of ops that had a layout in `whole`, and have none now."""
        laid_out = {value.name: value.type for op in whole.walk() for value in op.results if value.layout}
        results = (value for op in self.program.walk() for value in op.results if not value.layout)
        return [Resized("value", v.name, laid_out[v.name], v.type) for v in results if v.name in laid_out]


def _line(op: Op) -> Hashable:
    """What tells apart ops that have no results to go by."""
    return op.kind, op.origin, op.attrs if op.kind in (function, call) else None


def outline(program: Program, traffic: Traffic) -> Hashable:
    """Equal for ranks that differ only in position: in attributes such as offsets, groups and peers."""
    return (
        tuple([(entry.name, entry.value.type) for entry in program.inputs]),
        tuple([op.attrs if op.kind is call else op.kind for op in program.walk()]),
        tuple([value.name for op in program.walk() for value in op.operands + op.results]),
        tuple([value.type for value in program.values()]),
        tuple([(output.name, output.value.name) for output in program.outputs]),
        tuple([(entry.axes, entry.each, entry.times) for entry in traffic.collectives]),
    )


def member(rank: int, program: Program, traffic: Traffic) -> Member:
    shards = [entry.shard for entry in program.inputs] + [output.shard for output in program.outputs]
    return Member(rank, list(dict.fromkeys(entry.ranks for entry in traffic.collectives)), shards)
