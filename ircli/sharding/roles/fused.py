"""Splits a fused weight, such as q|k|v or gate|up, into its parts, so that each can be sharded on its own.

The parts are inputs of the weight's name, and each says which box of it it is. So a rank holds a box of each part,
as a trainer's rank does that keeps the weight permuted, and checkpoints have the weight as it was.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from ircli.analysis.dimensions import Reach
from ircli.ir import Box, Input, Op, Program, Rewriter, Shard, Site, Strip, Value, rule_of
from ircli.ir.attrs import freeze
from ircli.ir.boxes import extent, full_box, with_span
from ircli.ops.shape import concat
from ircli.sharding.roles.model import Model
from ircli.sharding.roles.tensor import choose_widths, list_widths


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
    split = _split_weights(model, _names_free_to_split(model.program))
    if split is model:
        return model
    sharded = {each for width in choose_widths(split, trains=False) for each in width.weights.items()}
    parts = {x: entry for x, entry in split.inputs.items() if x not in model.inputs}
    useful = {
        entry.name
        for x, dim in sharded
        if (entry := parts.get(x)) and entry.shard and x.shape[dim] < entry.shard.shape[dim]
    }
    return split if useful == {entry.name for entry in parts.values()} else _split_weights(model, useful)


def _names_free_to_split(program: Program) -> set[str]:
    """Not those of which the program also has a copy, an optimizer's state, or an update."""
    named = Counter([*(entry.name for entry in program.inputs), *(output.name for output in program.outputs)])
    owners = {name.rpartition(".")[0] for name in named}
    return {entry.name for entry in program.inputs if not entry.shard and named[entry.name] == 1} - owners


def _split_weights(model: Model, names: set[str]) -> Model:
    """First the weights that are sliced themselves, as torch's cross-attention has q|kv, and then the products."""
    for list_reaches in (_list_sliced_weights, _list_products):
        if found := [fused for reach in list_reaches(model) if (fused := _as_fused(model, reach, names))]:
            model = Model(_Splitter(model.program, found).run())
    return model


def _list_sliced_weights(model: Model) -> Iterator[Reach]:
    """A table of which only the first rows are read is none."""
    for weight in model.inputs:
        users = model.flow.users[weight]
        if users and not users[0].regions and users[0].kind.is_view and (seam := rule_of(users[0]).seam):
            reach = Reach({weight: seam.axis}, {}, users, set())
            if sum(strip.length for op in users for strip in _strips(op, reach) or ()) >= weight.shape[seam.axis]:
                yield reach


def _list_products(model: Model) -> Iterator[Reach]:
    return (width.reach for width in list_widths(model) if not width.rows)


def _strips(op: Op, reach: Reach) -> list[Strip] | None:
    """What each result takes of the dimension, if the op only slices it."""
    if op.regions or len(op.operands) != 1 or op.operands[0] not in reach.dims or not (seam := rule_of(op).seam):
        return None
    if seam.axis != reach.dims[op.operands[0]] or any(
        len(each) != 1 or each[0].operand is None for each in seam.strips
    ):
        return None
    return [strip for (strip,) in seam.strips]


def _as_fused(model: Model, reach: Reach, names: set[str]) -> _Fused | None:
    if not reach.blocked or reach.twice or any(link.reduces for link in reach.links.values()):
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
    if any(model.inputs[value].name not in names for value in reach.dims if value in model.inputs):
        return None
    return (
        None if any(output.value in reach.dims for output in model.program.outputs) else _Fused(reach, sorted(bounds))
    )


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
        shape, within = entry.shard[:2] if entry.shard else (entry.value.shape, full_box(entry.value.shape))

        def shard(box: Box) -> Shard:
            return Shard(shape, tuple((base + start, base + stop) for (base, _), (start, stop) in zip(within, box)))

        return [entry._replace(value=part, shard=shard(box), dims=()) for part, box in parts]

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
