"""Finds the repeated layers of a forward program, from the order in which it reads its weights."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise
from operator import eq
from os.path import commonprefix
from typing import NamedTuple

from ircli.analysis.activations import Activations
from ircli.ir import Op, Program, Value

_MOST_ALIKE = 16  # weights of one shape in a layer, for its rarest shape


class Layer(NamedTuple):
    """The indices of a layer's ops. Layers of one `stack` follow each other, and read weights of the same shapes."""

    ops: range
    stack: int


class _Use(NamedTuple):
    """An op that reads a weight. It depends on no use later than number `after`."""

    position: int
    form: int
    after: int
    is_product: bool


class _Run(NamedTuple):
    """`length` uses from `start` on, each in the form of the one `period` before it."""

    start: int
    length: int
    period: int


def find_layers(program: Program) -> list[Layer]:
    """In program order. Ops of other phases than the forward one belong to none."""
    forward = program.replace(ops=tuple(op for op in program.ops if op.origin.phase == "forward"))
    indices = [index for index, op in enumerate(program.ops) if op.origin.phase == "forward"]
    finder = _Finder(forward.ops, Activations(forward, program))
    return [
        Layer(range(indices[start], indices[stop - 1] + 1), stack)
        for stack, bounds in enumerate(finder.stacks(0, len(finder.uses)))
        for start, stop in pairwise(bounds)
    ]


@cache
def common_module(*modules: str) -> tuple[str, ...]:
    """The path of the innermost module that holds all of these."""
    return tuple(commonprefix([module.split(".") for module in modules]))  # noqa: RUF071  (these are no file paths)


class _Finder:
    def __init__(self, ops: Sequence[Op], activations: Activations) -> None:
        self.ops = ops
        values, weights = activations.values, activations.weights
        self.active = [index for index, op in enumerate(self.ops) if op.results and op.results[0] in values]
        self.uses: list[_Use] = []  # `position` counts among the active ops
        forms: dict[Hashable, int] = {}
        made: dict[Value, tuple[int, int]] = {}  # by which active op, and after which use
        last: dict[Value, int] = {}
        for position, index in enumerate(self.active):
            op, after = self.ops[index], -1
            for value in op.reads():
                if value in made:
                    last[value], after = position, max(after, made[value][1])
            if not weights.keys().isdisjoint(op.operands) and (weight := activations.weight_read_by(op)):
                form = forms.setdefault((op.kind, weight.type.bare), len(forms))
                self.uses.append(_Use(position, form, after, bool(op.kind.flop_rule)))
                after = len(self.uses) - 1
            for value in op.results:
                made[value] = position, after
        changes = [0] * (len(self.active) + 2)
        for value, position in last.items():
            changes[made[value][0] + 1] += 1
            changes[position + 1] -= 1
        self.live = list(accumulate(changes))  # the activations that pass from before each active op
        self.forms = [use.form for use in self.uses]
        self.boundary = cache(self._boundary)

    def stacks(self, first: int, stop: int) -> Iterator[list[int]]:
        """The bounds of the layers of each stack among these uses: the longest stack, and those on either side."""
        runs = (self.align(run) for period in self.periods(first, stop) for run in self.runs(first, stop, period))
        best = max(filter(self.is_chain, runs), key=self.merit, default=None)
        if best:
            yield from self.stacks(first, best.start)
            yield self.bounds(best)
            yield from self.stacks(best.start + best.length, stop)

    def merit(self, run: _Run) -> tuple[int, int, int]:
        """The two convolutions of a residual block are alike, but more passes between them than between blocks."""
        uses = range(run.start + run.period, run.start + run.length, run.period)
        return run.length, -max(self.live[self.boundary(use)] for use in uses[:_MOST_ALIKE]), -run.period

    def periods(self, first: int, stop: int) -> list[int]:
        places = defaultdict(list)
        for number in range(first, stop):
            places[self.uses[number].form].append(number)
        # From two places, since an odd layer at one would spoil all distances from there.
        middles = (each[len(each) * third // 3 :][: _MOST_ALIKE + 1] for each in places.values() for third in (1, 2))
        return sorted({later - each[0] for each in middles for later in each[1:]})

    def runs(self, first: int, stop: int, period: int) -> Iterator[_Run]:
        start = first
        for repeats, alike in groupby(map(eq, self.forms[first : stop - period], self.forms[first + period : stop])):
            length = len(list(alike))
            if repeats and length >= period:
                yield _Run(start, length + period, period)
            start += length

    def align(self, run: _Run) -> _Run:
        """Where there are uses to spare, as a last norm is, the layers begin where they part most cleanly."""
        starts = range(run.start, run.start + run.length % run.period + 1)
        start = min(starts, key=lambda start: self.width(self.boundary(start + run.period)))
        return _Run(start, run.length - run.length % run.period, run.period)

    def is_chain(self, run: _Run) -> bool:
        """Each layer reads what the one before it makes. The projections of q, k and v are alike, and no layers."""
        firsts = range(run.start + run.period, run.start + run.length, run.period)
        has_product = any(use.is_product for use in self.uses[run.start : run.start + run.period])
        return has_product and all(self.uses[first].after >= first - 1 for first in firsts)

    def width(self, position: int) -> tuple[int, int]:
        """How many activations pass from before an active op, and how many modules around it go on."""
        before, after = (self.ops[self.active[each]].origin.module for each in (position - 1, position))
        return self.live[position], len(common_module(before, after))

    def _boundary(self, use: int) -> int:
        """The active op that begins the layer whose first use this is."""
        positions = range(self.uses[use - 1].position + 1, self.uses[use].position + 1)
        fewest = min(self.live[positions.start : positions.stop])
        return min((position for position in positions if self.live[position] == fewest), key=self.width)

    def bounds(self, run: _Run) -> list[int]:
        """The first and the last layer reach as far beyond their uses as their neighbours do."""
        uses, stop = self.uses, run.start + run.length
        inner = [self.boundary(use) for use in range(run.start + run.period, stop, run.period)]
        first = uses[run.start].position - (uses[run.start + run.period].position - inner[0])
        last = uses[stop - 1].position + inner[-1] - uses[stop - run.period - 1].position
        first = max(first, uses[run.start - 1].position + 1 if run.start else 0)
        last = min(last, uses[stop].position if stop < len(uses) else len(self.active))
        return [self.active[first], *(self.active[position - 1] + 1 for position in (*inner, last))]
