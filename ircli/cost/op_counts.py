"""How often the ops that cost something count in one run of a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ircli.ir import Op, Program
from ircli.ops.scheduling import call, function

if TYPE_CHECKING:
    from fractions import Fraction

    from ircli.analysis.trip_counts import TripCounts

Amount: TypeAlias = "int | float | Fraction"


class Charge(NamedTuple):
    """An op, what it costs each time, and how many times it counts: 0 on the cheaper side of a branch.

    `within` names the regions around it, outermost first.
    """

    op: Op
    each: Amount
    times: int
    within: tuple[str, ...] = ()


def total_charge(charges: Iterable[Charge]) -> Amount:
    return sum(charge.each * charge.times for charge in charges)


class Tally:
    """The ops to which `price` gives a cost, in program order.

    A loop counts by its trip count, or once if it is among `unknown_loops`. A branch counts as its most expensive side.
    A function is priced once: `charges` has its ops once, and `in_order` at each call.
    """

    def __init__(self, program: Program, price: Callable[[Op], Amount | None]) -> None:
        self.program = program
        self.price = price
        self.unknown_loops: list[Op] = []
        self._functions: dict[str, list[Charge]] = {}
        self.in_order = self._charges(program.ops)
        self.charges = [each._replace(times=each.times * calls) for each, calls in Counter(self.in_order).items()]

    def _charges(self, ops: Iterable[Op]) -> list[Charge]:
        charges: list[Charge] = []
        for op in ops:
            if op.kind is function:
                self._functions[op.attrs["name"]] = self._charges(op.regions[0].ops)
            elif op.kind is call:
                charges += self._functions[op.attrs["function"]]
            elif op.regions:
                sides = [self._charges(region.ops) for region in op.regions]
                costliest = max(sides, key=lambda side: (total_charge(side), len(side)))
                trips = self._trips(op) if op.loops and costliest else 1
                for name, side in zip(op.kind.regions, sides):
                    factor = trips if side is costliest else 0
                    charges += [c._replace(times=c.times * factor, within=(name, *c.within)) for c in side]
            elif (each := self.price(op)) is not None:
                charges.append(Charge(op, each, 1))
        return charges

    def _trips(self, loop: Op) -> int:
        trips = self._trip_counts.of(loop)
        if trips is None:
            self.unknown_loops.append(loop)
        return 1 if trips is None else trips

    @cached_property
    def _trip_counts(self) -> TripCounts:
        from ircli.analysis.trip_counts import TripCounts

        return TripCounts(self.program)
