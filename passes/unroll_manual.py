"""Writes out every rank's part of a manual region, so that one device can run it.

A value gets a copy for each position along the axes that it varies over, and a collective becomes arithmetic on those
copies. A loop carries all copies at once, unless its condition varies: each position then has a loop of its own.

Before:
    program p mesh(tp=2) {
      input x : f32[4]
      own = manual.split(x, over=tp, size=2, axis=0)
      y = manual.all_reduce(own, over=tp, size=2)
      output y
    }
After:
    program p mesh(tp=2) {
      input x : f32[4]
      own.1 = slice(x, start=0, stop=2)
      own.2 = slice(x, start=2, stop=4)
      y.1 = add(own.1, own.2)
      output y = y.1
    }
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from math import prod

from ircli.analysis.varying import Varying
from ircli.ir import Block, Op, Program, Sym, Value
from ircli.ir.rewriting.rewriter import builder_for
from ircli.ops import manual
from ircli.ops.creation import full
from ircli.ops.elementwise import add, logical_and, logical_or, maximum, minimum, multiply
from ircli.ops.shape import concat, slice_
from ircli.pipeline import Pass
from ircli.support.errors import Location, NoMeaning
from ircli.support.limits import MAX_INLINED_OPS

from ._lib.preconditions import require_manual_axes, require_pure_program

Position = Mapping[str, int]

_ON_NUMBERS = {"sum": add, "avg": add, "prod": multiply, "max": maximum, "min": minimum}
_ON_TRUTH_VALUES = {"max": logical_or, "min": logical_and}


class UnrollManual(Pass):
    name = "unroll-manual"

    def run(self, program: Program) -> Program:
        if not any(op.kind in manual.MANUAL for op in program.walk()):
            return program
        require_pure_program(program)
        varying = Varying(program)
        require_manual_axes(program, varying)
        sizes = program.mesh.sizes
        if sum(prod(sizes[name] for name in varying.of(op.results)) for op in program.walk()) > MAX_INLINED_OPS:
            message = f"written out for every rank, the manual regions are beyond the limit of {MAX_INLINED_OPS} ops"
            raise NoMeaning(message, Location(program.source), "lower the function for a smaller mesh")
        return _Unroller(program, varying).run()


class _Unroller:
    def __init__(self, program: Program, varying: Varying) -> None:
        self.program, self.varying, self.sizes = program, varying, program.mesh.sizes
        self.builder = builder_for(program)
        self.copies: dict[tuple[object, ...], Value] = {}

    def run(self) -> Program:
        self.unroll(self.program.ops, {})
        outputs = tuple(output.with_value(self.copy(output.value, {})) for output in self.program.outputs)
        return self.program.replace(ops=tuple(self.builder.ops), outputs=outputs)

    def positions(self, axes: frozenset[str], fixed: Position) -> Iterator[Position]:
        free = [name for name in self.sizes if name in axes and name not in fixed]
        for indices in product(*(range(self.sizes[name]) for name in free)):
            yield {**fixed, **dict(zip(free, indices))}

    def key(self, value: Value, at: Position) -> tuple[object, ...]:
        return value, *(at[name] for name in sorted(self.varying[value]))

    def copy(self, value: Value, at: Position) -> Value:
        return self.copies.get(self.key(value, at), value)

    def define(self, value: Value, at: Position) -> Value:
        copy = self.builder.value(value.type, value.name) if self.varying[value] else value
        self.copies[self.key(value, at)] = copy
        return copy

    def unroll(self, ops: Sequence[Op], fixed: Position) -> None:
        """`fixed` has the axes over which the conditions around these ops vary."""
        for op in ops:
            axes = self.varying.of_condition(op) if op.regions else self.varying.of(op.results)
            for at in self.positions(axes, fixed):
                if op.regions:
                    self.unroll_regions(op, at)
                elif op.kind in manual.MANUAL:
                    self.builder.origin, self.builder.stem = op.origin, op.results[0].name
                    self.copies[self.key(op.results[0], at)] = self.compute(op, at, fixed).value
                else:
                    operands = [self.copy(value, at) for value in op.operands]
                    results = [self.define(value, at) for value in op.results]
                    self.builder.ops.append(op.replace(operands=operands, results=results))

    def unroll_regions(self, op: Op, fixed: Position) -> None:
        slots = [(i, at) for i, result in enumerate(op.results) for at in self.positions(self.varying[result], fixed)]

        def for_slots(values: Sequence[Value], conditions: int) -> tuple[Value, ...]:
            carried = values[conditions:]
            first = [self.copy(value, fixed) for value in values[:conditions]]
            return (*first, *(self.copy(carried[i], at) for i, at in slots if carried))

        regions = []
        for region in op.regions:
            args = tuple(self.define(region.args[i], at) for i, at in slots if region.args)
            with self.builder.region() as ops:
                self.unroll(region.ops, fixed)
            regions.append(Block(tuple(ops), for_slots(region.yields, int(op.loops)), args))
        operands, results = for_slots(op.operands, 1), [self.define(op.results[i], at) for i, at in slots]
        self.builder.ops.append(op.replace(operands=operands, results=results, regions=regions, needs=None))

    def compute(self, op: Op, at: Position, fixed: Position) -> Sym:
        """The result of a manual op on the rank at `at`."""
        kind, attrs, names = op.kind, op.attrs, manual.axis_names(op)
        own = reduce(lambda index, name: index * self.sizes[name] + at.get(name, 0), names, 0)
        if kind is manual.axis_index:
            return self.builder.call(full, shape=(), value=own, dtype="i32")
        if kind is manual.split:
            return _shard(self.builder.sym(self.copy(op.operands[0], at)), attrs["axis"], own, attrs["size"])
        if diverging := [name for name in names if name in fixed]:
            message = f"{kind} over {attrs['over']} stands under a condition that varies over {diverging[0]}"
            raise NoMeaning(message, op.location, "ranks that take other paths may hang; move the op out")

        def operand_of(index: int) -> Sym:
            other = dict(at)
            for name in reversed(names):
                index, other[name] = divmod(index, self.sizes[name])
            return self.builder.sym(self.copy(op.operands[0], other))

        if kind is manual.replicated:
            return operand_of(0)
        if kind is manual.permute:
            source, y = {target: source for source, target in attrs["pairs"]}.get(own), op.results[0]
            return (
                self.builder.call(full, shape=y.shape, value=0, dtype=y.dtype) if source is None else operand_of(source)
            )
        group = next(group for group in manual.groups_of(attrs) if own in group)
        parts = list(map(operand_of, group))
        if kind is manual.reduce_scatter or kind is manual.all_to_all:
            axis = attrs["axis" if kind is manual.reduce_scatter else "split_axis"]
            parts = [_shard(part, axis, group.index(own), len(group)) for part in parts]
        if "reduce" not in attrs:
            return concat(*parts, axis=attrs.get("concat_axis", attrs.get("axis")))
        total = reduce((_ON_TRUTH_VALUES if parts[0].dtype == "bool" else _ON_NUMBERS)[attrs["reduce"]], parts)
        return total / len(parts) if attrs["reduce"] == "avg" else total


def _shard(x: Sym, axis: int, index: int, count: int) -> Sym:
    length = x.shape[axis] // count
    return slice_(x, axis=axis, start=index * length, stop=(index + 1) * length)
