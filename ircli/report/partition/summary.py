"""What the passes leave each class of ranks with: the facts that every form of the partition report shows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ircli.cost.traffic import Traffic, meshes_of, traffic_of
from ircli.ir import Mesh, Op, Program, Shard, Type
from ircli.ops.scheduling import call, function
from ircli.report.partition.pass_changes import Change, Stage
from ircli.sharding.rank_classes import outline_of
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
    global_type: Type
    local_type: Type
    shard: Shard | None = None


class ClassSummary(NamedTuple):
    """Ranks with one outline that receive the same. `stages` and `traffic` are those of the first member."""

    members: list[Member]
    stages: Sequence[Stage]
    traffic: Traffic

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self.members]

    @property
    def program(self) -> Program:
        return self.stages[-1][1]

    def kept_and_pruned(self, shared: Program) -> tuple[list[Op], list[Op]]:
        """The ops of `shared` that this rank runs, and the others. Changes of layout are not among them."""
        names = {value.name for op in self.program.walk() for value in op.results}
        lines = {_identity(op) for op in self.program.walk() if not op.results or op.regions}
        kept: list[Op] = []
        pruned: list[Op] = []
        for op in shared.walk():
            if not (op.kind.is_reshard or op.kind.meshless):
                stays = any(value.name in names for value in op.results) or _identity(op) in lines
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

    def values(self, shared: Program) -> list[Resized]:
        """The results of ops that had a layout in `shared`, and have none now."""
        laid_out = {value.name: value.type for op in shared.walk() for value in op.results if value.layout}
        results = (value for op in self.program.walk() for value in op.results if not value.layout)
        return [Resized("value", v.name, laid_out[v.name], v.type) for v in results if v.name in laid_out]


def _identity(op: Op) -> Hashable:
    """What tells apart ops that have no results to go by."""
    return op.kind, op.origin, op.attrs if op.kind in (function, call) else None


class PartitionSummary:
    """Gathers the stages of ranks. Of each class of ranks it keeps the programs of the first alone.

    `shared` are the stages that all ranks have in common, from the input on.
    """

    def __init__(self) -> None:
        self.shared: list[Stage] = []
        self._meshes: list[Mesh] = []
        self._classes: dict[Hashable, ClassSummary] = {}

    def add(self, rank: int, stages: Sequence[Stage]) -> None:
        """`stages` run from the input to the rank's program."""
        if not self.shared:
            self.shared, self._meshes = list(stages), meshes_of(stages[0][1])
        for index, ((_, ours), (_, theirs)) in enumerate(zip(self.shared, stages)):
            if index and (ours is not theirs or ours.rank is not None):
                del self.shared[index:]
                break
        program = stages[-1][1]
        traffic = traffic_of(program, self._meshes)
        key = outline_of(program), tuple([(entry.axes, entry.each, entry.times) for entry in traffic.collectives])
        partners = list(dict.fromkeys(entry.ranks for entry in traffic.collectives))
        shards = [entry.shard for entry in program.inputs] + [output.shard for output in program.outputs]
        self._classes.setdefault(key, ClassSummary([], stages, traffic)).members.append(Member(rank, partners, shards))

    @property
    def classes(self) -> list[ClassSummary]:
        return list(self._classes.values())

    @property
    def source(self) -> Program:
        return self.shared[0][1]

    @property
    def last_shared(self) -> Program:
        """The last program that all ranks have in common."""
        return self.shared[-1][1]

    def own_stages(self, ranks: ClassSummary) -> Sequence[Stage]:
        """The stages of a class, from the last shared one on."""
        return ranks.stages[len(self.shared) - 1 :]

    def changes(self, ranks: ClassSummary | None = None) -> list[Change]:
        """What each pass did for one class or, by default, for all ranks at once."""
        return [Change.between(*pair) for pair in pairwise(self.own_stages(ranks) if ranks else self.shared)]
