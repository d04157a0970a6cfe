"""Balances the stages of a pipeline."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ircli.analysis.layers import find_layers
from ircli.ir import Op, Program, Value, matmul_flops, walk

# Of the largest stage's work. Unequal stages move layers from the head to earlier stages, which hold more activations.
WORTH_UNEQUAL = 0.1


def find_from_weights(program: Program) -> set[Value]:
    """In a program that has no parameters, matrix products stand in for them."""
    heavy = {entry.value for entry in program.inputs if entry.is_weight}
    weightless = not heavy
    for op in program.ops:
        if not heavy.isdisjoint(op.reads()) or (weightless and _cost(op)):
            heavy.update([value for inner in walk([op]) for value in inner.results] if op.regions else op.results)
    return heavy


def _cost(op: Op) -> int:
    if op.regions:
        return sum(map(matmul_flops, walk([op])))
    return matmul_flops(op) if op.kind.flop_rule else 0


class Balancer:
    """`totals` has the cost of the ops before each. One that needs a weight costs at least 1."""

    def __init__(self, program: Program) -> None:
        heavy = find_from_weights(program)
        costs = [0 if heavy.isdisjoint(op.results) else _cost(op) + 1 for op in program.ops]
        products = [index for index, cost in enumerate(costs) if cost > 1]
        placed = [index for index, cost in enumerate(costs) if cost]
        self.layers, self.totals = find_layers(program), [0, *accumulate(costs)]
        around_layers = sorted({end for layer in self.layers for end in (layer.ops.start, layer.ops.stop)})
        self.boundaries = (
            [index for index in around_layers[:-1] if products and index > products[0]],
            [index for index in around_layers if placed and placed[0] < index <= placed[-1]],
            products[1:],
            placed[1:],
        )

    def find_starts(self, count: int) -> list[int]:
        """Makes the most expensive stage as cheap as can be, splitting between repeated layers if there are enough."""
        boundaries = next((each for each in self.boundaries if len(each) >= count - 1), None)
        if boundaries is None:
            return []
        chosen = split_evenly([self.totals[index] for index in (0, *boundaries, -1)], count)
        balanced = [boundaries[i - 1] for i in chosen]
        if not self.layers or len(self.layers) % count:
            return balanced
        equal = sorted(layer.ops.start for layer in self.layers)[:: len(self.layers) // count][1:]
        return equal if self.largest(balanced) > (1 - WORTH_UNEQUAL) * self.largest(equal) else balanced

    def largest(self, starts: Sequence[int]) -> int:
        return max(self.totals[stop] - self.totals[start] for start, stop in pairwise((0, *starts, -1)))


def split_evenly(totals: Sequence[int], count: int) -> list[int]:
    """Where to split parts, given by their running totals, into `count` runs of which the largest is least."""
    parts = len(totals) - 1

    def earliest_starts(limit: int) -> list[int]:
        """For each run, the first part from which it and those after it can finish within the limit."""
        starts = [parts]
        for _ in range(count):
            starts.append(bisect_left(totals, totals[starts[-1]] - limit))
        return starts[:0:-1]

    too_low, limit = -1, totals[-1]  # flops exceed the 63 bits that `bisect` takes
    while limit - too_low > 1:
        middle = (too_low + limit) // 2
        too_low, limit = (middle, limit) if earliest_starts(middle)[0] else (too_low, middle)
    chosen = [0]
    for run, earliest in enumerate(earliest_starts(limit)[1:], 1):
        done = totals[chosen[-1]]
        fair = done + (totals[-1] - done) / (count - run + 1)
        latest = min(bisect_right(totals, done + limit) - 1, parts - (count - run))
        chosen.append(
            min(range(max(earliest, chosen[-1] + 1), latest + 1), key=lambda start: abs(totals[start] - fair))
        )
    return chosen[1:]
