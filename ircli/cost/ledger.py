"""The buffers that are live on a rank, and what a call does to them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from math import inf
from operator import add, attrgetter, sub
from typing import NamedTuple

from ircli.analysis.aliasing import nbytes
from ircli.cost.memory_roles import ACTIVATIONS, ROLES
from ircli.ir import Op, Value

Split = tuple[int, ...]  # bytes, in the order of ROLES

_PLACES = {role: place for place, role in enumerate(ROLES)}
_STATE = attrgetter("role", "nbytes", "holders")


class Tensor(NamedTuple):
    """`producer` is None for an input."""

    value: Value
    role: str
    producer: Op | None


class Buffer:
    """It is freed when its last holder lets go: a value, an op in flight, or another buffer that `keeps` it."""

    __slots__ = ("born", "died", "holders", "keeps", "nbytes", "role", "source")

    def __init__(
        self,
        role: str = ACTIVATIONS,
        keeps: Sequence[Buffer] = (),
        size: int = 0,
        holders: int = 1,
        source: tuple[Value, Op | None] | None = None,
        born: int = 0,
    ) -> None:
        """One that was allocated has its value and that value's op as its `source`."""
        self.role, self.keeps, self.nbytes, self.holders = role, keeps, size, holders
        self.source, self.born, self.died = source, born, inf


class Ledger:
    """The bytes that are live. Time counts allocations. `entries` has them all, if it `lists` them."""

    def __init__(self, lists: bool) -> None:
        self.live = [0] * len(ROLES)
        self.total = self.now = 0
        self.lists = lists
        self.entries: list[Buffer] = []
        self.reset_mark()

    def reset_mark(self) -> None:
        self.mark, self.mark_split, self.mark_time = self.total, tuple(self.live), self.now

    @property
    def split(self) -> Split:
        return tuple(self.live)

    def allocate(self, value: Value, role: str, producer: Op | None) -> Buffer:
        size = nbytes(value)
        self.now += 1
        buffer = Buffer(role, (), size, 1, (value, producer), self.now)
        if self.lists:
            self.entries.append(buffer)
        self.live[_PLACES[role]] += size
        self.total += size
        if self.total > self.mark:
            self.reset_mark()
        return buffer

    def release(self, *buffers: Buffer) -> None:
        released = [*buffers]
        for buffer in released:
            buffer.holders -= 1
            if not buffer.holders:
                buffer.died = self.now
                self.live[_PLACES[buffer.role]] -= buffer.nbytes
                self.total -= buffer.nbytes
                released += buffer.keeps

    def live_at(self, time: int) -> list[Tensor]:
        """In the order in which they were allocated."""
        live = sorted((each for each in self.entries if each.born <= time <= each.died), key=lambda each: each.born)
        return [Tensor(each.source[0], each.role, each.source[1]) for each in live if each.source]


def reach(buffers: Iterable[Buffer]) -> dict[Buffer, int]:
    """Numbers the buffers, and those that they keep."""
    found = list(dict.fromkeys(buffers))
    numbers = dict(zip(found, count()))
    for buffer in found:
        for kept in buffer.keeps:
            if kept not in numbers:
                numbers[kept] = len(found)
                found.append(kept)
    return numbers


def describe(buffers: Sequence[Buffer], numbers: dict[Buffer, int]) -> Hashable:
    """All that a function's body can tell of the buffers that it is given."""
    keeps = [(number, *map(numbers.__getitem__, each.keeps)) for each, number in numbers.items() if each.keeps]
    return tuple(map(numbers.__getitem__, buffers)), tuple(map(_STATE, numbers)), tuple(keeps)


class CallEffect:
    """What a call has just done to the buffers that it was `given`, for other calls whose buffers are like those.

    It began at `start`, with `before` live. Buffers go by their numbers: first those given, then those it leaves.
    """

    def __init__(
        self, ledger: Ledger, start: int, before: Split, given: dict[Buffer, int], results: Sequence[Buffer]
    ) -> None:
        numbers = dict(given)
        for buffer in reach(results):
            numbers.setdefault(buffer, len(numbers))
        self.given = [buffer.holders for buffer in given]
        left = list(numbers)[len(given) :]
        self.left = [(each.role, each.nbytes, each.holders, each.source, each.born - start) for each in left]
        self.keeps = [(numbers[each], [numbers[kept] for kept in each.keeps]) for each in left if each.keeps]
        self.results = [numbers[buffer] for buffer in results]
        self.allocations, self.mark_time = ledger.now - start, ledger.mark_time - start
        self.change, self.mark_change = (tuple(map(sub, now, before)) for now in (ledger.split, ledger.mark_split))

    def repeat(self, ledger: Ledger, given: Iterable[Buffer]) -> list[Buffer]:
        """The results. What lives only within the call is not entered, so `live_at` knows no time inside it."""
        buffers, start, before = list(given), ledger.now, ledger.split
        for buffer, holders in zip(buffers, self.given):
            buffer.holders = holders
            if not holders:
                buffer.died = start
        left = [Buffer(role, (), size, holders, source, start + age) for role, size, holders, source, age in self.left]
        buffers += left
        for keeper, kept in self.keeps:
            buffers[keeper].keeps = [buffers[number] for number in kept]
        ledger.entries += left if ledger.lists else ()
        ledger.now += self.allocations
        ledger.live = list(map(add, before, self.change))
        ledger.total += sum(self.change)
        ledger.mark_split, ledger.mark_time = tuple(map(add, before, self.mark_change)), start + self.mark_time
        ledger.mark = sum(ledger.mark_split)
        return [buffers[number] for number in self.results]
