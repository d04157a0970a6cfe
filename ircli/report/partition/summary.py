"""What the passes leave each class of ranks with: the facts that every form of the partition report shows."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ircli.cost.op_counts import Amount
from ircli.cost.traffic import Traffic, is_local, loop_note, meshes_of, traffic_of
from ircli.formats.origins import strip_locations
from ircli.ir import Mesh, Op, Program, Shard, Type
from ircli.ir.rank_classes import ranks_of
from ircli.ops.scheduling import call, function
from ircli.report.collective_table import Row, group_rows, max_over_ranks, sort_by_bytes
from ircli.report.partition.costs import PartitionCost, is_quick_to_cost, representatives_of
from ircli.report.partition.pass_changes import Change, Stage
from ircli.report.stages import StageSummary, stages_of
from ircli.sharding.rank_classes import outline_of
from ircli.sharding.representatives import Representatives


class Member(NamedTuple):
    """What sets a rank apart from the others of its class: its partners, and where its shards lie."""

    rank: int
    stands_for: list[int]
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
    """Ranks with one outline that receive the same. `stages` and `traffic` are those of the first member.

    `shown` is its program with the origins that the report may show.
    """

    members: list[Member]
    stages: Sequence[Stage]
    shown: Program
    is_local: bool
    traffic: Traffic

    @property
    def first(self) -> int:
        return self.members[0].rank

    @property
    def ranks(self) -> list[int]:
        """Also those whose programs were not made, since a member stands for them."""
        return sorted(rank for member in self.members for rank in member.stands_for)

    @property
    def program(self) -> Program:
        return self.stages[-1][1]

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


def _split_ops(shared: Program, own: Program) -> tuple[list[Op], list[Op]]:
    """Changes of layout are neither kept nor pruned."""
    names = {value.name for op in own.walk() for value in op.results}
    lines = {identify_op(op) for op in own.walk() if not op.results or op.regions}
    kept: list[Op] = []
    pruned: list[Op] = []
    for op in shared.walk():
        if not (op.kind.is_reshard or op.kind.meshless):
            stays = not names.isdisjoint([value.name for value in op.results]) or identify_op(op) in lines
            (kept if stays else pruned).append(op)
    return kept, pruned


def identify_op(op: Op) -> Hashable:
    """What tells apart ops that have no results to go by."""
    return op.kind, op.origin, op.attrs if op.kind in (function, call) else None


class AxisTraffic(NamedTuple):
    """How often a rank communicates over some mesh axes, and what it receives. Each is the largest over the ranks."""

    axes: tuple[str, ...]
    calls: int
    nbytes: int


class PartitionSummary:
    """Gathers the stages of ranks. It keeps those of the first of each class, and the programs that time a step.

    `shared` are the stages that all ranks have in common, from the input on. Without `locations`, nothing that is
    reported depends on the path or the lines of the source. Add all ranks before asking for a figure.
    """

    def __init__(self, locations: bool = True) -> None:
        self.locations = locations
        self.shared: list[Stage] = []
        self._meshes: list[Mesh] = []
        self._classes: dict[Hashable, ClassSummary] = {}
        self._timed: list[Program] = []
        self._kept: dict[int, tuple[list[Op], list[Op]]] = {}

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
        if key not in self._classes:
            shown = self.show(program)
            shown_traffic = traffic if shown is program else traffic_of(shown, self._meshes)
            self._classes[key] = ClassSummary([], stages, shown, is_local(program), shown_traffic)
        alike = self._classes[key]
        if alike.is_local and (not alike.members or rank in self._representatives.stages):
            self._timed.append(program)
        partners = list(dict.fromkeys(entry.ranks for entry in traffic.collectives))
        shards = [entry.shard for entry in program.inputs] + [output.shard for output in program.outputs]
        alike.members.append(Member(rank, ranks_of(program) if program.stands_for else [rank], partners, shards))

    def show(self, program: Program) -> Program:
        """The program with the origins that the report may show."""
        return program if self.locations else strip_locations(program)

    @property
    def classes(self) -> list[ClassSummary]:
        return list(self._classes.values())

    @cached_property
    def ranks(self) -> list[int]:
        return sorted({rank for alike in self.classes for rank in alike.ranks})

    @property
    def covers_all_ranks(self) -> bool:
        return len(self.ranks) == self.source.world

    @property
    def is_local(self) -> bool:
        """Whether the passes went as far as rank programs."""
        return all(alike.is_local for alike in self.classes)

    @cached_property
    def source(self) -> Program:
        return self.show(self.shared[0][1])

    @property
    def last_shared(self) -> Program:
        """The last program that all ranks have in common."""
        return self.shared[-1][1]

    @cached_property
    def pipeline_stages(self) -> list[StageSummary]:
        return stages_of(self.last_shared)

    @cached_property
    def rows(self) -> list[Row]:
        """The collectives, largest first. With all ranks at hand, a `send` stands as its `recv` alone."""
        rows = max_over_ranks(row for alike in self.classes for row in group_rows(alike.traffic.collectives))
        return sort_by_bytes(row for row in rows if row.kind != "send" or not self.covers_all_ranks)

    @cached_property
    def by_axes(self) -> list[AxisTraffic]:
        """Largest first."""
        most: defaultdict[tuple[str, ...], tuple[int, int]] = defaultdict(lambda: (0, 0))
        for alike in self.classes:
            calls: defaultdict[tuple[str, ...], int] = defaultdict(int)
            received: defaultdict[tuple[str, ...], Amount] = defaultdict(int)
            for entry in alike.traffic.collectives:
                calls[entry.axes] += entry.times
                received[entry.axes] += entry.received
            for axes, times in calls.items():
                most[axes] = max(most[axes][0], times), max(most[axes][1], round(received[axes]))
        return sorted((AxisTraffic(axes, *figures) for axes, figures in most.items()), key=lambda row: -row.nbytes)

    @property
    def recv_bytes(self) -> int:
        return max(alike.traffic.recv_bytes for alike in self.classes)

    @cached_property
    def cost(self) -> PartitionCost | None:
        """None unless there are rank programs."""
        if not self.is_local:
            return None
        classes = [(alike.shown, alike.ranks) for alike in self.classes]
        timed = (self._timed, self._representatives.stages) if self.covers_all_ranks else None
        return PartitionCost(self.source, self.show(self.last_shared), classes, timed)

    @cached_property
    def quick_cost(self) -> PartitionCost | None:
        """The cost, for the forms that nobody has to ask for: None also if it would keep the user waiting."""
        return self.cost if is_quick_to_cost(alike.program for alike in self.classes) else None

    @property
    def notes(self) -> list[str]:
        """What the figures leave out."""
        if not self.is_local:
            return ["the passes stopped short of a rank program: shapes are global, and no bytes are counted"]
        if self.quick_cost:
            return self.quick_cost.notes
        loops = dict.fromkeys(loop_note(loop) for alike in self.classes for loop in alike.traffic.unknown_loops)
        return [*loops, "the step runs too many ops to estimate memory and time here; `ircli report` does"]

    @cached_property
    def _representatives(self) -> Representatives:
        return representatives_of(self.last_shared, [name for name, _ in self.own_stages(self.classes[0])[1:]])

    def kept_and_pruned(self, alike: ClassSummary) -> tuple[list[Op], list[Op]]:
        """The ops of the last shared program that a class runs, and the others."""
        if alike.first not in self._kept:
            self._kept[alike.first] = _split_ops(self.last_shared, alike.program)
        return self._kept[alike.first]

    def own_stages(self, ranks: ClassSummary) -> Sequence[Stage]:
        """The stages of a class, from the last shared one on."""
        return ranks.stages[len(self.shared) - 1 :]

    def changes(self, ranks: ClassSummary | None = None) -> list[Change]:
        """What each pass did for one class or, by default, for all ranks at once."""
        return [Change.between(*pair) for pair in pairwise(self.own_stages(ranks) if ranks else self.shared)]
