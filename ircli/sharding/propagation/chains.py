"""Leaves a local optimum of `search` by changing several nodes together.

A trial takes one reshard away: its readers read the value as it is made, or its maker makes what they read. The ops
around them follow, up to the matrix products, and then each node nearby takes what is best for it. The trial is kept
as far as it saved most bytes. Of reshards that look alike, as those of repeated layers do, a few that save nothing
stand for all.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache

from ircli.ir import Layout
from ircli.sharding.propagation.search import Computation, Edge, Ends, Node, ShardingGroup, unpack_ends
from ircli.sharding.propagation.strategies import Strategy
from ircli.sharding.reshard.routes import route

_ROUNDS = 3
_MOST_FAILURES = 2  # among reshards that look alike
_PRODUCT_CHOICES = 3
_MOST_FOLLOWERS = 48
_MOST_LOSS = 4  # a trial is given up once it has lost this many times what its reshard moves
_NEGLIGIBLE = 1e-3  # of all bytes, for the reshards of one kind together


def remove_reshards(nodes: Sequence[Node]) -> None:
    makers = {edge: node for node in nodes for edge in node.results}
    readers: defaultdict[Edge | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for edge in node.operands:
            readers[edge].append(node)
    failed: Counter[Hashable] = Counter()

    def kind_of(edge: Edge) -> Hashable:
        """Without the mesh, which differs from stage to stage."""
        layouts = [(layout.dims, layout.partial) for layout in (edge.held, *edge.wants) if layout]
        rules = [getattr(node.choices, "rule", None) for node in (makers[edge], *readers[edge])]
        return edge.tensor, *layouts, *rules

    for _ in range(_ROUNDS):
        kinds: defaultdict[Hashable, list[Edge]] = defaultdict(list)
        moved: defaultdict[Hashable, float] = defaultdict(float)
        for edge in makers:
            if (len(edge.wants) != 1 or edge.held not in edge.wants) and (nbytes := edge.nbytes()):
                kinds[kind := kind_of(edge)].append(edge)
                moved[kind] += nbytes * edge.copies
        least, gained = _NEGLIGIBLE * sum(moved.values()), False
        for kind in sorted(kinds, key=lambda kind: -moved[kind]):
            *others, last = kinds[kind]  # the last layer is the least like the others
            for edge in (last, *others):
                if moved[kind] <= least or failed[kind] == _MOST_FAILURES:
                    break
                if kind_of(edge) != kind:
                    continue
                if _remove_one(makers, readers, edge):
                    gained = True
                else:
                    failed[kind] += 1
        if not gained:
            return


def _remove_one(makers: dict[Edge, Node], readers: dict[Edge | None, list[Node]], edge: Edge) -> bool:
    """A product can give way in several ways. The nearest is tried first, and then the cheapest."""
    for want in list(edge.wants):
        if edge.held and want.mesh is edge.held.mesh and route(edge.tensor, edge.held, (want,)).nbytes:
            wanting, maker = [node for node in readers[edge] if want in _needs_of(node, edge)], [makers[edge]]
            for first, fixed in ((wanting, maker), (maker, wanting)):
                for choice in range(_PRODUCT_CHOICES if first[0].multiplies else 1):
                    trial = _Trial(makers, readers, fixed, _MOST_LOSS * edge.nbytes())
                    if trial.run(first, choice):
                        return True
                    if not trial.changes:
                        break
    return False


class _Trial:
    def __init__(
        self, makers: dict[Edge, Node], readers: dict[Edge | None, list[Node]], fixed: Iterable[Node], most_loss: float
    ) -> None:
        self.makers, self.readers, self.fixed, self.most_loss = makers, readers, set(fixed), most_loss
        self.changes: list[tuple[Node, Strategy]] = []  # each with what the node had before
        self.loss = self.least_loss = 0.0
        self.kept = 0  # the changes that lead to the least loss

    def run(self, first: Sequence[Node], choice: int) -> bool:
        """Says whether bytes were saved."""
        if self.spread(first, choice):
            self.settle()
        for node, strategy in reversed(self.changes[self.kept :]):
            node.change(strategy)
        return self.kept > 0

    def spread(self, first: Sequence[Node], choice: int) -> bool:
        """Nodes follow those before them. A product has a way to stop the change, and is left to `settle`."""
        ahead = deque(first)
        while ahead and len(self.changes) < _MOST_FOLLOWERS:
            node = ahead.popleft()
            if node in self.fixed or (node not in first and node.multiplies):
                continue
            options = [(self.disagreement(node, strategy), cost, strategy) for cost, strategy in self.options(node)]
            nearer = sorted((each for each in options if each[0] < options[0][0]), key=lambda each: each[:2])
            nearer[1:] = sorted(nearer[1:], key=lambda each: each[1])
            for *_, strategy in nearer[choice if node is first[0] else 0 :][:1]:
                self.change(node, strategy)
                ahead += self.neighbours(node, disagreeing=True)
                if self.loss > self.most_loss:
                    return False
            self.fixed.add(node)
            if not self.changes and choice:
                return False
        return bool(self.changes)

    def settle(self) -> None:
        """The nodes that followed come last, or they would undo the trial before it could pay."""
        changed = [node for node, _ in self.changes]
        around = dict.fromkeys(other for node in changed for other in self.neighbours(node) if other not in changed)
        for ahead, barred in ((around, changed), (dict.fromkeys(reversed(changed)), [])):
            while ahead and len(self.changes) < 3 * _MOST_FOLLOWERS:
                del ahead[node := next(iter(ahead))]
                if node not in barred and not node.is_settled():
                    options = self.options(node)
                    _, strategy = min(options, key=lambda each: each[0])
                    if strategy is not options[0][1]:
                        self.change(node, strategy)
                        ahead.update(dict.fromkeys(self.neighbours(node)))

    def options(self, node: Node) -> list[tuple[tuple[float, int], Strategy]]:
        return _list_options(node.choices, node.ends_without_itself(), node.strategy)

    def disagreement(self, node: Node, strategy: Strategy) -> float:
        """The bytes between a node and those that are fixed."""
        nbytes = 0.0
        for edge, need in zip(node.operands, strategy.needs):
            if edge and edge.held and self.makers[edge] in self.fixed:
                nbytes += route(edge.tensor, edge.held, (need,)).nbytes
        for edge, layout in zip(node.results, strategy.yields):
            wants = (need for other in self.readers[edge] if other in self.fixed for need in _needs_of(other, edge))
            nbytes += route(edge.tensor, layout, tuple(wants)).nbytes
        return nbytes

    def neighbours(self, node: Node, disagreeing: bool = False) -> Iterator[Node]:
        def counts(edge: Edge, needs: Iterable[Layout]) -> bool:
            return not disagreeing or bool(edge.held and route(edge.tensor, edge.held, tuple(needs)).nbytes)

        for edge, need in zip(node.operands, node.strategy.needs):
            if edge and counts(edge, [need]):
                yield self.makers[edge]
        for edge in node.results:
            yield from (other for other in self.readers[edge] if counts(edge, _needs_of(other, edge)))

    def change(self, node: Node, strategy: Strategy) -> None:
        edges = dict.fromkeys(filter(None, (*node.operands, *node.results)))
        self.changes.append((node, node.strategy))
        self.loss -= sum(edge.nbytes() for edge in edges) + node.strategy.fetches
        node.change(strategy)
        self.loss += sum(edge.nbytes() for edge in edges) + strategy.fetches
        if self.loss < self.least_loss - 0.5:
            self.least_loss, self.kept = self.loss, len(self.changes)


def _needs_of(node: Node, edge: Edge) -> list[Layout]:
    return [need for operand, need in zip(node.operands, node.strategy.needs) if operand is edge]


def _each_dim_alone(layout: Layout) -> Iterator[Layout]:
    for dim in (dim for dim, axes in enumerate(layout.dim_axes) if axes):
        yield Layout(layout.mesh, tuple(axes if other == dim else () for other, axes in enumerate(layout.dim_axes)))


@cache
def _list_options(
    choices: Computation | ShardingGroup, ends: Ends, current: Strategy
) -> list[tuple[tuple[float, int], Strategy]]:
    """The `current` strategy and the others, each with its bytes and its work. A product takes on no more work."""
    options, (operands, results) = [], unpack_ends(ends)
    if isinstance(choices, Computation):
        choices = choices._replace(defers=True)
        if choices.work_limit is not None:
            wanted = [(dims, want) for dims, end in zip(choices.rule.results, results) for want in end.wants]
            hints = [(dims, each) for dims, want in wanted for each in _each_dim_alone(want)]
            choices = choices._replace(work_limit=current.work, hints=(*choices.hints, *hints))
    for each in dict.fromkeys([current, *choices.strategies(operands, results)]):
        reading = sum(end.nbytes(end.held, (*end.wants, need)) for end, need in zip(operands, each.needs) if end.held)
        yielding = sum(end.nbytes(layout, end.wants) for end, layout in zip(results, each.yields))
        options.append(((round(reading + each.fetches + yielding, 3), each.work), each))
    return options
