"""Rank programs that others made rarely say which shards they read and yield. The whole program's layouts do.

A layout's shard is taken only by a port of just that shape. Any other port still stands for the full tensor, and
`structure` refuses it if it is not.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ircli.ir import Input, Layout, Output, Program, Shape, Shard, Term
from ircli.ir.boxes import extent
from ircli.ir.mesh import count_shards
from ircli.ir.rank_classes import rewrite_classes

_Placed = tuple[Shape, Layout | None]
_Key = tuple[str, str]  # "input", "output" or "update", and the outside name


def infer_shards(ranks: Sequence[Program], reference: Program) -> list[Program]:
    """The rank programs, with a shard on each port that names none and fits the layout in `reference`."""
    placed = _placed_ports(reference)
    return rewrite_classes(ranks, lambda program: _add_shards(program, placed))


def leaves_open(ranks: Sequence[Program], reference: Program) -> bool:
    """Whether a rank has an unnamed part of a tensor whose layout `reference` leaves to the passes."""
    placed = _placed_ports(reference)
    return any(
        shape != port.value.shape and not (layout and layout.closed)
        for program in ranks
        for port in _ports(program)
        if port.shard is None
        for shape, layout in placed.get(_key(port), ())
    )


def _ports(program: Program) -> tuple[Input | Output, ...]:
    return (*program.inputs, *program.outputs)


def _key(port: Input | Output) -> _Key:
    return "input" if isinstance(port, Input) else "update" if port.update else "output", port.name


def _placed_ports(reference: Program) -> dict[_Key, list[_Placed]]:
    """One name may have several layouts: a learning rate stands once on each stage's mesh."""
    placed: defaultdict[_Key, list[_Placed]] = defaultdict(list)
    for entry in reference.inputs:
        for name in (entry.name, *entry.aliases):
            placed["input", name].append((entry.value.shape, entry.value.layout))
            placed["update", name].append((entry.value.shape, entry.value.layout))
    for output in reference.outputs:
        own = output.value.layout
        placed[_key(output)].append((output.value.shape, output.layout or (own and own.reduced())))
    return dict(placed)


def _add_shards(program: Program, placed: dict[_Key, list[_Placed]]) -> Program:
    rank = program.rank
    if rank is None or all(port.shard for port in _ports(program)):
        return program
    seen: Counter[_Key] = Counter()

    def shard(port: Input | Output, preferred: Iterable[Shard | None] = ()) -> Shard | None:
        """Ports of one name take its layouts in order."""
        key = _key(port)
        offered = list(_shards(placed.get(key, ()), rank))
        candidates = (*filter(None, preferred), *offered[seen[key] :], *offered)
        seen[key] += 1
        return port.shard or next((each for each in candidates if extent(each.box) == port.value.shape), None)

    inputs = tuple(entry._replace(shard=shard(entry)) for entry in program.inputs)
    held = {entry.name: entry.shard for entry in inputs}  # an update replaces what the rank was given
    outputs = tuple(
        output._replace(shard=shard(output, [held.get(output.name)] if output.update else ()))
        for output in program.outputs
    )
    unchanged = (inputs, outputs) == (program.inputs, program.outputs)
    return program if unchanged else program.replace(inputs=inputs, outputs=outputs)


def _shards(placed: Iterable[_Placed], rank: int) -> Iterator[Shard]:
    for shape, layout in placed:
        if layout is not None and rank in layout.mesh:
            yield Shard(shape, layout.box(shape, rank), tuple(_terms(layout, rank)))


def _terms(layout: Layout, rank: int) -> Iterator[Term]:
    for reduction in sorted({kind for _, kind in layout.partial}):
        axes = [axis for axis, kind in layout.partial if kind == reduction]
        if count_shards(axes) > 1:
            yield Term(reduction, layout.mesh.index(axes, rank), count_shards(axes))
