"""Checks that a program is well formed: scopes, names, operands, attributes and types."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

from ircli.ir.boxes import extent, fits
from ircli.ir.builder import infer
from ircli.ir.dtypes import is_float
from ircli.ir.graph import Literal, Op, Value
from ircli.ir.layout import Layout
from ircli.ir.program import Input, Output, Program, Shard
from ircli.ir.rewriting.calls import check_calls
from ircli.ir.signatures import signature_of
from ircli.ir.types import TensorType
from ircli.support.errors import IllFormed, Location


def check_program(program: Program) -> None:
    """Raises IllFormed, with a location, at the first fault."""
    checker = _Checker(program)
    for entry in program.inputs:
        checker.define([entry.value], entry.location)
    checker.check_ops(program.ops)
    for output in program.outputs:
        checker.read([output.value], output.location)
    check_interface(program)


def check_interface(program: Program) -> None:
    """The part of `check_program` that a program made through a `Builder` still needs."""
    check_calls(program)
    check_ports(program)


def check_ports(program: Program) -> None:
    outside: dict[str, TensorType] = {}
    inits: dict[str, float] = {}
    for entry in program.inputs:
        global_type = _global_type(entry)
        if isinstance(entry.init, float) and not entry.init.is_integer() and not is_float(global_type.dtype):
            raise IllFormed(f"{entry.name!r} is a {global_type}, which cannot start as {entry.init}", entry.location)
        for name in (entry.name, *entry.aliases):
            first = outside.setdefault(name, global_type)
            if first is not global_type:
                message = f"inputs named {name!r} are fed one tensor, but have types {first} and {global_type}"
                raise IllFormed(message, entry.location, "give them different names")
            if entry.init is not None and repr(inits.setdefault(name, entry.init) + 0.0) != repr(entry.init + 0.0):
                message = f"inputs named {name!r} are one tensor, but start as {inits[name]} and {entry.init}"
                raise IllFormed(message, entry.location, "give them different names")
    seen = set()
    for output in program.outputs:
        global_type = _global_type(output)
        if (output.name, output.shard) in seen and not output.update:
            raise IllFormed(f"there are two outputs named {output.name!r}", output.location)
        seen.add((output.name, output.shard))
        # A rank may yield a shard of an input that it never reads.
        elsewhere = output.shard or (output.layout and program.rank is not None)
        if output.update and outside.get(output.name, global_type if elsewhere else None) is not global_type:
            message = f"update {output.name!r} of type {global_type} has no input of that name and type"
            raise IllFormed(message, output.location)
    if program.rank is None:
        _check_updated_once(program)


def _check_updated_once(program: Program) -> None:
    """Inputs that share a name may each have an update, and one update may be wanted in several layouts."""
    first_name = {name: entry.name for entry in program.inputs for name in (entry.name, *entry.aliases)}
    holders = Counter(first_name[entry.name] for entry in program.inputs)
    updates: dict[object, set[Value]] = {}
    for output in program.outputs:
        if output.update and output.name in first_name:
            values = updates.setdefault((first_name[output.name], output.layout, output.shard), set())
            values.add(output.value)
            if len(values) > holders[first_name[output.name]]:
                raise IllFormed(f"{output.name!r} is updated twice", output.location, "keep one")


def _global_type(port: Input | Output) -> TensorType:
    try:
        return _check_port(port.value.tensor, port.layout if isinstance(port, Output) else None, port.shard)
    except _WrongShard as error:
        raise IllFormed(f"{port.name!r} {error.message}", port.location, error.hint) from None
    except IllFormed as error:
        raise error.at(port.location) from None


class _WrongShard(IllFormed):
    """Its message follows the port's name."""


@cache
def _check_port(tensor: TensorType, layout: Layout | None, shard: Shard | None) -> TensorType:
    tensor.laid_out(layout)
    if shard is None:
        return tensor.bare
    shape, box, terms, elements = shard
    global_type = tensor.reshaped(shape)
    if elements is not None:
        if not elements.fits(shape) or elements.size != tensor.size:
            message = f"is a {tensor.bare}, which is not the elements {elements} of {list(shape)}"
            raise _WrongShard(message, hint="they must be as many, lie inside the tensor, and not interleave")
    elif not fits(box, shape) or extent(box) != tensor.shape:
        raise _WrongShard(f"is a {tensor.bare}, which is not the box {list(map(list, box))} of {list(shape)}")
    if any(not 0 <= term.term < term.of for term in terms):
        raise _WrongShard("is said to be a term that its reduction does not have")
    kinds = sorted(term.reduce for term in terms)
    if len(kinds) > 1 and kinds != ["avg", "sum"]:
        raise _WrongShard(f"cannot be a term of both {' and '.join(kinds)}")
    return global_type


class _Checker:
    def __init__(self, program: Program) -> None:
        self.rank = program.rank
        self.names: set[str] = set()
        self.visible: set[Value] = set()
        self.checked: set[int] = set()  # signatures

    def define(self, values: Iterable[Value], location: Location | None) -> None:
        for value in values:
            if value.name in self.names:
                raise IllFormed(f"{value.name!r} is defined twice", location)
            self.names.add(value.name)
            self.visible.add(value)

    def read(self, values: Iterable[Value], location: Location | None) -> None:
        for value in values:
            if value not in self.visible and not isinstance(value, Literal):
                raise IllFormed(f"{value.name!r} is read where it is not defined", location)

    def check_ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if not self.visible.issuperset(op.operands):
                self.read(op.operands, op.location)
            for region in op.regions:
                self.define(region.args, op.location)
                self.check_ops(region.ops)
                self.read(region.yields, op.location)
                self.visible.difference_update(region.args, *(inner.results for inner in region.ops))
            try:
                if op.regions or (op.signature or signature_of(op)) not in self.checked:
                    infer(op.kind, op.operands, op.attrs, [v.type for v in op.results], op.regions, self.rank)
                    self.checked.update(() if op.regions else [op.signature])
                check_needs(op)
            except IllFormed as error:
                raise error.at(op.location) from None
            self.define(op.results, op.location)


def check_needs(op: Op) -> None:
    """Checks that the layouts in which an op needs its operands fit them."""
    if op.needs is None:
        return
    tensors = [tensor for value in op.operands for tensor in value.type.tensors]
    if len(tensors) != len(op.needs):
        message = f"{op.kind.name} reads {len(tensors)} tensors, but needs {len(op.needs)} layouts"
        raise IllFormed(message, op.location, "give one per operand, and one per element of a vector")
    for tensor, need in zip(tensors, op.needs):
        tensor.laid_out(need)
