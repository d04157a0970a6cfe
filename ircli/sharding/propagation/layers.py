"""Has layouts chosen for one layer of each kind, and gives them to the others.

A layer's structure is taken without its mesh. Layouts are hints, so a choice that suits only the first layer
of a kind can cost bytes, but never a result.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ircli.analysis.repetition import Cut, LayerOps, find_repeats, list_kinds
from ircli.ir import Layout, Literal, Mesh, Op, Program, Value
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ir.signatures import once_per_signature


class Shortened(NamedTuple):
    """`like` has, for each value that the `program` lacks, the one whose layout it takes."""

    program: Program
    like: dict[Value, Value]


def shorten(program: Program) -> Shortened | None:
    """None if there is little to gain, or if what is left out does not only repeat the rest."""
    if any(op.regions for op in program.ops):
        return None
    cut = Cut(program)
    if 2 * len(cut.rest.ops) > len(program.ops):
        return None
    meshes = [layer.ops[0].mesh if layer.ops else None for layer in cut.layers]
    kinds = _list_kinds(cut, meshes)
    runs = list(find_repeats(kinds, meshes))
    if not runs or (short := cut.drop(runs)) is None:
        return None
    short = remove_dead_ops(short)
    read = {value for op in short.ops for value in op.operands} | {output.value for output in short.outputs}
    unread = {value for number in set().union(*runs) for value in cut.layers[number].args} - read
    unread.update(value for op in cut.rest.ops for value in op.operands if value not in read)
    short = short.replace(inputs=tuple(entry for entry in short.inputs if entry.value not in unread))

    kept, like = set(short.values()), dict[Value, Value]()
    for number in (number for run in runs for number in run):
        layer = cut.layers[number]
        pairs = zip(layer.values, cut.layers[kinds.index(kinds[number])].values)
        like.update((ours, theirs) for ours, theirs in pairs if cut.homes[ours] in (layer, cut.rest))
    makers = {op.results[0]: op for op in cut.rest.ops}
    for op in reversed(cut.rest.ops):  # what only a stage's layers read: its masks and tables
        if (other := makers.get(like.get(op.results[0], op.results[0]))) and _describe(op) == _describe(other):
            like.update((x, y) for x, y in zip(op.results + op.operands, other.results + other.operands) if x is not y)
    like = {value: other for value, other in like.items() if value not in kept and type(value) is not Literal}
    is_whole = kept.issuperset(like.values()) and len(kept) + len(like) == sum(1 for _ in program.values())
    return Shortened(short, like) if is_whole else None


def _list_kinds(cut: Cut, meshes: Sequence[Mesh | None]) -> list[Hashable]:
    inputs = {entry.value: entry for entry in cut.program.inputs}
    outputs = defaultdict(list)
    for output in cut.program.outputs:
        outputs[cut.homes.get(output.value)].append(output)

    def describe_ports(layer: LayerOps) -> Iterator[Hashable]:
        """An update keeps the layout of its input."""
        own = [inputs[value] for value in layer.args if value in inputs]
        places = {(entry.name, entry.shard): index for index, entry in enumerate(own)}
        yield from (entry.is_weight for entry in own)
        for output in outputs[layer]:
            updated = places.get((output.name, output.shard), output.name) if output.update else None
            is_elsewhere = output.layout and output.layout.mesh is not (output.value.layout or output.layout).mesh
            yield layer.numbers[output.value], updated, output.layout if is_elsewhere else _sharding(output.layout)

    return list_kinds([(layer.structure(_describe), *describe_ports(layer)) for layer in cut.layers], meshes)


def _describe(op: Op) -> Hashable:
    return _number_without_mesh(op), op.origin.phase, *map(_sharding, op.needs or ())


@once_per_signature
def _number_without_mesh(op: Op) -> object:
    tensors = [x.name if type(x) is Literal else (x.type.bare, *_sharding(x.layout)) for x in op.operands + op.results]
    return _intern(op.kind, op.attrs, *tensors)


def _sharding(layout: Layout | None) -> tuple[object, ...]:
    return (layout.mesh.axes, layout.dims, layout.partial) if layout else ()


@cache
def _intern(*_: Hashable) -> object:
    return object()
