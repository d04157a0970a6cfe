"""Cuts a program of any phases into its layers, and leaves out those that repeat others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import count
from math import inf
from typing import TypeVar

from ircli.analysis.layers import find_layers
from ircli.ir import Literal, Mesh, Op, Program, Value

T = TypeVar("T")


class LayerOps:
    """The ops of one layer in all phases, or the rest of a program. `args` are what they read from outside."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.args: dict[Value, None] = {}

    @cached_property
    def values(self) -> list[Value]:
        """In layers of one structure, those at one index correspond."""
        return [*self.args, *[value for op in self.ops for value in op.results]]

    @cached_property
    def numbers(self) -> dict[Value, int]:
        return dict(zip(self.values, count()))

    def structure(self, describe: Callable[[Op], Hashable]) -> Hashable:
        """What each op is, and how they are wired."""
        wiring = map(self.numbers.get, [value for op in self.ops for value in op.operands])
        return tuple(map(describe, self.ops)), tuple(wiring), len(self.args)


class ByModule(dict[str, T]):
    """A path that has no entry, such as that of a weight, goes with the module around it. "" needs an entry."""

    def __missing__(self, path: str) -> T:
        outer = path
        while outer not in self:
            outer = outer.rpartition(".")[0]
        return self.setdefault(path, self[outer])


def _forward_part(program: Program) -> Program:
    """A dump may not mark its backward pass. That multiplies by no new input, and has as many products at least."""
    sources = {entry.value: entry.value for entry in program.inputs}
    read: set[Value] = set()
    products, forward = 0, (0, 0)
    for index, op in enumerate(program.ops):
        if len(op.operands) == 1 and op.operands[0] in sources:
            sources |= dict.fromkeys(op.results, sources[op.operands[0]])
        elif op.kind.flop_rule and op.origin.phase == "forward":
            products += 1
            if new := {sources[value] for value in op.operands if value in sources} - read:
                read |= new
                forward = products, index + 1
    return program.replace(ops=program.ops[: forward[1]]) if 0 < 2 * forward[0] <= products else program


class Cut:
    """For a program without regions. `homes` has the layer that makes each value, or alone reads each input.

    Forward ops go by their place, and others by their module or, in a dump that names none, by what they read. What
    needs no weight is in no layer, since one mask or table of positions may serve all.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.rest = program, LayerOps()
        self.layers: list[LayerOps] = []
        self.homes: dict[Value, LayerOps] = {}
        placed: dict[Op, LayerOps] = {}
        modules = self.by_module = ByModule({"": self.rest})
        lacks_modules = 8 * sum([not op.origin.module for op in program.ops]) > len(program.ops)
        for found in find_layers(_forward_part(program) if lacks_modules else program):
            self.layers.append(layer := LayerOps())
            for op in program.ops[found.ops.start : found.ops.stop]:
                if op.origin.phase == "forward":
                    placed[op] = layer
                    modules[op.origin.module] = layer if modules.get(op.origin.module, layer) is layer else self.rest
        if lacks_modules:
            self._place_by_operands(placed)
        self._sort(placed)

    def _place_by_operands(self, placed: dict[Op, LayerOps]) -> None:
        """An op goes with the operand that is fewest ops away from what only one layer's forward pass touches.

        A running total, such as that of a norm over all gradients, is near to none.
        """
        nearest: dict[Value, tuple[float, LayerOps]] = {}
        for op in self.program.ops:
            found: tuple[float, LayerOps]
            if op in placed:
                found = 0, placed[op]
                for value in op.operands:
                    if nearest.setdefault(value, found)[1] is not found[1]:
                        nearest[value] = inf, self.rest
            elif op.origin.module:
                found = 1, self.by_module[op.origin.module]
            else:
                found, count = (inf, self.rest), 0
                for value in op.operands:
                    if value in nearest and type(value) is not Literal:
                        count += 1
                        if count == 1 or nearest[value][0] < found[0]:
                            found = nearest[value]
                is_total = count > 1 and not any(value.type.tensors[0].ndim for value in op.results)
                placed[op] = found[1]
                found = inf if is_total else found[0] + 1, found[1]
            for value in op.results:
                nearest[value] = found

    def _sort(self, placed: dict[Op, LayerOps]) -> None:
        homes, rest, readers = self.homes, self.rest, dict[Value, LayerOps]()
        heavy = {entry.value for entry in self.program.inputs if entry.is_weight}
        is_weightless = not heavy
        for op in self.program.ops:
            layer = rest
            if not heavy.isdisjoint(op.operands) or (is_weightless and op.kind.flop_rule):
                heavy.update(op.results)
                layer = placed.get(op) or self.by_module[op.origin.module]
                if op.kind.is_reshard and op not in placed:  # a plan may ask for it anywhere
                    layer = homes.get(op.operands[0], layer)
            layer.ops.append(op)
            for value in op.operands:
                if homes.get(value) is not layer and type(value) is not Literal:
                    layer.args[value] = None
                    readers[value] = layer if readers.get(value, layer) is layer else rest
            for value in op.results:
                homes[value] = layer
        for entry in self.program.inputs:
            homes[entry.value] = readers.get(entry.value, rest)
            homes[entry.value].args[entry.value] = None

    def drop(self, runs: Sequence[range]) -> Program | None:
        """The program without some runs of layers, and without their inputs and outputs, if it can be joined up again.

        The last of each run has the structure of the layer before the run, which takes its place.
        """
        dropped: set[LayerOps] = set()
        joins: dict[Value, Value] = {}
        for run in runs:
            before, last = self.layers[run.start - 1], self.layers[run[-1]]
            dropped.update(self.layers[run.start : run.stop])
            pairs = list(zip(before.values, last.values, strict=True))
            joins |= {theirs: ours for ours, theirs in pairs if self.homes[theirs] is last}
            joins |= {ours: theirs for ours, theirs in pairs if self.homes[ours] is self.layers[run.start]}
        return self._without(dropped, joins)

    def _without(self, dropped: Collection[LayerOps], joins: dict[Value, Value]) -> Program | None:
        program, homes = self.program, self.homes
        gone = {op for layer in dropped for op in layer.ops}
        inputs = tuple(entry for entry in program.inputs if homes[entry.value] not in dropped)
        defined, ops = {entry.value for entry in inputs}, []
        for op in program.ops:
            if op not in gone:
                operands = tuple([joins.get(value, value) for value in op.operands])
                if not all(value in defined or type(value) is Literal for value in operands):
                    return None
                defined.update(op.results)
                ops.append(op if operands == op.operands else op.with_operands(operands))
        outputs = [output for output in program.outputs if homes.get(output.value) not in dropped]
        return program.replace(inputs=inputs, ops=tuple(ops), outputs=tuple(outputs))


def list_kinds(structures: Sequence[Hashable], meshes: Sequence[Mesh | None]) -> list[Hashable]:
    """Layers are of one kind if they and their neighbours have the same structures, and share their meshes alike."""
    numbers: dict[Hashable, int] = {}
    padded = [None, *(numbers.setdefault(each, len(numbers)) for each in structures), None]
    places = [None, *meshes, None]
    return [
        (*padded[index : index + 3], places[index] is mesh, places[index + 2] is mesh)
        for index, mesh in enumerate(meshes)
    ]


def find_repeats(kinds: Sequence[Hashable], meshes: Sequence[Mesh | None]) -> Iterator[range]:
    """Runs of layers of kinds that have been met, without which all others are still of their kinds."""
    met, index = set[Hashable](), 0
    while index < len(kinds):
        met.add(kinds[index])
        last = index
        for other in range(index + 1, len(kinds) - 1):
            if kinds[other] not in met:
                break
            following = meshes[other + 1]
            if kinds[other] == kinds[index] and (meshes[index] is following) == (meshes[other] is following):
                last = other
        if last > index:
            yield range(index + 1, last + 1)
        index = last + 1
