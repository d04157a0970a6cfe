"""The main function, and the types of its arguments with dynamic sizes fixed."""

from __future__ import annotations

from ircli.formats.options import ReadOptions
from ircli.formats.stablehlo.syntax import Function, Module, Written
from ircli.formats.unsupported import EXAMPLE_SIZE
from ircli.ir import Shape, TensorType
from ircli.support.errors import InputError, Location, suggest


def main_function(module: Module, file: str) -> Function:
    functions = module.functions
    if "main" not in functions and len(functions) != 1:
        raise InputError("the module has no function @main", Location(file, 1), suggest("main", functions))
    return functions.get("main") or next(iter(functions.values()))


def check_size_options(options: ReadOptions, count: int, location: Location) -> None:
    options.check_shape_names([f"arg{index}" for index in range(count)], location)
    if options.dims:
        message = f"--dim {min(options.dims)}: StableHLO has no named sizes"
        raise InputError(message, hint="fix dynamic inputs with --shape")


def example_shape(written: Written) -> Shape:
    return tuple(EXAMPLE_SIZE if size is None else size for size in written.shape)


def input_type(name: str, written: Written, options: ReadOptions) -> TensorType:
    at_hand = options.fallback_shapes.get(name) if None in written.shape else example_shape(written)
    shape = options.shapes.get(name, at_hand)
    if shape is None and options.omissions:
        shape = options.omissions.guess(name, written.shape)
    if shape is None:
        hint = f"fix it, for example with --shape {name}={','.join(map(str, example_shape(written)))}"
        raise InputError(f"input {name} has the dynamic type {written}", hint=hint)
    type_ = TensorType(tuple(shape), written.dtype or "f32")
    if written.dtype and not written.admits(type_):
        hint = "only the sizes written as ? can be chosen"
        raise InputError(f"{name} is given the shape {list(shape)}, but is a {written}", hint=hint)
    return type_
