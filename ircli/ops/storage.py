"""Ops that keep several tensors in one file.

A file is part of a program's interface: `turn_files_into_ports` makes each loaded tensor an input and each saved one
an output. The passes then shard them like any other, the verifier compares them, and only `run` touches a disk.
"""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

from ircli.ir import Attrs, IllFormed, Input, Op, OpDef, Output, Program, Rewriter, TensorType, Type, Value
from ircli.ir.attrs import STRING, Attr
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.elementwise import identity
from ircli.support.errors import InputError

PORT = "file:"


def check_path(path: str) -> str:
    """The path in its plain form. It may not lead out of the folder that the user gives."""
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts or any(c in path for c in "\\:\0"):
        hint = "write it relative to the folder of --files, without `..`, `:` or a backslash"
        raise IllFormed(f"the path {path!r} does not name a file inside a folder", hint=hint)
    return "/".join(parts)


def _names(value: Any, ndim: int) -> tuple[str, ...]:
    if not isinstance(value, tuple) or len(set(value)) != len(value) or "__metadata__" in value:
        raise ValueError
    return tuple(STRING.convert(name, 0) for name in value)


_ATTRS = {
    "path": Attr("a relative path", lambda value, ndim: check_path(STRING.convert(value, 0))),
    "names": Attr("a list of different names", _names),
}

save_combine = OpDef(
    "save_combine",
    "xs...",
    "Saves the operands under `names` in the safetensors file `path`, which is replaced when the run has ended well.",
    _ATTRS,
    effects=True,
)
load_combine = OpDef(
    "load_combine",
    "",
    "The tensors of these `names` in the file `path`, or as an earlier save_combine of the program gave them.",
    _ATTRS,
    variadic_results=True,
    effects=True,
)


def _check_tensors(types: tuple[Type, ...], names: tuple[str, ...]) -> None:
    if not types or len(types) != len(names) or not all(isinstance(type_, TensorType) for type_ in types):
        raise IllFormed(f"needs a tensor, with its type known, for each of its {len(names)} names")


@save_combine.declared
def _(results: tuple[Type, ...], *xs: Type, path: str, names: tuple[str, ...]) -> None:
    _check_tensors(xs, names)
    if results:
        raise IllFormed("yields nothing")


load_combine.declared(lambda results, path, names: _check_tensors(results, names))


def stored_at(port: str) -> tuple[str, str] | None:
    """The file and the name in it, if an input or output of this name stands for a stored tensor."""
    path, colon, name = port.removeprefix(PORT).partition(":")
    return (check_path(path), name) if port.startswith(PORT) and colon else None


def turn_files_into_ports(program: Program) -> Program:
    """The same program with inputs and outputs named `file:PATH:NAME` in place of its loads and saves."""
    found = [op for op in program.walk() if op.kind is save_combine or op.kind is load_combine]
    for op in found:
        if op not in program.ops:
            raise InputError(f"{op.kind.name} cannot stand inside a region", op.location, "move it before or after")
    return _Porter(unpack_vectors(program)).run() if found else program


class _Porter(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.loaded: list[Input] = []
        self.saved: dict[str, dict[str, Output]] = {}  # by path and name

    def run(self) -> Program:
        program = super().run()
        saved = (output for outputs in self.saved.values() for output in outputs.values())
        return program.replace(inputs=(*program.inputs, *self.loaded), outputs=(*program.outputs, *saved))

    def visit(self, op: Op) -> None:
        if op.kind is save_combine:
            # A copy, since a later op may write the operand in place.
            copies = (self.stand_at(op).emit(identity, [value])[0] for value in op.operands)
            self.saved[op.attrs["path"]] = {
                name: Output(self.port(op, name), copy, location=op.location)
                for name, copy in zip(op.attrs["names"], copies)
            }
        elif op.kind is load_combine:
            for name, result in zip(op.attrs["names"], op.results):
                self.load(op, name, result)
        else:
            self.keep(op)

    def load(self, op: Op, name: str, result: Value) -> None:
        """A load is a copy too: writing it in place leaves the file alone."""
        path = op.attrs["path"]
        if path not in self.saved:
            source = self.builder.value(result.type, result.name)
            self.loaded.append(Input(self.port(op, name), source, location=op.location))
        elif name in self.saved[path] and self.saved[path][name].value.type.bare is result.type.bare:
            source = self.saved[path][name].value
        else:
            raise InputError(f"the program has saved {path} with no {result.type.bare} named {name!r}", op.location)
        self.keep(Op(identity, (source,), (result,), Attrs(), op.origin))

    @staticmethod
    def port(op: Op, name: str) -> str:
        return f"{PORT}{op.attrs['path']}:{name}"
