"""Inserts a reshard wherever a value is not in the layout in which it is read.

Needs closed layouts. What an op reads and yields is derived from its factor rule, whatever is written on it, so
afterwards every op but the reshards runs on each rank's shards alone. All layouts of one value, those of the
user's own reshards among them, are made once, each from the cheapest other, and only if something reads them.
Over the axes of the plan's `train.regather`, the backward pass gathers an activation for itself.

Before:
    program p mesh(tp=2) {
      input x : f32[4, 8@tp]
      y = cumsum(x, axis=1) : f32[4, 8] whole
      output y
    }
After:
    program p mesh(tp=2) {
      input x : f32[4, 8@tp]
      x.1 = reshard(x) : f32[4, 8] whole
      y = cumsum(x.1, axis=1) : f32[4, 8] whole
      output y : f32[4, 8] whole
    }
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ircli.analysis.varying import Varying
from ircli.ir import Block, Layout, Literal, Op, Output, Program, StackType, Value, rule_of, with_layout
from ircli.ir.rewriting.rewriter import builder_for
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ir.signatures import signature_of
from ircli.ops.elementwise import identity
from ircli.ops.structure import reshard
from ircli.pipeline import LayerwisePass
from ircli.sharding.axes import canonicalize_axes
from ircli.sharding.propagation.placement import condition_layout, home_mesh
from ircli.sharding.propagation.strategies import linear_groups, settle
from ircli.sharding.reshard.explain import explain_reshard
from ircli.sharding.reshard.routes import route
from ircli.support.errors import Location

from ._lib.preconditions import closed_layout, require_manual_axes, require_placeable
from ._lib.regather import regather


class Partition(LayerwisePass):
    name = "partition"

    def run(self, program: Program) -> Program:
        require_placeable(program)
        program = unpack_vectors(program)
        partitioned = _Partitioner(regather(program) if program.plan.train.regather else program).run()
        require_manual_axes(partitioned, Varying(partitioned))
        return partitioned


class _Family:
    """One tensor in all its layouts. Copies go into the block that made it, so a loop does not repeat them."""

    __slots__ = ("asked", "block", "copies", "layout", "names", "producer", "users")

    def __init__(self, layout: Layout, producer: Op | None) -> None:
        self.layout = layout
        self.producer = producer  # for a partial value, the op at which it became so
        self.users: dict[Layout, Op | Output] = {}  # the first of each layout
        self.names: dict[Layout, str] = {}  # the user's, for layouts that the program declares
        self.asked: dict[Layout, Op] = {}  # the user's reshards
        self.copies: dict[Layout, Value] = {}
        self.block: list[Op] = []


class _Layouts(NamedTuple):
    """Those in which an op reads and yields, and those that are written on its results."""

    needs: list[Layout | None]
    yields: list[Layout]
    declared: tuple[Layout, ...]


class _Partitioner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.home = home_mesh(program)
        self.builder = builder_for(program)
        self.families: dict[Value, _Family] = {}  # none for a value that is made and read as it is written
        self.producers: dict[Value, Op] = {}  # of those values
        self.reads: dict[Op, list[Layout | None]] = {}
        self.layouts: dict[Hashable, _Layouts] = {}  # of ops that are alike
        self.yielded: dict[Op, list[list[Layout | None]]] = {}

    def run(self) -> Program:
        program = self.program
        for entry in program.inputs:
            self.families[entry.value] = _Family(_layout(entry.value, entry.location), None)
        self.analyze(program.ops)
        wanted = [
            self.note_use(out.value, out.layout or _layout(out.value, out.location).reduced(), out)
            for out in program.outputs
        ]
        inputs = tuple(entry.with_value(self.define(entry.value)) for entry in program.inputs)
        self.rebuild(program.ops)
        outputs = tuple(
            o._replace(value=self.copy(o.value, need), layout=need) for o, need in zip(program.outputs, wanted)
        )
        return program.replace(inputs=inputs, ops=tuple(self.builder.ops), outputs=outputs)

    def note_use(self, value: Value, need: Layout | None, user: Op | Output) -> Layout | None:
        if need := _canonical_need(value, need):
            self.family_of(value).users.setdefault(need, user)
        return need

    def family_of(self, value: Value) -> _Family:
        if value not in self.families:
            family = self.families[value] = _Family(_layout(value, None), self.producers[value])
            family.names[family.layout] = value.name
        return self.families[value]

    def analyze(self, ops: Sequence[Op]) -> None:
        """Finds what each op really reads and yields."""
        for op in ops:
            if op.kind.is_reshard and not isinstance(op.operands[0], Literal):
                family = self.families[op.results[0]] = self.family_of(op.operands[0])
                family.names.setdefault(asked := _layout(op.results[0], op.location), op.results[0].name)
                family.asked.setdefault(asked, op)
                continue
            key = op.signature or signature_of(op), op.needs
            if op.regions or key not in self.layouts:
                self.layouts[key] = self.find_layouts(op)
            needs, yields, declared = self.layouts[key]
            self.reads[op] = needs
            producer = op
            for value, need in zip(op.operands, needs):
                if need and (need is not value.type.layout or value in self.families):
                    (family := self.family_of(value)).users.setdefault(need, op)
                    if need.partial and family.layout.partial:
                        producer = family.producer or op
            for value, layout, hint in zip(op.results, yields, declared):
                if layout is value.type.layout and not layout.partial:
                    self.producers[value] = producer
                else:
                    family = self.families[value] = _Family(layout, producer)
                    family.names[hint] = value.name

    def find_layouts(self, op: Op) -> _Layouts:
        declared = tuple([_layout(value, op.location) for value in op.results])
        needs, yields = self.analyze_regions(op, declared) if op.regions else self.strategy(op, declared)
        made = [canonicalize_axes(layout, value.type.tensors[0].shape) for value, layout in zip(op.results, yields)]
        return _Layouts(list(map(_canonical_need, op.operands, needs)), made, declared)

    def strategy(self, op: Op, declared: tuple[Layout, ...]) -> tuple[Sequence[Layout], Sequence[Layout]]:
        if op.kind.accepts_stacks:  # a stack cannot be resharded, so its elements take its layout
            layout = _layout(op.operands[0], op.location)
            return [layout] * len(op.operands), [layout] * len(op.results)
        rule = rule_of(op)
        written = op.needs or (None,) * len(op.operands)
        needs = tuple([need or value.layout for need, value in zip(written, op.operands)])
        return settle(rule, declared[0].mesh, linear_groups(op), needs, declared)[:2]

    def analyze_regions(self, op: Op, declared: tuple[Layout, ...]) -> tuple[Sequence[Layout], Sequence[Layout]]:
        def list_needs(values: Sequence[Value], conditions: int) -> list[Layout]:
            return [*(condition_layout(op, value, self.home) for value in values[:conditions]), *declared]

        self.yielded[op] = []
        for region in op.regions:
            self.families.update((arg, _Family(layout, op)) for arg, layout in zip(region.args, declared))
            self.analyze(region.ops)
            needs = list_needs(region.yields, len(region.yields) - len(declared))
            self.yielded[op].append([self.note_use(value, need, op) for value, need in zip(region.yields, needs)])
        return list_needs(op.operands, 1), declared

    def define(self, value: Value) -> Value:
        """The value in the layout in which it is made. Its name goes to the copy that is in the declared one."""
        if (family := self.families.get(value)) is None:
            return value
        if family.layout is not value.layout:
            type_ = with_layout(value.type, family.layout)
            renamed = family.names.get(family.layout) != value.name and value.name in family.names.values()
            value = self.builder.value(type_, value.name) if renamed else Value(value.name, type_)
        family.copies[family.layout] = value
        family.block = self.builder.ops
        return value

    def copy(self, value: Value, need: Layout | None) -> Value:
        if (family := self.families.get(value)) is None:
            return value
        if need is None or need in family.copies:
            return family.copies[need or family.layout]
        source = self.copy(value, route(value.tensor.bare, family.layout, tuple(family.users)).sources[need])
        name = family.names.get(need) or self.builder.names.fresh(value.name)
        copy = family.copies[need] = Value(name, value.tensor.laid_out(need))
        origin = explain_reshard(value, source, need, family.producer, family.asked.get(need) or family.users[need])
        family.block.append(Op(reshard, (source,), (copy,), reshard.bind({}, 0), origin))
        return copy

    def rebuild(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op not in self.reads:
                continue
            if not (op.regions or op.kind.is_reshard) and self.families.keys().isdisjoint(op.operands + op.results):
                self.builder.ops.append(op.without_needs())
                continue
            operands = tuple(map(self.copy, op.operands, self.reads[op]))
            regions = tuple(map(self.rebuild_region, op.regions, self.yielded[op])) if op.regions else ()
            results = tuple(map(self.define, op.results))
            kind = identity if op.kind.is_reshard else op.kind  # a reshard of a number
            self.builder.ops.append(Op(kind, operands, results, op.attrs, op.origin, regions))
            for value in op.results:  # a reduction shrinks the data, so it comes early; a gather waits for its user
                if (family := self.families.get(value)) and family.layout.partial:
                    for need in family.users:
                        self.copy(value, need)

    def rebuild_region(self, region: Block, needs: Sequence[Layout | None]) -> Block:
        with self.builder.region() as ops:
            args = tuple(map(self.define, region.args))
            self.rebuild(region.ops)
            yields = tuple(map(self.copy, region.yields, needs))
        return Block(tuple(ops), yields, args)


def _canonical_need(value: Value, need: Layout | None) -> Layout | None:
    if need is None or isinstance(value, Literal) or isinstance(value.type, StackType):
        return None
    return canonicalize_axes(need, value.shape)


def _layout(value: Value, location: Location | None) -> Layout:
    return canonicalize_axes(closed_layout(value, location), value.type.tensors[0].shape)
