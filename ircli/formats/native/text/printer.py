"""Writes the text form."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import Any

from ircli.formats.native import stands_for
from ircli.formats.native.expressions import Expression
from ircli.formats.native.serialize import Facts, format_flow, listed_ranks, named_meshes
from ircli.formats.native.text.scanner import CONSTANTS, NAME, PATH
from ircli.formats.signature import sign_text
from ircli.ir import Block, Input, Literal, Mesh, Op, Origin, Output, Program, Shard, TensorType, Type, Value, dtypes
from ircli.support.documents.version import VERSION
from ircli.support.text import quote_string

_is_bare_name = re.compile(NAME).fullmatch
_is_bare_path = re.compile(PATH).fullmatch


@lru_cache(maxsize=1 << 16)
def _name(text: str) -> str:
    return text if _is_bare_name(text) and text not in CONSTANTS else quote_string(text)


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Expression) else _name(value)
    return "null" if value is None else str(value).lower()


def _references(values: Iterable[Value]) -> list[str]:
    return [_scalar(value.number) if type(value) is Literal else _name(value.name) for value in values]


def _attrs(attrs: dict[str, Any]) -> str:
    return ", ".join(f"{key}={format_flow(value, _scalar)}" for key, value in attrs.items())


@cache
def _type(type_: Type) -> str:
    return repr(type_)


def _mesh(mesh: Mesh) -> str:
    ranks = listed_ranks(mesh)
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.sizes.items())
    return f"({axes})" + (f" ranks({', '.join(map(str, ranks))})" if ranks else "")


@lru_cache(maxsize=4096)
def _shard(shard: Shard | None) -> str:
    if shard is None:
        return ""
    spans = ", ".join(f"{start}:{stop} of {size}" for (start, stop), size in zip(shard.box, shard.shape))
    place = f"[{spans}]" if shard.elements is None else f"({list(shard.shape)} {shard.elements})"
    return f" piece{place}" + "".join(f" term({reduce}, {term} of {of})" for reduce, term, of in shard.pending)


Printed = dict[Op | Input | Output, str]


class Printer:
    """Prints a program, or single ops of it. Without `origins`, lines end before the `|`."""

    def __init__(self, program: Program, origins: bool = False, printed: Printed | None = None) -> None:
        """Rank programs that share ops and ports may share `printed`, which gathers their lines."""
        self.printed = {} if printed is None else printed
        self.program = program
        self.origins = origins
        self.facts = Facts(program, _attrs)

    def text(self) -> str:
        program = self.program
        lines = ["", self.heading()]
        lines += [f"  dim {_name(name)} = {_scalar(size)}" for name, size in self.facts.written_dims().items()]
        lines += [f"  mesh {mesh.name}{_mesh(mesh)}" for mesh in named_meshes(program)]
        lines += [f"  group {_name(name)} = {format_flow(ranks, _scalar)}" for name, ranks in program.groups.items()]
        lines += [
            f"  stands_for {_name(name)} = {format_flow(axis, _scalar)}"
            for name, axis in stands_for.axes_as_data(program).items()
        ]
        lines += [f"  plan {key} = {format_flow(value, _scalar)}" for key, value in program.plan.to_table().items()]
        printed = self.printed
        lines += [printed.get(each) or printed.setdefault(each, self.input(each)) for each in program.inputs]
        for op in program.ops:
            if op.regions:
                lines += self.lines(op, "  ")
            else:
                lines.append("  " + (printed.get(op) or self.shared_line(op)))
        lines += [printed.get(each) or printed.setdefault(each, self.output(each)) for each in program.outputs]
        first, rest = f"ircli {VERSION}", "\n".join([*lines, "}\n"])
        return sign_text(f"{first}  # ", rest) if self.origins and program.rank is not None else first + rest

    def heading(self) -> str:
        program = self.program
        parts = ["program", _name(program.name)]
        if program.rank is not None:
            parts.append(f"rank({program.rank})")
        if program.rank is not None or program.world != 1:
            parts.append(f"world({program.world})")
        if program.mesh.all_axes or listed_ranks(program.mesh):
            parts.append(f"mesh{_mesh(program.mesh)}")
        return " ".join([*parts, "{"])

    def input(self, entry: Input) -> str:
        type_ = _type(entry.value.type)
        if entry.dims:
            sizes = map(_scalar, self.facts.input_shape(entry))
            type_ = re.sub(r"(?<=[\[ ])\d+", lambda size: next(sizes), type_)
        text = f"  {'param' if entry.param else 'input'} {_name(entry.value.name)} : {type_}{_shard(entry.shard)}"
        if entry.name != entry.value.name:
            text += f" name({_name(entry.name)})"
        if entry.aliases:
            text += f" aliases({', '.join(map(_name, entry.aliases))})"
        if entry.init is not None:
            text += f" init({_scalar(entry.init)})"
        if entry.stop_gradient:
            text += " stop_gradient"
        return text + self.origin(Origin(entry.location))

    def output(self, output: Output) -> str:
        name, (value,) = _name(output.name), _references([output.value])
        text = f"  {'update' if output.update else 'output'} {name}" + (f" = {value}" if value != name else "")
        if output.layout is not None:
            text += f" : {TensorType(output.value.shape, dtypes.concrete(output.value.dtype), output.layout)}"
        return text + _shard(output.shard) + self.origin(Origin(output.location))

    def line(self, op: Op) -> str:
        """The op on one line, with the insides of its regions left out."""
        text = self.call(op)
        for name, region in zip(op.kind.regions, op.regions):
            text += f" {self.opening(op, name, region)}...}}"
        return text + self.origin(op.origin)

    def shared_line(self, op: Op) -> str:
        line = self.line(op)
        if not op.kind.communicates:  # each rank has its own names for groups
            self.printed[op] = line
        return line

    def lines(self, op: Op, indent: str = "") -> Iterator[str]:
        """The op with its regions."""
        if not op.regions:
            yield indent + (self.printed.get(op) or self.shared_line(op))
            return
        before, after = self.call(op), self.origin(op.origin)
        for name, region in zip(op.kind.regions, op.regions):
            yield f"{indent}{before} {self.opening(op, name, region)}{after}"
            for inner in region.ops:
                yield from self.lines(inner, indent + "  ")
            if region.yields:
                yield f"{indent}  yield {', '.join(_references(region.yields))}"
            before, after = "}", ""
        yield indent + "}"

    def call(self, op: Op) -> str:
        arguments, results = _references(op.operands), op.results
        if op.attrs and (attrs := self.facts.attrs(op)):
            arguments.append(attrs)
        text = f"{_name(op.kind.name)}({', '.join(arguments)})"
        if results:
            text = f"{_name(results[0].name) if len(results) == 1 else ', '.join(_references(results))} = {text}"
        if self.facts.shows_types(op):
            text += " : " + ", ".join([_type(value.type) for value in results])
        if op.needs is not None:
            text += f" needs({', '.join('_' if need is None else repr(need) for need in op.needs)})"
        return text

    def opening(self, op: Op, name: str, region: Block) -> str:
        typed = zip(region.args, self.facts.typed_args(op, region))
        args = ", ".join(_name(arg.name) + (f" : {arg.type}" if shown else "") for arg, shown in typed)
        return f"{name}({args}) {{" if args else f"{name} {{"

    def origin(self, origin: Origin) -> str:
        if not self.origins:
            return ""
        text = ""
        if origin.location:
            file, line, _ = origin.location
            text = _from_file(file) + (f":{line}" if line else "")
        text += _after_line(origin.module, origin.phase, origin.step, origin.reason)
        return text and "  |" + text


@cache
def _from_file(file: str) -> str:
    return f" from {file if _is_bare_path(file) else quote_string(file)}"


@lru_cache(maxsize=4096)
def _after_line(module: str, phase: str, step: int, reason: str) -> str:
    text = f" in {_name(module)}" if module else ""
    if phase != "forward":
        text += f" phase {phase}"
    if step:
        text += f" step {step}"
    return f"{text} why {quote_string(reason)}" if reason else text
