"""The memory of one rank over a step, from the lifetimes of its tensors.

Inputs are resident throughout. Any other tensor lives from its op to its last use, so an op's operands and results
are live together, unless the op is pointwise and can overwrite one.
A call holds what its body would, written out in its place. Of calls that are alike, only the first is followed.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ircli.analysis.aliasing import find_overwriting, nbytes, viewed_operands, written_in_place
from ircli.analysis.functions import Functions
from ircli.analysis.trip_counts import TripCounts
from ircli.cost.ledger import Buffer, CallEffect, Ledger, Split, Tensor, describe, reach
from ircli.cost.memory_roles import Roles
from ircli.ir import Block, Op, Program, StackType, Value
from ircli.ir.rewriting.uses import last_uses
from ircli.ir.signatures import signature_of
from ircli.ops.collectives import completes, is_asynchronous, wait
from ircli.ops.control import stack_pop
from ircli.ops.scheduling import call, function


class Level(NamedTuple):
    """The memory during one top-level op: its `highest`, when the fraction `at` of the op is done, and `after` it."""

    highest: Split
    at: float
    after: Split


class Memory(NamedTuple):
    """From the `inputs` on, `levels` has an entry per top-level op. `list_tensors` gives those live at the peak."""

    split: Split
    list_tensors: Callable[[], list[Tensor]]
    inputs: Split
    levels: list[Level]
    unknown_loops: list[Op]

    @property
    def peak(self) -> int:
        return sum(self.split)


Effects = dict[Hashable, dict[Hashable, CallEffect]]  # by the structure of a function, and then by what it is given


def memory_of(program: Program, effects: Effects | None = None) -> Memory:
    """Programs that are given the same `effects` follow functions that are alike once among them."""
    return _Walk(program, {} if effects is None else effects).run()


_Scope = dict[Value, Buffer]
_InFlight = tuple[Op, list[Buffer]]


class _Walk:
    def __init__(self, program: Program, effects: Effects | None) -> None:
        """Without `effects`, functions share none, so that each tensor that is listed has its own name."""
        self.program = program
        self.functions = Functions(program)
        self.roles = Roles(program, self.functions)
        self.overwriting = find_overwriting(program)
        self.in_place = written_in_place(program, self.overwriting)
        self.ledger = Ledger(lists=effects is None)
        self.in_flight: list[_InFlight] = []
        self.unknown_loops: dict[Op, None] = {}
        self._all_effects = effects
        self._effects: dict[str, dict[Hashable, CallEffect]] = {}
        self._trip_counts = cache(lambda: TripCounts(program))
        self._last_uses: dict[tuple[int, bool], list[list[Value]]] = {}

    def run(self) -> Memory:
        scope, ledger, body = self.start(), self.ledger, self.program.body()
        inputs = peak = ledger.split
        ledger.reset_mark()
        levels, peak_index, most = [], None, ledger.total
        for index, (op, dying) in enumerate(zip(body.ops, self.last_uses(body))):
            start = ledger.now
            self.step(op, dying, scope)
            highest, at = ledger.mark_split, (ledger.mark_time - start) / (ledger.now - start or 1)
            if ledger.mark > most:
                peak, peak_index, most = highest, index, ledger.mark
            ledger.reset_mark()
            levels.append(Level(highest, at, ledger.mark_split))
        list_tensors = cache(lambda: _Walk(self.program, None).list_tensors(peak_index))
        return Memory(peak, list_tensors, inputs, levels, list(self.unknown_loops))

    def start(self) -> _Scope:
        return {x.value: self.ledger.allocate(x.value, self.roles.of_input(x), None) for x in self.program.inputs}

    def list_tensors(self, index: int | None) -> list[Tensor]:
        """Those that are live when the memory is highest during a top-level op, or else at the start."""
        scope, body = self.start(), self.program.body()
        for at, dying in zip(range(0 if index is None else index + 1), self.last_uses(body)):
            if at == index:
                self._effects.clear()
            self.ledger.reset_mark()
            self.step(body.ops[at], dying, scope)
        return self.ledger.live_at(self.ledger.mark_time)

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
            self.define(op, dying, scope)
            if op.kind.communicates and is_asynchronous(op):
                self.in_flight.append((op, _hold_all(op.operands + op.results, scope)))
        if dying:
            self.drop(dying, scope)

    def define(self, op: Op, dying: Sequence[Value], scope: _Scope) -> None:
        if (shared := self.share(op, scope)) is not None:
            return scope.update(zip(op.results, shared))
        roles = {scope[value].role for value in op.operands if value in scope}
        if dying and op.kind.is_pointwise:
            size = nbytes(*op.results)
            for value in op.operands:
                spent = scope.get(value)
                if spent and spent.holders == 1 and spent.nbytes == size and value in dying and nbytes(value) == size:
                    self.ledger.release(scope.pop(value))
                    break
        for value in op.results:
            role = self.roles.of_result(op, value, roles)
            scope[value] = Buffer(role) if value in self.in_place else self.ledger.allocate(value, role, op)

    def share(self, op: Op, scope: _Scope) -> list[Buffer] | None:
        """The buffers of results that are no new tensors."""
        if op.kind is stack_pop:  # one that a loop of unknown length filled may be empty here
            return _hold(scope[op.operands[0]].keeps) or [Buffer(), Buffer()]
        if op.results and type(op.results[0].type) is StackType:
            return [Buffer(keeps=_hold_all(op.operands, scope))]
        if not (shared := viewed_operands(op, self.overwriting)):
            return None
        if len(shared) == 1:
            return _hold_all(shared * len(op.results), scope)
        return [Buffer(keeps=_hold_all(shared, scope)) for _ in op.results]

    def drop(self, values: Iterable[Value], scope: _Scope) -> None:
        self.ledger.release(*[scope.pop(value) for value in values if value in scope])

    def complete(self, waiting: Op | None = None) -> None:
        """An asynchronous op holds its operands and its results until it is waited for."""
        posted, self.in_flight = self.in_flight, []
        for op, buffers in posted:
            if waiting is None or completes(waiting, op):
                self.ledger.release(*buffers)
            else:
                self.in_flight.append((op, buffers))

    def call(self, op: Op, dying: Sequence[Value], scope: _Scope) -> None:
        """The caller lets go at once of what it will not read again, so the body can free it along the way."""
        body, reads = self.functions.body(op), self.functions.reads(op)
        held = _hold_all(reads, scope)
        self.drop(dying, scope)
        given, ledger, is_alone = reach(held), self.ledger, not self.in_flight
        effects, key = self.effects_of(op), describe(held, given)
        if is_alone and key in effects:
            results = effects[key].repeat(ledger, given)
        else:
            start, before = ledger.now, ledger.split
            results = self.follow(body, dict(zip([*body.args, *reads[len(op.operands) :]], held)))
            if is_alone and not self.in_flight:
                effects[key] = CallEffect(ledger, start, before, given, results)
        scope.update(zip(op.results, results))
        self.drop(dying, scope)

    def effects_of(self, op: Op) -> dict[Hashable, CallEffect]:
        if (name := op.attrs["function"]) not in self._effects:
            results = [value for inner in self.functions.body(op).ops for value in inner.results]
            marked = (self.overwriting, self.in_place, *self.roles.marked)
            marks = (tuple(map(values.__contains__, results)) if values else () for values in marked)
            key = self.functions.structure(op, _describe_op), *marks
            self._effects[name] = {} if self._all_effects is None else self._all_effects.setdefault(key, {})
        return self._effects[name]

    def follow(self, body: Block, scope: _Scope) -> list[Buffer]:
        """Takes over the `scope`, which has all that a function's body reads."""
        deaths = self.last_uses(body, owns_all=True)
        self.drop(set(body.args).difference(body.yields, *deaths), scope)
        for op, dying in zip(body.ops, deaths):
            self.step(op, dying, scope)
        results = _hold_all(body.yields, scope)
        self.ledger.release(*scope.values())
        return results

    def region(self, block: Block, args: Sequence[Buffer], scope: _Scope) -> list[Buffer]:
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

    def branch(self, op: Op, scope: _Scope) -> list[Buffer]:
        """Both sides count towards the peak. The results are those of the side that leaves more behind."""

        def left_behind(side: Block) -> int:
            yielded, total = self.region(side, (), scope), self.ledger.total
            self.ledger.release(*yielded)
            return total

        return self.region(max(op.regions, key=left_behind), (), scope)

    def loop(self, op: Op, scope: _Scope) -> list[Buffer]:
        """Iterations are followed until one leaves as much as it found, and its stacks as they were."""
        if (trips := self._trip_counts().of(op)) is None:
            self.unknown_loops[op], trips = None, 1
        condition, *carried = _hold_all(op.operands, scope)
        for _ in range(trips):
            before, previous = (self.ledger.total, _stacks(op, carried)), condition
            condition, *carried = self.region(op.regions[0], carried, scope)
            self.ledger.release(previous)
            if (self.ledger.total, _stacks(op, carried)) == before:
                break
        self.ledger.release(condition)
        return carried


def _describe_op(op: Op) -> Hashable:
    """With whom an op communicates takes no memory."""
    if not op.kind.communicates:
        return op.signature or signature_of(op), op.origin.phase
    types = [value.type for value in op.operands + op.results]
    return op.kind, op.origin.phase, is_asynchronous(op), op.attrs["comm"], *types


def _stacks(loop: Op, carried: Sequence[Buffer]) -> list[Buffer]:
    """Those that hold anything: popping an empty one gives a new buffer each time."""
    return [each for value, each in zip(loop.results, carried) if isinstance(value.type, StackType) and each.keeps]


def _hold(buffers: Sequence[Buffer]) -> list[Buffer]:
    for buffer in buffers:
        buffer.holders += 1
    return list(buffers)


def _hold_all(values: Iterable[Value], scope: _Scope) -> list[Buffer]:
    """A new hold on the buffer of each value. A number has an empty one."""
    return _hold([scope.get(value) or Buffer(holders=0) for value in values])
