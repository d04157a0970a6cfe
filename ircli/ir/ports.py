"""The inputs and outputs of programs as seen from outside: global tensors, of which ranks hold shards."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from ircli.ir import Box, Input, Output, Program, Shape, Shard, TensorType
from ircli.ir.boxes import format_box, full_box, volume
from ircli.ir.index_maps import find_gap
from ircli.support.errors import RankFault

PortKey = tuple[str, Shard | None]  # the parts of a fused weight share its name


class Result(NamedTuple):
    """Names an output, or the update of an input. The two may share a name."""

    name: str
    update: bool

    def __str__(self) -> str:
        return f"the update of {self.name!r}" if self.update else f"output {self.name!r}"


class Holder(NamedTuple):
    """One rank's shard of a result."""

    rank: int
    output: Output


def shard_of(port: Input | Output) -> Shard:
    """A port that names no shard is the full tensor."""
    return port.shard or Shard(port.value.shape, full_box(port.value.shape))


def global_type(port: Input | Output) -> TensorType:
    tensor = port.value.tensor
    return TensorType(port.shard.shape, tensor.dtype) if port.shard else tensor.bare


def contains(box: Box, place: Sequence[int]) -> bool:
    return all(start <= at < stop for (start, stop), at in zip(box, place))


def tied_names(programs: Iterable[Program]) -> dict[str, tuple[str, ...]]:
    """For each outside name of an input, all the names of that tensor."""
    tied: dict[str, tuple[str, ...]] = {}
    for entry in (entry for program in programs for entry in program.inputs):
        if entry.aliases:
            names = (other for name in (entry.name, *entry.aliases) for other in tied.get(name, (name,)))
            merged = tuple(dict.fromkeys(names))
            tied.update(dict.fromkeys(merged, merged))
        else:
            tied.setdefault(entry.name, (entry.name,))
    return tied


def holders_of(programs: Iterable[Program]) -> dict[Result, list[Holder]]:
    holders = defaultdict(list)
    for program in programs:
        for output in program.outputs:
            holders[Result(output.name, output.update)].append(Holder(program.rank or 0, output))
    return dict(holders)


def group_by_term(holders: Iterable[Holder]) -> list[dict[Shard, list[Holder]]]:
    """For each box that is not empty, its terms, and for each term its replicas."""
    boxes: defaultdict[object, dict[Shard, list[Holder]]] = defaultdict(dict)
    for holder in holders:
        shard = shard_of(holder.output)
        if volume(shard.box) and holder.output.value.tensor.size:
            shard = shard._replace(pending=tuple(sorted(shard.pending)))
            reductions = tuple((term.reduce, term.of) for term in shard.pending)
            boxes[shard.box, shard.elements, reductions].setdefault(shard, []).append(holder)
    return list(boxes.values())


def shard_faults(result: Result, holders: Sequence[Holder]) -> Iterator[RankFault]:
    """The shards of a result must be of one tensor, have all their terms, and leave no hole."""
    ranks, first = [holder.rank for holder in holders], holders[0]
    location, type_ = first.output.location, global_type(first.output)
    if other := next((holder for holder in holders if global_type(holder.output) is not type_), None):
        message = f"{result} is a {type_} on rank {first.rank}, but a {global_type(other.output)} on rank {other.rank}"
        hint = "an output that names no shard is the full tensor"
        yield RankFault("output-type", message, [first.rank, other.rank], other.output.location, hint)
        return
    shards = []
    for terms in group_by_term(holders):
        shards.append(shard := next(iter(terms)))
        if len(terms) != (count := prod(term.of for term in shard.pending)):
            message = f"ranks hold {len(terms)} of the {count} terms of {result} at {shard.place}"
            yield RankFault("output-hole", message, ranks, location)
            return
    if any(shard.elements for shard in shards):
        gap = find_gap([(0, type_.size)], [run for shard in shards for run in shard.index_map.runs()])
        missing = gap and f"the elements {gap[0]}:{gap[1]}"
    else:
        hole = find_hole(type_.shape, [shard.box for shard in shards])
        missing = None if hole is None else format_box(hole)
    if missing:
        yield RankFault("output-hole", f"no rank holds {missing} of {result}", ranks, location)


def find_hole(shape: Shape, boxes: Sequence[Box]) -> Box | None:
    """A box that none of `boxes` touches. Their edges split the tensor into cells, each covered or not."""
    edges = [sorted({0, size, *(edge for box in boxes for edge in box[dim])}) for dim, size in enumerate(shape)]
    places = [{edge: place for place, edge in enumerate(along)} for along in edges]
    covered: set[Box] = set()
    for box in boxes:
        spans = (along[place[start] : place[stop] + 1] for along, place, (start, stop) in zip(edges, places, box))
        covered.update(product(*map(pairwise, spans)))
    return next((cell for cell in product(*map(pairwise, edges)) if cell not in covered), None)
