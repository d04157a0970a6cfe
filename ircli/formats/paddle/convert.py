"""Turns the records of a dump into a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import PurePath

from ircli.formats.options import ReadOptions
from ircli.formats.paddle import storage
from ircli.formats.paddle.buffers import CALC_SYNCS, COMM_SYNCS, mutable_values
from ircli.formats.paddle.catalog import find_rule
from ircli.formats.paddle.control import ControlFlow
from ircli.formats.paddle.inputs import read_input
from ircli.formats.paddle.parsing.dump import (
    Declared,
    DeclaredVector,
    DumpType,
    Record,
    drop_sizes,
    input_name,
    is_scratch,
    walk,
)
from ircli.formats.paddle.placeholders import Placeholders
from ircli.formats.paddle.process_groups import RANK_DUMP_HINT, RankContext
from ircli.formats.paddle.registry import Rule, refuse_attributes
from ircli.formats.paddle.routed_rows import check_padding_is_unseen
from ircli.formats.paddle.template import Given, Slot, Template, Use, lower, tensors
from ircli.formats.paddle.values import Values, only_operand
from ircli.formats.unsupported import Unsupported
from ircli.ir import Builder, IllFormed, Input, Op, Origin, Output, Program, Value, dtypes
from ircli.ir.rewriting.rewriter import live_ops
from ircli.ir.well_formed import check_interface
from ircli.ops.collectives import wait
from ircli.ops.elementwise import identity, stop_gradient
from ircli.ops.structure import reshard
from ircli.support.errors import InputError, Location

_OUTPUT_KEYS = {"builtin.shadow_output": "output_name", "fetch": "name"}
_INPUTS = ("builtin.parameter", "data", "feed")
# No attribute changes a tensor that is only passed in or out, and `storage` checks those of the files.
_PORTS = {*_INPUTS, *_OUTPUT_KEYS, "save_combine", "load_combine"}
_STRUCTURAL_ATTRS = {"builtin.slice": ("index",), "if": ("fake_false_branch",)} | dict.fromkeys(
    COMM_SYNCS, ("ring_id",)
)


def convert(records: list[Record], file: str, options: ReadOptions, context: RankContext | None) -> Program:
    """With a `context`, the records are that rank's."""
    converter = _Converter(list(walk(records)), file, options, context)
    try:
        converter.convert_all(records)
    except InputError:
        converter.placeholders.report()  # what is unsupported may be the cause
        raise
    converter.placeholders.report()
    outputs = tuple(converter.outputs)
    live = {output.value for output in outputs}
    ops = live_ops(converter.builder.ops, live, lambda op: not converter.placeholders.made)
    scratch = {input_name(record) for record in records if is_scratch(record)}
    inputs = tuple(entry for entry in converter.inputs if entry.value in live or entry.name not in scratch)
    stem = PurePath(file).name.partition(".")[0]
    program = Program(stem if stem.isidentifier() else "main", inputs, ops, outputs, source=file)
    check_interface(program)
    if any(record.name == "global_scatter" for record in walk(records)):
        check_padding_is_unseen(program)
    return program.replace(rank=context.rank, world=context.world) if context else program


class _Converter:
    def __init__(self, records: list[Record], file: str, options: ReadOptions, context: RankContext | None) -> None:
        self.file, self.options, self.context = file, options, context
        self.builder = Builder(rank=context.rank if context else None)
        self.placeholders = Placeholders(file, options.omissions, self.builder)
        self.values = Values(mutable_values(records))
        self.control = ControlFlow(self.builder, self.values, self.convert_all)
        self.inputs: list[Input] = []
        self.outputs: list[Output] = []
        self.templates: dict[Use, Template] = {}
        self.structural: dict[str, Callable[[Record], Sequence[Slot]]] = {
            **dict.fromkeys(_INPUTS, self.input),
            **dict.fromkeys(_OUTPUT_KEYS, self.output),
            "builtin.combine": lambda record: [tuple(map(self.element, record.operands))],
            "builtin.split": lambda record: self.values.vector(only_operand(record)),
            "builtin.slice": self.vector_element,
            "dist_op.reshard": self.reshard,
            "share_data_": self.alias,
            **dict.fromkeys(CALC_SYNCS, lambda record: [self.values.present(only_operand(record))]),
            **dict.fromkeys(COMM_SYNCS, self.wait),
            "save_combine": partial(storage.save, self.builder, self.values),
            "load_combine": partial(storage.load, self.builder),
            **self.control.handlers,
        }
        self.check_known(records)
        if context is None:
            options.check_shape_names({n for n in map(input_name, records) if isinstance(n, str)}, Location(file))
        self.output_names = {
            record.operands[0]: str(record.traits.attrs.get(_OUTPUT_KEYS[record.name]))
            for record in records
            if record.name in _OUTPUT_KEYS and record.operands
        }
        # A dump with its own backward pass has already honoured every stop_gradient, and a rank's gets none.
        self.marks_stops = context is None and not any(record.name.endswith("_grad") for record in records)
        self.flowing: set[str | None] = set()  # the values through which gradients flow
        named = {abs(seed) for record in records if isinstance(seed := record.traits.attrs.get("seed"), int)}
        self.seeds = (seed for seed in count(1) if seed not in named)  # for the dropouts that name none

    def check_known(self, records: list[Record]) -> None:
        for record in records:
            if record.name not in self.structural and find_rule(record.name) is None:
                self.placeholders.refuse(record)

    def results(self, record: Record) -> Sequence[Slot]:
        rule = find_rule(record.name)
        if rule is None and record.name not in self.structural:
            return self.placeholders.for_results(record)
        try:
            if record.regions and record.name not in ("if", "while"):
                raise IllFormed("takes no block")
            if rule is not None:
                return self.compute(record, rule)
            if record.name not in _PORTS:
                refuse_attributes(record.traits.attrs.keys() - _STRUCTURAL_ATTRS.get(record.name, ()))
            return self.structural[record.name](record)
        except Unsupported as form:
            return self.placeholders.skip(record, form)
        except InputError as error:
            return self.placeholders.recover(record, error)

    def convert_all(self, records: Sequence[Record]) -> None:
        builder = self.builder
        for record in records:
            traits, location = record.traits, Location(self.file, record.line)
            builder.origin = Origin(location, traits.module, traits.phase)
            builder.stem = f"{record.name.rpartition('.')[2].rstrip('_')}_{record.results[0] if record.results else 0}"
            try:
                self.values.define(record.results, self.results(record))
            except InputError as error:
                if error.location is not None and error.location is not location:
                    raise  # from an op in one of the record's blocks
                raise type(error)(f"{record.title}: {error.message}", Location(*location), error.hint) from None
            self.placeholders.follow(record)
            if not traits.stop_gradient:
                self.flowing.update(record.results)

    def compute(self, record: Record, rule: Rule) -> list[Slot]:
        values, traits = self.values, record.traits
        unread = rule.unread
        operands = [
            None if id_ is None or i in unread else values.present(id_) for i, id_ in enumerate(record.operands)
        ]
        use = Use(
            rule,
            traits.attrs,
            tuple(map(self.describe_operand, operands)),
            # The sizes that a rank dump prints can be untrue, and Paddle works them out again as it runs.
            tuple(map(drop_sizes, record.types)) if self.context else record.types,
            traits.placement,
            not (values.mutable.isdisjoint(record.operands) and values.mutable.isdisjoint(record.results)),
            self.stops(record),
            next(self.seeds) if rule.seeded else 0,
        )
        template = self.templates.get(use)
        if template is None:
            template = self.templates[use] = lower(use, self.context)
        return self.stamp(template, operands, record)

    def stops(self, record: Record) -> bool:
        return self.marks_stops and record.traits.stop_gradient and not self.flowing.isdisjoint(record.operands)

    def describe_operand(self, slot: Slot) -> Given | tuple[Given | None, ...] | None:
        known = self.values.known
        if isinstance(slot, tuple):
            return tuple([Given(value.type, known.get(value)) if value else None for value in slot])
        return Given(slot.type, known.get(slot)) if slot else None

    def stamp(self, template: Template, operands: Sequence[Slot], record: Record) -> list[Slot]:
        """Adds a copy of the template that reads `operands`, and returns its results."""
        builder = self.builder
        copies = dict(zip(template.args, tensors(operands)))
        kind = builder.stem.rpartition("_")[0]
        for id_, slot in zip(record.results, template.results):
            for value in tensors([slot]):
                if value not in copies:
                    copies[value] = builder.value(value.type, self.output_names.get(id_) or f"{kind}_{id_}")
        for op in template.ops:
            for value in op.results:
                if value not in copies:
                    copies[value] = builder.value(value.type)
            reads = tuple(map(copies.get, op.operands, op.operands))
            results = tuple([copies[value] for value in op.results])
            builder.ops.append(Op(op.kind, reads, results, op.attrs, builder.origin, (), op.needs))
        for value, numbers in template.known.items():
            self.values.known[copies[value]] = numbers
        return [
            tuple([value and copies[value] for value in slot]) if isinstance(slot, tuple) else slot and copies[slot]
            for slot in template.results
        ]

    def input(self, record: Record) -> list[Slot]:
        self.inputs.append(read_input(record, self.options, self.builder))
        return [self.inputs[-1].value]

    def output(self, record: Record) -> list[Slot]:
        name, id_ = record.traits.attrs.get(_OUTPUT_KEYS[record.name]), only_operand(record)
        if not isinstance(name, str) or self.control.inside_block:
            raise IllFormed("an output needs a name, and stands outside all blocks")
        value = self.values.tensor(id_)
        if record.name == "fetch" and id_ in self.values.mutable:  # it takes a copy, which later writes miss
            value = identity(self.builder.sym(value)).value
        self.outputs.append(Output(name, value, value.layout, location=self.builder.origin.location))
        return [value] * len(record.results)

    def element(self, id_: str | None) -> Value | None:
        return None if self.values.slot(id_) is None else self.values.tensor(id_)

    def vector_element(self, record: Record) -> list[Slot]:
        elements, index = self.values.vector(only_operand(record)), record.traits.attrs.get("index")
        if not isinstance(index, int) or not 0 <= index < len(elements):
            raise IllFormed(f"a vector of {len(elements)} tensors has no element {index}")
        return [elements[index]]

    def reshard(self, record: Record) -> list[Slot]:
        id_, declared = only_operand(record), record.types[0] if record.types else None
        if not isinstance(declared, DeclaredVector):
            return [self.reshard_tensor(self.values.tensor(id_), declared)]
        elements = self.values.vector(id_)
        if len(elements) != len(declared.elements):
            raise InputError(f"takes a vector of {len(elements)} tensors, but yields {len(declared.elements)}")
        return [tuple(value and self.reshard_tensor(value, type_) for value, type_ in zip(elements, declared.elements))]

    def reshard_tensor(self, value: Value, declared: DumpType) -> Value:
        if not isinstance(declared, Declared) or not declared.fits(value.shape) or declared.dtype != value.dtype:
            raise InputError(f"cannot turn a {value.type.bare} into a {declared}")
        if declared.layout is None:
            return value
        (result,) = self.builder.emit(reshard, [value], types=[value.tensor.laid_out(declared.layout)])
        if value in self.values.known:
            self.values.known[result] = self.values.known[value]
        return result

    def wait(self, record: Record) -> list[Slot]:
        """Waits for all that is under way on a ring. The operands only order Paddle's ops."""
        ring_id = record.traits.attrs.get("ring_id", 0)
        if self.context is None:
            raise InputError("belongs in the dump of one rank", hint=RANK_DUMP_HINT)
        self.builder.emit(wait, [], {"comm": self.context.ring(ring_id).comm})
        return [self.values.present(only_operand(record))]

    def alias(self, record: Record) -> list[Slot]:
        """The very same tensor. With stop_gradient set, this is Paddle's `detach`."""
        id_ = only_operand(record)
        value = self.values.tensor(id_)
        if not self.stops(record) or not dtypes.is_float(value.dtype):
            return [value]
        if id_ in self.values.mutable:
            raise InputError("detaches a tensor that is also written in place", hint="detach a clone of it")
        self.builder.mesh = record.traits.placement.mesh
        detached = stop_gradient(self.builder.sym(value)).value
        self.builder.mesh = None
        return [detached]
