"""Reverse-mode differentiation of a list of ops, branches and loops included."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ircli.ir import Block, Builder, Op, Origin, StackType, Sym, Value
from ircli.ir.rewriting.gradients import Gradients, accumulate, is_differentiable, pull_back
from ircli.ir.rewriting.rewriter import clone_ops, decompose
from ircli.ir.signatures import signature_of
from ircli.ops.control import if_, stack_new, stack_pop, stack_push, while_
from ircli.ops.creation import full
from ircli.support.errors import InputError


class _Record(NamedTuple):
    """A forward op. For a loop, `saved` is its trip count and then a stack of each carried tensor's values."""

    op: Op
    saved: tuple[Value, ...] = ()


class _Applied(NamedTuple):
    """A gradient rule's work on `args`: the operands, the results, and the gradients that were given."""

    args: Sequence[Value]
    ops: Sequence[Op]
    gradients: Sequence[Value | None]


class ReverseMode:
    """Emits forward ops, and then their gradients, through `builder`.

    A region's gradient computes the region's values again: a branch from what it read, and an iteration from
    the carried values that the forward loop put on stacks.
    """

    def __init__(self, builder: Builder, wanted: Iterable[Value]) -> None:
        self.builder = builder
        self.active = set(wanted)  # what depends on a value whose gradient is wanted
        self.applied: dict[Hashable, _Applied] = {}

    def loss_gradients(self, ops: Sequence[Op], loss: Value) -> Gradients:
        tape = self.forward(ops, [loss])
        producer = next((record.op for record in reversed(tape) if loss in record.op.results), None)
        if producer is None:
            return {}
        self.stand_at(producer)
        self.builder.stem = f"{loss.name}.grad"
        return self.reverse(tape, {loss: self.builder.sym(loss).full_like(1)})

    def stand_at(self, op: Op) -> None:
        builder = self.builder
        builder.origin = Origin(op.origin.location, op.origin.module, "backward", "", op.origin.written_at)
        builder.stem, builder.mesh = f"{op.results[0].name}.back", op.mesh

    def forward(self, ops: Sequence[Op], results: Iterable[Value]) -> list[_Record]:
        """Emits `ops`, and records those that lie between a wanted value and the `results`."""
        needed = set(results)
        for op in reversed(ops):
            if not needed.isdisjoint(op.results):
                needed.update(filter(_carries_gradient, op.reads()))
        tape = []
        for op in ops:
            if needed.isdisjoint(op.results) or self.active.isdisjoint(op.reads()):
                self.builder.ops.append(op)
            elif op.kind.expansion and not op.kind.gradient_rule:
                self.builder.mesh = op.mesh
                tape += self.forward(decompose(op, self.builder), op.results)
            else:
                self.active.update(filter(_carries_gradient, op.results))
                tape.append(self.record(op))
        return tape

    def reverse(self, tape: Sequence[_Record], gradients: Gradients) -> Gradients:
        for op, saved in reversed(tape):
            given = [gradients.pop(value, None) for value in op.results]
            if not any(given):
                continue
            self.stand_at(op)
            first = len(self.builder.ops)
            stacks = (value for value in op.reads() if isinstance(value.type, StackType))
            if (op.regions or op.kind.accepts_stacks) and not self.active.isdisjoint(stacks):
                raise InputError(f"{op.kind.name} has no gradient through a stack", op.location)
            pulled: Iterable[tuple[Value, Sym | None]]
            if op.regions:
                pulled = self.loop_gradient(op, saved, given) if op.loops else self.branch_gradient(op, given)
            else:
                pulled = zip(op.operands, self.pull_back(op, given))
            unnamed = {value for made in self.builder.ops[first:] for value in made.results}
            for value, gradient in pulled:
                if gradient is not None and value in self.active:
                    self.builder.stem = f"{value.name}.grad"
                    if gradient.value in unnamed:
                        unnamed.remove(gradient.value)
                        gradient.value.name = self.builder.names.fresh(self.builder.stem)
                    accumulate(gradients, value, gradient)
        return gradients

    def pull_back(self, op: Op, given: Sequence[Sym | None]) -> list[Sym | None]:
        """The rule is applied to the first op of a signature, and what it has emitted is copied for the others."""
        builder, args = self.builder, [*op.operands, *op.results, *[g.value for g in given if g is not None]]
        key = signature_of(op), *[g and g.value.type for g in given]
        if key not in self.applied:
            first = len(builder.ops)
            gradients = pull_back(builder, op.kind, op.operands, op.results, op.attrs, given)
            if len(set(args)) == len(args) and not any(made.regions for made in builder.ops[first:]):
                self.applied[key] = _Applied(args, builder.ops[first:], [g.value if g else None for g in gradients])
            return gradients
        applied = self.applied[key]
        copies = dict(zip(applied.args, args))
        for old in applied.ops:
            for value in old.results:
                copies[value] = builder.value(value.type)
            operands, results = tuple(map(copies.get, old.operands, old.operands)), map(copies.__getitem__, old.results)
            builder.ops.append(Op(old.kind, operands, tuple(results), old.attrs, builder.origin, (), old.needs))
        return [Sym(builder, copies.get(value, value)) if value else None for value in applied.gradients]

    def region_gradient(self, region: Block, args: Sequence[Value], given: Sequence[Sym | None]) -> Gradients:
        """The gradients of what a region reads, from those `given` for its last yields."""
        copies = dict(zip(region.args, args))
        ops = clone_ops(region.ops, copies, self.builder, "backward")
        yields = [copies.get(value, value) for value in region.yields[len(region.yields) - len(given) :]]
        tape = self.forward(ops, (value for value, g in zip(yields, given) if g is not None))
        seeds: Gradients = {}
        for value, gradient in zip(yields, given):
            accumulate(seeds, value, gradient)
        return self.reverse(tape, seeds)

    def zeros(self, value: Value) -> Sym:
        return self.builder.sym(value).full_like(0)

    def active_captures(self, op: Op) -> list[Value]:
        return [v for v in dict.fromkeys(v for region in op.regions for v in region.captures()) if v in self.active]

    def branch_gradient(self, op: Op, given: Sequence[Sym | None]) -> Iterable[tuple[Value, Sym]]:
        builder, bodies = self.builder, []
        for region in op.regions:
            with builder.region() as ops:
                bodies.append((ops, self.region_gradient(region, (), given)))
        reached = [value for value in self.active_captures(op) if any(value in found for _, found in bodies)]
        self.stand_at(op)
        builder.mesh = None  # each gradient stays where the branches compute it
        regions = []
        for ops, found in bodies:
            with builder.region() as padding:
                yields = tuple((found.get(value) or self.zeros(value)).value for value in reached)
            regions.append(Block((*ops, *padding), yields))
        return zip(reached, map(builder.sym, builder.emit(if_, op.operands, regions=tuple(regions))))

    def record(self, op: Op) -> _Record:
        """Emits the op. A loop also counts its trips, and keeps what each one starts from."""
        if not op.loops:
            self.builder.ops.append(op)
            return _Record(op)
        builder, (body,) = self.builder, op.regions
        builder.origin = op.origin.because("kept for the backward pass")
        builder.stem, builder.mesh = "saved", None
        if any(isinstance(arg.type, StackType) for arg in body.args):
            raise InputError("a loop that carries a stack has no gradient", op.location)
        starts = [builder.call(full, shape=(), value=0, dtype="i64").value]
        starts += [builder.emit(stack_new, [], types=[StackType(arg.tensor.bare)])[0] for arg in body.args]
        count, *stacks = args = [builder.value(value.type) for value in starts]
        with builder.region() as ops:
            nexts = [(builder.sym(count) + 1).value]
            nexts += [builder.emit(stack_push, [stack, arg])[0] for stack, arg in zip(stacks, body.args)]
        saved = tuple(builder.value(value.type) for value in starts)
        longer = Block((*ops, *body.ops), (*body.yields, *nexts), (*body.args, *args))
        builder.ops.append(op.replace(operands=(*op.operands, *starts), results=op.results + saved, regions=(longer,)))
        return _Record(op, saved)

    def loop_gradient(self, op: Op, saved: Sequence[Value], given: Sequence[Sym | None]) -> Iterable[tuple[Value, Sym]]:
        """A loop over the trips in reverse. It carries the carried values' gradients, and sums the outer ones'."""
        builder, (body,) = self.builder, op.regions
        builder.mesh = None
        floats = [index for index, value in enumerate(op.results) if is_differentiable(value)]
        outer = self.active_captures(op)
        starts = [*saved, *((given[i] or self.zeros(op.results[i])).value for i in floats)]
        starts += [self.zeros(value).value for value in outer]
        args = [builder.value(value.type.bare) for value in starts]
        carried = dict(zip(floats, map(builder.sym, args[len(saved) :])))
        with builder.region() as ops:
            popped = [builder.emit(stack_pop, [stack]) for stack in args[1 : len(saved)]]
            state = [top for _, top in popped]
            self.active.update(state[index] for index in floats)
            found = self.region_gradient(body, state, [carried.get(index) for index in range(len(state))])
            self.stand_at(op)
            builder.mesh = None
            nexts = [found.get(state[index]) or self.zeros(state[index]) for index in floats]
            sums = map(builder.sym, args[len(saved) + len(floats) :])
            nexts += [total + found[value] if value in found else total for total, value in zip(sums, outer)]
            left = builder.sym(args[0]) - 1
            yields = ((left > 0).value, left.value, *(rest for rest, _ in popped), *(sym.value for sym in nexts))
        any_trips = (builder.sym(saved[0]) > 0).value
        results = builder.emit(while_, [any_trips, *starts], regions=(Block(tuple(ops), yields, tuple(args)),))
        return zip([*(op.operands[1 + index] for index in floats), *outer], map(builder.sym, results[len(saved) :]))


def _carries_gradient(value: Value) -> bool:
    return is_differentiable(value) or isinstance(value.type, StackType)
