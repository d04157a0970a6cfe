"""Walks a parsed module from its main function, and builds the program. Calls are inlined."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ircli.formats.options import ReadOptions
from ircli.formats.stablehlo.frameworks import choose_advice
from ircli.formats.stablehlo.inlining import Inliner, inlined_size
from ircli.formats.stablehlo.origins import Origins
from ircli.formats.stablehlo.ports import check_size_options, input_type, main_function
from ircli.formats.stablehlo.registry import ELEMENTWISE, LOWERINGS, Use
from ircli.formats.stablehlo.shardings.attributes import annotate_ports, split_by_value
from ircli.formats.stablehlo.shardings.stated import StatedLayouts, unspecified_dims
from ircli.formats.stablehlo.spec import SPEC
from ircli.formats.stablehlo.syntax import DTYPES, Function, Module, Operation, Port, Region, Written
from ircli.formats.stablehlo.templates import Templates
from ircli.formats.unsupported import Unsupported, UnsupportedOps
from ircli.ir import IllFormed, Input, Layout, Origin, Output, Program, Sym, TensorType, dtypes
from ircli.ir.rewriting.calls import check_inlined
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.support.errors import InputError, Location
from ircli.support.plugins import is_built_in

# These only pass values on. Entering them finds the ops that work on a type that ircli lacks.
_ON_ANY_TYPE = frozenset({"func.call", "stablehlo.while", "stablehlo.case", "stablehlo.if", *SPEC["pass_values_on"]})
_ON_UNSIGNED_BITS = _ON_ANY_TYPE | set(SPEC["correct_on_unsigned_bits"])
_BUILT_IN = {name for name in LOWERINGS if name.startswith("stablehlo.")} - {"stablehlo.composite"}
_ATTRIBUTES = frozenset(SPEC["attributes"])


def _check_attributes(attrs: Mapping[str, Any]) -> None:
    """An unknown one may be misspelt, or may change the result. Those of other dialects have a dot, and cannot."""
    for key, value in attrs.items():
        if key not in _ATTRIBUTES and key[:1].isalpha() and "." not in key:
            raise Unsupported(f"with the attribute {key}")
        if key.endswith("dimension_numbers") and isinstance(value, dict):
            _check_attributes(value)


def _stem(op: Operation) -> str:
    """`%12` becomes `v12`."""
    number = op.results[0][1:].partition("#")[0] if op.results else ""
    return f"v{number}" if number.isdigit() else "v"


class Converter(Inliner):
    """An op that cannot be read leaves placeholders for its results, so that one walk finds all such ops."""

    def __init__(self, module: Module, file: str, options: ReadOptions, framework: str | None) -> None:
        super().__init__(module, file, options.mesh)
        self.options, self.framework = options, framework
        self.origins = Origins(module.locs, file)
        self.unsupported = UnsupportedOps()
        self.templates = Templates(self.builder)
        self.copied = {name for name in _BUILT_IN if is_built_in(LOWERINGS[name])}  # a plug-in's rule may keep state
        main = main_function(module, file)
        try:
            self.main = annotate_ports(main, module.attrs)
            self.stated = StatedLayouts(module._replace(functions={"": self.main, **module.functions}), self.shardings)
        except InputError as error:
            raise error.at(Location(file, main.line)) from None

    def program(self) -> Program:
        main = self.main
        location = Location(self.file, main.line)
        self.builder.origin = Origin(location)
        check_inlined(inlined_size(self.module, main.body), location)
        try:
            check_size_options(self.options, len(main.args), location)
            inputs = tuple(self.input(index, main, location) for index in range(len(main.args)))
            self.guessing |= bool(self.options.omissions and self.options.omissions.dynamic)
            results = super().run(main, [self.builder.sym(entry.value) for entry in inputs])
            outputs = tuple(self.output(index, main, x, location) for index, x in enumerate(results))
        except InputError as error:
            raise error.at(location) from None
        mesh = self.shardings.mesh
        name = self.module.name.removeprefix("jit_").strip("_") or "main"
        program = Program(name, inputs, tuple(self.builder.ops), outputs, mesh, source=self.file)
        return program if self.guessing else remove_dead_ops(program)  # what leads to a placeholder only seems unread

    def input(self, index: int, main: Function, location: Location) -> Input:
        name, port = f"arg{index}", main.args[index]
        self.admit("an argument", port.type, main.line)
        type_ = input_type(name, port.type, self.options).laid_out(self.port_layout(port, main.line))
        return Input(name, self.builder.value(type_, name), location=location)

    def output(self, index: int, main: Function, x: Sym, location: Location) -> Output:
        port = main.results[index]
        self.admit("a result", port.type, main.line)
        layout = self.port_layout(port, main.line)
        x.type.laid_out(layout)
        return Output(f"out{index}", x.value, layout, location=location)

    def run(self, function: Function, args: Sequence[Sym]) -> list[Sym]:
        """The shardings on the ports of a function that is called are constraints."""

        def constrain(values: Sequence[Sym], ports: Sequence[Port]) -> list[Sym]:
            try:
                layouts = [self.port_layout(port, function.line) for port in ports]
                return [self.honour(x, layout) for x, layout in zip(values, layouts)]
            except InputError as error:
                raise error.at(Location(self.file, function.line)) from None

        self.check("argument", args, [port.type for port in function.args])
        return constrain(super().run(function, constrain(args, function.args)), function.results)

    def port_layout(self, port: Port, line: int) -> Layout | None:
        return self.layouts(port.attrs, [port.type], line)[0]

    def layouts(self, attrs: Mapping[str, Any], types: Sequence[Written], line: int) -> list[Layout | None]:
        """Those that `attrs` state for values of these types."""
        open_dims = unspecified_dims(attrs.get("backend_config"))
        try:
            shardings = split_by_value(attrs, len(types))
            return [self.stated.layout(each, len(type_.shape), open_dims) for each, type_ in zip(shardings, types)]
        except Unsupported as form:
            self.refuse("a sharding", str(form), line)
            return [None] * len(types)

    def honour(self, x: Sym, layout: Layout | None) -> Sym:
        """Constants and counters are replicated anyway, and a constraint would hide sizes and trip counts."""
        if layout is None or self.mapping:  # a reducer's scalars stand for whole tensors here
            return x
        if not layout.axes and layout.mesh is self.shardings.mesh and len(layout.dim_axes) == x.ndim:
            is_counter = not x.ndim and not dtypes.is_float(x.dtype)
            if is_counter or self.builder.elements(x):
                return x
        return self.constrain(x, layout)

    def admit(self, role: str, type_: Written, line: int) -> None:
        if type_.element not in DTYPES:
            self.refuse(role, f"of type {type_.element}", line)

    def refuse(self, name: str, reason: str, line: int) -> None:
        advice = next((way for marks, way in SPEC["ways_round"].items() if re.search(marks, f"{name} {reason}")), "")
        way_round = choose_advice(advice, self.framework)
        self.unsupported.add(
            name, reason, line, Origin(Location(self.file, line), self.builder.origin.module), way_round
        )
        self.guessing = True

    def convert(self, op: Operation) -> None:
        self.builder.origin = self.origins.of(op.loc, op.line, self.caller)
        self.builder.stem = _stem(op)
        name = f"@{op.attrs.get('call_target_name')}" if op.name == "stablehlo.custom_call" else op.name
        try:
            results = self.lower(op, name)
        except Unsupported as form:
            self.refuse(name, str(form), op.line)
            results = [self.make_placeholder(type_) for type_ in op.result_types]
        except (InputError, LookupError, AttributeError, TypeError, ValueError, ArithmeticError) as error:
            if not self.guessing:
                raise self.locate_error(error, op) from error
            results = [self.make_placeholder(type_) for type_ in op.result_types]
        try:
            self.define(op.results, results)
        except IllFormed as error:
            raise error.at(Location(self.file, op.line)) from None

    def lower(self, op: Operation, name: str) -> Sequence[Sym]:
        """Lines that differ only in their names share their attributes. Of those, the first is lowered and copied."""
        if name not in self.copied or self.mapping or self.manual or self.guessing:
            return self.lower_anew(op, name)
        operands = [self.scope[each] for each in op.operands if each in self.scope]
        if len(operands) < len(op.operands) or (op.regions and any(map(Region.captures, op.regions))):
            return self.lower_anew(op, name)
        key = id(op.attrs), name, id(op.operand_types), id(op.result_types), id(op.regions)
        return self.templates.stamp(key, operands, partial(self.lower_anew, op, name))

    def lower_anew(self, op: Operation, name: str) -> Sequence[Sym]:
        if name not in LOWERINGS:
            raise Unsupported
        for type_ in op.operand_types + op.result_types:
            if type_.element not in DTYPES and name not in (_ON_UNSIGNED_BITS if type_.dtype else _ON_ANY_TYPE):
                raise Unsupported(f"on {type_.element}")
        if self.mapping and name not in ELEMENTWISE:
            raise Unsupported("within a reducer")
        if op.attrs and name in _BUILT_IN:
            _check_attributes(op.attrs)
        operands = self.operands(op)
        empty = [type_.static for type_ in op.result_types if type_.static and 0 in type_.shape]
        if empty and len(empty) == len(op.results):
            return [self.builder.fill(0, type_.shape, type_.dtype) for type_ in empty]
        built = LOWERINGS[name](Use(op, op.attrs, self), *operands)
        results = [built] if isinstance(built, Sym) else built
        self.check("result", results, op.result_types)
        if not any("." in key for key in op.attrs):  # shardings are the attributes of other dialects
            return results
        return [*map(self.honour, results, self.layouts(op.attrs, op.result_types, op.line))]

    def make_placeholder(self, written: Written) -> Sym:
        shape = tuple(1 if size is None else size for size in written.shape)
        return self.builder.sym(self.builder.value(TensorType(shape, written.dtype or "f32")))

    def locate_error(self, error: Exception, op: Operation) -> InputError:
        """Attributes are not checked one by one, so a wrong one surfaces as any of Python's own errors."""
        here = Location(self.file, op.line)
        if not isinstance(error, InputError):
            cause = f"{type(error).__name__}: {error}"
            return IllFormed(f"{op.name}: its operands, attributes and regions do not fit together ({cause})", here)
        if error.location in (None, here) and not error.message.startswith(op.name):
            return IllFormed(f"{op.name}: {error.message}", here, error.hint)
        return error
