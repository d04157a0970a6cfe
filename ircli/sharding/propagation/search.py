"""Chooses a strategy for every op so that few bytes move.

Each node first takes what is cheapest given its operands. Then sweeps, backwards and forwards, let each node
change its mind given all its neighbours. A change never adds bytes. Among equals a node prefers less work, and
then to push a reshard along the sweep, where it may shrink or meet another.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

from ircli.ir import Axis, Layout, Mesh, Rule, TensorType
from ircli.ir.layout import Axes
from ircli.sharding.axes import canonicalize_axes, free_prefix, map_to_mesh
from ircli.sharding.propagation.strategies import Groups, Hint, Strategy, candidates, detours, halo_strategy, least_work
from ircli.sharding.reshard.halo import fetched_bytes
from ircli.sharding.reshard.routes import route

_ROUNDS = 4


class Edge:
    """A value: the layout in which it is made, and how many users want each other layout.

    `repeats` is how often the value is made, and so resharded. It stands for `copies` values of repeated layers.
    """

    __slots__ = ("copies", "held", "repeats", "sums", "tensor", "users", "wants")

    def __init__(self, tensor: TensorType, users: int, repeats: int, copies: int) -> None:
        self.repeats, self.copies = repeats, copies
        self.tensor = tensor
        self.users = users
        self.held: Layout | None = None
        self.wants: dict[Layout, int] = {}
        self.sums: list[Node] = []  # the additions that lead here from a partial addend, if any

    def nbytes(self) -> float:
        return route(self.tensor, self.held, tuple(self.wants)).nbytes * self.repeats if self.held else 0


class End(NamedTuple):
    """An edge as one node sees it, without that node's own part in it."""

    tensor: TensorType
    held: Layout | None
    wants: tuple[Layout, ...]
    repeats: int = 1

    def nbytes(self, held: Layout, wants: tuple[Layout, ...]) -> float:
        return route(self.tensor, held, wants).nbytes * self.repeats


_Fields = tuple[TensorType, Layout | None, tuple[Layout, ...], int]
Ends = tuple[tuple[_Fields, ...], tuple[_Fields, ...]]  # of the operands and the results; plain tuples are quick keys


def unpack_ends(ends: Ends) -> tuple[list[End], list[End]]:
    return [End(*each) for each in ends[0]], [End(*each) for each in ends[1]]


class Computation(NamedTuple):
    """The choices of an op. No strategy may do more `work` than the limit, if there is one.

    `stays` lists operands and results with an axis that must shard a dimension or, for None, stay partial.
    Axes that the rule cannot keep may move to the dimensions from `detours_from` on, or stay where they are
    if the op exchanges `halos` along its seam.
    An op that `defers` may turn a complete addend into a partial one, to carry a partial sum on to meet another.
    In a manual region, the axes that the op's values vary over are `barred` from its layouts.
    """

    rule: Rule
    mesh: Mesh
    groups: Groups
    hints: tuple[Hint, ...] = ()
    work_limit: int | None = None
    stays: tuple[tuple[int, int | None, Axis], ...] = ()
    detours_from: int | None = None
    halos: bool = False
    defers: bool = False
    barred: frozenset[str] = frozenset()
    stays_at_first: tuple[tuple[int, int | None, Axis], ...] = ()

    def strategies(self, operands: Sequence[End], results: Sequence[End]) -> list[Strategy]:
        hints = [(dims, end.held) for dims, end in zip(self.rule.operands, operands) if end.held]
        if (first := self.detours_from) is not None:
            hints += [each for dims, held in hints for each in detours(self.rule, dims, held, first)]
        sides = (*zip(self.rule.results, results), *zip(self.rule.operands, operands))
        hints += [(dims, want) for dims, end in sides for want in end.wants]
        defers = self.defers or any(want.partial for end in results for want in end.wants)
        held = [end.held for end in operands]
        found = candidates(self.rule, self.mesh, [*hints, *self.hints], self.groups, held, defers)
        if self.halos:
            found += list(self._with_halo(found, operands, results))
        if self.barred:
            found = [each for each in found if not _uses_any((*each.needs, *each.yields), self.barred)]
        found = [each for each in found if self.work_limit is None or each.work <= self.work_limit] or found
        return [
            each
            for each in found
            if all(_keeps_axis((each.needs + each.yields)[i], dim, axis) for i, dim, axis in self.stays)
        ] or found

    def _with_halo(
        self, plain: Sequence[Strategy], operands: Sequence[End], results: Sequence[End]
    ) -> Iterator[Strategy]:
        """An operand that is unsharded along the seam may stay so, and then nothing of it is sent."""
        seam = self.rule.seam
        assert seam is not None
        held = [map_to_mesh(end.held, self.mesh).dim_axes[seam.axis] if end.held else () for end in operands]
        wanted = [map_to_mesh(want, self.mesh).dim_axes[seam.axis] for end in results for want in end.wants]
        choices = dict.fromkeys([tuple(map(bool, held)), (True,) * len(held)])
        for base, axes, sharded in product(plain, dict.fromkeys(held + wanted), choices):
            if strategy := halo_strategy(self.rule, base, axes, sharded):
                types = [end.tensor.laid_out(need) for end, need in zip(operands, strategy.needs)]
                most = max(fetched_bytes(seam, types, strategy.yields[0]).values(), default=0)
                yield strategy._replace(fetches=most * results[0].repeats)


def _uses_any(layouts: Iterable[Layout], names: frozenset[str]) -> bool:
    return any(axis.name in names for layout in layouts for axis in layout.axes)


def _keeps_axis(layout: Layout, dim: int | None, axis: Axis) -> bool:
    return axis in (dict(layout.partial) if dim is None else layout.dim_axes[dim])


class ShardingGroup(NamedTuple):
    """The choices of a node whose operands and results all have one layout, which completes `constraint`.

    Inputs, outputs, users' annotations, and what passes in and out of regions are such nodes.
    """

    constraint: Layout
    barred: frozenset[str] = frozenset()

    def strategies(self, operands: Sequence[End], results: Sequence[End]) -> list[Strategy]:
        ends = (*operands, *results)
        shape = ends[0].tensor.shape
        hints = [end.held for end in operands if end.held] + [want for end in ends for want in end.wants]
        hints = [hint for hint in hints if not _uses_any([hint], self.barred)] if self.barred else hints
        layouts = (self._complete(hint) for hint in [*hints, Layout.replicated(self.constraint.mesh, len(shape))])
        return [
            Strategy((layout,) * len(operands), (layout,) * len(results), prod(layout.largest_shard(shape)))
            for layout in dict.fromkeys(canonicalize_axes(layout, shape) for layout in layouts)
        ]

    def _complete(self, hint: Layout) -> Layout:
        fixed, hinted = self.constraint, map_to_mesh(hint, self.constraint.mesh).dim_axes
        dims = zip((None,) * len(hinted) if fixed.dims is None else fixed.dims, hinted)
        return Layout(fixed.mesh, tuple(free_prefix(b, fixed.axes) if a is None else a for a, b in dims), fixed.partial)


class Node:
    """An operand is None where the op reads a literal."""

    __slots__ = ("choices", "operands", "results", "strategy")

    def __init__(self, choices: Computation | ShardingGroup, operands: list[Edge | None], results: list[Edge]) -> None:
        self.choices = choices
        self.operands = operands
        self.results = results
        self.strategy = Strategy((), (), 0)

    def start(self) -> None:
        """Takes a first strategy, knowing only the operands.

        A partial sum that has several users is completed here, once for all of them.
        """
        if isinstance(self.choices, Computation) and any(len(group) > 1 for group in self.choices.groups):
            self._follow_sums()
        choices = self.choices
        if isinstance(choices, Computation):
            shared = [i for i, e in enumerate(self.operands) if e and e.users > 1 and e.held and e.held.partial]
            if shared:
                groups = tuple(group for group in choices.groups if not any(index in group for index in shared))
                choices = choices._replace(groups=groups)
            if choices.stays_at_first and not choices.stays:
                choices = choices._replace(stays=choices.stays_at_first)
            if choices.halos:  # a detour looks cheap until it has to come back
                choices = choices._replace(detours_from=None)
        self._adopt(_choose_best(choices, self._ends(), None, True)[0])

    def _follow_sums(self) -> None:
        """In `(a + partial) + partial`, lets the additions keep both partial, so that one reduction serves."""
        edges = [e for e in self.operands if e and e.users == 1 and (e.sums or (e.held and e.held.partial))]
        if len(edges) == 1:
            self.results[0].sums = edges[0].sums
        elif edges:
            for node in (self, *(node for edge in edges for node in edge.sums)):
                if isinstance(node.choices, Computation):
                    node.choices = node.choices._replace(defers=True)
        if edges:
            self.results[0].sums.append(self)

    @property
    def layout(self) -> Layout:
        """The one layout of a sharding group."""
        return (self.strategy.yields or self.strategy.needs)[0]

    @property
    def multiplies(self) -> bool:
        return isinstance(self.choices, Computation) and self.choices.work_limit is not None

    def absorb(self, other: "Node") -> None:
        """Takes over the edges of another sharding group."""
        other._withdraw()
        self.attach(other.operands, other.results)
        other.operands, other.results = [], []

    def attach(self, operands: Iterable[Edge | None], results: Iterable[Edge] = ()) -> None:
        """Gives a sharding group more edges, which come later in the program than it does."""
        self._withdraw()
        layout = self.layout
        self.operands += operands
        self.results += results
        self._adopt_layout(layout, self.strategy.work)
        self.improve(forwards=True)

    def lean_towards(self, edge: Edge) -> None:
        """Makes a sharding group take the finer one that all users of `edge` want, whatever it costs."""
        if len(edge.wants) == 1:
            ends = End(edge.tensor, None, tuple(edge.wants))
            wanted = self.choices.strategies((), [ends])[0]
            if wanted.work < self.strategy.work:
                self._withdraw()
                self._adopt_layout(wanted.yields[0], wanted.work)

    def is_settled(self) -> bool:
        """Whether all neighbours agree with the node, which leaves it nothing else to consider."""
        for edge, need in zip(self.operands, self.strategy.needs):
            if edge is not None and edge.held is not need:
                return False
        return not [edge for edge in self.results if len(edge.wants) > (edge.held in edge.wants)]

    def limit_work(self) -> bool:
        """Holds a product to the work that its operands' shards allow by now. Says whether it had to change."""
        choices = self.choices
        if not isinstance(choices, Computation) or choices.work_limit is None:
            return False
        least = least_work(choices.rule, choices.mesh, tuple([edge and edge.held for edge in self.operands]))
        if least >= self.strategy.work:
            return False
        self.choices, before = choices._replace(work_limit=least), self.strategy
        self._withdraw()
        strategy = _choose_best(self.choices, self._ends(), None, True)[0]
        self._adopt(strategy if strategy.work < before.work else before)
        return self.strategy is not before

    def has_detour(self) -> bool:
        """Whether the op gathers an operand whose axes could move to another dimension."""
        if not isinstance(self.choices, Computation):
            return False
        rule = self.choices.rule
        for dims, edge, need in zip(rule.operands, self.operands, self.strategy.needs):
            if edge and edge.held is not need and edge.held and detours(rule, dims, edge.held, 0):
                return True
        return False

    def improve(self, forwards: bool) -> bool:
        """Takes the best strategy given the neighbours. Says whether it saves bytes or work."""
        self._withdraw()
        strategy, gained = _choose_best(self.choices, self._ends(), self.strategy, forwards)
        self._adopt(strategy)
        return gained

    def change(self, strategy: Strategy) -> None:
        self._withdraw()
        self._adopt(strategy)

    def ends_without_itself(self) -> Ends:
        self._withdraw()
        ends = self._ends()
        self._adopt(self.strategy)
        return ends

    def _ends(self) -> Ends:
        return (
            tuple([_LITERAL if e is None else (e.tensor, e.held, tuple(e.wants), e.repeats) for e in self.operands]),
            tuple([(edge.tensor, None, tuple(edge.wants), edge.repeats) for edge in self.results]),
        )

    def _withdraw(self) -> None:
        for edge, need in zip(self.operands, self.strategy.needs):
            if edge is not None:
                edge.wants[need] -= 1
                if not edge.wants[need]:
                    del edge.wants[need]

    def _adopt_layout(self, layout: Layout, work: int) -> None:
        self._adopt(Strategy((layout,) * len(self.operands), (layout,) * len(self.results), work))

    def _adopt(self, strategy: Strategy) -> None:
        self.strategy = strategy
        for edge, need in zip(self.operands, strategy.needs):
            if edge is not None:
                edge.wants[need] = edge.wants.get(need, 0) + 1
        for edge, layout in zip(self.results, strategy.yields):
            edge.held = layout


_LITERAL = End(TensorType(()), None, ())


@cache
def _choose_best(
    choices: Computation | ShardingGroup,
    ends: Ends,
    current: Strategy | None,
    forwards: bool,
) -> tuple[Strategy, bool]:
    operands, results = unpack_ends(ends)

    def score(strategy: Strategy) -> tuple[float, int, float]:
        reading = sum(
            end.nbytes(end.held, (*end.wants, need)) for end, need in zip(operands, strategy.needs) if end.held
        )
        # Before a result has users, it is expected to be wanted complete.
        yielding = sum(
            end.nbytes(layout, end.wants if current else end.wants or (layout.reduced(),))
            for end, layout in zip(results, strategy.yields)
        )
        return round(reading + strategy.fetches + yielding, 3), strategy.work, reading if forwards else yielding

    best = min([*([current] if current else []), *choices.strategies(operands, results)], key=score)
    return best, current is not None and score(best)[:2] < score(current)[:2]


def moved_bytes(nodes: Sequence[Node]) -> float:
    """To the busiest rank. The halos of different ops may go to different ranks, as those of a tensor's halves do."""
    fetched: defaultdict[Axes, Counter[int]] = defaultdict(Counter)
    for node in nodes:
        if node.strategy.fetches and isinstance(node.choices, Computation) and (seam := node.choices.rule.seam):
            types = [(edge or _LITERAL).tensor.laid_out(need) for edge, need in zip(node.operands, node.strategy.needs)]
            for shard, nbytes in fetched_bytes(seam, types, node.strategy.yields[0]).items():
                fetched[node.strategy.yields[0].dim_axes[seam.axis]][shard] += nbytes * node.results[0].repeats
    routed = sum(edge.nbytes() * edge.copies for node in nodes for edge in node.results)
    return routed + sum(max(each.values()) for each in fetched.values())


def refine(nodes: Sequence[Node], loop_ends: Mapping[Node, Sequence[tuple[Node, Edge]]]) -> None:
    """Sweeps until nothing is gained. The last sweep runs backwards, so a reshard stands close to its cause.

    A carried value and the ops that update it can only change together. So at the last node of a loop, the first
    sweep lets each carried value lean towards what is wanted of its result; the body follows, or it swings back.
    """

    def sweep(forwards: bool) -> bool:
        gained = False
        for node in nodes if forwards else reversed(nodes):
            if not node.is_settled():
                gained |= node.improve(forwards)
        return gained

    for node in reversed(nodes):
        for carried, result in loop_ends.get(node, ()):
            carried.lean_towards(result)
        if not node.is_settled():
            node.improve(forwards=False)
    products = [node for node in nodes if node.multiplies]
    for _ in range(_ROUNDS):
        if not sweep(forwards=True) | sweep(forwards=False) and not sum(node.limit_work() for node in products):
            break
