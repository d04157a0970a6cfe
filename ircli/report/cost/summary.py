"""What rank programs cost: bytes received, flops, memory and time. Every form of the report shows these."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from ircli.comm.received_bytes import is_costed
from ircli.cost import even_routing
from ircli.cost.bubble import bubble_of
from ircli.cost.captured_memory import captured_memory, has_allocations
from ircli.cost.captured_step import choose_step, cut_step
from ircli.cost.cluster import Cluster
from ircli.cost.flops import flops_of
from ircli.cost.memory import Effects, Memory, memory_of
from ircli.cost.memory_roles import by_role
from ircli.cost.op_counts import Amount, Tally, total_charge
from ircli.cost.step_time import Estimate, estimate_step
from ircli.cost.timeline import StandIn
from ircli.cost.tokens import count_captured_tokens, count_tokens
from ircli.cost.traffic import Collective, Traffic, is_local, loop_note, meshes_of, traffic_of
from ircli.ir import Program
from ircli.ops.opaque import OPAQUE_OPS, may_hide_products
from ircli.report.collective_table import Row, group_rows, max_over_ranks
from ircli.report.cost.lints import Lint, lint_gathers, lint_repeated_products
from ircli.sharding.representatives import Representatives
from ircli.support.errors import InputError, Location
from ircli.support.text import format_count, name_ranks
from ircli.support.units import format_bytes
from ircli.support.warning_policy import current_policy

_NO_TIMES = "the ranks wait for each other, so there are no times; `ircli verify` says where"
_NO_ALLOCATIONS = "opaque ops hide how long a captured script keeps its tensors, and no allocations are recorded"


class Figures(NamedTuple):
    recv_bytes: int
    matmul_flops: int
    peak_memory_bytes: int


class RankCost(NamedTuple):
    """`step` is the part of the `program` that is timed: all of it, or one step of a captured script."""

    program: Program
    step: Program
    figures: Figures
    collectives: list[Collective]
    rows: list[Row]
    memory: Memory


class Origins(NamedTuple):
    """What rank programs were made from: the program as it was read, and the last one that all of them share.

    `passes` are written as for `-p`, and `version` is that of ircli.
    """

    source: Program
    lowered: Program
    chosen: Representatives
    passes: Sequence[str] = ()
    version: str = ""


class CostSummary:
    """The figures of rank programs. Each figure that names no rank is the largest over the ranks.

    Only `origins` tell the mesh's axes, the work that is repeated along them, and the ranks that a program stands
    for. `source` is the whole program, or else the first rank's.
    """

    def __init__(self, programs: Sequence[Program], cluster: Cluster, origins: Origins | None = None) -> None:
        self.cluster = cluster
        self.origins = origins
        self.source = origins.source if origins else programs[0]
        self.costs: dict[int, RankCost] = {}
        self.by_axes: dict[tuple[str, ...], int] = {}
        self._meshes = meshes_of(self.source) if origins else []
        self._doubts: dict[str, dict[str, None]] = {figure: {} for figure in Figures._fields}
        self._policy = current_policy()
        self._lints: list[Iterator[Lint]] = []  # each is worked out only if it is read
        self._products: set[str] = set()
        self._routes = False
        self._effects: Effects = {}
        self.captured_step = choose_step(programs)
        for program in sorted(programs, key=lambda program: program.rank or 0):
            self._add(program)
        if origins:
            self._lints.append(lint_repeated_products(origins.lowered, self._products))
        self.chosen = origins.chosen if origins else Representatives.each(self.costs)

    def _add(self, program: Program) -> None:
        rank, bounded = self._require_new_rank(program), program
        program = even_routing.at_even_routing(program)
        self._routes |= program is not bounded
        recorded, program = program, cut_step(program, None)
        step = cut_step(recorded, self.captured_step) if self.captured_step else program
        traffic, work = traffic_of(program, self._meshes), Tally(program, lambda op: flops_of(op) or None)
        memory = memory_of(program, self._effects) if step is recorded else captured_memory(recorded, step)
        figures = Figures(traffic.recv_bytes, round(total_charge(work.charges)), memory.peak)
        rows = group_rows(traffic.collectives)
        self.costs[rank] = RankCost(program, step, figures, traffic.collectives, rows, memory)
        self._add_axes(traffic)
        is_opaque = not recorded.kinds().isdisjoint(OPAQUE_OPS)
        targets = sorted({op.attrs["target"] for op in program.walk() if may_hide_products(op)} if is_opaque else ())
        hidden = [f"the opaque op {target} hides its flops" for target in targets]
        is_unmarked = is_opaque and not has_allocations(recorded)
        unseen = [_NO_ALLOCATIONS] * is_unmarked
        self._doubts["recv_bytes"] |= dict.fromkeys(_recv_doubts(traffic))
        self._doubts["matmul_flops"] |= dict.fromkeys([*map(loop_note, work.unknown_loops), *hidden])
        self._doubts["peak_memory_bytes"] |= dict.fromkeys([*map(loop_note, memory.unknown_loops), *unseen])
        self._products.update(value.name for charge in work.charges for value in charge.op.results)
        self._lints.append(lint_gathers(program, traffic, self.source))

    def _require_new_rank(self, program: Program) -> int:
        where = Location(program.source)
        if program.rank is None or not is_local(program):
            hint = "give a whole program with passes that end in rank programs, as the pipeline `default` does"
            raise InputError("only finished rank programs have a cost, and this has global shapes", where, hint)
        if program.rank in self.costs:
            raise InputError(f"there are two programs of rank {program.rank}", where, "give each rank once")
        return program.rank

    def _add_axes(self, traffic: Traffic) -> None:
        by_axes: defaultdict[tuple[str, ...], Amount] = defaultdict(int)
        for entry in traffic.collectives:
            by_axes[entry.axes] += entry.received
        for axes, amount in by_axes.items():
            self.by_axes[axes] = max(self.by_axes.get(axes, 0), round(amount))

    @cached_property
    def by_rank(self) -> dict[int, Figures]:
        figures = {rank: self.costs[first].figures for first, ranks in self.chosen.classes.items() for rank in ranks}
        return dict(sorted(figures.items()))

    @property
    def alike(self) -> dict[Figures, list[int]]:
        """The ranks that have each set of figures."""
        ranks: dict[Figures, list[int]] = {}
        for rank, figures in self.by_rank.items():
            ranks.setdefault(figures, []).append(rank)
        return ranks

    @property
    def rows(self) -> list[Row]:
        return max_over_ranks(row for cost in self.costs.values() for row in cost.rows)

    @property
    def recv_bytes(self) -> int:
        return max(cost.figures.recv_bytes for cost in self.costs.values())

    @property
    def matmul_flops(self) -> int:
        return max(cost.figures.matmul_flops for cost in self.costs.values())

    @property
    def fullest(self) -> RankCost:
        """The first rank with the highest peak of memory."""
        return max(self.costs.values(), key=lambda cost: cost.memory.peak)

    @property
    def peak_memory_bytes(self) -> int:
        return self.fullest.memory.peak

    @property
    def memory(self) -> dict[str, int]:
        """What the peak is made of."""
        return by_role(self.fullest.memory.split)

    @cached_property
    def bubble(self) -> float | None:
        return bubble_of(*self.simulated())

    @cached_property
    def estimate(self) -> Estimate | None:
        return estimate_step(*self.simulated(), self.cluster, self.origins.lowered if self.origins else None)

    @property
    def tokens_per_second(self) -> float | None:
        """Of the whole world, if the program looks up ids that are an input, or a captured script's batch."""
        tokens = count_tokens(self.source)
        if self.captured_step:
            counts = [count_captured_tokens(cost.step) for cost in self.costs.values()]
            tokens = sum(filter(None, counts)) // len(counts) if all(counts) else None
        return tokens / self.estimate.step_time if tokens and self.estimate and self.estimate.step_time else None

    def simulated(self) -> tuple[list[Program], StandIn]:
        """The programs whose step is simulated, and the one that stands for each rank."""
        firsts = {rank: first for first, ranks in self.chosen.stages.items() for rank in ranks}
        programs = [self.costs[first].step for first in self.chosen.stages]
        return programs, firsts.__getitem__ if len(programs) < len(firsts) else None

    @cached_property
    def warnings(self) -> list[Lint]:
        found: dict[Hashable, Lint] = {}
        for lint in chain(*self._lints):
            if not self._policy.accepts(lint.code, lint.module):
                found.setdefault(lint.key, lint)
        return list(found.values())

    def doubts_about(self, figure: str) -> list[str]:
        """Why the figure with this JSON key may be more than it says. The step's time depends on all the others."""
        if figure != "step_time_s":
            return [*self._coverage_notes(), *self._doubts[figure]]
        return [*self._coverage_notes(), *([] if self.estimate else [_NO_TIMES]), *self._all_doubts()]

    def _all_doubts(self) -> list[str]:
        return list(dict.fromkeys(doubt for doubts in self._doubts.values() for doubt in doubts))

    @property
    def notes(self) -> list[str]:
        notes = self._coverage_notes()
        if len(self.costs) < len(self.by_rank):
            notes.append(
                f"the figures come from {len(self.costs):,} of the ranks, one for each class that differs only in "
                "position; the times come from one rank per stage"
            )
        if self.captured_step:
            notes.append(self.captured_step.note)
        if self._routes:
            notes.append(even_routing.NOTE)
        if self.estimate is None:
            notes.append(_NO_TIMES)
        if self.peak_memory_bytes > self.cluster.usable_memory:
            room = f" with {self.cluster.headroom:.0%} for the allocator" if self.cluster.headroom else ""
            size = format_bytes(self.cluster.memory)
            notes.append(f"the peak of memory{room} does not fit a device of {self.cluster.name}, {size}")
        return [*notes, *self._all_doubts()]

    def _coverage_notes(self) -> list[str]:
        world = max(cost.program.world for cost in self.costs.values())
        missing = [rank for rank in range(world) if rank not in self.by_rank]
        covered = f"the figures cover {len(self.by_rank):,} of {format_count(world, 'rank')}"
        return [f"{covered}, without {name_ranks(missing)}"] if missing else []


def _recv_doubts(traffic: Traffic) -> Iterator[str]:
    yield from map(loop_note, traffic.unknown_loops)
    for entry in traffic.collectives:
        if not is_costed(entry.op):
            yield f"the traffic of the plug-in's op {entry.op.kind.name} is not known, and is counted as its results"
