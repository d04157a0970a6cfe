"""Splits a fused weight, such as q|k|v or gate|up, into its parts, so that each can be sharded on its own.

The parts are inputs of the weight's name, and each says which box of it it is. So a rank holds a box of each part,
as a trainer's rank does that keeps the weight permuted, and checkpoints have the weight as it was.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from ircli.analysis.dimensions import Reach
from ircli.ir import Box, Input, Op, Program, Rewriter, Shard, Site, Strip, Value, rule_of
from ircli.ir.attrs import freeze
from ircli.ir.boxes import extent, full_box, with_span
from ircli.ops.shape import concat
from ircli.sharding.roles.model import Model
from ircli.sharding.roles.tensor import Width, choose_widths, list_widths


class _Fused(NamedTuple):
    """The values from a weight to the ops that take its product apart, at `bounds` as shares of the dimension."""

    reach: Reach
    bounds: Sequence[Fraction]

    def boxes(self, value: Value) -> list[Box]:
        box, dim = full_box(value.shape), self.reach.dims.get(value)
        if dim is None:
            return [box] * (len(self.bounds) - 1)
        return [
            with_span(box, dim, (int(a * value.shape[dim]), int(b * value.shape[dim])))
            for a, b in pairwise(self.bounds)
        ]


def split_fused_weights(model: Model) -> Model:
    """A weight is split only if tensor parallelism then shards a part of it along that dimension."""
    found = [fused for width in list_widths(model) if (fused := _as_fused(model, width))]
    if not found:
        return model
    splitter = _Splitter(model.program, found)
    split = Model(splitter.run())
    sharded = {each for width in choose_widths(split, trains=False) for each in width.weights.items()}
    useful = [
        fused
        for fused in found
        if any((part, dim) in sharded for x, dim in fused.reach.dims.items() for part in splitter.parts[x])
    ]
    return split if len(useful) == len(found) else Model(_Splitter(model.program, useful).run())


def _strips(op: Op, reach: Reach) -> list[Strip] | None:
    """What each result takes of the dimension, if the op only slices it."""
    if op.regions or len(op.operands) != 1 or op.operands[0] not in reach.dims or not (seam := rule_of(op).seam):
        return None
    if seam.axis != reach.dims[op.operands[0]] or any(
        len(each) != 1 or each[0].operand is None for each in seam.strips
    ):
        return None
    return [strip for (strip,) in seam.strips]


def _as_fused(model: Model, width: Width) -> _Fused | None:
    reach, program = width.reach, model.program
    if not reach.blocked or reach.twice or width.rows or any(link.reduces for link in reach.links.values()):
        return None
    bounds = {Fraction(0), Fraction(1)}
    for op in reach.blocked:
        if not (strips := _strips(op, reach)) or not all(strip.length for strip in strips):
            return None
        length = op.operands[0].shape[reach.dims[op.operands[0]]]
        bounds.update(Fraction(edge, length) for strip in strips for edge in (strip.start, strip.stop))
    if any((bound * link.size).denominator > 1 for bound in bounds for link in reach.links.values()):
        return None
    inside = {*reach.links, *reach.blocked}
    if any(user not in inside for value in reach.dims for user in model.flow.users[value]):
        return None
    if any(value.layout or value in model.activations.data for value in reach.dims):
        return None
    names = {model.inputs[weight].name for weight in width.weights}
    others = [entry.name for entry in program.inputs if entry.value not in width.weights or entry.shard]
    named = (*others, *(output.name for output in program.outputs))  # a copy, its optimizer's state, or its update
    if any(name in names or name.rpartition(".")[0] in names for name in named):
        return None
    return None if any(output.value in reach.dims for output in program.outputs) else _Fused(reach, sorted(bounds))


class _Splitter(Rewriter):
    def __init__(self, program: Program, found: Sequence[_Fused]) -> None:
        super().__init__(program)
        self.fused = {value: each for each in found for value in each.reach.dims}
        self.parts: dict[Value, list[Value]] = {}

    def run(self) -> Program:
        inputs = tuple(part for entry in self.program.inputs for part in self.split_input(entry))
        return super().run().replace(inputs=inputs)

    def split_value(self, value: Value) -> list[Value]:
        boxes = self.fused[value].boxes(value)
        self.parts[value] = [self.builder.value(value.tensor.reshaped(extent(box)), value.name) for box in boxes]
        return self.parts[value]

    def split_input(self, entry: Input) -> list[Input]:
        if entry.value not in self.fused:
            return [entry]
        parts = zip(self.split_value(entry.value), self.fused[entry.value].boxes(entry.value))
        return [entry._replace(value=part, shard=Shard(entry.value.shape, box), dims=()) for part, box in parts]

    def visit(self, op: Op) -> None:
        if fused := next((self.fused[value] for value in op.results if value in self.fused), None):
            self.split_op(op, fused)
        elif op.operands and op.operands[0] in self.fused:
            self.take_parts(op, self.fused[op.operands[0]])
        else:
            self.keep(op)

    def split_op(self, op: Op, fused: _Fused) -> None:
        boxes = [fused.boxes(value) for value in op.operands + op.results]
        results = list(map(self.split_value, op.results))
        for part, own in enumerate(zip(*boxes)):
            attrs, count = op.attrs, len(op.operands)
            if op.kind.local_rule:
                site = Site(tuple(value.shape for value in op.operands), own[:count], own[count:])
                attrs = freeze(attrs | op.kind.local_rule(site, **attrs))
            operands = [self.parts[value][part] if value in self.parts else value for value in op.operands]
            self.keep(op.replace(operands=operands, results=[each[part] for each in results], attrs=dict(attrs)))

    def take_parts(self, op: Op, fused: _Fused) -> None:
        (x,) = op.operands
        dim = fused.reach.dims[x]
        for result, strip in zip(op.results, _strips(op, fused.reach) or (), strict=True):
            parts = zip(self.parts[x], fused.boxes(x))
            taken = [part for part, box in parts if strip.start <= box[dim][0] < strip.stop]
            self.replace([result], self.stand_at(op).emit(concat, taken, {"axis": dim}) if taken[1:] else taken)
