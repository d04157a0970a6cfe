"""Named and dynamic sizes: what `dims`, `--dim` and `--shape` make of the sizes that a file states."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ircli.formats.native.draft import InputDraft, Size, TensorDraft, UseDraft, as_known_size, as_size
from ircli.formats.native.expressions import evaluate_size, is_size, names_in_size, substitute_sizes
from ircli.formats.options import ReadOptions
from ircli.formats.unsupported import EXAMPLE_SIZE
from ircli.ir import Attrs, IllFormed, NamedSize, OpDef, Program, Shape
from ircli.support.documents.located import Table, as_name
from ircli.support.errors import InputError, Location, suggest

INDEX = "index"


class Sizes:
    """The value of each named size. `resized` says that one differs from the file's, so written sizes are stale.

    `index` is that of the nearest repeat. Whoever remembers a result watches `index_reads`, to see if it rests on that.
    """

    def __init__(self, written: Table, inputs: Sequence[InputDraft], options: ReadOptions, file: Location) -> None:
        self.options = options
        self.index: int | None = None
        self.index_reads = 0
        self.settled: set[str] = set()
        written = _read_dims(written)
        _check_options(written, inputs, options, file)
        at_hand = _implied_sizes(inputs, options.fallback_shapes, written)
        dims = {name: at_hand.get(name) if size is None else size for name, size in written.items()}
        dims |= _implied_sizes(inputs, options.shapes, written) | dict(options.dims)
        self.guessed: set[str] = set()
        self.dims: dict[str, int] = dict.fromkeys(dims, EXAMPLE_SIZE)
        for name in _defined_first(dims, written):
            given = options.dim_locations.get(name) if name in options.dims else written.where(name)
            self._define(name, dims[name], given or file)
        self.resized = any(written.get(name) not in (None, size) for name, size in dims.items())

    def _define(self, name: str, size: Size, location: Location) -> None:
        if size is None and not self.options.omissions:
            raise InputError(f"the size {name} has no value", location, f"give one: --dim {name}=8")
        if self._is_guessed(size):
            self.guessed.add(name)
        if size is not None:
            try:
                self.dims[name] = self._with_text(self.value(size), size)
            except IllFormed as error:
                raise error.at(location) from None

    def _is_guessed(self, size: Size) -> bool:
        return size is None or (isinstance(size, str) and not self.guessed.isdisjoint(names_in_size(size, self.dims)))

    def value(self, size: int | str) -> int:
        if (number := self._evaluate(size)) < 0:
            raise IllFormed(f"the size {size!r} is {number}, and cannot be negative")
        return number

    def _evaluate(self, size: int | str) -> int:
        if isinstance(size, int):
            return size
        return self._look_up(size) if size in self.dims else evaluate_size(size, self._look_up)

    def _look_up(self, name: str) -> int:
        if name == INDEX and self.index is not None:
            self.index_reads += 1
            return self.index
        if name not in self.dims:
            hint = suggest(name, self.dims) if self.dims else "add it to `dims`"
            raise IllFormed(
                f"unknown size {name!r}", hint="it stands only inside a `repeat`" if name == INDEX else hint
            )
        return int(self.dims[name])

    def settle(self, size: int | str) -> int:
        """The value of a size that a flat program keeps no trace of, so that it cannot be changed there."""
        if isinstance(size, str):
            self._note_settled(self.text_of(size) or "")
        return self.value(size)

    def _note_settled(self, text: str) -> None:
        self.settled.update(_with_definitions(names_in_size(text, self.dims), self.dims))

    def repeats(self, use: UseDraft) -> int:
        try:
            return self.settle(use.repeat or 0)
        except IllFormed as error:
            raise error.at(use.location) from None

    @contextmanager
    def at_index(self, index: int) -> Iterator[None]:
        """What is read inside is no read of the index outside."""
        outer = self.index, self.index_reads
        self.index = index
        yield
        self.index, self.index_reads = outer

    def text_of(self, size: Size) -> str | None:
        """What a flat program writes for a size, if that still names one."""
        if not isinstance(size, str):
            return None
        index = {} if self.index is None else {INDEX: self.index}
        text = size if size in self.dims and size not in index else substitute_sizes(size, index)
        return text if names_in_size(text, self.dims) else None

    def input_shape(self, entry: InputDraft, written: Sequence[Size]) -> Shape:
        stated = [None if self._is_guessed(size) else self.value(size or 0) for size in written]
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
        found, known = {}, self.dims.keys() | {INDEX}
        for key, value in attrs.items():
            if key in kind.attrs and any(isinstance(leaf, str) and is_size(leaf, known) for leaf in _leaves(value)):
                try:
                    kind.attrs[key].convert(value, ndim)  # a string that the op takes as it is names no size
                except (TypeError, ValueError, IllFormed):
                    found[key] = self._name_sizes(value)
        return found

    def restore_names(self, bound: Attrs, named: Mapping[str, Any]) -> Attrs:
        """Fresh attributes in which the sizes have their names again. `bound` is shared, so it stays as it is.

        A size that binding has made a float, or another number, keeps no name, and so is settled.
        """
        attrs = Attrs(bound | {key: _overlay(value, bound[key]) for key, value in named.items()})
        for key, value in named.items():
            for lost in _size_names(value) - _size_names(attrs[key]):
                self._note_settled(lost)
        return attrs

    def _name_sizes(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._name_sizes, value))
        return self._with_text(self._evaluate(value), value) if isinstance(value, str) else value

    def _with_text(self, number: int, size: Size) -> int:
        text = self.text_of(size)
        return number if text is None else NamedSize(number, text)


def _defined_first(dims: Mapping[str, Size], written: Table) -> list[str]:
    uses = {name: names_in_size(size, dims) if isinstance(size, str) else [] for name, size in dims.items()}
    try:
        return [name for name in TopologicalSorter(uses).static_order() if name in dims]
    except CycleError as error:
        cycle = error.args[1][::-1]
        message = f"the size {cycle[0]} is defined by itself: {' -> '.join(cycle)}"
        raise InputError(message, written.where(cycle[0]), "give one of them a number") from None


def _with_definitions(names: Iterable[str], dims: Mapping[str, int]) -> set[str]:
    """These names, and those of the sizes that they are defined by."""
    found, waiting = set(), list(names)
    while waiting:
        name = waiting.pop()
        if name not in found and isinstance(size := dims.get(name), NamedSize):
            waiting += names_in_size(size.name, dims)
        found.add(name)
    return found


def _check_options(written: Table, inputs: Sequence[InputDraft], options: ReadOptions, file: Location) -> None:
    sizes = [size for entry in inputs for size in _shape(entry) if isinstance(size, str)]
    known = {*written, *(name for size in sizes for name in names_in_size(size, written))}
    for name, size in options.dims.items():
        if name not in known and name not in sizes:  # such as `seq-len`, which this makes one name
            raise options.refuse_dim(name, "the program has no such named size", file, suggest(name, known))
        as_known_size(size, f"--dim {name}", file)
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
        dims.put(name, None if size is None else as_known_size(size, f"the size {name}", location), location)
    return dims


def sizes_in_use(program: Program) -> set[str]:
    """The named sizes on which an input's shape, an attribute or a `repeat` depends."""
    texts = {text for op in program.walk() for value in op.attrs.values() for text in _size_names(value)}
    texts |= {text for entry in program.inputs for text in entry.dims if text}
    names = (name for text in texts for name in names_in_size(text, program.dims))
    return _with_definitions(names, program.dims) | program.settled_dims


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


def _implied_sizes(inputs: Sequence[InputDraft], shapes: Mapping[str, Shape], written: Table) -> dict[str, int]:
    """The named sizes that follow from the shapes of inputs. Nothing is solved for inside an expression."""
    pairs = (pair for entry in inputs for pair in zip(_shape(entry), _given_shape(entry, shapes) or ()))
    named = {name: size for name, size in pairs if isinstance(name, str) and names_in_size(name, written) == [name]}
    return {name: size for name, size in named.items() if not isinstance(written.get(name), str)}


def _fits_shape(stated: Sequence[int | None], shape: Shape) -> bool:
    return len(stated) == len(shape) and all(size in (None, given) for size, given in zip(stated, shape))


def _format_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
