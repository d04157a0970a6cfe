"""Turns both runs into functions, from parameters and data to each step's loss, gradients and new parameters.

The one-rank run becomes a whole program, and the ranks' ports name the parts of its inputs and outputs that they hold.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from ircli.capture.observations import Leaf, Snapshot
from ircli.check.batches import locate_leaf
from ircli.check.judging import Judge
from ircli.check.locating import fit_index_map, is_constant
from ircli.check.model import Holder, name_parameters
from ircli.check.runs import Rank
from ircli.check.slicing import find_needed_ops
from ircli.ir import IndexMap, Input, Op, Origin, Output, Program, Shape, Shard, Sym, TensorType, Term, Value, dtypes
from ircli.ir.boxes import extent, full_box
from ircli.ir.rewriting.rewriter import builder_for
from ircli.ops.creation import full
from ircli.ops.elementwise import identity
from ircli.ops.lib.shapes import concat_nonempty, reshape_once, slice_axis
from ircli.ops.opaque import opaque
from ircli.runtime.arrays import Array, convert_array


class Functions(NamedTuple):
    """`inputs` are those that the script had. A `doubt` says why a proof of these would not be one of the script."""

    whole: Program
    ranks: list[Program]
    inputs: dict[str, Array]
    steps: int
    doubt: str | None


class _Tensor(NamedTuple):
    """A global input or output."""

    name: str
    shape: Shape
    dtype: str
    is_param: bool = False


class _Stretch(NamedTuple):
    """Consecutive elements of a local tensor, which are those `elements` of a global one, or else padding."""

    size: int
    tensor: _Tensor | None = None
    elements: IndexMap | None = None


def _split(indices: Array, tensor: _Tensor) -> Iterator[_Stretch]:
    while len(indices):
        elements = fit_index_map(indices)
        yield _Stretch(elements.size, tensor, elements)
        indices = indices[elements.size :]


def _to_shard(shape: Shape, elements: IndexMap, terms: tuple[Term, ...] = ()) -> tuple[Shard, Shape]:
    """A box where one serves. Gives the port's own shape too."""
    slices = elements.to_slices(shape)
    if slices is not None and all(each.step == 1 for each in slices):
        box = tuple((each.start, each.stop) for each in slices)
        return Shard(shape, box, terms), extent(box)
    return Shard(shape, full_box(shape), terms, elements), tuple(size for size, _ in elements.dims)


class _Function:
    """One rank's. `given` values become inputs, and `results` outputs."""

    def __init__(self, rank: Rank, is_whole: bool) -> None:
        self.rank, self.is_whole = rank, is_whole
        self.given: dict[str, Callable[[], list[_Stretch] | float]] = {}  # a number is a constant
        self.varying: set[str] = set()  # those of them that were made inputs
        self.results: list[tuple[list[str], list[_Stretch], tuple[Term, ...]]] = []  # the values are added up
        self.tensors: dict[str, _Tensor] = {}
        self._builder = builder_for(rank.program)
        self._inputs: dict[tuple[str, Shard], Input] = {}
        self._replaced: dict[Value, Value] = {}

    def build(self, ops: Sequence[Op]) -> Program:
        builder = self._builder
        for op in ops:
            builder.origin, builder.stem = op.origin, "input"
            if op.operands and not self.rank.reads_of(op):
                operands = [builder.call(full, shape=x.shape, value=0, dtype=x.dtype).value for x in op.operands]
            else:
                operands = list(map(self._read, op.operands))
            builder.ops.append(op.replace(operands=operands))
        outputs = {(port.name, port.shard): port for result in self.results for port in self._list_outputs(*result)}
        inputs = tuple(self._inputs.values())
        program = self.rank.program.replace(inputs=inputs, ops=tuple(builder.ops), outputs=tuple(outputs.values()))
        return program.replace(rank=None, groups={}) if self.is_whole else program

    def _read(self, value: Value) -> Value:
        if value not in self._replaced and value.name in self.given:
            if isinstance(stretches := self.given[value.name](), list):
                parts = [self._read_stretch(each, value) for each in stretches]
                x = concat_nonempty([x.reshape([x.type.size]) for x in parts], 0) if parts[1:] else parts[0]
                self.varying.add(value.name)
            else:
                x = self._builder.call(full, shape=value.shape, value=stretches, dtype=value.dtype)
            self._replaced[value] = x.reshape(value.shape).value
        return self._replaced.get(value, value)

    def _read_stretch(self, stretch: _Stretch, value: Value) -> Sym:
        if stretch.tensor is None or stretch.elements is None:
            return self._builder.call(full, shape=(stretch.size,), value=0, dtype=value.dtype)
        tensor, location = stretch.tensor, self.rank.producers[value.name].origin.location
        shard, shape = _to_shard(tensor.shape, stretch.elements)
        shard, shape = (Shard(tensor.shape, full_box(tensor.shape)), tensor.shape) if self.is_whole else (shard, shape)
        if (tensor.name, shard) not in self._inputs:
            own = self._builder.value(TensorType(shape, tensor.dtype), tensor.name)
            port = Input(tensor.name, own, tensor.is_param, shard=None if self.is_whole else shard, location=location)
            self._inputs[tensor.name, shard], self.tensors[tensor.name] = port, tensor
        x = self._builder.sym(self._inputs[tensor.name, shard].value)
        if x.type.size != stretch.size:  # the whole program has whole inputs
            x = slice_axis(x.reshape([x.type.size]), 0, stretch.elements.offset, stretch.elements.offset + stretch.size)
        return x.astype(value.dtype)

    def _list_outputs(self, names: list[str], stretches: list[_Stretch], terms: tuple[Term, ...]) -> Iterator[Output]:
        builder, start = self._builder, 0
        builder.origin, builder.stem = Origin(self.rank.producers[names[-1]].origin.location), "output"
        values = [builder.sym(self._read(self.rank.values[name])) for name in names]
        x = reduce(add, (value.reshape(values[0].shape) for value in values))
        for size, tensor, elements in stretches:
            if tensor is not None and elements is not None:
                shard, shape = _to_shard(tensor.shape, elements, terms)
                part = slice_axis(reshape_once(x, [x.type.size]), 0, start, start + size) if stretches[1:] else x
                value = part.reshape(shape).astype(tensor.dtype).value
                yield Output(
                    tensor.name, value, shard=None if self.is_whole else shard, location=builder.origin.location
                )
            start += size


class _Builder:
    def __init__(self, judge: Judge, steps: int) -> None:
        self._judge, self._model, self._runs, self._steps = judge, judge.model, judge.runs, steps
        reference = judge.runs.reference
        self._whole, self._ranks = _Function(reference, True), [_Function(rank, False) for rank in judge.runs.ranks]
        self._dtypes = {entry.name: reference.values[entry.first.value].dtype for entry in judge.model.entries}
        self._data: dict[str, Snapshot] = {}  # by the name of its input
        self._names: dict[str, str] = {}  # by digest

    def build(self) -> Functions:
        sides = ([self._whole], self._ranks)
        for functions, holders in zip(sides, (self._model.holders, self._judge.holders)):
            for function in functions:
                own = [each for each in holders if each.rank == function.rank.number and each.indices is not None]
                self._give_parameters(function, own)
                self._give_data(function)
                self._want_steps(function, own)
        for step in range(1, self._steps + 1):
            self._want_loss(step)
        (whole,), ranks = (self._build_side(functions) for functions in sides)
        # An input that only ranks have is one that the whole program does not read.
        tensors = {name: each for function in (*self._ranks, self._whole) for name, each in function.tensors.items()}
        fresh = builder_for(whole).value
        lacking = [each for name, each in tensors.items() if name not in self._whole.tensors]
        more = [Input(x.name, fresh(TensorType(x.shape, x.dtype), x.name), x.is_param) for x in lacking]
        inputs = {name: array for name, each in tensors.items() if (array := self._find_array(each)) is not None}
        return Functions(whole.replace(inputs=(*whole.inputs, *more)), ranks, inputs, self._steps, self._find_doubt())

    def _build_side(self, functions: Sequence[_Function]) -> list[Program]:
        results = [[name for names, *_ in each.results for name in names] for each in functions]
        given = [each.given for each in functions]
        needed = find_needed_ops([each.rank for each in functions], results, given)
        if functions[0].is_whole:
            needed = [list(_without_communication(needed[0]))]
        return [function.build(ops) for function, ops in zip(functions, needed)]

    def _find_array(self, tensor: _Tensor) -> Array | None:
        if tensor.is_param:
            return convert_array(
                self._model.initial[self._model.by_name[tensor.name].span].reshape(tensor.shape), tensor.dtype
            )
        if (snapshot := self._data.get(tensor.name)) is None:
            return convert_array(np.zeros(tensor.shape), tensor.dtype)
        return (
            convert_array(self._runs.arrays.load(snapshot), tensor.dtype) if self._runs.arrays.has(snapshot) else None
        )

    def _stretch(self, indices: Array, pattern: str = "") -> list[_Stretch]:
        """Those of the parameters or, with a `pattern` for their names, of outputs."""
        owners, stretches = self._model.owners(indices), list[_Stretch]()
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(owners)) + 1), len(owners)]):
            if start < stop and owners[start] < 0:
                stretches.append(_Stretch(int(stop - start)))
            elif start < stop:
                entry = self._model.entries[owners[start]]
                dtype = dtypes.promote(self._dtypes[entry.name], "f32") if pattern else self._dtypes[entry.name]
                tensor = _Tensor((pattern or "{}").format(entry.name), entry.shape, dtype, not pattern)
                stretches += _split(indices[start:stop] - entry.start, tensor)
        return stretches

    def _give_parameters(self, function: _Function, holders: Sequence[Holder]) -> None:
        """Their values as training starts, wherever they lie: also in a buffer that they are gathered from."""
        rank, arrays = function.rank, self._runs.arrays
        by_start = {(each.names, each.first.digest): each.indices for each in holders}
        places = {
            each.start.value: by_start.get((names, each.start.digest))
            for names, each in name_parameters(rank)
            if each.start
        }
        places |= {each.first.value: each.indices for each in holders if each.is_updated}
        used = rank.find_ancestors([name for name, op in rank.producers.items() if op.origin.step], places)
        for name, snapshot in rank.observed.state.items():
            if name in used and name not in places and arrays.has(snapshot) and not is_constant(arrays.load(snapshot)):
                found = self._judge.locator.find_in_buffer(local := arrays.load(snapshot).ravel())
                places[name] = found if found is not None and not local[found < 0].any() else None
        for name, indices in places.items():
            if indices is not None and len(indices):
                function.given[name] = partial(self._stretch, indices)

    def _give_data(self, function: _Function) -> None:
        leaves = function.rank.observed.leaves
        for name, op in function.rank.producers.items():
            if name in leaves:
                function.given.setdefault(name, partial(self._place_leaf, function, leaves[name]))
            elif op.kind is opaque and "empty" in op.attrs["target"]:
                function.given.setdefault(name, partial(_place_uninitialised, function, op.results[0]))

    def _place_leaf(self, function: _Function, leaf: Leaf) -> list[_Stretch] | float:
        dtype, arrays = function.rank.values[leaf.snapshot.value].dtype, self._runs.arrays
        if (
            arrays.has(leaf.snapshot)
            and is_constant(array := arrays.load(leaf.snapshot))
            and not (leaf.key and array.size)
        ):
            return array.flat[0].item() if array.size else 0
        place = None
        if leaf.snapshot.digest not in self._names and not function.is_whole:
            leaf, place = next(locate_leaf(self._runs, leaf), (leaf, None))
        snapshot = leaf.snapshot
        name = self._names.setdefault(snapshot.digest, f"data{len(self._names)}")
        self._data[name := f"{name}.{dtype}"] = snapshot
        tensor, size = _Tensor(name, snapshot.shape, dtype), prod(snapshot.shape)
        return (
            [_Stretch(size, tensor, IndexMap.of(0, [(size, 1)]))] if place is None else [*_split(place.ravel(), tensor)]
        )

    def _want_steps(self, function: _Function, holders: Sequence[Holder]) -> None:
        is_by_hand = not any(each.is_updated for each in self._model.holders)
        for step in range(1, self._steps + 1):
            for holder in (each for each in holders if each.is_updated != is_by_hand):
                for suffix, snapshot in ((".grad", holder.gradient(step)), ("", holder.after(step))):
                    indices, placement = holder.indices, snapshot and snapshot.placement
                    if placement and holder.entry:
                        indices = self._runs.arrays.load(placement.indices).ravel() + holder.entry.start
                    if snapshot and indices is not None and len(indices) == prod(snapshot.shape) > 0:
                        terms = (placement.term,) if placement and placement.term else ()
                        stretches = self._stretch(indices, f"step{step}.{{}}{suffix}")
                        function.results.append(([snapshot.value], stretches, terms))

    def _want_loss(self, step: int) -> None:
        """It is an output where the ranks' losses are one rank's, or its terms."""
        losses = {
            function: own
            for function in (self._whole, *self._ranks)
            if (own := [loss for its_step, loss, _ in function.rank.observed.losses if its_step == step])
        }
        if self._whole not in losses or len(losses) < 2:
            return
        wanted, *ours = (sum(self._runs.arrays.load(loss).item() for loss in own) for own in losses.values())
        ways = {"": ours, "sum": [sum(ours)], "avg": [sum(ours) / len(ours)]}
        how = next((how for how, totals in ways.items() if np.allclose(totals, wanted, rtol=1e-6, atol=0)), None)
        stretch = _Stretch(1, _Tensor(f"step{step}.loss", (), "f32"), IndexMap.of(0, []))
        for index, (function, own) in enumerate(losses.items() if how is not None else ()):
            terms = (Term(how, index - 1, len(ours)),) if how and index else ()
            function.results.append(([loss.value for loss in own], [stretch], terms))

    def _find_doubt(self) -> str | None:
        used = self._model.list_used()
        for entry in self._model.entries:
            if used[entry.span].any() and entry.name not in self._whole.tensors:
                return f"{entry.name} could not be made an input"
        for function in (*self._ranks, self._whole):
            if location := _find_host_read(function, self._steps):
                return f"{location} reads a tensor into Python, where it is not followed"
        return None


def _place_uninitialised(function: _Function, value: Value) -> list[_Stretch]:
    """It is an input, since a proof must hold whatever it is."""
    owner, size = "" if function.is_whole else f"rank{function.rank.number}.", value.tensor.size
    return [_Stretch(size, _Tensor(owner + value.name, value.shape, value.dtype), IndexMap.of(0, [(size, 1)]))]


def _without_communication(ops: Sequence[Op]) -> Iterator[Op]:
    """A collective of one member, or a transfer to oneself, yields its operands."""
    for op in ops:
        if not op.kind.communicates:
            yield op
        for operand, result in zip(op.operands, op.results) if op.kind.communicates else ():
            yield Op(identity, (operand,), (result,), identity.bind({}, 0), op.origin)


def _find_host_read(function: _Function, steps: int) -> object:
    """Where the script reads a value that depends on the inputs. The loss is taken to be read for printing."""
    rank = function.rank
    scalars = {name for name, value in rank.values.items() if value.tensor.size == 1}
    losses = (
        rank.find_ancestors([loss.value for _, loss, _ in rank.observed.losses], rank.values.keys() - scalars) & scalars
    )
    varying = set(function.varying)
    for op in rank.program.ops:
        is_received = op.kind.communicates and not op.operands
        if 0 < op.origin.step <= steps and (is_received or any(value.name in varying for value in op.operands)):
            varying.update(value.name for value in op.results if value.name not in losses)
    return next(
        (location or "the script" for name, location in rank.observed.read_by_host.items() if name in varying), None
    )


def build_functions(judge: Judge, steps: int) -> Functions:
    return _Builder(judge, steps).build()
