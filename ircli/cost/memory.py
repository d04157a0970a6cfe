"""The memory of one rank over a step, from the lifetimes of its tensors.

Inputs are resident throughout. Any other tensor lives from its op to its last use, so an op's operands and results
are live together, unless the op is pointwise and can overwrite one.
A call holds what its body would, written out in its place.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ircli.analysis.aliasing import find_overwriting, nbytes, viewed_operands, written_in_place
from ircli.analysis.functions import Functions
from ircli.analysis.trip_counts import TripCounts
from ircli.cost.memory_roles import ACTIVATIONS, ROLES, Roles
from ircli.ir import Block, Op, Program, StackType, Value
from ircli.ir.rewriting.uses import last_uses
from ircli.ops.collectives import completes, is_asynchronous, wait
from ircli.ops.control import stack_pop
from ircli.ops.scheduling import call, function

Split = tuple[int, ...]  # bytes, in the order of ROLES


class Tensor(NamedTuple):
    """`producer` is None for an input."""

    value: Value
    role: str
    producer: Op | None


class Level(NamedTuple):
    """The memory during one top-level op: its `highest`, when the fraction `at` of the op is done, and `after` it."""

    highest: Split
    at: float
    after: Split


class Memory(NamedTuple):
    """`tensors` are those that are live at the peak. From the `inputs` on, `levels` has an entry per top-level op."""

    split: Split
    tensors: list[Tensor]
    inputs: Split
    levels: list[Level]
    unknown_loops: list[Op]

    @property
    def peak(self) -> int:
        return sum(self.split)


def memory_of(program: Program) -> Memory:
    return _Walk(program).run()


class _Buffer:
    """It is freed when its last holder lets go: a value, an op in flight, or another buffer that `keeps` it."""

    __slots__ = ("born", "died", "holders", "keeps", "nbytes", "role")

    def __init__(self, role: str = ACTIVATIONS, keeps: Sequence[_Buffer] = ()) -> None:
        self.role = role
        self.keeps = keeps
        self.holders = 1
        self.nbytes = self.born = 0
        self.died = float("inf")


class _Ledger:
    """The bytes that are live. Time counts allocations."""

    def __init__(self) -> None:
        self.live = dict.fromkeys(ROLES, 0)
        self.total = 0
        self.entries: list[tuple[_Buffer, Tensor]] = []
        self.reset_mark()

    def reset_mark(self) -> None:
        self.mark, self.mark_split, self.mark_time = self.total, self.split, self.now

    @property
    def now(self) -> int:
        return len(self.entries)

    @property
    def split(self) -> Split:
        return tuple(self.live.values())

    def allocate(self, tensor: Tensor) -> _Buffer:
        buffer = _Buffer(tensor.role)
        self.entries.append((buffer, tensor))
        buffer.nbytes, buffer.born = nbytes(tensor.value), self.now
        self.live[buffer.role] += buffer.nbytes
        self.total += buffer.nbytes
        if self.total > self.mark:
            self.reset_mark()
        return buffer

    def release(self, buffers: Iterable[_Buffer]) -> None:
        released = list(buffers)
        while released:
            buffer = released.pop()
            buffer.holders -= 1
            if not buffer.holders:
                buffer.died = self.now
                self.live[buffer.role] -= buffer.nbytes
                self.total -= buffer.nbytes
                released += buffer.keeps

    def live_at(self, time: int) -> list[Tensor]:
        return [tensor for buffer, tensor in self.entries if buffer.born <= time <= buffer.died]


_Scope = dict[Value, _Buffer]
_InFlight = tuple[Op, list[_Buffer]]


class _Walk:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.functions = Functions(program)
        self.roles = Roles(program, self.functions)
        self.overwriting = find_overwriting(program)
        self.in_place = written_in_place(program, self.overwriting)
        self.ledger = _Ledger()
        self.in_flight: list[_InFlight] = []
        self.unknown_loops: dict[Op, None] = {}
        self._trip_counts = cache(lambda: TripCounts(program))
        self._last_uses: dict[tuple[int, bool], list[list[Value]]] = {}

    def run(self) -> Memory:
        program, ledger = self.program, self.ledger
        scope = {e.value: ledger.allocate(Tensor(e.value, self.roles.of_input(e), None)) for e in program.inputs}
        body = program.body()
        inputs = peak = ledger.split
        levels, peak_time = [], ledger.now
        for op, dying in zip(body.ops, self.last_uses(body)):
            start = ledger.now
            ledger.reset_mark()
            self.step(op, dying, scope)
            at = (ledger.mark_time - start) / (ledger.now - start or 1)
            levels.append(Level(ledger.mark_split, at, ledger.split))
            if ledger.mark > sum(peak):
                peak, peak_time = ledger.mark_split, ledger.mark_time
        return Memory(peak, ledger.live_at(peak_time), inputs, levels, list(self.unknown_loops))

    def last_uses(self, block: Block, owns_all: bool = False) -> list[list[Value]]:
        """For each op, the block's results that nothing reads after it; with `owns_all`, any such value."""
        key = id(block), owns_all
        if key not in self._last_uses:
            owned = {value for op in block.ops for value in op.results}
            if owns_all:
                owned.update(value for op in block.ops for value in self.functions.reads(op))
            self._last_uses[key] = last_uses(block, self.functions.reads, owned)
        return self._last_uses[key]

    def step(self, op: Op, dying: Sequence[Value], scope: _Scope) -> None:
        if op.kind is call:
            return self.call(op, dying, scope)
        if op.kind is wait:
            self.complete(op)
        elif op.regions and op.kind is not function:
            if op.communicates:
                self.complete()
            scope.update(zip(op.results, self.loop(op, scope) if op.loops else self.branch(op, scope)))
        else:
            scope.update(zip(op.results, self.results(op, dying, scope)))
            if is_asynchronous(op):
                self.in_flight.append((op, _hold_all(op.operands + op.results, scope)))
        self.drop(dying, scope)

    def results(self, op: Op, dying: Sequence[Value], scope: _Scope) -> list[_Buffer]:
        if op.kind is stack_pop:  # one that a loop of unknown length filled may be empty here
            return [_hold(buffer) for buffer in scope[op.operands[0]].keeps] or [_Buffer(), _Buffer()]
        if op.results and isinstance(op.results[0].type, StackType):
            return [_Buffer(keeps=_hold_all(op.operands, scope))]
        if shared := viewed_operands(op, self.overwriting):
            if len(shared) == 1:
                return _hold_all(shared * len(op.results), scope)
            return [_Buffer(keeps=_hold_all(shared, scope)) for _ in op.results]
        roles = [scope[value].role for value in op.operands if value in scope]
        tensors = [Tensor(value, self.roles.of_result(op, value, roles), op) for value in op.results]
        if op.kind.is_pointwise:
            size = nbytes(*op.results)
            spent = [x for x in op.operands if x in dying and x in scope and scope[x].holders == 1]
            self.drop([x for x in spent if scope[x].nbytes == nbytes(x) == size][:1], scope)
        return [_Buffer(t.role) if t.value in self.in_place else self.ledger.allocate(t) for t in tensors]

    def drop(self, values: Iterable[Value], scope: _Scope) -> None:
        self.ledger.release([scope.pop(value) for value in values if value in scope])

    def complete(self, waiting: Op | None = None) -> None:
        """An asynchronous op holds its operands and its results until it is waited for."""
        posted, self.in_flight = self.in_flight, []
        for op, buffers in posted:
            if waiting is None or completes(waiting, op):
                self.ledger.release(buffers)
            else:
                self.in_flight.append((op, buffers))

    def call(self, op: Op, dying: Sequence[Value], scope: _Scope) -> None:
        """The caller lets go at once of what it will not read again, so the body can free it along the way."""
        body, reads = self.functions.body(op), self.functions.reads(op)
        inner = dict(zip([*body.args, *reads[len(op.operands) :]], _hold_all(reads, scope)))
        self.drop(dying, scope)
        deaths = self.last_uses(body, owns_all=True)
        self.drop(set(body.args).difference(body.yields, *deaths), inner)
        for inner_op, inner_dying in zip(body.ops, deaths):
            self.step(inner_op, inner_dying, inner)
        scope.update(zip(op.results, _hold_all(body.yields, inner)))
        self.ledger.release(inner.values())
        self.drop(dying, scope)

    def region(self, block: Block, args: Sequence[_Buffer], scope: _Scope) -> list[_Buffer]:
        """Takes over `args`, which live to the end of the block."""
        outer, self.in_flight = self.in_flight, []
        scope.update(zip(block.args, args))
        for op, dying in zip(block.ops, self.last_uses(block)):
            self.step(op, dying, scope)
        self.complete()
        self.in_flight = outer
        yielded = _hold_all(block.yields, scope)
        self.drop([*block.args, *(value for op in block.ops for value in op.results)], scope)
        return yielded

    def branch(self, op: Op, scope: _Scope) -> list[_Buffer]:
        """Both sides count towards the peak. The results are those of the side that leaves more behind."""

        def left_behind(side: Block) -> int:
            yielded, total = self.region(side, (), scope), self.ledger.total
            self.ledger.release(yielded)
            return total

        return self.region(max(op.regions, key=left_behind), (), scope)

    def loop(self, op: Op, scope: _Scope) -> list[_Buffer]:
        """Iterations are followed until one leaves as much as it found, and its stacks as they were."""
        if (trips := self._trip_counts().of(op)) is None:
            self.unknown_loops[op], trips = None, 1
        condition, *carried = _hold_all(op.operands, scope)
        for _ in range(trips):
            before, previous = (self.ledger.total, _stacks(op, carried)), condition
            condition, *carried = self.region(op.regions[0], carried, scope)
            self.ledger.release([previous])
            if (self.ledger.total, _stacks(op, carried)) == before:
                break
        self.ledger.release([condition])
        return carried


def _stacks(loop: Op, carried: Sequence[_Buffer]) -> list[_Buffer]:
    """Those that hold anything: popping an empty one gives a new buffer each time."""
    return [each for value, each in zip(loop.results, carried) if isinstance(value.type, StackType) and each.keeps]


def _hold(buffer: _Buffer) -> _Buffer:
    buffer.holders += 1
    return buffer


def _hold_all(values: Iterable[Value], scope: _Scope) -> list[_Buffer]:
    """A new hold on the buffer of each value. A number has an empty one."""
    return [_hold(scope[value]) if value in scope else _Buffer() for value in values]
