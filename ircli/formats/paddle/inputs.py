"""The inputs of a dump, with their dynamic sizes fixed."""

from __future__ import annotations

from ircli.formats.options import ReadOptions
from ircli.formats.paddle.parsing.dump import Declared, Record, input_name, is_parameter
from ircli.formats.paddle.registry import parse_dtype
from ircli.ir import Builder, Input, Shape, TensorType
from ircli.ir.boxes import extent
from ircli.support.errors import InputError


def read_input(record: Record, options: ReadOptions, builder: Builder) -> Input:
    name, declared = input_name(record), record.types[0] if len(record.types) == 1 else None
    if not name or not isinstance(name, str) or not isinstance(declared, Declared):
        raise InputError("an input needs a name and one tensor type")
    shape = _shape(name, declared, options) if builder.rank is None else _local(name, declared, options, builder.rank)
    type_ = TensorType(shape, parse_dtype(declared.dtype), declared.layout)
    value = builder.value(type_, name)
    return Input(name, value, is_parameter(record), record.traits.stop_gradient, location=builder.origin.location)


def _shape(name: str, declared: Declared, options: ReadOptions) -> Shape:
    shape = options.shapes.get(name)
    if shape is None:
        shape = options.fallback_shapes.get(name) if declared.dynamic else declared.shape
    if shape is None and options.omissions:
        shape = options.omissions.guess(name, [None if size < 0 else size for size in declared.shape])
    if shape is None:
        example = ",".join(str(2 if size < 0 else size) for size in declared.shape)
        message = f"input {name!r} is a {declared}, with a dynamic size"
        raise InputError(message, hint=f"fix it, for example with --shape {name}={example}")
    if not declared.fits(shape):
        message = f"input {name!r} is a {declared}, which cannot have the shape {list(shape)}"
        raise InputError(message, hint="only the sizes that the dump prints as -1 are free")
    return tuple(shape)


def _local(name: str, declared: Declared, options: ReadOptions, rank: int) -> Shape:
    """Every rank prints the size of the largest shard, but is fed its own. Only the whole program tells that."""
    if options.whole:
        for value in (entry.value for entry in options.whole.inputs if entry.name == name):
            layout = value.layout
            if layout and rank in layout.mesh and declared.fits(layout.largest_shard(value.shape)):
                return extent(layout.box(value.shape, rank))
    return _shape(name, declared, ReadOptions(shapes=options.shapes))
