"""Named and dynamic sizes: what `dims`, `--dim` and `--shape` make of the sizes that a file states."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ircli.formats.native.draft import InputDraft, Size, TensorDraft, as_size
from ircli.formats.options import ReadOptions
from ircli.formats.unsupported import EXAMPLE_SIZE
from ircli.ir import Attrs, IllFormed, NamedSize, OpDef, Program, Shape
from ircli.support.documents.located import Table, as_count, as_name
from ircli.support.errors import InputError, Location, suggest


class Sizes:
    """The value of each named size. `resized` says that one differs from the file's, so written sizes are stale."""

    def __init__(self, written: Table, inputs: Sequence[InputDraft], options: ReadOptions, file: Location) -> None:
        self.options = options
        written = _read_dims(written)
        _check_options(written, inputs, options, file)
        at_hand = _implied_sizes(inputs, options.fallback_shapes)
        dims = {name: at_hand.get(name) if size is None else size for name, size in written.items()}
        dims |= _implied_sizes(inputs, options.shapes) | dict(options.dims)
        for name in dims:
            if dims[name] is None and not options.omissions:
                raise InputError(f"the size {name} has no value", written.where(name), f"give one: --dim {name}=8")
        self.guessed = {name for name, size in dims.items() if size is None}
        self.dims: dict[str, int] = {name: EXAMPLE_SIZE if size is None else size for name, size in dims.items()}
        self.resized = any(written.get(name) not in (None, size) for name, size in self.dims.items())

    def value(self, size: int | str) -> int:
        if isinstance(size, int):
            return size
        if size not in self.dims:
            hint = suggest(size, self.dims) if self.dims else f"add it to `dims`, or give --dim {size}=8"
            raise IllFormed(f"unknown size {size!r}", hint=hint)
        return self.dims[size]

    def input_shape(self, entry: InputDraft, written: Sequence[Size]) -> Shape:
        stated = [None if size is None or size in self.guessed else self.value(size) for size in written]
        asked = _given_shape(entry, self.options.shapes)
        if asked is not None and not _fits_shape(stated, asked):
            message = (
                f"--shape gives {entry.name} the shape {list(asked)}, but the program fixes {_format_shape(stated)}"
            )
            raise InputError(message, hint="only dynamic and named sizes can be set, each name to one value")
        if None not in stated:
            return tuple(size or 0 for size in stated)
        shape = _given_shape(entry, self.options.fallback_shapes) if asked is None else asked
        if shape is None and self.options.omissions:
            shape = self.options.omissions.guess(entry.name, stated)
        if shape is None:
            example = ",".join("8" if size is None else str(size) for size in stated)
            message = f"input {entry.name!r} has the dynamic shape {_format_shape(stated)}"
            raise InputError(message, hint=f"fix it, for example with --shape {entry.name}={example}")
        if not _fits_shape(stated, shape):
            raise InputError(f"the tensor for {entry.name!r} has shape {list(shape)}, not {_format_shape(stated)}")
        return tuple(shape)

    def result_shape(self, written: Sequence[Size], inferred: Shape | None) -> Shape:
        """The shape that a result is declared with. Dynamic and stale sizes follow the inferred ones."""
        if inferred is not None and len(written) == len(inferred):
            return tuple(
                found if size is None or (self.resized and isinstance(size, int)) else self.value(size)
                for size, found in zip(written, inferred)
            )
        if None in written:
            cause = "cannot be inferred" if inferred is None else f"does not fit {list(inferred)}"
            raise IllFormed(f"the shape {_format_shape(written)} {cause}", hint="write out its sizes")
        return tuple(self.value(size or 0) for size in written)

    def named_attrs(self, kind: OpDef, attrs: Attrs, ndim: int) -> dict[str, Any]:
        """The attributes that use names from `dims`, with a `NamedSize` for each name."""
        found = {}
        for key, value in attrs.items():
            if key in kind.attrs and any(isinstance(leaf, str) and leaf in self.dims for leaf in _leaves(value)):
                try:
                    kind.attrs[key].convert(value, ndim)  # a string that the op takes as it is names no size
                except (TypeError, ValueError, IllFormed):
                    found[key] = self._name_sizes(value)
        return found

    def _name_sizes(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._name_sizes, value))
        return NamedSize(self.value(value), value) if isinstance(value, str) else value


def _check_options(written: Table, inputs: Sequence[InputDraft], options: ReadOptions, file: Location) -> None:
    known = {*written, *(size for entry in inputs for size in _shape(entry) if isinstance(size, str))}
    for name, size in options.dims.items():
        if name not in known:
            raise InputError(f"--dim {name}: the program has no such named size", file, suggest(name, known))
        as_count(size, f"--dim {name}", file)
    options.check_shape_names({name for entry in inputs for name in _names(entry)}, file)
    for entry in inputs:
        named = [name for name in _names(entry) if name in options.shapes]
        if len({options.shapes[name] for name in named}) > 1:
            message = f"--shape gives different shapes to {' and '.join(named)}, which are one input"
            raise InputError(message, file, "keep one")


def _read_dims(written: Table) -> Table:
    dims = Table(written.location)
    for name in sorted(written, key=str):
        size, location = written[name], written.where(name)
        if as_size(as_name(name, "a key of `dims`", location), location) != name:
            raise InputError(f"{name!r} cannot name a size", location, "use a plain name such as batch")
        dims.put(name, None if size is None else as_count(size, f"the size {name}", location), location)
    return dims


def sizes_in_use(program: Program) -> set[str]:
    """The named sizes that an input's shape or an attribute holds."""
    in_attrs = {name for op in program.walk() for value in op.attrs.values() for name in _size_names(value)}
    return in_attrs | {name for entry in program.inputs for name in entry.dims if name}


def restore_names(bound: Attrs, named: Mapping[str, Any]) -> Attrs:
    """Fresh attributes in which the sizes have their names again. `bound` is shared, so it stays as it is."""
    attrs = Attrs(bound | {key: _overlay(value, bound[key]) for key, value in named.items()})
    for key, value in named.items():
        if lost := _size_names(value) - _size_names(attrs[key]):
            raise IllFormed(f"the attribute {key} cannot take the named size {min(lost)}", hint="write the number")
    return attrs


def _overlay(given: Any, bound: Any) -> Any:
    """Binding may wrap a value in lists or repeat it, so `given` is broadcast against `bound`."""
    if not isinstance(bound, tuple):
        return given if isinstance(given, NamedSize) and type(bound) is int and given == bound else bound
    parallel = isinstance(given, tuple) and len(given) == len(bound)
    return tuple(_overlay(given[index] if parallel else given, entry) for index, entry in enumerate(bound))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for entry in value:
            yield from _leaves(entry)
    else:
        yield value


def _size_names(value: Any) -> set[str]:
    return {leaf.name for leaf in _leaves(value) if isinstance(leaf, NamedSize)}


def _names(entry: InputDraft) -> tuple[str, ...]:
    return (entry.name, *entry.aliases)


def _shape(entry: InputDraft) -> tuple[Size, ...]:
    return entry.type.shape or () if isinstance(entry.type, TensorDraft) else ()


def _given_shape(entry: InputDraft, shapes: Mapping[str, Shape]) -> Shape | None:
    return next((shapes[name] for name in _names(entry) if name in shapes), None)


def _implied_sizes(inputs: Sequence[InputDraft], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The named sizes that follow from the shapes of inputs."""
    pairs = (pair for entry in inputs for pair in zip(_shape(entry), _given_shape(entry, shapes) or ()))
    return {name: size for name, size in pairs if isinstance(name, str)}


def _fits_shape(stated: Sequence[int | None], shape: Shape) -> bool:
    return len(stated) == len(shape) and all(size in (None, given) for size, given in zip(stated, shape))


def _format_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
