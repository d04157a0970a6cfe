"""Runs of like layers: modules that do the same, each to what its neighbours make and to what all of them read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain, count
from typing import NamedTuple

from ircli.analysis.repetition import ByModule
from ircli.ir import Input, Literal, Op, Output, Program, Value
from ircli.ops.scheduling import call
from ircli.pipeline.layers.calls import Calls


class Layer:
    """The ops of a module in all phases, and the inputs and outputs that are named after it.

    Where layers of several kinds take turns, it has a whole round of `modules`. What it reads through a call counts as
    its entry in `sources`.
    """

    def __init__(self, modules: Sequence[str], sources: Mapping[Value, Value]) -> None:
        self.modules, self.sources = modules, sources
        self.split_path = cache(self._split_path)
        self.ops: list[Op] = []
        self.inputs: list[Input] = []
        self.outputs: list[Output] = []

    def _split_path(self, path: str) -> tuple[int, str]:
        """Which of the modules a path is in, and how it goes on."""
        index = next(index for index, module in enumerate(self.modules) if f"{path}.".startswith(f"{module}."))
        return index, path.removeprefix(self.modules[index])

    @cached_property
    def values(self) -> list[Value]:
        """In layers of one structure, those at one index correspond."""
        return [entry.value for entry in self.inputs] + [value for op in self.ops for value in op.results]

    @cached_property
    def numbers(self) -> dict[Value, int]:
        return dict(zip(self.values, count()))

    @cached_property
    def operands(self) -> list[Value]:
        return [value for op in self.ops for value in op.operands] + [output.value for output in self.outputs]

    @cached_property
    def reads(self) -> list[Value]:
        return list(map(self.sources.get, self.operands, self.operands))

    @cached_property
    def args(self) -> list[Value]:
        """What it reads from outside."""
        return [
            value for value in dict.fromkeys(self.reads) if value not in self.numbers and type(value) is not Literal
        ]

    @cached_property
    def structure(self) -> Hashable:
        """All but the modules, the lines, the names of values, and where its `args` come from.

        Their sharding counts too, unless the ops say in which layouts they need their operands.
        """
        sharded = [] if any(op.needs for op in self.ops) else [value.layout for value in self.args]
        split, numbers = self.split_path, self.numbers | dict(zip(self.args, count(len(self.numbers))))
        return (
            *[(op.kind, op.attrs, op.needs, len(op.operands), len(op.results)) for op in self.ops],
            *[(split(op.origin.module), op.origin.phase) for op in self.ops],
            *[(split(e.name), e.param, e.stop_gradient, repr(e.init), e.shard) for e in self.inputs],
            *[(split(output.name), output.layout, output.update, output.shard) for output in self.outputs],
            *[value.type for value in self.values],
            *[value.type.bare for value in self.args],
            *[layout and (layout.dims, layout.partial) for layout in sharded],
            *[numbers.get(value, value.name) for value in self.reads],
        )


class Split(ByModule[Layer]):
    """A program without branches or loops, as the layers of some modules and the `rest`. A path gives its layer.

    Of `blocks`, the first has the program's own ops, and the others those of its functions.
    """

    def __init__(self, program: Program, layers: Iterable[Sequence[str]]) -> None:
        self.calls = Calls(program)
        self.blocks = [program.ops, *(body.ops for body in self.calls.bodies.values())]
        self.rest, *self.layers = (Layer(modules, self.calls.sources) for modules in ([""], *layers))
        self.update((module, layer) for layer in (*self.layers, self.rest) for module in layer.modules)
        for op in chain(*self.blocks):
            if op.kind is not call:
                self[op.origin.module].ops.append(op)
        for entry in program.inputs:
            self[entry.name].inputs.append(entry)
        for output in program.outputs:
            self[output.name].outputs.append(output)

    @cached_property
    def readers(self) -> Counter[Value]:
        """How many layers read each value from outside. The rest counts as one."""
        return Counter(value for layer in (*self.layers, self.rest) for value in layer.args)

    def is_chain(self, run: Sequence[Layer], links: Links) -> bool:
        """Whether all that is read of a run from outside is what its ends pass on."""
        forward, backward = set(links.forward.values()), set(links.backward.values())
        for layer in run:
            for value in self.readers.keys() & layer.values:
                goes_forward, goes_backward = layer.numbers[value] in forward, layer.numbers[value] in backward
                leaves = (goes_forward and layer is run[-1]) or (goes_backward and layer is run[0])
                if not leaves and self.readers[value] != goes_forward + goes_backward:
                    return False
        return True


class Links(NamedTuple):
    """The `args` that a layer takes from the one before it and from the one after, each with its number there."""

    forward: dict[int, int]
    backward: dict[int, int]


def find_links(first: Layer, second: Layer) -> Links | None:
    """None unless the two have one structure, and read the same values wherever they do not read each other's."""
    yielded = first.reads[len(first.reads) - len(first.outputs) :]
    if first.structure != second.structure or any(value not in first.numbers for value in yielded):
        return None
    links = Links({}, {})
    for index, (ours, theirs) in enumerate(zip(first.args, second.args)):
        goes_forward, goes_backward = theirs in first.numbers, ours in second.numbers
        if ours is not theirs and goes_forward == goes_backward:
            return None
        if goes_forward:
            links.forward[index] = first.numbers[theirs]
        elif goes_backward:
            links.backward[index] = second.numbers[ours]
    return links


def read_instead(layer: Layer, values: Mapping[Value, Value]) -> Iterator[tuple[Op, Op]]:
    """The layer's ops that read some of these keys, each with a copy that reads their values."""
    for op in layer.ops:
        if not values.keys().isdisjoint(op.operands):
            yield op, op.with_operands(tuple([values.get(value, value) for value in op.operands]))


class Run(NamedTuple):
    """Layers in a row, each of which has these `links` to the next."""

    layers: Sequence[Layer]
    links: Links
