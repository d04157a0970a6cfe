"""Gives each dropout of a whole program its own mask, as the program is read.

The op itself is a function of its seed and its step. Once both are explicit, every pass, backend and check agrees
on the mask, and a rank program means what it says.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import count

from ircli.ir import REGISTRY, Attrs, Block, Op, Program, Rewriter, TensorType, Value, trace, walk
from ircli.ir.op_rules import types_of
from ircli.ir.rewriting.calls import inline_written_calls
from ircli.ir.rewriting.rewriter import decompose
from ircli.ops.creation import full
from ircli.ops.nn import dropout, iteration_step
from ircli.ops.scheduling import function, mesh_dropout

DROPOUTS = (dropout, mesh_dropout)


def assign_seeds(program: Program, seedless: Collection[Op]) -> Program:
    """Gives the `seedless` dropouts, in order, the lowest seeds that no other names.

    Files of earlier releases leave out a seed of 0. So where a pass has copied a seedless dropout, as into a backward
    pass, all stay 0; and those that a file traces to one source line are one draw, such as a value and its mask.
    """
    if any(kind.declared_at and kind.expansion for kind in REGISTRY.values()):
        decomposer = _DropoutDecomposer(program, seedless)
        program, seedless = decomposer.run(), decomposer.seedless
    if any(op.kind is function and any(inner.kind is dropout for inner in walk([op])) for op in program.ops):
        # Each call draws its own mask. A copy of an op has the very attributes of its original.
        unseeded, program = {id(op.attrs) for op in seedless}, inline_written_calls(program)
        seedless = {op for op in program.walk() if op.kind in DROPOUTS and id(op.attrs) in unseeded}
    if not seedless or any(op.kind is mesh_dropout or op.origin.phase != "forward" for op in seedless):
        return program
    named = {op.attrs["seed"] for op in program.walk() if op.kind in DROPOUTS and op not in seedless}
    free, drawn = (seed for seed in count() if seed not in named), dict[object, int]()

    def assign_seed(op: Op) -> Op:
        if op.regions:
            regions = (region._replace(ops=tuple(map(assign_seed, region.ops))) for region in op.regions)
            return op.replace(regions=tuple(regions))
        if op not in seedless:
            return op
        draw = (op.origin.written_at and op.origin.location) or op
        if draw not in drawn:
            drawn[draw] = next(free)
        return op.replace(attrs=Attrs(op.attrs | {"seed": drawn[draw]}))

    return program.replace(ops=tuple(map(assign_seed, program.ops)))


class _DropoutDecomposer(Rewriter):
    """Decomposes a plug-in's composites that hold a dropout, so that each use can get a seed and a step of its own."""

    def __init__(self, program: Program, seedless: Collection[Op]) -> None:
        super().__init__(program)
        self.seedless = set(seedless)

    def visit(self, op: Op) -> None:
        if not _hides_dropout(op):
            return self.keep(op)
        for part in decompose(op, self.builder):
            if part.kind is dropout and not part.attrs["seed"] and "seed" not in op.attrs:
                part = part.replace(origin=part.origin._replace(written_at=None))
                self.seedless.add(part)
            self.visit(part)


def _hides_dropout(op: Op) -> bool:
    if not (op.kind.declared_at and op.kind.expansion):
        return False
    inside = trace(op.kind, types_of(op.operands), op.attrs).ops
    return any(part.kind is dropout or _hides_dropout(part) for part in inside)


def add_iteration_steps(program: Program) -> Program:
    """Makes each loop count its iterations into the `step` of the dropouts in it, unless that changes with it already.

    A backward pass that an earlier release stored runs its loops in reverse without such a count. That step is left
    as it is, so that its two passes keep one mask.
    """
    if not any(op.regions for op in program.ops):
        return program
    unchanging: dict[Op, list[Op]] = {}
    _find_unchanging(program.ops, [], {}, unchanging)
    if not unchanging or any(op.origin.phase != "forward" for op in unchanging):
        return program
    return _IterationCounter(program, unchanging).run()


def _find_unchanging(
    ops: Iterable[Op], loops: list[Op], changes_with: dict[Value, frozenset[Op]], found: dict[Op, list[Op]]
) -> None:
    """Notes in `found`, for each dropout, those of the `loops` around it in which its step stays the same."""

    def loops_of(values: Iterable[Value]) -> frozenset[Op]:
        return frozenset[Op]().union(*(changes_with.get(value, ()) for value in values))

    for op in ops:
        if op.kind is dropout and (same := [loop for loop in loops if loop not in loops_of(op.operands[1:])]):
            found[op] = same
        for region in op.regions:
            for arg, start, next_ in zip(region.args, op.operands[1:], region.yields[1:]):
                changes_with[arg] = loops_of([start]) | ({op} if next_ is not arg else set())
            _find_unchanging(region.ops, [*loops, op] if op.loops else loops, changes_with, found)
        if loops:
            changes_with.update(dict.fromkeys(op.results, loops_of(op.reads())))


class _IterationCounter(Rewriter):
    def __init__(self, program: Program, unchanging: dict[Op, list[Op]]) -> None:
        super().__init__(program)
        self.unchanging = unchanging
        self.counted = {loop for loops in unchanging.values() for loop in loops}
        self.counts: dict[Op, Value] = {}

    def visit(self, op: Op) -> None:
        if op in self.counted:
            return self.add_counter(op)
        if op in self.unchanging:
            x, *step = op.operands
            builder = self.stand_at(op)
            builder.stem = "step"
            for depth, loop in enumerate(self.unchanging[op], 1):
                step = list(builder.emit(iteration_step, [self.counts[loop], *step], {"depth": depth}))
            op = op.replace(operands=(x, *step), needs=op.needs and (op.needs[0], None))
        self.keep(op)

    def add_counter(self, loop: Op) -> None:
        builder = self.builder
        self.counts[loop] = arg = builder.value(TensorType((), "i64"), "iteration")
        body = self.visit_block(loop.regions[0])
        builder.origin, builder.stem = loop.origin, "iteration"
        with builder.region() as ops:
            next_ = (builder.sym(arg) + 1).value
        start = builder.call(full, shape=(), value=0, dtype="i64").value
        longer = Block((*body.ops, *ops), (*body.yields, next_), (*body.args, arg))
        operands, results = (*loop.operands, start), (*loop.results, builder.value(arg.type))
        builder.ops.append(loop.replace(operands=operands, results=results, regions=(longer,), needs=None))
